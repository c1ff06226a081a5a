// Keeps the parts of the page up to date. Each part polls by itself, so that one slow route does
// not hold up the others.

import { wasCancelled } from "./api.js";
import { $, setText, showNotice, sleep } from "./dom.js";

const parts = new Map();
const isPaused = () => $("pause").ariaPressed === "true";

// Calls `load` and then `show` every `everyMs`. By default a part is polled only while the element
// NAME-part is visible, and its errors are shown in the element NAME-problem.
export async function poll(name, options) {
  const part = {
    isWanted: () => $(`${name}-part`).checkVisibility(),
    showProblem: (message) => setText($(`${name}-problem`), message),
    // If the whole gateway is down, a page-wide notice says so, and the part shows no error.
    fail: (error) => part.showProblem(document.body.classList.contains("stale") ? "" : error.message),
    asked: 0,
    shown: 0,
    ...options,
  };
  parts.set(name, part);
  while (part.everyMs) {
    await sleep(part.everyMs);
    if (part.isWanted() && !isPaused() && !document.hidden) await update(part);
  }
}

// Reloads a part now, as after a button press. Replies to earlier polls are then dropped as stale.
export function refresh(name) {
  const part = parts.get(name);
  part.shown = part.asked;
  setPaused(false);
  return update(part);
}

export function refreshWanted() {
  for (const [name, part] of parts) if (part.isWanted()) refresh(name);
}

async function update(part) {
  const number = ++part.asked;
  try {
    const reply = await part.load();
    if (number <= part.shown || isPaused()) return;
    part.shown = number;
    part.showProblem(reply?.problem);
    part.show(reply);
  } catch (error) {
    if (number > part.shown && !wasCancelled(error)) part.fail(error);
  }
}

export function setPaused(paused) {
  $("pause").ariaPressed = String(paused);
  setText($("pause"), paused ? "Paused" : "Pause");
  showNotice("paused", paused ? `Paused at ${new Date().toLocaleTimeString()}. These figures do not change.` : "");
}

$("pause").addEventListener("click", () => (isPaused() ? refreshWanted() : setPaused(true)));
$("unpause").addEventListener("click", refreshWanted);
