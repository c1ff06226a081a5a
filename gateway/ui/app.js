// Signs in, keeps the page's parts up to date, and says so when they are not.

import { call, hasKey, setKey, wasCancelled } from "./api.js";
import { refreshBatches } from "./batches.js";
import { clearChat, refreshModels } from "./chat.js";
import { $, make, setText, showNotice } from "./dom.js";
import { showOverview } from "./overview.js";
import { showRequests } from "./requests.js";
import { refreshUsage } from "./usage.js";
import { refreshLog, showWorkers } from "./workers.js";

const POLL_MS = 1000;
// Figures are marked as stale if a poll has had no answer for this long.
const SLOW_POLL_MS = 3000;
// These parts are fetched apart from /status, so that a slow disk does not hold up the rest.
const SIDE_PARTS = [
  { refresh: refreshLog, everyMs: POLL_MS, note: "log-problem" },
  { refresh: refreshBatches, everyMs: 2000, note: "batches-problem" },
  { refresh: refreshModels, everyMs: 5000, note: "chat-problem" },
  { refresh: refreshUsage, everyMs: 10_000, note: "usage-problem" },
];

const main = document.querySelector("main");
const isPaused = () => $("pause").ariaPressed === "true";
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function show(status) {
  const { workers, problems } = status;
  const ready = workers.filter((worker) => worker.label === "ready").length;
  setText($("summary"), `${ready} of ${workers.length} workers ready, ${status.requests} in flight`);
  setText($("problem-count"), problems.length === 1 ? "1 problem" : `${problems.length} problems`);
  $("problem-count").hidden = !problems.length;
  if (problems.join("") !== $("problems").textContent) {
    $("problems").replaceChildren(...problems.map((problem) => make("li", problem)));
  }
  showOverview(status);
  showWorkers(workers);
  showRequests(status.recent);
}

function showTrouble(message) {
  const isStale = Boolean(message) && !main.hidden;
  document.body.classList.toggle("stale", isStale);
  showNotice("trouble", isStale ? `These figures are stale. ${message}` : message);
}

function setSignedIn(isSignedIn) {
  const wasHidden = main.hidden;
  main.hidden = $("pause").hidden = !isSignedIn;
  $("sign-in").hidden = isSignedIn;
  $("sign-out").hidden = !(isSignedIn && hasKey());
  if (isSignedIn && wasHidden) SIDE_PARTS.forEach(refreshPart);
}

function signOut(message = "") {
  setKey(null);
  setSignedIn(false);
  setPaused(false);
  clearChat();
  showTrouble(message);
  showNotice("failure", "");
  setText($("summary"), "");
  $("problem-count").hidden = true;
  $("log").close();
  $("key").focus();
}

async function refresh() {
  const slow = setTimeout(() => showTrouble("The gateway is slow to answer."), SLOW_POLL_MS);
  try {
    if (main.hidden && !hasKey() && (await call("GET", "ui/auth.json")).needs_key) return signOut();
    const status = await call("GET", "status");
    if (!isPaused()) show(status);
    setSignedIn(true);
    showTrouble("");
  } catch (error) {
    if (error.isRefusedKey) signOut(error.message);
    else if (!wasCancelled(error)) showTrouble(error.message);
  } finally {
    clearTimeout(slow);
  }
}

async function refreshPart(part) {
  try {
    await part.refresh();
    setText($(part.note), "");
  } catch (error) {
    // If the whole gateway is down, one notice says so.
    const isOwnFault = !wasCancelled(error) && !document.body.classList.contains("stale");
    setText($(part.note), isOwnFault ? error.message : "");
  }
}

async function keepRefreshing(part) {
  for (;;) {
    await sleep(part.everyMs);
    if (!main.hidden && !isPaused() && !document.hidden) await refreshPart(part);
  }
}

function setPaused(paused) {
  $("pause").ariaPressed = String(paused);
  setText($("pause"), paused ? "Paused" : "Pause");
  showNotice("paused", paused ? `Paused at ${new Date().toLocaleTimeString()}. These figures do not change.` : "");
}

function setTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = theme;
  setText($("theme"), `Theme: ${theme}`);
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (!/^[ -~]+$/.test(key)) return showTrouble("A key has only ASCII characters.");
  setKey(key);
  refresh();
});
$("sign-out").addEventListener("click", () => signOut());
$("pause").addEventListener("click", () => setPaused(!isPaused()));
$("unpause").addEventListener("click", () => setPaused(false));
$("dismiss").addEventListener("click", () => showNotice("failure", ""));
$("theme").addEventListener("click", () => setTheme({ auto: "dark", dark: "light" }[localStorage.theme] ?? "auto"));

setTheme(localStorage.theme ?? "auto");
SIDE_PARTS.forEach(keepRefreshing);
for (;;) {
  const isWaitingForKey = !$("sign-in").hidden && !hasKey();
  if (!isWaitingForKey && !isPaused() && !document.hidden) await refresh();
  await sleep(POLL_MS);
}
