// The table of workers, their buttons, and the dialog with a worker's log.

import { call } from "./api.js";
import { $, counted, formatTime, hasSelection, isAtEnd, joined, percent, setText } from "./dom.js";
import { poll, refresh } from "./poll.js";
import { buttons, table } from "./table.js";

const WAKE_LABELS = { asleep: "Wake", parked: "Wake", stopped: "Start" };
// Prefill speeds are estimates, so they are rounded, as in 12.3K, which always fits the column.
const ROUGHLY = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const DOINGS = { sleep: "Sleep", park: "Park", wake_up: "Wake", restart: "Restart", drain: "Drain", resume: "Resume" };

const isUp = (worker) => ["ready", "draining"].includes(worker.state);
const isSilent = (worker) => worker.label === "not answering";
const isUnwell = (worker) => worker.state === "failed" || isSilent(worker) || Boolean(worker.outlier);

// The action, such as "sleep", that is in flight for each worker. Its row shows it as requested.
const sending = new Map();
let latest = [];
let loggedId = null;

function control(worker, label, route, applies, more = {}) {
  const id = worker.engine_id;
  async function send() {
    sending.set(id, route);
    showRows(latest);
    try {
      await call("POST", `${route}?${new URLSearchParams({ id, wait: false })}`);
      await refresh("status");
    } finally {
      sending.delete(id);
      showRows(latest);
    }
  }
  return { label, isOff: !applies, send, ...more };
}

function restartQuestion(worker) {
  const isAtOnce = isSilent(worker) || worker.state === "starting";
  return `Restart ${worker.engine_id}? ${isAtOnce ? "Its process is ended at once." : "Its running requests will finish first."}`;
}

const ACTIONS = [
  (w) => (WAKE_LABELS[w.state] ? control(w, WAKE_LABELS[w.state], "wake_up", true) : control(w, "Sleep", "sleep", w.sleep && isUp(w))),
  (w) => {
    const hint = w.parking.obstacle && `It can't be parked, because ${w.parking.obstacle}.`;
    return control(w, "Park", "park", w.parking.possible && (isUp(w) || w.state === "asleep"), { hint });
  },
  (w) => (w.drained ? control(w, "Resume", "resume", true) : control(w, "Drain", "drain", isUp(w))),
  (w) => control(w, "Restart", "restart", w.log && w.state !== "stopped", { question: restartQuestion(w) }),
  (w) => ({ label: "Log", isOff: !w.log, open: () => openLog(w) }),
];

const showRows = table("workers", {
  idOf: (worker) => worker.engine_id,
  columns: [
    { title: "Worker", kind: "name", text: (w) => w.engine_id, hint: (w) => w.serving_models.join(", ") },
    { title: "State", kind: "state", text: (w) => w.label, tone: (w) => (isUnwell(w) ? "bad" : w.state) },
    { title: "GPU", kind: "gpus", text: (w) => joined(w.host, w.gpus && (w.gpus.join(", ") || "CPU"), w.url && "attached") },
    { title: "Requests", kind: "load", text: ({ load, engine_load: { waiting } }) => (waiting ? `${load} (${waiting} waiting)` : load) },
    { title: "KV in use", kind: "kv", text: (w) => percent(w.engine_load.kv_usage) },
    {
      title: "Tiers",
      kind: "tiers",
      text: ({ cache }) => (cache ? `${cache.tiers.join(", ")}: ${cache.state}` : "GPU only"),
      tone: (w) => w.cache?.state === "degraded" && "bad",
    },
    { title: "Prefill", kind: "prefill", text: ({ prefill_tokens_per_second: speed }) => (speed ? `${ROUGHLY.format(speed)} tok/s` : "") },
    buttons((w) => w.engine_id, (w) => w.label, ACTIONS),
    { title: "Note", kind: "note", text: noteOf, hint: noteOf, tone: (w) => (w.state === "failed" || w.action?.problem) && "bad" },
  ],
});

export function showWorkers(workers) {
  showRows((latest = workers));
  const logged = workers.find((worker) => worker.engine_id === loggedId);
  setText($("log-note"), logged && noteOf(logged));
}

function noteOf({ engine_id: id, action, detail, last_failure: failure, restarts }) {
  const route = sending.get(id) ?? action?.route;
  return joined(
    route && (action?.problem && !sending.has(id) ? `${DOINGS[route]} failed. ${action.problem}` : `${DOINGS[route]} requested`),
    detail !== failure?.cause && detail,
    restarts && counted(restarts, "restart"),
    failure && `failed at ${formatTime(failure.time)}: ${failure.cause}`,
  );
}

function openLog(worker) {
  loggedId = worker.engine_id;
  setText($("log-title"), loggedId);
  setText($("log-note"), noteOf(worker));
  setText($("log-lines"), "");
  $("log-part").showModal();
  refresh("log");
}

poll("log", {
  everyMs: 1000,
  load: () => call("GET", `log?${new URLSearchParams({ id: loggedId, lines: 1000 })}`),
  show({ lines }) {
    // Freeze the log while the user has scrolled up or selected text, or new lines would shift it.
    const pane = $("log-lines");
    const isHeld = hasSelection(pane) || !isAtEnd(pane);
    $("log-held").hidden = !isHeld;
    if (isHeld) return;
    setText(pane, lines.join("\n"));
    pane.scrollTop = pane.scrollHeight;
  },
});
