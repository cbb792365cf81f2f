// Synchronization of the store with the server's database, which other clients can also change.

import { sendRequest } from "./api.js";
import { addNotification } from "./notifications.js";
import { replaceSpeakerName, state, updateState } from "./store.js";

const POLL_INTERVAL_MS = 5000;
const REFRESH_TIMEOUT_MS = 20_000;
const HUES = [185, 290, 45, 250, 355, 145, 320, 75];
const collator = new Intl.Collator(navigator.languages, { numeric: true });

let lastOperation = Promise.resolve();

/** Run `operation` after all earlier ones, so that a stale response never replaces a newer one. */
function enqueueOperation(operation) {
  const result = lastOperation.then(operation);
  lastOperation = Promise.allSettled([result]);
  return result;
}

/** Load the speakers and the recordings of expanded rows. Throws `ApiError`. */
export function loadSpeakers() {
  return enqueueOperation(fetchSpeakers);
}

/** Call `loadSpeakers`, and show a failure as a notification until a later load succeeds. */
export function refreshSpeakers() {
  return loadSpeakers().catch(reportRefreshError);
}

/** Call `sendChange`, then reload the speakers even if it fails. */
export function changeDatabase(sendChange) {
  return enqueueOperation(async () => {
    try {
      return await sendChange();
    } finally {
      await fetchSpeakers().catch(reportRefreshError);
    }
  });
}

/** Delete the recordings `recordingIds` of the speaker `name`, ignoring missing ones. */
export function undoEnrollment(name, recordingIds) {
  return changeDatabase(async () => {
    for (const id of recordingIds) {
      await sendRequest("DELETE", ["speakers", name, "recordings", id]).catch(ignoreNotFoundError);
    }
  });
}

/** Return the enrolled name that differs from `name` only in case or ignorable characters. */
export function findSimilarName(name) {
  const { compare } = new Intl.Collator("en", { sensitivity: "accent" });
  return [...state.speakers.keys()].find((other) => other !== name && compare(other, name) === 0);
}

/** Request the speaker list and the recordings of expanded rows, and store them in the state. */
async function fetchSpeakers() {
  const signal = AbortSignal.timeout(REFRESH_TIMEOUT_MS);
  const speakers = await sendRequest("GET", ["speakers"], { signal });
  speakers.sort((first, second) => collator.compare(first.name, second.name));
  updateState(() => applySpeakerList(speakers));
  for (const name of [...state.recordings.keys()]) {
    const recordings = await sendRequest("GET", ["speakers", name], { signal }).catch(
      ignoreNotFoundError,
    );
    updateState(() => state.recordings.has(name) && state.recordings.set(name, recordings ?? []));
  }
}

/** Replace `state.speakers`, and propagate the renames and removals made by other clients. */
function applySpeakerList(speakers) {
  const speakersByName = new Map(speakers.map((speaker) => [speaker.name, speaker]));
  const addedSpeakers = speakers.filter(({ name }) => !state.speakers.has(name));
  for (const previous of state.speakers.values()) {
    if (speakersByName.has(previous.name)) continue;
    // Treat a new name with the same recording count and speech duration as a rename.
    const matches = addedSpeakers.filter((speaker) => hasSameSpeech(speaker, previous));
    replaceSpeakerName(previous.name, matches.length === 1 ? matches[0].name : null);
  }
  state.speakers = speakersByName;
  for (const { name } of speakers) {
    if (!state.hues.has(name)) state.hues.set(name, selectLeastUsedHue());
  }
  state.notifications = state.notifications.filter(({ topic }) => topic !== "connection");
}

function hasSameSpeech(first, second) {
  return first.recordings === second.recordings && first.speech_seconds === second.speech_seconds;
}

/** Return the entry of `HUES` that is assigned to the fewest speakers. */
function selectLeastUsedHue() {
  const usesByHue = Map.groupBy(state.hues.values(), (hue) => hue);
  const countUses = (hue) => usesByHue.get(hue)?.length ?? 0;
  return HUES.toSorted((first, second) => countUses(first) - countUses(second))[0];
}

/** Rethrow `error` unless it reports a missing speaker or recording. */
function ignoreNotFoundError(error) {
  if (error.code !== "not-found" && error.code !== "nobody-enrolled") throw error;
}

/** Show a single notification that the speaker list could not be reloaded. */
function reportRefreshError(error) {
  const isReported = state.notifications.some(({ topic }) => topic === "connection");
  if (error.code === "unauthorized" || isReported) return;
  addNotification({
    level: "error",
    topic: "connection",
    getText: () => `The speaker list may be out of date: ${error.message}.`,
  });
}

async function pollSpeakers() {
  await refreshIfVisible();
  setTimeout(pollSpeakers, POLL_INTERVAL_MS);
}

async function refreshIfVisible() {
  if (state.session.status === "open" && !document.hidden) await refreshSpeakers();
}

document.addEventListener("visibilitychange", refreshIfVisible);
window.addEventListener("focus", refreshIfVisible);
pollSpeakers();
