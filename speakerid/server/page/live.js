// The identification card: live audio through /listen, and clips through /identify.

import { buildUrl, getToken, sendRequest } from "./api.js";
import { refreshSpeakers } from "./database.js";
import {
  cloneTemplate,
  createElement,
  getInitial,
  renderList,
  renderToggle,
  select,
  setSpeakerColor,
  setText,
} from "./dom.js";
import { acceptFiles } from "./files.js";
import { openMicrophone } from "./microphone.js";
import { notify } from "./notifications.js";
import { state, subscribe, updateState } from "./store.js";
import { runBatch } from "./tasks.js";

const LEVEL_BAR_COUNT = 24;
const MAX_LIVE_RESULTS = 6;
const STALE_LAG_SECONDS = 3; // With more unprocessed audio, the last speaker is not shown.
const MAX_LAG_SECONDS = 30;
const UNKNOWN_SPEAKER = "Unknown speaker";
const card = select("#live");

const getLagSeconds = (stream) => stream.sentSeconds - stream.processedSeconds;

/** Return whether any speaker is enrolled. If none is, show an error notification. */
function checkSpeakersExist() {
  const isCurrent = () => state.speakers.size === 0;
  if (!isCurrent()) return true;
  notify("error", "Nobody is enrolled yet. Add a speaker first.", { topic: "empty", isCurrent });
  select("#name").focus();
  return false;
}

/** Open the microphone and the WebSocket, and start live identification. */
async function startListening() {
  const stream = {
    microphone: null,
    socket: null,
    phase: "starting", // Then "silence", "speech" or "decided".
    speaker: null,
    sentSeconds: 0,
    processedSeconds: 0,
    levels: new Array(LEVEL_BAR_COUNT).fill(0),
  };
  updateState(() => Object.assign(state.live, { stream }));
  await refreshSpeakers(); // A WebSocket's error does not reveal an expired token.
  if (state.live.stream !== stream) return;
  if (!checkSpeakersExist()) return stopListening(stream);
  try {
    stream.microphone = await openMicrophone(
      (samples, level) => sendChunk(stream, samples, level),
      () => stopListening(stream, "Listening stopped: the microphone was disconnected."),
    );
  } catch (error) {
    return stopListening(stream, error.message);
  }
  if (state.live.stream === stream) connectSocket(stream);
  else stream.microphone.close();
}

/** Open the /listen WebSocket of `stream`, and register its event handlers. */
function connectSocket(stream) {
  const query = { rate: stream.microphone.rate, progress: true, token: getToken() };
  stream.socket = new WebSocket(buildUrl(["listen"], query));
  stream.socket.onopen = () => updateState(() => Object.assign(stream, { phase: "silence" }));
  stream.socket.onmessage = ({ data }) => handleMessage(stream, JSON.parse(data));
  stream.socket.onclose = () =>
    stopListening(stream, "Listening stopped: the connection to the server was lost.");
}

/** Close the microphone and the WebSocket of `stream`, and show `errorText` if it is given. */
function stopListening(stream, errorText) {
  if (state.live.stream !== stream) return;
  stream.microphone?.close();
  stream.socket?.close();
  updateState(() => Object.assign(state.live, { stream: null }));
  if (errorText) {
    notify("error", errorText, { topic: "listening", isCurrent: () => !state.live.stream });
  }
}

/** Send `samples` to the server, and stop if its backlog exceeds `MAX_LAG_SECONDS`. */
function sendChunk(stream, samples, level) {
  if (stream.socket?.readyState === WebSocket.OPEN) {
    stream.socket.send(samples);
    stream.sentSeconds += samples.length / stream.microphone.rate;
  }
  updateState(() => Object.assign(stream, { levels: [...stream.levels.slice(1), level] }));
  if (getLagSeconds(stream) > MAX_LAG_SECONDS) {
    stopListening(stream, `Listening stopped: the server fell ${MAX_LAG_SECONDS} s behind.`);
  }
}

/** Apply one /listen event or error message to `stream`. */
function handleMessage(stream, { event, time, speaker, cause }) {
  if (cause) return stopListening(stream, `Listening stopped: ${cause}.`);
  updateState(() => {
    if (event === "progress") stream.processedSeconds = time;
    if (event === "start") Object.assign(stream, { phase: "speech", speaker: null });
    if (event === "end") Object.assign(stream, { phase: "silence", speaker: null });
    if (event === "speaker") {
      Object.assign(stream, { phase: "decided", speaker });
      addLiveResult(speaker);
    }
  });
  if (speaker && !state.speakers.has(speaker)) refreshSpeakers(); // Enrolled by another client.
}

