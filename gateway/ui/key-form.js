// Fills and reads the form that edits an API key. Each input is named after its field in the API.

import { $ } from "./dom.js";

const controlsOf = (id) => [...$(id).elements].filter((control) => control.name);

let before = {};

function valueOf({ type, name, value, checked }) {
  if (type === "checkbox") return checked;
  if (name === "models") return value.split(",").map((model) => model.trim()).filter(Boolean);
  return value.trim() ? (type === "number" ? Number(value) : value.trim()) : null;
}

function fill(id, fields) {
  for (const control of controlsOf(id)) {
    const value = fields[control.name];
    if (control.type === "checkbox") control.checked = Boolean(value);
    else control.value = Array.isArray(value) ? value.join(", ") : (value ?? "");
  }
}

function read() {
  const fieldsOf = (id) => Object.fromEntries(controlsOf(id).map((control) => [control.name, valueOf(control)]));
  return { ...fieldsOf("key-fields"), per_user: $("per-user").checked ? fieldsOf("person-fields") : null };
}

function showPersonFields() {
  $("person-fields").hidden = $("person-fields").disabled = !$("per-user").checked;
}

// `key` is null for a new key.
export function fillKeyForm(key) {
  fill("key-fields", key ?? { role: "inference", priority: "normal" });
  fill("person-fields", key?.per_user ?? {});
  $("key-name").readOnly = Boolean(key);
  $("per-user").checked = Boolean(key?.per_user);
  showPersonFields();
  before = read();
}

// Returns only the changed fields, since any field that is sent overrides the config file for good.
export function keyFormChanges() {
  return Object.fromEntries(Object.entries(read()).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name])));
}

$("per-user").addEventListener("change", showPersonFields);
