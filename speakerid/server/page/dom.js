// DOM and formatting helpers. Text from users and the server is inserted only as text nodes.

import { config, state } from "./store.js";

const UNKNOWN_SPEAKER_HUE = 220;
const keyedRows = new WeakMap();

export function select(selector, root = document) {
  return root.querySelector(selector);
}

export function createElement(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

export function cloneTemplate(selector) {
  return select(selector).content.firstElementChild.cloneNode(true);
}

/** Set the text only if it differs, so that a live region does not announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Make the children of `container` match `items`.
 *
 * A row is reused while its key is present, which preserves focus and scroll position.
 */
export function renderList(container, items, { getKey = (item) => item, createRow, updateRow }) {
  const previousRows = keyedRows.get(container) ?? new Map();
  const rows = new Map();
  for (const item of items) {
    const row = previousRows.get(getKey(item)) ?? createRow(item);
    updateRow?.(row, item);
    rows.set(getKey(item), row);
  }
  for (const [key, row] of previousRows) {
    if (!rows.has(key)) row.remove();
  }
  let index = 0;
  for (const row of rows.values()) {
    const currentChild = container.children[index] ?? null;
    if (currentChild !== row) container.insertBefore(row, currentChild);
    index += 1;
  }
  keyedRows.set(container, rows);
}

/** Render actions, each {label, onClick}, as buttons. */
export function renderActions(container, actions) {
  renderList(container, actions, {
    getKey: ({ label }) => label,
    createRow: ({ label }) =>
      createElement("button", { type: "button", className: "small", textContent: label }),
    updateRow(button, { onClick }) {
      button.onclick = () => onClick();
    },
  });
}

/** Render a button that starts and stops the microphone. */
export function renderToggle(button, isRunning, label) {
  button.classList.toggle("running", isRunning);
  setText(select("span", button), label);
  select("use", button).setAttribute("href", isRunning ? "#stop-icon" : "#microphone-icon");
}

/** Fill `meter` with the speech duration `seconds`, relative to the recommended duration. */
export function renderMeter(meter, seconds) {
  meter.style.setProperty("--filled", formatPercent(seconds, config.recommendedSeconds));
  meter.classList.toggle("low", seconds < config.minSeconds);
}

/** Apply the color of an enrolled speaker, or gray for any other name. */
export function setSpeakerColor(element, name) {
  const isEnrolled = state.speakers.has(name);
  element.style.setProperty("--hue", isEnrolled ? state.hues.get(name) : UNKNOWN_SPEAKER_HUE);
  element.style.setProperty("--chroma", isEnrolled ? 0.135 : 0.015);
}

/** Return the first grapheme of `name` in upper case. */
export function getInitial(name) {
  return new Intl.Segmenter().segment(name).containing(0).segment.toUpperCase();
}

export function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Format `part / total` as a CSS percentage of at most 100%. */
export function formatPercent(part, total) {
  return `${Math.min(100, (100 * part) / total)}%`;
}

/** Format seconds as m:ss or h:mm:ss. */
export function formatTime(seconds) {
  const total = Math.round(seconds);
  const fields = [Math.floor(total / 3600), Math.floor(total / 60) % 60, total % 60];
  const text = fields.map((field) => String(field).padStart(2, "0")).join(":");
  return text.replace(/^00:0?|^0/, "");
}
