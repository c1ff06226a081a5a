// DOM helpers. They set text only through textContent, so engines and clients can't inject HTML.

export const $ = (id) => document.getElementById(id);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const formatCount = (count) => count?.toLocaleString() ?? "";
export const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joined = (...facts) => facts.filter(Boolean).join(" · ");

export function formatDuration(seconds) {
  if (!seconds) return "";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  return `${seconds.toFixed(1)} s`;
}

export function formatTime(unixSeconds) {
  if (!unixSeconds) return "";
  const moment = new Date(1000 * unixSeconds);
  const isToday = moment.toDateString() === new Date().toDateString();
  return isToday ? moment.toLocaleTimeString() : moment.toLocaleString();
}

export function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Writing the same text again would end the user's selection of it.
export function setText(element, text) {
  if (element.textContent !== String(text ?? "")) element.textContent = text;
}

// Rewriting the options would close an open dropdown, so do it only if they have changed.
export function setOptions(select, values) {
  if (values.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...values.map((value) => new Option(value, value, false, value === chosen)));
}

export const hasSelection = (element) => !getSelection().isCollapsed && element.contains(getSelection().anchorNode);
export const isAtEnd = (pane) => pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 5;

// navigator.clipboard is missing on a page that is served over plain HTTP, as many gateways are.
export function copy(text, button) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const label = (button.dataset.label ??= button.textContent);
  document.addEventListener("copy", fill);
  setText(button, document.execCommand("copy") ? "Copied" : "Can't copy");
  document.removeEventListener("copy", fill);
  setTimeout(() => setText(button, label), 2000);
}

// Shows a notice, or hides it if the message is empty. Notices float, so they never shift the page.
export function showNotice(name, message) {
  setText($(`${name}-text`), message);
  $(name).hidden = !message;
}
