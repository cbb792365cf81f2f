// Actions on timelines: diarizing, adding a transcript, naming lanes and exporting.

import { sendRequest } from "./api.js";
import { refreshSpeakers, undoEnrollment } from "./database.js";
import { openDialog } from "./dialog.js";
import { formatCount, select } from "./dom.js";
import { enrollFile } from "./enrollment.js";
import { downloadFile } from "./files.js";
import { addNotification, notify } from "./notifications.js";
import { state, trackNameChanges, updateState } from "./store.js";
import { runBatch, runTask } from "./tasks.js";

const TRANSCRIPT_PATTERN = /\.(json|srt|vtt|txt|tsv|csv)$/i;

const getStem = (fileName) => fileName.replace(/\.[^.]*$/, "");

/** Return the name to show for a lane. */
export function getLaneTitle(lane) {
  return lane.speaker ?? `Unknown speaker ${lane.unknownNumber}`;
}

/** Diarize each audio file, and add each transcript to the recording that it belongs to. */
export function openTimelineFiles(files) {
  const { transcript = [], audio = [] } = Object.groupBy(files, ({ name }) =>
    TRANSCRIPT_PATTERN.test(name) ? "transcript" : "audio",
  );
  // Only a single transcript with at most one recording can be matched without its name.
  const isUnambiguous = transcript.length === 1 && audio.length <= 1;
  const defaultAudio = isUnambiguous ? (audio[0] ?? state.selectedTimeline?.file) : null;
  runBatch([
    ...audio.map(createDiarizeTask),
    ...transcript.map((file) => createTranscriptTask(file, defaultAudio, audio.length > 0)),
  ]);
}

export function selectTimeline(timeline) {
  updateState(() => {
    state.selectedTimeline = timeline;
  });
}

export function closeTimeline(timeline) {
  URL.revokeObjectURL(timeline.playback.url);
  state.timelines = state.timelines.filter((other) => other !== timeline);
  selectTimeline(state.timelines.at(-1) ?? null);
}

/** Return a task that diarizes `file` and opens its timeline. */
function createDiarizeTask(file) {
  return {
    fileName: file.name,
    getProgressText: () => `Finding the speakers in ${file.name}…`,
    getErrorPrefix: () => `Could not find the speakers in ${file.name}`,
    async run(query, signal) {
      await refreshSpeakers();
      const getCurrentName = trackNameChanges();
      const result = await sendRequest("POST", ["diarize"], { query, form: { file }, signal });
      if (result.segments.length === 0) throw new Error("it contains no speech");
      await refreshSpeakers();
      const timeline = {
        file,
        result,
        lanes: createLanes(result.segments, getCurrentName),
        transcript: null,
        playback: { url: URL.createObjectURL(file), status: "loading", isTranscoded: false },
      };
      state.timelines.push(timeline);
      selectTimeline(timeline);
      const getTitles = () => timeline.lanes.map(getLaneTitle).join(", ");
      addNotification({
        level: "success",
        getText: () =>
          `${file.name} has ${formatCount(timeline.lanes.length, "speaker")}: ${getTitles()}.`,
        isCurrent: () => state.timelines.includes(timeline),
      });
      reportWarnings(timeline, result.warnings);
    },
  };
}

/** Group `segments` by speaker label into lanes, the rows of the timeline view. */
function createLanes(segments, getCurrentName) {
  const turnsByLabel = Map.groupBy(segments, ({ speaker }) => speaker);
  const lanes = [...turnsByLabel].map(([label, turns]) => {
    const name = getCurrentName(label);
    const speaker = state.speakers.has(name) ? name : null;
    // `edit` is {originalName, getCurrentName, report} once the user has named the lane.
    return { label, turns, speaker, unknownNumber: 0, edit: null };
  });
  // Every lane has a number, because any of them can become unknown later.
  const unknownFirst = lanes.toSorted(
    (first, second) => Boolean(first.speaker) - Boolean(second.speaker),
  );
  for (const [index, lane] of unknownFirst.entries()) lane.unknownNumber = index + 1;
  return lanes;
}

function reportWarnings(timeline, warnings) {
  const isCurrent = () => state.timelines.includes(timeline);
  for (const warning of warnings) notify("warning", warning, { topic: warning, isCurrent });
}

/**
 * Return a task that attaches the transcript `file` to the timeline with the same stem.
 *
 * `defaultAudio` is the fallback recording. It takes precedence if `hasAudioInBatch` is true.
 */
function createTranscriptTask(file, defaultAudio, hasAudioInBatch) {
  function findTimeline() {
    const defaultTimeline = state.timelines.find((timeline) => timeline.file === defaultAudio);
    if (defaultAudio && hasAudioInBatch) return defaultTimeline;
    // The longest stem wins, so that "talk.2.srt" goes to "talk.2.wav" and not to "talk.wav".
    const stemMatches = state.timelines
      .filter((timeline) => file.name.startsWith(`${getStem(timeline.file.name)}.`))
      .toSorted((first, second) => first.file.name.length - second.file.name.length);
    return stemMatches.at(-1) ?? defaultTimeline;
  }

  return {
    fileName: file.name,
    getProgressText: () => `Reading ${file.name}…`,
    getErrorPrefix: () => `Could not use the transcript ${file.name}`,
    getErrorActions: (error, retry) => (error.code ? [] : [{ label: "Retry", onClick: retry }]),
    async run(_options, signal) {
      const timeline = findTimeline();
      if (!timeline) throw new Error("no recording with the same name is open");
      const transcript = new File([await file.arrayBuffer()], file.name); // Copy the content.
      const form = { timeline: createJsonFile(timeline.result), transcript };
      const result = await sendRequest("POST", ["timeline"], { form, signal });
      const cues = result.segments.flatMap((cue) => cue.parts ?? [cue]);
      timeline.transcript = { file: transcript, cues };
      selectTimeline(timeline);
      notify("success", `Added the transcript ${file.name} to ${timeline.file.name}.`);
      reportWarnings(timeline, result.warnings);
    },
  };
}

