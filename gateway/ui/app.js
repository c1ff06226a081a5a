// Signs in, chooses the page, and says so when the figures are stale.

import { call, currentKey, session, setKey } from "./api.js";
import "./batches.js";
import "./chat.js";
import { $, counted, make, setText, showNotice } from "./dom.js";
import { showHosts } from "./hosts.js";
import "./keys.js";
import { showOverview } from "./overview.js";
import { showOwnKey } from "./own.js";
import { poll, refresh, refreshWanted, setPaused } from "./poll.js";
import { showRecent } from "./requests.js";
import { showFailure } from "./table.js";
import "./usage.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
// Figures are marked as stale if a poll has had no answer for this long.
const SLOW_POLL_MS = 3000;

const main = document.querySelector("main");
const all = (selector) => [...document.querySelectorAll(selector)];

async function load() {
  const slow = setTimeout(() => showTrouble("The gateway is slow to answer."), SLOW_POLL_MS);
  try {
    if (main.hidden && !currentKey() && (await call("GET", "ui/auth.json")).needs_key) return null;
    const key = session.isAdmin ? session.key : await call("GET", "v1/me");
    return { key, status: key.role === "admin" ? await call("GET", "status") : null };
  } finally {
    clearTimeout(slow);
  }
}

function show(reply) {
  if (!reply) return signOut();
  const isNew = reply.key.role !== session.key?.role;
  session.key = reply.key;
  if (reply.status) showStatus(reply.status);
  else showOwnKey(reply.key);
  if (isNew) showPage();
}

function showStatus(status) {
  const { workers, problems } = status;
  const ready = workers.filter((worker) => worker.label === "ready").length;
  setText($("summary"), `${ready} of ${workers.length} workers ready, ${status.requests} in flight`);
  setText($("problem-count"), counted(problems.length, "problem"));
  $("problem-count").hidden = !problems.length;
  if (problems.join("") !== $("problems").textContent) {
    $("problems").replaceChildren(...problems.map((problem) => make("li", problem)));
  }
  showOverview(status);
  showWorkers(workers);
  showHosts(status);
  showRecent(status.recent);
}

function showPage() {
  const links = all("nav a");
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  const page = session.isAdmin ? current.hash.slice(1) : "own";
  links.forEach((link) => (link.ariaCurrent = link === current ? "page" : null));
  all("[data-pages]").forEach((part) => (part.hidden = !part.dataset.pages.split(" ").includes(page)));
  main.hidden = $("pause").hidden = !session.key;
  $("pages").hidden = !session.isAdmin;
  $("sign-in").hidden = !main.hidden;
  $("sign-out").hidden = main.hidden || !currentKey();
  if (location.hash === "#problems") $("problems").scrollIntoView();
  if (session.key) refreshWanted();
}

function showTrouble(message) {
  const isStale = Boolean(message) && !main.hidden;
  document.body.classList.toggle("stale", isStale);
  showNotice("trouble", isStale ? `These figures are stale. ${message}` : message);
}

function showRefusal(message) {
  setText($("refusal"), message);
  $("refusal").hidden = !message;
}

function signOut(message = "") {
  setKey(null);
  showPage();
  setPaused(false);
  showTrouble("");
  showFailure("");
  showRefusal(message);
  // Clear the page, because the next person to sign in must not see this one's data.
  all("dialog").forEach((dialog) => dialog.close());
  all("form").forEach((form) => form.reset());
  all("tbody, tfoot, pre, #summary, #problems").forEach((part) => part.replaceChildren());
  $("problem-count").hidden = true;
  $("key").focus();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = localStorage.theme = theme;
  setText($("theme"), `Theme: ${theme}`);
}

$("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  $("key").value = "";
  if (!/^[ -~]+$/.test(key)) return showRefusal("A key has only ASCII characters.");
  showRefusal("");
  setKey(key);
  setText($("open"), "Opening…");
  await refresh("status");
  setText($("open"), "Open");
});
$("sign-out").addEventListener("click", () => signOut());
$("theme").addEventListener("click", () => setTheme({ auto: "dark", dark: "light" }[localStorage.theme] ?? "auto"));
all("dialog .close").forEach((button) => button.addEventListener("click", () => button.closest("dialog").close()));
addEventListener("hashchange", showPage);

setTheme(localStorage.theme ?? "auto");
poll("status", {
  everyMs: POLL_MS,
  isWanted: () => $("sign-in").hidden || Boolean(currentKey()),
  load,
  show,
  showProblem: showTrouble,
  fail: (error) => (error.isRefusedKey ? signOut(error.message) : showTrouble(error.message)),
});
refresh("status");