/** Prepend `speaker` to the live results, replacing the latest result if it is the same. */
function addLiveResult(speaker) {
  const results = state.live.results.filter(({ isClip }) => !isClip);
  if (results[0]?.speaker === speaker) results.shift();
  results.unshift({ speaker, source: new Date().toLocaleTimeString(), isClip: false });
  state.live.results = results.slice(0, MAX_LIVE_RESULTS);
}

async function identifyClips(files) {
  await refreshSpeakers();
  if (checkSpeakersExist()) runBatch(files.map(createIdentifyTask));
}

/** Return a task that identifies the speaker in `file` and lists the result. */
function createIdentifyTask(file) {
  return {
    fileName: file.name,
    getProgressText: () => `Identifying the speaker in ${file.name}…`,
    getErrorPrefix: () => `Could not identify the speaker in ${file.name}`,
    async run(query, signal) {
      const result = await sendRequest("POST", ["identify"], { query, form: { file }, signal });
      if (result.speaker === null && result.threshold === null) {
        throw new Error("the server's model has no decision threshold");
      }
      await refreshSpeakers();
      updateState(() => {
        const otherResults = state.live.results.filter(({ source }) => source !== file.name);
        const entry = { speaker: result.speaker, source: file.name, isClip: true };
        state.live.results = [entry, ...otherResults];
      });
      for (const warning of result.warnings) notify("warning", warning, { topic: warning });
    },
  };
}

/** Return the display's {title, hint}, and its `speaker` (null if unknown) if there is one. */
function describeStatus({ stream, results: [latest] }) {
  if (!stream && latest?.isClip) {
    const { speaker, source } = latest;
    return { speaker, title: speaker ?? UNKNOWN_SPEAKER, hint: `speaks in ${source}` };
  }
  if (!stream) {
    const hint =
      state.speakers.size > 0 ? "Press Listen, or drop a clip here." : "Add a speaker first.";
    return { title: "Not listening", hint };
  }
  if (stream.phase === "starting") return { title: "Connecting…", hint: "" };
  if (getLagSeconds(stream) > STALE_LAG_SECONDS) {
    return { title: "Waiting for the server", hint: "It has not processed the latest audio." };
  }
  if (stream.phase === "silence") return { title: "Listening", hint: "Nobody is speaking." };
  if (stream.phase === "speech") return { title: "Someone is speaking", hint: "Identifying…" };
  const { speaker } = stream;
  return { speaker, title: speaker ?? UNKNOWN_SPEAKER, hint: "is speaking" };
}

function renderStatus() {
  const { speaker, title, hint } = describeStatus(state.live);
  setSpeakerColor(select("#live-status"), speaker);
  select(".avatar svg", card).toggleAttribute("hidden", speaker !== undefined);
  setText(select(".avatar span", card), speaker === undefined ? "" : getInitial(speaker ?? "?"));
  setText(select("#live-speaker"), title);
  setText(select("#live-hint"), hint);
}

subscribe(() => {
  const { stream, results } = state.live;
  if (stream && state.session.status !== "open") return stopListening(stream);
  renderToggle(select("#listen"), Boolean(stream), stream ? "Stop" : "Listen");
  renderStatus();
  select("#levels").hidden = !stream;
  renderList(select("#levels"), stream?.levels.keys() ?? [], {
    createRow: () => createElement("i"),
    updateRow: (bar, index) =>
      bar.style.setProperty("--level", `${100 * stream.levels[index] ** 2}%`),
  });
  renderList(select("#live-results"), results, {
    createRow: () => cloneTemplate("#result-template"),
    updateRow(row, { speaker, source }) {
      setSpeakerColor(row, speaker);
      setText(select(".name", row), speaker ?? UNKNOWN_SPEAKER);
      setText(select("small", row), source);
    },
  });
});

select("#listen").onclick = () =>
  state.live.stream ? stopListening(state.live.stream) : startListening();
acceptFiles(card, select("#choose-clips"), identifyClips);
