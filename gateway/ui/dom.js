// Helpers for the page. Text from engines and clients only ever reaches it through textContent.

export const $ = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const formatCount = (count) => count?.toLocaleString() ?? "";

export function formatDuration(seconds) {
  if (!seconds) return "";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  return `${seconds.toFixed(1)} s`;
}

export function formatTime(unixSeconds) {
  const moment = new Date(1000 * unixSeconds);
  const isToday = moment.toDateString() === new Date().toDateString();
  return isToday ? moment.toLocaleTimeString() : moment.toLocaleString();
}

export function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Writing the same text again would end the user's selection of it.
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Makes the rows match the items. A row that stays is changed in place, so that it keeps the
// keyboard's focus and the selection. `columns` has a class name for each cell of a new row.
export function syncRows(body, items, { idOf, columns, fill }) {
  const ids = new Set(items.map(idOf));
  const rows = new Map();
  for (const row of [...body.rows]) {
    if (ids.has(row.dataset.id) && !rows.has(row.dataset.id)) rows.set(row.dataset.id, row);
    else row.remove();
  }
  items.forEach((item, index) => {
    const id = idOf(item);
    let row = rows.get(id);
    if (!rows.delete(id)) {
      row = make("tr");
      row.dataset.id = id;
      row.append(...columns.map((className) => make("td", "", className)));
    }
    if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    fill([...row.cells], item);
  });
}

export function setTexts(cells, texts) {
  texts.forEach((text, index) => {
    setText(cells[index], text ?? "");
    cells[index].title = text ?? "";
  });
}

// The notices float over the page, so they are always on screen and move nothing.
export function showNotice(name, message) {
  setText($(`${name}-text`), message);
  $(name).hidden = !message;
}
