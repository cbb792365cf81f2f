// Progress, results and errors, in one tray that stays in the viewport.

import { cloneTemplate, renderActions, renderList, select, setText } from "./dom.js";
import { state, subscribe, updateState } from "./store.js";

const LEVELS = ["progress", "error", "warning", "success"];
const SUCCESS_TIMEOUT_MS = 15_000;

/**
 * Add a notification, and return it.
 *
 * `getText` and `getActions` are evaluated at each render. The notification is removed once
 * `isCurrent` returns false, or when another one has the same `topic`. Only the latest success is
 * shown. If `isDismissible` is false, only the notification's actions can remove it.
 */
export function addNotification(properties) {
  const notification = {
    topic: properties.level === "success" ? "success" : null,
    isDismissible: properties.level !== "progress",
    getActions: () => [],
    isCurrent: () => true,
    ...properties,
  };
  updateState(() => {
    const others = state.notifications.filter(
      ({ topic }) => !topic || topic !== notification.topic,
    );
    state.notifications = [...others, notification];
  });
  if (notification.level === "success") {
    setTimeout(() => removeNotification(notification), SUCCESS_TIMEOUT_MS);
  }
  return notification;
}

export function removeNotification(notification) {
  updateState(() => {
    state.notifications = state.notifications.filter((other) => other !== notification);
  });
}

/** Add a notification with constant text. */
export function notify(level, text, properties = {}) {
  return addNotification({ level, getText: () => text, ...properties });
}

function renderNotification(row, notification) {
  setText(select("p", row), notification.getText());
  const actions = notification.getActions();
  if (notification.isDismissible) {
    actions.push({ label: "Dismiss", onClick: () => removeNotification(notification) });
  }
  renderActions(select(".row", row), actions);
}

subscribe(() => {
  const tray = select("#notifications");
  const getRank = ({ level }) => LEVELS.indexOf(level);
  // Within a level the newest is first, so that it is visible without scrolling the tray.
  const notifications = state.notifications
    .toReversed()
    .sort((first, second) => getRank(first) - getRank(second));
  tray.hidden = state.session.status !== "open";
  renderList(tray, notifications, {
    createRow({ level }) {
      const row = cloneTemplate("#notification-template");
      row.classList.add(level);
      return row;
    },
    updateRow: renderNotification,
  });
});
