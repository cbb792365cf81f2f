// The entry point: the views, and the token from the address or the form.

import "./enrollment.js";
import "./live.js";
import "./speakers.js";
import "./timeline-view.js";
import { setToken } from "./api.js";
import { loadSpeakers } from "./database.js";
import { select, setText } from "./dom.js";
import { state, subscribe, updateState } from "./store.js";

const tokenForm = select("#token-form");
const tokenInput = select("#token");

/** Extract the token from `text`: a bare token, a URL or the server's startup line. */
function parseToken(text) {
  const unquoted = text.trim().replace(/^["'`‘’“”„«»](.*)["'`‘’“”«»]$/, "$1");
  const query = unquoted.match(/https?:\/\/\S*?\?(\S+)/)?.[1];
  return new URLSearchParams(query).get("token") ?? unquoted.trim();
}

function setSession(status, error = "") {
  updateState(() => {
    state.session = { status, error };
  });
}

/** Load the speakers with the stored token, and unlock the page on success. */
async function openSession() {
  try {
    await loadSpeakers();
    setSession("open");
    tokenInput.value = "";
  } catch (error) {
    if (error.code !== "unauthorized") setSession("locked", `Could not connect: ${error.message}.`);
  }
}

subscribe(() => {
  const { status, error } = state.session;
  const wasHidden = tokenForm.hidden;
  select("main").hidden = status !== "open";
  if (status !== "connecting") tokenForm.hidden = status === "open";
  select("#token-error").hidden = !error;
  setText(select("#token-error"), error);
  if (wasHidden && !tokenForm.hidden) tokenInput.focus();
});

tokenForm.onsubmit = (event) => {
  event.preventDefault();
  setToken(parseToken(tokenInput.value));
  setSession("connecting");
  openSession();
};
tokenInput.oninput = () => setSession(state.session.status);

const addressToken = new URLSearchParams(location.search).get("token");
if (addressToken) {
  setToken(addressToken);
  history.replaceState(null, "", location.pathname); // Remove the token from the URL.
}
openSession();
