// What the browser keeps. Servers behind one proxy share an origin, so a name holds the path too.

import { ROOT } from "./api.js";

const item = (name) => `vlserve ${ROOT.pathname} ${name}`;

// A browser that blocks storage throws on any use of it.
export function load(storage, name) {
  try {
    return JSON.parse(window[storage].getItem(item(name)));
  } catch {
    return null;
  }
}

export function save(storage, name, value) {
  try {
    window[storage].setItem(item(name), JSON.stringify(value));
  } catch {}
}
