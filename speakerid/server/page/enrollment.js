// The enrollment card: capturing microphone audio, and uploading captures and files.

import { ApiError, sendRequest } from "./api.js";
import { findSimilarName, refreshSpeakers, undoEnrollment } from "./database.js";
import { openDialog } from "./dialog.js";
import { formatCount, renderMeter, renderToggle, select, setText } from "./dom.js";
import { acceptFiles, downloadFile } from "./files.js";
import { createWavFile, openMicrophone } from "./microphone.js";
import { addNotification, notify, removeNotification } from "./notifications.js";
import { config, normalizeName, state, subscribe, trackNameChanges, updateState } from "./store.js";
import { runBatch, runTask } from "./tasks.js";

const CHUNK_SECONDS = 0.1;
const MAX_CAPTURE_SECONDS = 300;
const NOISE_FLOOR_RISE = 0.002; // Per chunk.
const SPEECH_LEVEL_MARGIN = 0.15;
const card = select("#enrollment");
const nameInput = select("#name");

const getEnteredName = () => normalizeName(state.enrollment.name);

/** Set the card's name field to `name`, and focus the record button. */
export function selectEnrollmentSpeaker(name) {
  updateState(() => {
    state.enrollment.name = name;
  });
  select("#record").focus();
}

/** Enroll a file, report the result's warnings, and return the server's report. */
export async function enrollFile(name, file, options, signal) {
  const getCurrentName = trackNameChanges();
  const path = ["speakers", name, "recordings"];
  const report = await sendRequest("POST", path, { form: { ...options, file }, signal });
  await refreshSpeakers();
  const recordingCount = state.speakers.get(name)?.recordings;
  for (const warning of report.warnings) {
    // A warning about the file expires when a recording is removed. A warning about the speaker,
    // such as too little speech, expires when the recording count changes.
    const isCurrent = warning.startsWith(file.name)
      ? () => state.speakers.get(getCurrentName(name))?.recordings >= recordingCount
      : () => state.speakers.get(name)?.recordings === recordingCount;
    notify("warning", warning, { topic: warning, isCurrent });
  }
  return report;
}

/** Enroll `files` under the entered name, or prompt for a name if the field is empty. */
function enrollFiles(files) {
  const name = getEnteredName();
  if (name) return runBatch(files.map((file) => createUploadTask(name, file)));
  openDialog({
    title: "Who is the speaker?",
    getDescription: () => `${formatCount(files.length, "file")} will be enrolled under this name.`,
    nameField: { isRequired: true },
    confirmLabel: "Add",
    submit(values) {
      selectEnrollmentSpeaker(values.name);
      enrollFiles(files);
    },
  });
}

/** Return a task that enrolls `file`. `isUnsaved` marks audio that exists only in memory. */
function createUploadTask(speaker, file, isUnsaved = false) {
  const upload = { speaker, file, isUnsaved };
  const removeUpload = () => state.enrollment.uploads.delete(upload);
  state.enrollment.uploads.add(upload);
  const getTarget = () => (upload.speaker ? ` to ${upload.speaker}` : "");
  return {
    isUnsaved,
    fileName: file.name,
    getProgressText: () => `Adding ${file.name}${getTarget()}…`,
    getErrorPrefix: () => `Could not add ${file.name}${getTarget()}`,
    getErrorActions: (error, retry) => getUploadActions(upload, error, retry),
    onDiscard: removeUpload,
    async run(options, signal) {
      await refreshSpeakers(); // Another client may have renamed or removed the speaker.
      if (!upload.speaker)
        throw new ApiError({ cause: "no speaker is selected", code: "bad-name" });
      const report = await enrollFile(upload.speaker, file, options, signal);
      removeUpload();
      reportEnrollment(report, file);
    },
  };
}

/** Return the recovery actions for a failed upload: another name, or a download. */
function getUploadActions(upload, error, retry) {
  function retryAs(name) {
    const isNameUnchanged = getEnteredName() === upload.speaker;
    if (isNameUnchanged && !state.enrollment.capture) state.enrollment.name = name;
    upload.speaker = name;
    retry();
  }

  function promptForName() {
    openDialog({
      title: "Who is the speaker?",
      getDescription: () => `${upload.file.name} will be enrolled under this name.`,
      nameField: { value: upload.speaker, isRequired: true },
      confirmLabel: "Add",
      submit: ({ name }) => retryAs(name),
    });
  }

  const actions = [];
  const similarName = upload.speaker && findSimilarName(upload.speaker);
  if (error.code === "name-taken" && similarName) {
    actions.push({ label: `Add to ${similarName}`, onClick: () => retryAs(similarName) });
  }
  if (upload.isUnsaved || ["bad-name", "name-taken", "other-speaker"].includes(error.code)) {
    actions.push({ label: "Change name", onClick: promptForName });
  }
  if (upload.isUnsaved) {
    actions.push({ label: "Download", onClick: () => downloadFile(upload.file, upload.file.name) });
  }
  return actions;
}

