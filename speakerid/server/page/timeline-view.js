// The timeline card: lanes, the transcript and the player.

import {
  cloneTemplate,
  createElement,
  formatCount,
  formatPercent,
  formatTime,
  renderList,
  select,
  setSpeakerColor,
  setText,
} from "./dom.js";
import { acceptFiles } from "./files.js";
import { state, subscribe, updateState } from "./store.js";
import {
  closeTimeline,
  copyTimeline,
  getLaneTitle,
  openLaneDialog,
  openTimelineFiles,
  revertLane,
  saveTimeline,
  selectTimeline,
  transcodeForPlayback,
} from "./timeline.js";

const TICK_INTERVALS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 28_800];
const MAX_TICK_COUNT = 6;
const LAST_TICK_FRACTION = 0.88; // A later label would overflow the axis.
const card = select("#timeline");
const player = select("audio");
const formatSelect = select("#export-format");

const sumDurations = (turns) => turns.reduce((sum, { start, end }) => sum + end - start, 0);

/** Play the selected timeline's audio from the time `seconds`, if it is loaded. */
function playFrom(seconds) {
  if (state.selectedTimeline.playback.status !== "ready") return;
  player.currentTime = seconds;
  player.play().catch((error) => {
    if (error.name !== "AbortError") throw error; // A pause or a new source interrupted it.
  });
}

/** Play the lane's next turn. While paused, a turn that contains the position counts as next. */
function playNextTurn({ turns }) {
  const isAhead = (turn) => (player.paused ? turn.end : turn.start) > player.currentTime + 0.01;
  playFrom((turns.find(isAhead) ?? turns[0]).start);
}

/** Create the row of one speaker, with a bar for each turn and the talk time. */
function createLaneRow(timeline, lane) {
  const { duration, segments } = timeline.result;
  const row = cloneTemplate("#lane-template");
  const talkTime = sumDurations(lane.turns);
  const percentage = Math.round((100 * talkTime) / sumDurations(segments));
  setText(select("small", row), `${formatTime(talkTime)} · ${percentage}%`);
  select(".avatar", row).onclick = () => playNextTurn(lane);
  select(".edit", row).onclick = () => openLaneDialog(timeline, lane);
  select(".undo", row).onclick = () => revertLane(lane);

  const track = select(".track", row);
  const firstTime = formatTime(lane.turns[0].start);
  track.ariaLabel = `${formatCount(lane.turns.length, "turn")}, the first at ${firstTime}`;
  track.onclick = ({ clientX }) => {
    const { left, width } = track.getBoundingClientRect();
    playFrom(((clientX - left) / width) * duration);
  };
  for (const { start, end } of lane.turns) {
    const bar = createElement("i", { title: `${formatTime(start)} to ${formatTime(end)}` });
    bar.style.left = formatPercent(start, duration);
    bar.style.width = formatPercent(end - start, duration);
    track.append(bar);
  }
  return row;
}

function updateLaneRow(row, lane) {
  const title = getLaneTitle(lane);
  setSpeakerColor(row, lane.speaker);
  setText(select(".name", row), title);
  const playButton = select(".avatar", row);
  playButton.ariaLabel = `Play the next turn of ${title}`;
  playButton.disabled = state.selectedTimeline.playback.status !== "ready";
  const editLabel = lane.speaker ? "Change" : "Name";
  setText(select(".edit", row), editLabel);
  select(".edit", row).ariaLabel = `${editLabel} ${title}`;
  select(".undo", row).hidden = !lane.edit;
  select(".undo", row).ariaLabel = `Undo ${title}`;
}

/** Render at most `MAX_TICK_COUNT` time labels for a recording of `duration` seconds. */
function renderAxis(duration) {
  const interval = TICK_INTERVALS.find((seconds) => duration / seconds <= MAX_TICK_COUNT);
  const length = Math.ceil((LAST_TICK_FRACTION * duration) / interval);
  const times = Array.from({ length }, (_, index) => index * interval);
  renderList(select("#axis"), times, {
    createRow: (time) => createElement("span", { textContent: formatTime(time) }),
    updateRow: (tick, time) => tick.style.setProperty("left", formatPercent(time, duration)),
  });
}

function renderTranscript({ transcript, lanes }) {
  const laneByLabel = new Map(lanes.map((lane) => [lane.label, lane]));
  select("#transcript").hidden = !transcript;
  renderList(select("#transcript"), transcript?.cues ?? [], {
    createRow({ start, text }) {
      const row = cloneTemplate("#cue-template");
      setText(select("button", row), formatTime(start));
      select("button", row).onclick = () => playFrom(start);
      setText(select("p", row), text);
      return row;
    },
    updateRow(row, { speaker: label }) {
      const lane = laneByLabel.get(label);
      setSpeakerColor(row, lane?.speaker);
      setText(select(".name", row), lane ? getLaneTitle(lane) : "No speaker");
    },
  });
}

/** Synchronize the audio element's source and visibility with `playback`. */
function renderPlayer(playback) {
  if (state.session.status !== "open") player.pause();
  player.hidden = playback?.status !== "ready";
  if ((playback?.url ?? null) === player.getAttribute("src")) return;
  if (playback) player.src = playback.url;
  else player.removeAttribute("src");
  player.load();
  renderPosition();
}

function renderPosition() {
  const duration = state.selectedTimeline?.result.duration;
  const position = player.currentTime > 0 ? formatPercent(player.currentTime, duration) : "";
  select("#lanes").style.setProperty("--position", position);
}

subscribe(() => {
  const { timelines, selectedTimeline: timeline } = state;
  select(".drop", card).hidden = Boolean(timeline);
  select("#timeline-content").hidden = !timeline;
  select("#timeline-tabs").hidden = timelines.length < 2;
  renderList(select("#timeline-tabs"), timelines, {
    createRow: (tabTimeline) =>
      createElement("button", {
        className: "small",
        textContent: tabTimeline.file.name,
        onclick: () => selectTimeline(tabTimeline),
      }),
    updateRow: (tab, tabTimeline) => tab.setAttribute("aria-pressed", tabTimeline === timeline),
  });
  renderPlayer(timeline?.playback);
  renderList(select("#lanes"), timeline?.lanes ?? [], {
    createRow: (lane) => createLaneRow(timeline, lane),
    updateRow: updateLaneRow,
  });
  if (!timeline) return;
  const { duration } = timeline.result;
  const speakerCount = new Set(timeline.lanes.map(getLaneTitle)).size;
  setText(select("#timeline-summary b"), timeline.file.name);
  const details = ` · ${formatTime(duration)} · ${formatCount(speakerCount, "speaker")}`;
  setText(select("#timeline-summary span"), details);
  renderAxis(duration);
  renderTranscript(timeline);
});

player.ontimeupdate = renderPosition;
player.onloadedmetadata = () =>
  updateState(() => Object.assign(state.selectedTimeline.playback, { status: "ready" }));
player.onerror = () => transcodeForPlayback(state.selectedTimeline);
select("#save-timeline").onclick = () => saveTimeline(state.selectedTimeline, formatSelect.value);
select("#copy-timeline").onclick = () => copyTimeline(state.selectedTimeline, formatSelect.value);
select("#copy-timeline").hidden = !navigator.clipboard; // It requires localhost or HTTPS.
select("#close-timeline").onclick = () => closeTimeline(state.selectedTimeline);
acceptFiles(card, select("#choose-timeline-files"), openTimelineFiles);
