// Requests with progress, cancellation and retry, and the buttons for an error's remedy.

import { addNotification, removeNotification } from "./notifications.js";

const TRANSIENT_ERROR_CODES = new Set([
  "busy",
  "canceled",
  "database",
  "internal",
  "nobody-enrolled",
  "proxy",
  "timeout",
  "unauthorized",
  "unreachable",
]);

/** Return the actions that call `retry(options)` with the parameter of the error's remedy. */
export function getRemedyActions(error, retry, forceLabel) {
  switch (error.remedy?.parameter) {
    case "force":
      return [{ label: forceLabel, onClick: () => retry({ force: true }) }];
    case "channel":
      return [1, 2].map((channel) => ({
        label: `Use channel ${channel}`,
        onClick: () => retry({ channel }),
      }));
    default:
      return [];
  }
}

/**
 * Run a task with a progress notification. A failure is shown with its recovery actions.
 *
 * A task has these members, of which the last three are optional:
 * - `run(options, signal)` sends the request. `options` accumulates the chosen remedies.
 * - `fileName`, `getProgressText()` and `getErrorPrefix()` describe it.
 * - `getErrorActions(error, retry)` returns more actions for a failure.
 * - `onDiscard()` is called when the user cancels or dismisses the task.
 * - `isUnsaved` marks audio that exists only in memory, which only "Discard" deletes.
 *
 * Returns false if the user canceled it.
 */
export async function runTask(task, options = {}) {
  const controller = new AbortController();
  const progress = addNotification({
    level: "progress",
    getText: task.getProgressText,
    getActions: () => [{ label: "Cancel", onClick: () => controller.abort() }],
  });
  try {
    await task.run(options, controller.signal);
  } catch (error) {
    if (error.code === "canceled" && !task.isUnsaved) task.onDiscard?.();
    else reportFailure(task, options, error);
  } finally {
    removeNotification(progress);
  }
  return !controller.signal.aborted;
}

/** Run tasks one at a time. Canceling one also cancels the rest. */
export async function runBatch(tasks) {
  let isCanceled = false;
  for (const [index, task] of tasks.entries()) {
    const suffix = tasks.length > 1 ? ` (${index + 1} of ${tasks.length})` : "";
    const getProgressText = () => task.getProgressText() + suffix;
    if (isCanceled) task.onDiscard?.();
    else isCanceled = !(await runTask({ ...task, getProgressText }));
  }
}

/** Show the `error` of `task` as a notification with retry, remedy and discard actions. */
function reportFailure(task, options, error) {
  function retry(addedOptions = {}) {
    removeNotification(notification);
    runTask(task, { ...options, ...addedOptions });
  }

  function discard() {
    task.onDiscard?.();
    removeNotification(notification);
  }

  const notification = addNotification({
    level: "error",
    isDismissible: false,
    getText: () => `${task.getErrorPrefix()}: ${formatCause(error, task.fileName)}.`,
    getActions: () => [
      ...getRemedyActions(error, retry, "Add anyway"),
      ...(TRANSIENT_ERROR_CODES.has(error.code) ? [{ label: "Retry", onClick: retry }] : []),
      ...(task.getErrorActions?.(error, retry) ?? []),
      { label: task.isUnsaved ? "Discard" : "Dismiss", onClick: discard },
    ],
  });
}

/** Return the error's message, with a leading `fileName` removed or replaced by "it". */
export function formatCause(error, fileName) {
  const prefix = `${fileName}: `;
  if (!error.message.startsWith(prefix)) return error.message;
  return error.message.slice(prefix.length).replace(/^(?=(is|has|holds|contains|does) )/, "it ");
}
