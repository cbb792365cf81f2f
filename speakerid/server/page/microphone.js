// Microphone capture, as chunks of 16-bit samples at the device's rate.

import { select } from "./dom.js";

const WAV_HEADER_BYTES = 44;
const START_TIMEOUT_MS = 10_000;
const MESSAGE_BY_ERROR_NAME = {
  NotFoundError: "No microphone was found. Connect one, or use files instead.",
  NotAllowedError: "The microphone is blocked. Allow it for this site, or use files instead.",
  NotReadableError: "The microphone is in use by another program. Close it, or use files instead.",
};

/**
 * Open the microphone, and return {rate, close}.
 *
 * `onChunk(samples, level)` receives 100 ms at a time, with a level from 0 to 1.
 * `onDisconnect()` is called if the device is unplugged or its permission is revoked.
 */
export async function openMicrophone(onChunk, onDisconnect) {
  const stream = await requestStream();
  const [track] = stream.getAudioTracks();
  const context = new AudioContext();
  // The worklet's source is in the document, so that recording works while the server is down.
  const source = new Blob([select("#capture-source").text], { type: "text/javascript" });
  const sourceUrl = URL.createObjectURL(source);
  try {
    await context.audioWorklet.addModule(sourceUrl);
    await resumeAudioContext(context);
  } catch (error) {
    track.stop();
    context.close();
    throw error;
  } finally {
    URL.revokeObjectURL(sourceUrl);
  }
  const captureNode = new AudioWorkletNode(context, "capture", {
    numberOfOutputs: 0,
    channelCount: 1,
    channelCountMode: "explicit",
  });
  captureNode.port.onmessage = ({ data }) => onChunk(data, computeLevel(data));
  context.createMediaStreamSource(stream).connect(captureNode);
  track.onended = onDisconnect;
  return {
    rate: context.sampleRate,
    close() {
      captureNode.port.onmessage = null;
      track.stop();
      context.close();
    },
  };
}

/** Join chunks of mono 16-bit samples into a WAV file. */
export function createWavFile(chunks, rate, fileName) {
  const dataBytes = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  const parts = [
    "RIFF",
    Uint32Array.of(WAV_HEADER_BYTES - 8 + dataBytes),
    "WAVEfmt ",
    Uint32Array.of(16), // The size of the format chunk.
    Uint16Array.of(1, 1), // PCM, and one channel.
    Uint32Array.of(rate, 2 * rate), // Samples and bytes per second.
    Uint16Array.of(2, 16), // Bytes per frame, and bits per sample.
    "data",
    Uint32Array.of(dataBytes),
  ];
  return new File([...parts, ...chunks], fileName, { type: "audio/wav" });
}

/** Resume `context` with a timeout, because Firefox without an output device never rejects. */
function resumeAudioContext(context) {
  return new Promise((resolve, reject) => {
    context.resume().then(resolve, reject);
    const error = new Error("The browser could not start its audio device. Use files instead.");
    setTimeout(reject, START_TIMEOUT_MS, error);
  });
}

/** Return an unprocessed mono microphone stream, or throw an error with a user message. */
async function requestStream() {
  if (!navigator.mediaDevices) {
    throw new Error("The microphone requires localhost or HTTPS. Use files instead.");
  }
  // The browser's signal processing would alter the speaker's characteristics.
  const audio = {
    channelCount: 1,
    echoCancellation: false,
    noiseSuppression: false,
    autoGainControl: false,
  };
  try {
    return await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    const fallback = `The microphone cannot be opened (${error.message}). Use files instead.`;
    throw new Error(MESSAGE_BY_ERROR_NAME[error.name] ?? fallback);
  }
}

/** Map the power from -60 dBFS to -10 dBFS onto the range from 0 to 1. */
function computeLevel(samples) {
  const power = samples.reduce((sum, sample) => sum + (sample / 32768) ** 2, 0) / samples.length;
  return Math.max(0, Math.min(1, (10 * Math.log10(power) + 60) / 50));
}
