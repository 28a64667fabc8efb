// The server's health, model and load.

import { call, ROOT } from "./api.js";
import { $, number } from "./dom.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 5000;
const LABELS = {
  ok: "Ready",
  starting: "Starting",
  recovering: "Recovering",
  draining: "Draining",
  failed: "Failed",
  offline: "Offline",
  locked: "Needs a key",
};

export const server = { model: "", usable: false, keyRefused: false };
let generated = null;

// Calls onReady whenever the server becomes usable, and onLocked when it refuses the key.
// Returns a function that looks again at once, as after a change of key.
export function watch({ onReady, onLocked }) {
  let keyChanges = 0;
  async function refresh() {
    const status = await health();
    if (status !== "ok") server.usable = false;
    else if (!server.usable && !server.keyRefused) await connect();
    showStatus(status === "ok" && server.keyRefused ? "locked" : status);
    showLoad(server.usable ? await get("metrics").then((r) => r.text(), lost) : "");
  }
  async function connect() {
    const changesBefore = keyChanges; // the answer to an earlier key says nothing of this one
    try {
      await showModel();
      if (keyChanges !== changesBefore) return;
      server.usable = true;
      onReady();
    } catch (error) {
      if (keyChanges !== changesBefore) return;
      server.keyRefused = error.status === 401;
      if (server.keyRefused) onLocked();
    }
  }
  function lost(error) {
    if (error.status === 401) server.usable = false;
    return "";
  }
  async function poll() {
    if (!document.hidden) await refresh().catch(() => showLoad(""));
    setTimeout(poll, POLL_MS);
  }
  poll();
  return () => {
    keyChanges++;
    server.keyRefused = server.usable = false;
    return refresh();
  };
}

const get = (path) => call(path, null, AbortSignal.timeout(TIMEOUT_MS));

async function health() {
  // A 503 from /health has a body too, so this does not go through `call`.
  const reply = await fetch(new URL("health", ROOT), { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => response.json())
    .catch(() => ({}));
  $("restarts").textContent = reply.restarts ?? "–";
  return reply.status ?? "offline";
}

function showStatus(status) {
  if ($("health").dataset.status === status) return;
  $("health").dataset.status = status;
  $("health").textContent = LABELS[status] ?? status;
}

async function showModel() {
  server.model = (await (await get("v1/models")).json()).data[0].id;
  $("model").textContent = $("model").title = server.model;
  $("show-code").disabled = false;
}

function showLoad(metrics) {
  // One value for each replica.
  const values = (name) =>
    [...metrics.matchAll(new RegExp(`^vllm:${name}(?:\\{.*\\})? (\\S+)$`, "gm"))].map((m) => +m[1]);
  const sum = (name) => values(name).reduce((total, value) => total + value, 0);
  // A gateway does not know all of these.
  const show = (id, name, text = number(sum(name))) =>
    ($(id).textContent = values(name).length ? text : "–");

  const now = { tokens: sum("generation_tokens_total"), at: performance.now() / 1000 };
  const speed = generated ? (now.tokens - generated.tokens) / (now.at - generated.at) : 0;
  generated = metrics ? now : null;
  const cache = sum("kv_cache_usage_perc") / (values("kv_cache_usage_perc").length || 1);

  show("running", "num_requests_running");
  show("waiting", "num_requests_waiting");
  show("speed", "generation_tokens_total", number(Math.max(0, speed)));
  show("cache-text", "kv_cache_usage_perc", `${number(100 * cache)}%`);
  $("cache").value = cache;
}
