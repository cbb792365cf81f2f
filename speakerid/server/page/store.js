// The page's only state. Views render from it, and every change is made through `updateState`.

const { dataset } = document.body;

export const config = {
  rootPath: dataset.rootPath,
  minSeconds: Number(dataset.minSeconds),
  recommendedSeconds: Number(dataset.recommendedSeconds),
  maxMegabytes: Number(dataset.maxMegabytes),
};

export const state = {
  /** `status` is "connecting", "locked" or "open". `error` belongs to the token form. */
  session: { status: "connecting", error: "" },
  /** The server's speaker list by name, in the locale's order. */
  speakers: new Map(),
  /** The recordings of each speaker whose row is expanded, by name. */
  recordings: new Map(),
  /** The hue of each speaker who has been listed, by name. */
  hues: new Map(),
  /** Every rename, merge and removal as {oldName, newName}. A removal's `newName` is null. */
  nameChanges: [],
  /** The name field, the capture being recorded, and the files that are not yet enrolled. */
  enrollment: { name: "", capture: null, uploads: new Set() },
  /** The live stream, and the latest identifications with the newest first. */
  live: { stream: null, results: [] },
  timelines: [],
  selectedTimeline: null,
  notifications: [],
  dialog: null,
};

const subscribers = [];

/** Call `subscriber` after every change of the state. */
export function subscribe(subscriber) {
  subscribers.push(subscriber);
}

/** Call `mutate`, remove obsolete notifications, and notify the subscribers. */
export function updateState(mutate) {
  mutate?.();
  state.notifications = state.notifications.filter((notification) => notification.isCurrent());
  for (const subscriber of subscribers) subscriber();
}

/** Apply a rename, a merge or (with `newName` null) a removal to every reference to a speaker. */
export function replaceSpeakerName(oldName, newName) {
  state.nameChanges.push({ oldName, newName });
  const { enrollment, live } = state;
  const lanes = state.timelines.flatMap((timeline) => timeline.lanes);
  if (newName === null) live.results = live.results.filter(({ speaker }) => speaker !== oldName);
  for (const reference of [...lanes, ...live.results, ...enrollment.uploads, live.stream]) {
    if (reference?.speaker === oldName) reference.speaker = newName;
  }
  if (normalizeName(enrollment.name) === oldName) enrollment.name = newName ?? "";
  for (const map of [state.hues, state.recordings]) {
    const isRename = newName !== null && !state.speakers.has(newName);
    if (isRename && map.has(oldName)) map.set(newName, map.get(oldName));
    map.delete(oldName);
  }
}

/** Return a function that applies all later renames to a name. A removed name gives null. */
export function trackNameChanges() {
  const startIndex = state.nameChanges.length;
  return (name) =>
    state.nameChanges
      .slice(startIndex)
      .reduce((current, { oldName, newName }) => (current === oldName ? newName : current), name);
}

/** Normalize a name as the server does. */
export function normalizeName(text) {
  return text.trim().normalize();
}
