// The HTTP client.

import { config, state, updateState } from "./store.js";

/** An error with a stable code, a cause and possibly a remedy {parameter, value, purpose}. */
export class ApiError extends Error {
  constructor({ cause, code, remedy = null }) {
    super(cause);
    this.code = code;
    this.remedy = remedy;
  }
}

// Use session storage, because a cookie would also be sent to the other ports of this host.
export const getToken = () => sessionStorage.getItem("token") ?? "";
export const setToken = (token) => sessionStorage.setItem("token", token);

/** Build a URL from unescaped path segments and query parameters. */
export function buildUrl(segments, query = {}) {
  const dotSegment = segments.find((segment) => segment === "." || segment === "..");
  if (dotSegment) {
    // The browser would resolve it as a relative path, even if it were escaped.
    throw new ApiError({ cause: `a speaker cannot be named "${dotSegment}"`, code: "bad-name" });
  }
  const path = segments.map((segment) => encodeURIComponent(segment.toWellFormed())).join("/");
  const url = new URL(`${config.rootPath}/${path}`, location.origin);
  url.search = new URLSearchParams(query);
  return url;
}

/**
 * Send a request, and return the response body as JSON, or as a Blob with `asBlob`.
 *
 * `json` is a value to send, and `form` maps form fields to files or text. Throws `ApiError`.
 */
export async function sendRequest(method, segments, { query, json, form, signal, asBlob } = {}) {
  const url = buildUrl(segments, query);
  const token = getToken();
  const tokenBytes = String.fromCharCode(...new TextEncoder().encode(token));
  const headers = { Authorization: `Bearer ${tokenBytes}` };
  let body = form && (await buildFormData(form));
  if (json) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(json);
  }
  let response;
  try {
    response = await fetch(url, { method, headers, body, signal });
    if (response.ok) return await (asBlob ? response.blob() : response.json());
  } catch (error) {
    if (error.name === "AbortError") throw new ApiError({ cause: "canceled", code: "canceled" });
    throw new ApiError({ cause: "the server did not respond", code: "unreachable" });
  }
  if (response.status === 401) {
    if (token === getToken()) lockSession();
    throw new ApiError({ cause: "the server's token had changed", code: "unauthorized" });
  }
  // A reverse proxy's error is not JSON.
  const proxyError = { cause: `the response had HTTP status ${response.status}`, code: "proxy" };
  throw new ApiError(await response.json().catch(() => proxyError));
}

/** Show the token form, and close the dialog, after the server rejects the token. */
function lockSession() {
  if (state.session.status === "locked") return;
  const error = getToken() ? "The token is incorrect or has expired." : "";
  updateState(() => {
    state.session = { status: "locked", error };
    state.dialog = null;
  });
}

/** Convert an object to `FormData`, validating its files and omitting undefined values. */
async function buildFormData(form) {
  const formData = new FormData();
  for (const [field, value] of Object.entries(form)) {
    if (value instanceof File) await checkFile(value);
    if (value !== undefined) formData.append(field, value);
  }
  return formData;
}

/** Throw `ApiError` if `file` exceeds the upload limit or is unreadable. */
async function checkFile(file) {
  if (file.size > config.maxMegabytes * 1e6) {
    const cause = `${file.name}: is larger than the limit of ${config.maxMegabytes} MB`;
    throw new ApiError({ cause, code: "too-large" });
  }
  try {
    await file.slice(0, 1).arrayBuffer(); // `fetch` would report this as a network error.
  } catch {
    const cause = `${file.name}: is a directory, or was moved or changed after it was selected`;
    throw new ApiError({ cause, code: "unreadable" });
  }
}
