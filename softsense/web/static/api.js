// Client of the JSON API. Paths are relative, so the page also works behind a proxy's path prefix.

const OVERVIEW_TIMEOUT_MS = 8000;
const QUERY_TIMEOUT_MS = 30000;

/** The daemon responded with an error status. */
export class ApiError extends Error {}

async function sendRequest(url, options) {
  const response = await fetch(url, options);
  const body = await response.json();
  if (!response.ok) throw new ApiError(body.detail);
  return body;
}

export const buildUrl = (monitorName, path) => `api/monitors/${encodeURIComponent(monitorName)}/${path}`;

export const getOverview = () => sendRequest("api/monitors", { signal: AbortSignal.timeout(OVERVIEW_TIMEOUT_MS) });

export function get(monitorName, path, query = {}) {
  const url = `${buildUrl(monitorName, path)}?${new URLSearchParams(query)}`;
  return sendRequest(url, { signal: AbortSignal.timeout(QUERY_TIMEOUT_MS) });
}

/** Sends a command. Whatever its outcome, a "commandsent" event then makes the page poll at once. */
export async function post(monitorName, path, body) {
  const headers = { "Content-Type": "application/json" };
  try {
    return await sendRequest(buildUrl(monitorName, path), { method: "POST", headers, body: JSON.stringify(body) });
  } catch (error) {
    if (error instanceof ApiError) throw error;
    throw new Error("The daemon did not answer. Check the journal before you repeat this.", { cause: error });
  } finally {
    dispatchEvent(new Event("commandsent"));
  }
}
