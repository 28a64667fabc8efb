// The API key, which the playground and /docs share for as long as the tab lasts.

import { load, save } from "./storage.js";

export const loadKey = () => load("sessionStorage", "api-key") ?? "";

export const saveKey = (key) => save("sessionStorage", "api-key", key);

export const keyNotice = (key) =>
  key ? "The server refuses this API key." : "This server needs an API key.";