/** Show the result of enrolling `file`, with an action that undoes it. */
function reportEnrollment(report, file) {
  const getCurrentName = trackNameChanges();
  const getName = () => getCurrentName(report.speaker);
  if (!report.added) return notify("success", `${getName()} already has ${file.name}.`);

  function undo() {
    removeNotification(notification);
    runTask({
      getProgressText: () => `Removing ${file.name}…`,
      getErrorPrefix: () => `Could not remove ${file.name}`,
      run: () => undoEnrollment(getName(), report.recordings),
    });
  }

  const notification = addNotification({
    level: "success",
    getText: () => `Added ${report.speech_seconds.toFixed(1)} s of speech to ${getName()}.`,
    getActions: () => [{ label: "Undo", onClick: undo }],
    isCurrent: () => getName() !== null,
  });
}

/** Open the microphone, and start recording audio for the entered name. */
async function startCapture() {
  if (!getEnteredName()) {
    nameInput.focus();
    const isCurrent = () => !getEnteredName();
    return notify("error", "Enter the speaker's name first.", { topic: "name", isCurrent });
  }
  const capture = { microphone: null, chunks: [], speechSeconds: 0, noiseFloor: 1 };
  updateState(() => {
    state.enrollment.capture = capture;
  });
  try {
    const handleChunk = (samples, level) => addChunk(capture, samples, level);
    const microphone = await openMicrophone(handleChunk, handleDisconnect);
    if (state.enrollment.capture === capture) {
      updateState(() => Object.assign(capture, { microphone }));
    } else {
      microphone.close();
    }
  } catch (error) {
    if (state.enrollment.capture === capture) discardCapture();
    notify("error", error.message, {
      topic: "microphone",
      isCurrent: () => !state.enrollment.capture,
    });
  }
}

/** Append `samples` to `capture`, and update its estimate of the speech duration. */
function addChunk(capture, samples, level) {
  updateState(() => {
    capture.chunks.push(samples);
    // This energy VAD only drives the meter. The server runs its own VAD on the whole capture.
    capture.noiseFloor = Math.min(capture.noiseFloor + NOISE_FLOOR_RISE, level);
    if (level > capture.noiseFloor + SPEECH_LEVEL_MARGIN) capture.speechSeconds += CHUNK_SECONDS;
  });
  if (capture.chunks.length * CHUNK_SECONDS >= MAX_CAPTURE_SECONDS) finishCapture();
}

function handleDisconnect() {
  finishCapture();
  notify("warning", "The microphone was disconnected, which ended the recording.", {
    topic: "microphone",
    isCurrent: () => !state.enrollment.capture,
  });
}

function discardCapture() {
  state.enrollment.capture.microphone?.close();
  updateState(() => {
    state.enrollment.capture = null;
  });
}

/** Stop recording, and upload the captured audio as a WAV file. */
function finishCapture() {
  const { chunks, microphone } = state.enrollment.capture;
  discardCapture();
  if (chunks.length === 0) return;
  const timestamp = new Date().toLocaleString("sv").replaceAll(":", "."); // ISO order.
  const file = createWavFile(chunks, microphone.rate, `Microphone ${timestamp}.wav`);
  runTask(createUploadTask(getEnteredName(), file, true));
}

/** Return the card's hint for a speaker with `seconds` of speech, during `capture` or not. */
function formatProgressHint(name, seconds, capture) {
  const missingSeconds = config.recommendedSeconds - Math.round(seconds);
  if (capture && !capture.microphone) return "Opening the microphone…";
  if (capture) {
    const advice = `Speak normally for about ${missingSeconds} s more.`;
    return `Recording ${name}. ${missingSeconds > 0 ? advice : "That is enough speech."}`;
  }
  if (seconds === 0) {
    return `${config.recommendedSeconds} s of speech are recommended; the minimum is ${config.minSeconds} s.`;
  }
  const advice =
    missingSeconds > 0
      ? `${missingSeconds} s more are recommended.`
      : "Recordings from other days improve accuracy most.";
  return `${name} has ${Math.round(seconds)} s of speech. ${advice}`;
}

subscribe(() => {
  const { capture } = state.enrollment;
  if (capture && state.session.status !== "open") return finishCapture();
  const name = getEnteredName();
  const seconds = (state.speakers.get(name)?.speech_seconds ?? 0) + (capture?.speechSeconds ?? 0);
  if (nameInput.value !== state.enrollment.name) nameInput.value = state.enrollment.name;
  nameInput.readOnly = Boolean(capture);
  renderToggle(select("#record"), Boolean(capture), capture ? "Stop and add" : "Record");
  select("#discard-take").hidden = !capture;
  select("#choose-enrollment-files").hidden = Boolean(capture);
  renderMeter(select(".meter", card), seconds);
  setText(select("#enrollment-hint"), formatProgressHint(name, seconds, capture));
});

nameInput.oninput = () =>
  updateState(() => {
    state.enrollment.name = nameInput.value;
  });
select("#record").onclick = () => (state.enrollment.capture ? finishCapture() : startCapture());
select("#discard-take").onclick = () => {
  discardCapture();
  select("#record").focus();
};
acceptFiles(card, select("#choose-enrollment-files"), enrollFiles);
window.addEventListener("beforeunload", (event) => {
  const { capture, uploads } = state.enrollment;
  if (capture || [...uploads].some(({ isUnsaved }) => isUnsaved)) event.preventDefault();
});
