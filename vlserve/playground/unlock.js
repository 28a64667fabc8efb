// The script of /docs on a server with a key: it asks for the key, and fetches the page with it.

import { call, setKey } from "./api.js";
import { $ } from "./dom.js";
import { keyNotice, loadKey, saveKey } from "./key.js";

async function unlock(key) {
  setKey(key);
  try {
    const page = new DOMParser().parseFromString(await (await call(location.href)).text(), "text/html");
    saveKey(key);
    document.querySelector("main").replaceWith(page.querySelector("main"));
    $("openapi").onclick = download;
  } catch (error) {
    $("notice").textContent = error.status === 401 ? keyNotice(key) : error.message;
    $("key").focus();
  }
}

// A link cannot carry the key.
async function download(event) {
  event.preventDefault();
  const href = URL.createObjectURL(await (await call("openapi.json")).blob());
  Object.assign(document.createElement("a"), { href, download: "openapi.json" }).click();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  unlock($("key").value);
};
if (loadKey()) unlock(loadKey());
