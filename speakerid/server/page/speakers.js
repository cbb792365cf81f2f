// The speaker list, with renaming, merging and removal.

import { sendRequest } from "./api.js";
import { changeDatabase, refreshSpeakers } from "./database.js";
import { openDialog } from "./dialog.js";
import {
  cloneTemplate,
  createElement,
  formatCount,
  getInitial,
  renderList,
  renderMeter,
  select,
  setSpeakerColor,
  setText,
} from "./dom.js";
import { selectEnrollmentSpeaker } from "./enrollment.js";
import { notify } from "./notifications.js";
import { replaceSpeakerName, state, subscribe, updateState } from "./store.js";

const card = select("#speakers");
const focusTarget = select("#speakers-title");

/** Send a request that renames, merges or removes `oldName`, and apply it to the store. */
function changeName(oldName, newName, ...request) {
  return changeDatabase(async () => {
    await sendRequest(...request);
    updateState(() => {
      replaceSpeakerName(oldName, newName);
      state.speakers.delete(oldName);
    });
  });
}

function openRenameDialog(name) {
  openDialog({
    title: `Rename ${name}`,
    getDescription: () => "",
    nameField: { value: name, isRequired: true },
    confirmLabel: "Rename",
    focusTarget,
    async submit({ name: newName }) {
      if (newName === name) return;
      await changeName(name, newName, "PATCH", ["speakers", name], { json: { name: newName } });
      notify("success", `Renamed ${name} to ${newName}.`);
    },
  });
}

function openMergeDialog(name) {
  openDialog({
    title: `Merge ${name} into another speaker`,
    getDescription: () =>
      `For one speaker with two names. If the voices match, all recordings of ${name} move to ` +
      "the speaker that you choose. This cannot be undone.",
    getChoices: () => [...state.speakers.keys()].filter((other) => other !== name),
    confirmLabel: "Merge",
    forceLabel: "Merge anyway",
    isDestructive: true,
    focusTarget,
    async submit({ choice: into }, options) {
      const json = { into, ...options };
      await changeName(name, into, "POST", ["speakers", name, "merge"], { json });
      notify("success", `Merged ${name} into ${into}.`);
    },
  });
}

function openRemoveSpeakerDialog(name) {
  openDialog({
    title: `Remove ${name}?`,
    getDescription: () => "All data about this speaker is erased. This cannot be undone.",
    confirmLabel: "Remove",
    isDestructive: true,
    focusTarget,
    async submit() {
      await changeName(name, null, "DELETE", ["speakers", name]);
      notify("success", `Removed ${name}.`);
    },
  });
}

/** Open a dialog that confirms the removal of the recording `id` of the speaker `name`. */
async function openRemoveRecordingDialog(name, id, title) {
  await refreshSpeakers();
  const countOtherRecordings = () => (state.speakers.get(name)?.recordings ?? 1) - 1;

  function getDescription() {
    const isEnrolled = state.recordings.get(name)?.some(({ recording }) => recording === id);
    if (!isEnrolled) return `${name} no longer has this recording.`;
    const otherCount = countOtherRecordings();
    if (otherCount > 0) return `${name} keeps ${formatCount(otherCount, "other recording")}.`;
    return `This is the only recording of ${name}, who is removed with it.`;
  }

  openDialog({
    title: `Remove ${title}?`,
    getDescription,
    confirmLabel: "Remove",
    isDestructive: true,
    focusTarget,
    async submit() {
      // The server rejects the request if the description on screen is no longer true.
      const query = { keep_speaker: countOtherRecordings() > 0 };
      const path = ["speakers", name, "recordings", id];
      await changeDatabase(() => sendRequest("DELETE", path, { query }));
      notify("success", `Removed ${title}.`);
    },
  });
}

/** Expand or collapse a speaker's row. Expanding loads the speaker's recordings. */
function setExpanded(name, isExpanded) {
  if (isExpanded === state.recordings.has(name)) return;
  updateState(() => (isExpanded ? state.recordings.set(name, []) : state.recordings.delete(name)));
  if (isExpanded) refreshSpeakers();
}

function createSpeakerRow({ name }) {
  const row = cloneTemplate("#speaker-template");
  setText(select(".avatar", row), getInitial(name));
  setText(select(".name", row), name);
  select("summary", row).onclick = (event) => {
    event.preventDefault(); // The store decides whether the row is open.
    setExpanded(name, !state.recordings.has(name));
  };
  select(".add", row).onclick = () => selectEnrollmentSpeaker(name);
  select(".rename", row).onclick = () => openRenameDialog(name);
  select(".merge", row).onclick = () => openMergeDialog(name);
  select(".remove", row).onclick = () => openRemoveSpeakerDialog(name);
  return row;
}

function updateSpeakerRow(row, { name, recordings, speech_seconds: seconds }) {
  setSpeakerColor(row, name);
  const summary = `${Math.round(seconds)} s in ${formatCount(recordings, "recording")}`;
  setText(select("small", row), summary);
  renderMeter(select(".meter", row), seconds);
  select("details", row).open = state.recordings.has(name);
  select(".add", row).disabled = Boolean(state.enrollment.capture);
  select(".merge", row).disabled = state.speakers.size < 2;
  renderList(select(".recordings", row), state.recordings.get(name) ?? [], {
    getKey: ({ recording }) => recording,
    createRow: (recording) => createRecordingRow(name, recording),
  });
}

function createRecordingRow(name, { recording: id, source, speech_seconds: seconds }) {
  const row = cloneTemplate("#recording-template");
  const title = source.split(/[\\/]/).at(-1) || `Recording ${id}`;
  Object.assign(select("bdi", row), { textContent: title, title: source });
  setText(select("small", row), `${seconds.toFixed(1)} s`);
  select("button", row).ariaLabel = `Remove ${title}`;
  select("button", row).onclick = () => openRemoveRecordingDialog(name, id, title);
  return row;
}

subscribe(() => {
  setText(select(".count", card), String(state.speakers.size || ""));
  select("#no-speakers").hidden = state.speakers.size > 0;
  renderList(select("ul", card), state.speakers.values(), {
    getKey: ({ name }) => name,
    createRow: createSpeakerRow,
    updateRow: updateSpeakerRow,
  });
  renderList(select("#speaker-names"), state.speakers.keys(), {
    createRow: (value) => createElement("option", { value }),
  });
});
