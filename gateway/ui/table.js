// Tables whose rows are changed in place, and the buttons in them.

import { wasCancelled } from "./api.js";
import { $, make, setText, showNotice, sleep } from "./dom.js";

// A button that was pressed keeps its label and is disabled for at least this long, so that a
// second press of Drain does not land on Resume.
const SETTLE_MS = 1000;

// The button whose error is on screen, and its row's state then. A new state clears the error.
let failed = null;

// Returns a function that makes the rows match a list of items. A row that stays keeps the
// keyboard's focus and the selection.
//
// A column has a `title`, and either `text(item)` or `fill(cell, item)`. `kind` is its cells' CSS
// class, and `tone(item)` may return a second class, for colour.
export function table(id, { idOf, columns, empty = "" }) {
  const body = $(id);
  const head = body.matches("tbody") ? body.parentElement.createTHead().insertRow() : make("tr");
  head.append(...columns.map((column) => make("th", "", column.kind)));
  return (items) => {
    const titles = columns.map(({ title }) => (title.call ? title() : title));
    titles.forEach((title, index) => setText(head.cells[index], title));
    body.dataset.empty = empty;
    const rows = rowsFor(body, items.map(idOf), columns.length);
    items.forEach((item, place) =>
      columns.forEach((column, index) => {
        const cell = rows[place].cells[index];
        cell.dataset.title = titles[index];
        cell.className = [column.kind, column.tone?.(item)].filter(Boolean).join(" ");
        if (column.hint) cell.title = column.hint(item) ?? "";
        if (column.fill) column.fill(cell, item);
        else setText(cell, column.text(item));
      }),
    );
  };
}

function rowsFor(body, ids, width) {
  const wanted = new Set(ids);
  const rows = new Map();
  for (const row of [...body.rows]) {
    if (wanted.has(row.dataset.id) && !rows.has(row.dataset.id)) rows.set(row.dataset.id, row);
    else row.remove();
  }
  return ids.map((id, index) => {
    let row = rows.get(id);
    if (!rows.delete(id)) {
      row = make("tr");
      row.dataset.id = id;
      row.append(...Array.from({ length: width }, () => make("td")));
    }
    if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    return row;
  });
}

// Returns a column with a button for each action. An action maps the row's item to an object with a
// `label`, an optional `hint` and `isOff`, and either `open()` or `send()`. `send` calls the
// gateway, once the user has confirmed the `question` if there is one.
export function buttons(nameOf, stateOf, actions) {
  function fill(cell, item) {
    if (!cell.firstChild) cell.append(...actions.map(() => make("button")));
    if (cell.contains(failed?.button) && failed.state !== stateOf(item)) showFailure("");
    actions.forEach((actionFor, index) => {
      const [button, action] = [cell.children[index], actionFor(item)];
      button.onclick = () => press(button, action, stateOf(item));
      button.redraw = () => {
        setText(button, action.label);
        button.title = action.hint ?? "";
        button.ariaLabel = `${action.label} ${nameOf(item)}`;
        button.ariaDisabled = String(Boolean(action.isOff));
      };
      if (button.ariaBusy !== "true") button.redraw();
    });
  }
  return { title: "Actions", kind: "actions", fill };
}

async function press(button, action, state) {
  if (button.ariaDisabled === "true" || (action.question && !confirm(action.question))) return;
  showFailure("");
  if (action.open) return action.open();
  button.ariaBusy = button.ariaDisabled = "true";
  const settled = sleep(SETTLE_MS);
  try {
    await action.send();
  } catch (error) {
    if (!wasCancelled(error)) showFailure(`${button.ariaLabel} failed. ${error.message}`, { button, state });
  }
  await settled;
  button.ariaBusy = "false";
  button.redraw();
}

export function showFailure(message, cause = null) {
  failed = cause;
  showNotice("failure", message);
}

$("dismiss").addEventListener("click", () => showFailure(""));
