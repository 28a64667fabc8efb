// The settings panel, whose fields outlast a reload.

import { $ } from "./dom.js";
import { load, save } from "./storage.js";

const KEPT = ["system", "temperature", "max-tokens", "detail", "show-grid"].map($);
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export function showPanel(open) {
  $("show-panel").ariaExpanded = String(open);
}

// Whether every field holds what a request can take. If not, the reader is shown which does not.
export function checkSettings() {
  if ($("settings").checkValidity()) return true;
  showPanel(true);
  return $("settings").reportValidity();
}

export function request(model, messages) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const body = { model, messages: [...system, ...messages] };
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  if ($("max-tokens").value) body.max_tokens = $("max-tokens").valueAsNumber;
  return body;
}

for (const field of KEPT) {
  field[property(field)] = load("localStorage", field.id) ?? field[property(field)];
  field.addEventListener("input", () => {
    if (field.validity.valid) save("localStorage", field.id, field[property(field)]);
  });
}
$("settings").onsubmit = (event) => event.preventDefault();
$("show-panel").onclick = () => showPanel($("show-panel").ariaExpanded !== "true");
