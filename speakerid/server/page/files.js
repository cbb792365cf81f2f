// Selecting, dropping and saving files.

import { createElement, select } from "./dom.js";
import { notify } from "./notifications.js";

const REVOKE_DELAY_MS = 60_000;

/** Call `onFiles(files)` with the files that are dropped on `card` or selected with `button`. */
export function acceptFiles(card, button, onFiles) {
  const input = select("input[type=file]", card);
  button.onclick = () => input.click();
  input.onchange = () => {
    const files = [...input.files];
    input.value = ""; // Allows the same file to be selected again.
    if (files.length > 0) onFiles(files);
  };
  card.ondragover = () => card.classList.add("dragging");
  card.ondragleave = () => card.classList.remove("dragging");
  card.ondrop = async ({ dataTransfer }) => {
    card.classList.remove("dragging");
    const items = [...dataTransfer.items].filter((item) => item.kind === "file");
    if (items.length === 0) return;
    try {
      const files = (await Promise.all(items.map(listItemFiles))).flat();
      if (files.length > 0) onFiles(files);
      else notify("error", "The dropped directory contains no files.", { topic: "drop" });
    } catch (error) {
      notify("error", `The dropped directory cannot be read: ${error.message}`, { topic: "drop" });
    }
  };
}

export function downloadFile(blob, fileName) {
  const url = URL.createObjectURL(blob);
  createElement("a", { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), REVOKE_DELAY_MS);
}

/** Return the files of a dropped `DataTransferItem`, which is a file or a directory. */
function listItemFiles(item) {
  const entry = item.webkitGetAsEntry();
  return entry?.isDirectory ? listDirectoryFiles(entry) : [item.getAsFile()];
}

/** List a directory's files recursively, in name order and without hidden entries. */
async function listDirectoryFiles(directory) {
  const reader = directory.createReader();
  const entries = [];
  let batch;
  do {
    batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    entries.push(...batch.filter(({ name }) => !name.startsWith(".")));
  } while (batch.length > 0);
  entries.sort((first, second) => first.name.localeCompare(second.name));
  const files = [];
  for (const entry of entries) {
    if (entry.isDirectory) files.push(...(await listDirectoryFiles(entry)));
    else files.push(await new Promise((resolve, reject) => entry.file(resolve, reject)));
  }
  return files;
}

// A file that is dropped outside a card must not replace the page.
for (const type of ["dragover", "drop"]) {
  window.addEventListener(type, (event) => event.preventDefault());
}
