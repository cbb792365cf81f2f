// The modal dialog. It stays open, with its input, until its request succeeds.

import { createElement, renderActions, renderList, select, setText } from "./dom.js";
import { normalizeName, state, subscribe, updateState } from "./store.js";
import { formatCause, getRemedyActions } from "./tasks.js";

const dialogElement = select("dialog");
const nameInput = select("#dialog-name");
const choiceSelect = select("#dialog-choice");
const checkbox = select("#dialog-checkbox");

/**
 * Open the dialog. `properties` has these members:
 * - `title`, `confirmLabel`, and `getDescription()`, which is evaluated at each render.
 * - `submit({name, choice, isChecked}, options)`. `options` holds the chosen remedy.
 * - Optionally `nameField` {value, isRequired}, `getChoices()` and `checkboxLabel`, for inputs.
 * - Optionally `isDestructive`, `forceLabel`, `fileName`, and `focusTarget` for after a success.
 */
export function openDialog(properties) {
  const { nameField, getChoices } = properties;
  updateState(() => {
    state.dialog = { ...properties, error: null, isBusy: false };
  });
  nameInput.value = nameField?.value ?? "";
  choiceSelect.value = "";
  checkbox.checked = true;
  if (nameField) {
    nameInput.focus();
    nameInput.select();
  } else {
    (getChoices ? choiceSelect : select("#dialog-cancel")).focus();
  }
}

/** Submit the dialog's inputs. Close it on success, and show the error on failure. */
async function submitDialog(options = {}) {
  const { dialog } = state;
  if (dialog.isBusy) return;
  const values = {
    name: normalizeName(nameInput.value),
    choice: choiceSelect.value,
    isChecked: checkbox.checked,
  };
  updateState(() => Object.assign(dialog, { isBusy: true, error: null }));
  try {
    await dialog.submit(values, options);
    if (state.dialog === dialog) closeDialog();
    dialog.focusTarget?.focus(); // The button that opened the dialog may no longer exist.
  } catch (error) {
    updateState(() => Object.assign(dialog, { isBusy: false, error }));
  }
}

function closeDialog() {
  updateState(() => {
    state.dialog = null;
  });
}

function renderInputs({ nameField, getChoices, checkboxLabel, isBusy }) {
  nameInput.parentElement.hidden = !nameField;
  nameInput.required = Boolean(nameField?.isRequired);
  nameInput.readOnly = isBusy;
  choiceSelect.parentElement.hidden = !getChoices;
  choiceSelect.required = Boolean(getChoices);
  renderList(choiceSelect, ["", ...(getChoices?.() ?? [])], {
    createRow: (value) => createElement("option", { value, text: value || "Choose a speaker…" }),
  });
  checkbox.parentElement.hidden = !checkboxLabel;
  setText(select("span", checkbox.parentElement), checkboxLabel ?? "");
}

function renderError({ error, fileName, forceLabel }) {
  const note = select("#dialog-error");
  note.hidden = !error;
  setText(select("p", note), error ? `Failed: ${formatCause(error, fileName)}.` : "");
  const actions = error ? getRemedyActions(error, submitDialog, forceLabel) : [];
  renderActions(select(".row", note), actions);
}

subscribe(() => {
  const { dialog } = state;
  if (!dialog) return dialogElement.close();
  setText(select("#dialog-title"), dialog.title);
  setText(select("#dialog-description"), dialog.getDescription());
  renderInputs(dialog);
  renderError(dialog);
  const confirmButton = select("#dialog-confirm");
  setText(confirmButton, dialog.isBusy ? "Working…" : dialog.confirmLabel);
  confirmButton.classList.toggle("danger", Boolean(dialog.isDestructive));
  confirmButton.ariaDisabled = dialog.isBusy;
  select("#dialog-cancel").disabled = dialog.isBusy; // The server may already have applied it.
  if (!dialogElement.open) dialogElement.showModal();
});

const form = select("form", dialogElement);
form.onsubmit = (event) => {
  event.preventDefault();
  submitDialog();
};
// An error and its remedy apply only to the input that caused them.
form.oninput = () => updateState(() => Object.assign(state.dialog, { error: null }));
dialogElement.oncancel = (event) => {
  if (state.dialog?.isBusy && event.cancelable) event.preventDefault();
  else closeDialog();
};
select("#dialog-cancel").onclick = closeDialog;
