// The table of recent requests, and the search in the history.

import { call } from "./api.js";
import { $, formatCount, formatDuration, formatTime, hasSelection, joined, make, setText } from "./dom.js";
import { poll, refresh } from "./poll.js";
import { table } from "./table.js";

const CLIENT_LEFT = 499;
const MAX_FOUND = 200;
const ERRORS = { insufficient_quota: "budget spent", rate_limit_exceeded: "over a limit" };
const REASONS = {
  prefix: "The worker had the longest cached prefix.",
  tier: "The worker could load the most from a KV tier.",
  spill: "Another worker had a longer prefix, but was too busy.",
  "least-loaded": "No worker had the prefix, and this one had the least load.",
  "round-robin": "No worker had the prefix, and their loads were equal.",
  session: "The session key maps to the worker.",
  "response-id": "The worker stores the response that the request refers to.",
  failover: "An earlier choice failed.",
};

const about = (count) => (count === null ? "" : `about ${formatCount(count)}`);
const tokens = (title, field) => ({ title, kind: "number", text: (r) => (r.tokens_estimated ? about : formatCount)(r[field]) });
const seconds = (title, valueOf) => ({ title, kind: "number", text: (r) => formatDuration(valueOf(r)) });
const outcomeOf = ({ status, error }) => ERRORS[error] ?? error?.replaceAll("_", " ") ?? (status === CLIENT_LEFT ? "client left" : "");

const LAYOUT = {
  idOf: (request) => `${request.time} ${request.id}`,
  columns: [
    { title: "Time", kind: "time", text: (r) => formatTime(r.time) },
    { title: "Key", kind: "text", text: (r) => joined(r.key, r.user) },
    { title: "Model", kind: "text", text: (r) => r.model ?? r.route },
    { title: "Status", kind: "words", text: (r) => `${r.status} ${outcomeOf(r)}`, hint: (r) => r.error, tone: (r) => (r.error || r.status >= 400 ? "bad" : "good") },
    { title: "Worker", kind: "text", text: (r) => r.worker },
    { title: "Why", text: (r) => r.reason, hint: (r) => REASONS[r.reason] },
    tokens("Prompt", "prompt_tokens"),
    { title: "Cached", kind: "number", text: (r) => (r.cached_tokens === null ? about(r.predicted_cached_tokens || null) : formatCount(r.cached_tokens)) },
    tokens("Output", "output_tokens"),
    seconds("Queue", (r) => r.queue),
    seconds("Wake", (r) => r.wake),
    seconds("First token", (r) => r.streamed && r.first_token),
    seconds("Total", (r) => r.total),
    { title: "Id", kind: "text long faint", text: (r) => r.id },
  ],
};
const showRecentRows = table("recent", { ...LAYOUT, empty: "There has been no request." });
const showFound = table("history", { ...LAYOUT, empty: "No request matches." });

export function showRecent(requests) {
  // Freeze the table while the user selects text, since under load a row is gone in a second.
  $("recent-held").hidden = !hasSelection($("recent"));
  if ($("recent-held").hidden) showRecentRows(requests);
}

// The history is searched only when the page opens or the user asks, so the results stay put.
poll("history", {
  load() {
    const filters = [...new FormData($("search"))].map(([name, value]) => [name, value.trim()]);
    const id = filters.find(([name, value]) => name === "id" && value);
    setText($("history-note"), "Searching…");
    const query = new URLSearchParams([...(id ? [id] : filters.filter(([, value]) => value)), ["limit", MAX_FOUND]]);
    return call("GET", `requests?${query}`).finally(() => setText($("history-note"), ""));
  },
  show({ requests }) {
    showFound(requests);
    const count = requests.length === MAX_FOUND ? `The first ${MAX_FOUND}` : requests.length;
    setText($("history-note"), `${count} found at ${new Date().toLocaleTimeString()}`);
  },
});

$("search").addEventListener("submit", (event) => {
  event.preventDefault();
  refresh("history");
});
$("search").addEventListener("change", ({ target }) => target.matches("select") && refresh("history"));
for (const list of document.querySelectorAll(".reasons")) {
  list.append(...Object.entries(REASONS).flatMap(([name, meaning]) => [make("dt", name), make("dd", meaning)]));
}
