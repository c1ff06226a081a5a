// Text from engines and clients only ever reaches the page through textContent.

const POLL_MS = 1000;
const WINDOW_SECONDS = 300;
const SOURCES = {
  gpu: "GPU",
  ram: "RAM",
  disk: "Disk",
  s3: "S3",
  external: "Engine's own tier",
  recomputed: "Recomputed",
};
const isUp = (worker) => ["ready", "draining"].includes(worker.state);
// Each function takes a worker, and returns a button's label, its route and whether it is enabled.
const ACTIONS = [
  (w) => (w.state === "asleep" ? ["Wake", "wake_up", true] : ["Sleep", "sleep", w.sleep && isUp(w)]),
  (w) => (w.drained ? ["Resume", "resume", true] : ["Drain", "drain", isUp(w)]),
  (w) => ["Restart", "restart", w.log],
  (w) => ["Log", "log", w.log],
];

const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;

const rows = new Map();
let loggedWorker = null;
let lastRefreshFailed = false;

function formatDuration(seconds) {
  if (!seconds) return "";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  return `${seconds.toFixed(1)} s`;
}

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function showNotice(message) {
  Object.assign($("notice"), { textContent: message, hidden: !message });
}

async function call(method, path) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const signal = method === "GET" ? AbortSignal.timeout(10_000) : undefined;
  const reply = await fetch(path, { method, headers, signal });
  const body = await reply.json();
  if (reply.ok) return body;
  throw Object.assign(new Error(body.error?.message ?? reply.statusText), { status: reply.status });
}

function showTokens(tokens) {
  const total = Object.values(tokens).reduce((sum, count) => sum + count, 0);
  const sources = Object.keys(SOURCES).filter((source) => tokens[source]);
  $("cached").textContent = total ? `${percent(1 - (tokens.recomputed ?? 0) / total)} from cache` : "No prompts yet";
  $("legend").replaceChildren(...sources.map((s) => make("li", `${SOURCES[s]} ${percent(tokens[s] / total)}`, s)));
  $("shares").replaceChildren(
    ...sources.map((source) => {
      const piece = make("span", "", source);
      piece.style.flexGrow = tokens[source];
      return piece;
    }),
  );
}

function showChart(name, { history, time }, fields, format) {
  const peak = Math.max(0, ...history.flatMap((sample) => fields.map((field) => sample[field] ?? 0)));
  const span = Math.min(WINDOW_SECONDS, Math.max(30, time - (history[0]?.time ?? time)));
  const paths = fields.map((field) => {
    const steps = history.map((sample, index) => {
      if (sample[field] === null) return "";
      const joined = index > 0 && history[index - 1][field] !== null;
      const x = 300 * (1 - (time - sample.time) / span);
      return `${joined ? "L" : "M"}${x} ${67 - (64 * sample[field]) / (peak || 1)}h0`;
    });
    const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
    path.setAttribute("d", steps.join(""));
    return path;
  });
  const top = `peak ${format(peak) || 0}`;
  $(`${name}-chart`).replaceChildren(...paths);
  $(`${name}-chart`).setAttribute("aria-label", `The last ${Math.round(span)} seconds, ${top}`);
  $(`${name}-scale`).replaceChildren(make("span", `${Math.round(span)} s ago`), make("span", top), make("span", "now"));
}

// A row is made once and then changed in place, so that it keeps the keyboard's focus.
function rowOf(id) {
  if (!rows.has(id)) {
    const row = $("workers").insertRow();
    row.append(...["", "", "", "number", "", "", "number", ""].map((kind) => make("td", "", kind)));
    row.lastChild.append(...ACTIONS.map(() => make("button")));
    row.lastChild.addEventListener("click", ({ target }) => {
      if (target.value) act(id, target);
    });
    rows.set(id, row);
  }
  return rows.get(id);
}

function showWorkers(workers) {
  for (const worker of workers) {
    const { engine_id: id, cache, engine_load: load } = worker;
    const cells = rowOf(id).cells;
    const texts = [
      id,
      worker.detail ? `${worker.state}: ${worker.detail}` : worker.state,
      worker.gpus ? worker.gpus.join(", ") || "CPU" : "attached",
      load.waiting ? `${worker.load} (${load.waiting} waiting)` : worker.load,
      percent(load.kv_usage),
      cache ? `${cache.tiers.join(", ")}: ${cache.state}` : "GPU only",
      worker.prefill_tokens_per_second ? Math.round(worker.prefill_tokens_per_second).toLocaleString() : "",
    ];
    texts.forEach((text, index) => Object.assign(cells[index], { textContent: text, title: text }));
    cells[0].title = worker.serving_models.join(", ");
    cells[1].className = worker.state;
    cells[5].className = cache?.state === "degraded" ? "bad" : "";
    ACTIONS.forEach((action, index) => {
      const [label, route, applies] = action(worker);
      const fields = { textContent: label, value: route, ariaLabel: `${label} ${id}` };
      Object.assign(cells[7].children[index], fields, { ariaDisabled: String(!applies) });
    });
  }
  for (const [id, row] of rows) {
    if (!workers.some((worker) => worker.engine_id === id)) {
      rows.delete(id);
      row.remove();
    }
  }
}

