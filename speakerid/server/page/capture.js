// The audio worklet. It posts the input as 16-bit samples, in chunks of 100 ms.

class CaptureProcessor extends AudioWorkletProcessor {
  samples = new Int16Array(Math.round(sampleRate / 10));
  sampleCount = 0;

  process([[input = []]]) {
    for (const sample of input) {
      this.samples[this.sampleCount] = 32767 * Math.max(-1, Math.min(1, sample));
      this.sampleCount += 1;
      if (this.sampleCount === this.samples.length) {
        this.port.postMessage(this.samples);
        this.sampleCount = 0;
      }
    }
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
