// The one line above the composer that says what went wrong. It goes when its cause does.

import { $ } from "./dom.js";

let cause = null;

export function notify(message, about = null) {
  cause = about;
  $("notice").textContent = message;
  $("notice").hidden = !message;
}

export function resolved(about) {
  if (cause === about) notify("");
}