function tierRow(report, name, tier) {
  const gib = (bytes) => (bytes / 2 ** 30).toFixed(1);
  const sizes = report.hit_rate_by_ram.map((size) => `${size.factor}×: ${percent(size.hit_rate)}`);
  const saved = `${report.estimated ? "about " : ""}${tier.saved_seconds.toFixed(1)} s`;
  const row = make("tr");
  row.append(
    make("td", report.model),
    make("td", SOURCES[name]),
    make("td", tier.used_bytes === null ? "" : `${gib(tier.used_bytes)} of ${gib(tier.capacity_bytes)} GiB`),
    make("td", tier.hits.toLocaleString(), "number"),
    make("td", tier.passed_over.toLocaleString(), "number"),
    make("td", saved, tier.saved_seconds <= -1 ? "number bad" : "number"),
    make("td", name === "ram" ? sizes.join(", ") : ""),
  );
  return row;
}

function showTiers(reports) {
  $("tiers-section").hidden = !reports.length;
  const rowsOf = (report) => Object.entries(report.tiers).map(([name, tier]) => tierRow(report, name, tier));
  $("tiers").replaceChildren(...reports.flatMap(rowsOf));
}

function requestRow(request) {
  const row = make("tr");
  const reported = request.cached_tokens !== null;
  const expected = request.predicted_cached_tokens === null ? "" : `about ${request.predicted_cached_tokens}`;
  const times = [request.queue, request.wake, request.streamed ? request.first_token : null, request.total];
  row.append(
    make("td", new Date(1000 * request.time).toLocaleTimeString()),
    make("td", request.key ?? ""),
    make("td", request.model ?? request.route),
    make("td", `${request.status} ${request.error ?? ""}`, request.error || request.status >= 400 ? "bad" : "good"),
    make("td", request.worker ?? ""),
    make("td", request.reason ?? ""),
    make("td", reported ? `${request.cached_tokens} of ${request.prompt_tokens}` : expected, "number"),
    ...times.map((time) => make("td", formatDuration(time), "number")),
    make("td", request.id, "faint"),
  );
  return row;
}

function show(status) {
  const { workers, recent } = status;
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const latest = status.history.findLast((sample) => sample.ttft_p50 !== null);
  $("summary").textContent = `${ready} of ${workers.length} workers ready, ${status.requests} requests in flight`;
  $("problems").replaceChildren(...status.problems.map((problem) => make("li", problem)));
  $("ttft").textContent = latest ? `${formatDuration(latest.ttft_p50)} / ${formatDuration(latest.ttft_p95)}` : "No streams yet";
  $("queue").textContent = `${status.queued} waiting`;
  showTokens(status.tokens);
  showChart("ttft", status, ["ttft_p50", "ttft_p95"], formatDuration);
  showChart("queue", status, ["queued"], String);
  showWorkers(workers);
  showTiers(status.tiers);
  $("recent").replaceChildren(...recent.map(requestRow));
}

async function showLog() {
  const pane = $("log-lines");
  const following = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 5;
  const text = (await call("GET", `log?id=${encodeURIComponent(loggedWorker)}`)).lines.join("\n");
  if (text !== pane.textContent) pane.textContent = text;
  if (following) pane.scrollTop = pane.scrollHeight;
}

async function act(id, button) {
  if (button.ariaDisabled === "true") return;
  if (button.value === "restart" && !confirm(`Restart ${id}? Its running requests will finish first.`)) return;
  showNotice("");
  try {
    if (button.value === "log") {
      loggedWorker = id;
      $("log-title").textContent = id;
      $("log-lines").textContent = "";
      $("log").showModal();
    } else {
      await call("POST", `${button.value}?id=${encodeURIComponent(id)}`);
    }
    await refresh();
  } catch (error) {
    showNotice(error.message);
  }
}

function setSignedIn(signedIn) {
  document.querySelector("main").hidden = $("pause").hidden = !signedIn;
  $("sign-in").hidden = signedIn;
  $("sign-out").hidden = !sessionStorage.getItem("key");
  if (!signedIn) {
    $("summary").textContent = "";
    $("log").close();
    $("key").focus();
  }
}

async function refresh() {
  try {
    show(await call("GET", "status"));
    setSignedIn(true);
    if ($("log").open) await showLog();
    if (lastRefreshFailed) showNotice("");
    lastRefreshFailed = false;
  } catch (error) {
    lastRefreshFailed = true;
    if ([401, 403].includes(error.status)) {
      showNotice(sessionStorage.getItem("key") ? error.message : "");
      sessionStorage.removeItem("key");
      setSignedIn(false);
    } else {
      showNotice(`These figures are stale. The gateway does not answer: ${error.message}`);
    }
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = theme;
  $("theme").textContent = `Theme: ${theme}`;
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (!/^[ -~]+$/.test(key)) return showNotice("A key has only ASCII characters.");
  sessionStorage.setItem("key", key);
  refresh();
});
$("sign-out").addEventListener("click", () => {
  sessionStorage.removeItem("key");
  setSignedIn(false);
});
$("pause").addEventListener("click", ({ target }) => (target.ariaPressed = String(target.ariaPressed !== "true")));
$("theme").addEventListener("click", () => setTheme({ auto: "dark", dark: "light" }[localStorage.theme] ?? "auto"));
$("close-log").addEventListener("click", () => $("log").close());

setTheme(localStorage.theme ?? "auto");
for (;;) {
  if ($("sign-in").hidden && $("pause").ariaPressed !== "true" && !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
