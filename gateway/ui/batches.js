// The table of the Batches API's jobs: all of them for an admin, and else the key's own.

import { call, session } from "./api.js";
import { formatCount, formatTime, make, setText } from "./dom.js";
import { poll, refresh } from "./poll.js";
import { buttons, table } from "./table.js";

const TONES = { completed: "good", failed: "bad", expired: "bad", cancelled: "faint" };

const isOpen = (batch) => ["validating", "in_progress"].includes(batch.status);
const problemOf = (batch) => batch.obstacle ?? batch.errors?.data[0].message;

// Each batch's row number. The gateway lists running batches first, but a row must not jump when
// its batch ends.
let places = new Map();

function inPlace(batches) {
  const placeOf = (batch) => places.get(batch.id) ?? -1;
  const sorted = batches.toSorted((one, other) => placeOf(one) - placeOf(other) || other.created_at - one.created_at);
  places = new Map(sorted.map((batch, place) => [batch.id, place]));
  return sorted;
}

// Returns the word for a batch's state, and its colour.
function stateOf(batch) {
  const { completed, failed } = batch.request_counts;
  if (batch.status === "completed" && failed) return completed ? ["partly failed", "busy"] : ["all failed", "bad"];
  if (isOpen(batch) && problemOf(batch)) return ["waiting", "busy"];
  return [batch.status.replace("_", " "), TONES[batch.status] ?? "busy"];
}

function progressOf({ request_counts: { total, completed, failed } }) {
  const done = `${formatCount(completed + failed)} of ${formatCount(total)}`;
  return failed ? `${done}, ${formatCount(failed)} failed` : done;
}

function fillProgress(cell, batch) {
  const { total, completed, failed } = batch.request_counts;
  if (!cell.firstChild) cell.append(make("progress"), make("span"));
  Object.assign(cell.firstChild, { max: total || 1, value: completed + failed, ariaLabel: "Progress" });
  setText(cell.lastChild, progressOf(batch));
}

function cancelling(batch) {
  const which = `${batch.id} of ${batch.key}, made at ${formatTime(batch.created_at)}`;
  return {
    label: "Cancel",
    isOff: !isOpen(batch),
    question: `Cancel ${which}? It has done ${progressOf(batch)}, and keeps those results.`,
    async send() {
      await call("POST", `v1/batches/${encodeURIComponent(batch.id)}/cancel`);
      await refresh("batches");
    },
  };
}

const showRows = table("batches", {
  idOf: (batch) => batch.id,
  empty: "There are no batches.",
  columns: [
    buttons((batch) => batch.id, (batch) => batch.status, [cancelling]),
    { title: "Status", kind: "batch-status", text: (batch) => stateOf(batch)[0], tone: (batch) => stateOf(batch)[1] },
    { title: "Key", kind: "text", text: (batch) => batch.key },
    { title: "Requests", kind: "meter", fill: fillProgress },
    { title: "Made", kind: "time", text: (batch) => formatTime(batch.created_at) },
    { title: "Id", kind: "text long faint", text: (batch) => batch.id },
    { title: "Problem", kind: "text long bad", text: problemOf },
  ],
});

poll("batches", {
  everyMs: 2000,
  async load() {
    if (session.isAdmin) return call("GET", "batches");
    const { data } = await call("GET", "v1/batches?limit=100");
    return data.map((batch) => ({ ...batch, key: session.key.name }));
  },
  show: (batches) => showRows(inPlace(batches)),
});