function createJsonFile(value) {
  return new File([JSON.stringify(value)], "timeline.json");
}

/** Open a dialog that names the speaker of `lane`, and optionally enrolls its turns. */
export function openLaneDialog(timeline, lane) {
  openDialog({
    title: lane.speaker ? `Who is this, if not ${lane.speaker}?` : "Who is this speaker?",
    getDescription: () => (lane.speaker ? "Leave the name empty if you do not know." : ""),
    nameField: { value: lane.speaker, isRequired: !lane.speaker },
    checkboxLabel: "Enroll these turns, so that the speaker is recognized from now on",
    confirmLabel: "Save",
    forceLabel: "Enroll anyway",
    fileName: timeline.file.name,
    focusTarget: select("#timeline-title"),
    async submit({ name, isChecked }, options) {
      await undoLaneEdit(lane); // Remove these turns from the previously named speaker.
      let report = null;
      if (name && isChecked) {
        const parameters = { segments: JSON.stringify(lane.turns), ...options };
        report = await enrollFile(name, timeline.file, parameters);
      }
      const edit = { originalName: lane.speaker, getCurrentName: trackNameChanges(), report };
      updateState(() => Object.assign(lane, { speaker: name || null, edit }));
      notify("success", `The lane is now ${getLaneTitle(lane)}.`);
    },
  });
}

/** Restore the lane's original speaker, and delete any recordings that naming it enrolled. */
async function undoLaneEdit(lane) {
  if (!lane.edit) return;
  const { originalName, getCurrentName, report } = lane.edit;
  const enrolledName = report && getCurrentName(report.speaker);
  if (enrolledName) await undoEnrollment(enrolledName, report.recordings);
  updateState(() => Object.assign(lane, { speaker: getCurrentName(originalName), edit: null }));
}

/** Run `undoLaneEdit` as a task with progress and error notifications. */
export function revertLane(lane) {
  runTask({
    getProgressText: () => "Restoring the lane's name…",
    getErrorPrefix: () => "Could not restore the lane's name",
    async run() {
      await undoLaneEdit(lane);
      notify("success", `The lane is ${getLaneTitle(lane)} again.`);
    },
  });
}

/** Convert `timeline` to `format` on the server, and pass the resulting Blob to `onResult`. */
function exportTimeline(timeline, format, onResult) {
  runTask({
    fileName: timeline.file.name,
    getProgressText: () => `Exporting the timeline of ${timeline.file.name}…`,
    getErrorPrefix: () => `Could not export the timeline of ${timeline.file.name}`,
    async run(_options, signal) {
      const form = {
        timeline: createJsonFile(applyLaneNames(timeline)),
        transcript: timeline.transcript?.file,
        file: format === "html" ? timeline.file : undefined,
      };
      const request = { query: { format }, form, signal, asBlob: true };
      await onResult(await sendRequest("POST", ["timeline"], request));
    },
  });
}

/** Return the diarization result with each label replaced by its lane's current name. */
function applyLaneNames({ result, lanes }) {
  const nameByLabel = new Map(
    lanes.map((lane) => [lane.label, lane.speaker ?? `unknown-${lane.unknownNumber}`]),
  );
  const segments = result.segments.map((segment) => ({
    ...segment,
    speaker: nameByLabel.get(segment.speaker),
  }));
  return { ...result, segments };
}

export function saveTimeline(timeline, format) {
  const fileName = `${getStem(timeline.file.name)}.${format}`;
  exportTimeline(timeline, format, (blob) => downloadFile(blob, fileName));
}

export function copyTimeline(timeline, format) {
  exportTimeline(timeline, format, async (blob) => {
    await navigator.clipboard.writeText(await blob.text());
    notify("success", `Copied the timeline of ${timeline.file.name}.`);
  });
}

/** Replace audio that the browser cannot decode with an MP3 from the server. */
export function transcodeForPlayback({ file, playback }) {
  updateState(() => Object.assign(playback, { status: "unavailable" }));
  if (playback.isTranscoded) {
    return notify("warning", `This browser cannot play ${file.name}, even as MP3.`);
  }
  runTask({
    fileName: file.name,
    getProgressText: () => `Converting ${file.name} for playback…`,
    getErrorPrefix: () => `Could not convert ${file.name} for playback`,
    async run(_options, signal) {
      const request = { form: { file }, signal, asBlob: true };
      const url = URL.createObjectURL(await sendRequest("POST", ["playback"], request));
      URL.revokeObjectURL(playback.url);
      updateState(() => Object.assign(playback, { url, status: "loading", isTranscoded: true }));
    },
  });
}
