// The conversation and the composer.

import { Answer } from "./answer.js";
import { setKey } from "./api.js";
import { showCode } from "./code.js";
import { $, element } from "./dom.js";
import { keyNotice, loadKey, saveKey } from "./key.js";
import { notify, resolved } from "./notice.js";
import { blame, Picture } from "./picture.js";
import { checkSettings, request, showPanel } from "./settings.js";
import { server, watch } from "./status.js";

const DOUBLE_CLICK_MS = 500;
// No answer came, or a proxy's in its place.
const UNAVAILABLE = [0, 502, 503, 504];
const NEAR_END_PX = 80;

let history = [];
let pictures = [];
let running = null; // the AbortController of the answer that is streaming

function askForKey() {
  notify(keyNotice($("key").value), server);
  showPanel(true);
  $("key").focus();
}

function follow(change) {
  const view = $("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function showPictures() {
  $("attachments").replaceChildren(...pictures.map((picture) => picture.node));
}

function measurePictures() {
  for (const picture of pictures) picture.measure(server.model, $("detail").value);
}

async function addPictures(files) {
  for (const file of files) {
    try {
      const picture = await Picture.read(file, () => {
        pictures = pictures.filter((other) => other !== picture);
        resolved(picture);
        showPictures();
        $("prompt").focus();
      });
      pictures.push(picture);
      showPictures();
      picture.measure(server.model, $("detail").value);
    } catch {
      notify(`${file.name} cannot be read.`);
    }
  }
  $("prompt").focus();
}

function draft() {
  const text = $("prompt").value;
  if (!pictures.length) return text.trim() ? { role: "user", content: text } : null;
  const content = pictures.map((picture) => picture.part);
  if (text.trim()) content.push({ type: "text", text });
  return { role: "user", content };
}

function setRunning(controller) {
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
  if (hadFocus) $("prompt").focus();
  // Stop appears under the pointer, where the second half of a double click would land on it.
  $("stop").disabled = true;
  setTimeout(() => running === controller && ($("stop").disabled = false), DOUBLE_CLICK_MS);
}

function question(text, shown) {
  const words = element("p", "text", text.trim());
  words.dir = "auto";
  const images = element("div", "pictures", ...shown.map((picture) => picture.node));
  const node = element("article", "user", images, words);
  node.ariaLabel = "You";
  return node;
}

async function send() {
  const message = draft();
  if (running || !message || !checkSettings()) return;
  const [text, shown, conversation] = [$("prompt").value, pictures, history];
  const [asked, answer] = [question(text, shown), new Answer()];
  $("prompt").value = "";
  pictures = [];
  notify("");
  $("turns").append(asked, answer.node);
  $("scroller").scrollTop = $("scroller").scrollHeight;

  conversation.push(message);
  setRunning(new AbortController());
  const { signal } = running;
  const body = request(server.model, conversation);
  await answer.stream(body, signal, follow);
  setRunning(null);
  if (conversation !== history) return;
  if (answer.begun || !(answer.error || signal.aborted)) {
    conversation.push({ role: "assistant", content: answer.text });
    return;
  }

  // Nothing came of it, so the message goes back to the composer to be changed or sent again.
  conversation.pop();
  asked.remove();
  answer.node.remove();
  $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
  pictures = [...shown, ...pictures];
  showPictures();
  explain(answer.error, body);
}

function explain(error, body) {
  if (!error) return notify("Stopped before the answer began.");
  if (error.status === 401) reconnect();
  const { message, picture } = blame(error.message, body);
  if (!UNAVAILABLE.includes(error.status)) return notify(message, picture);
  server.usable = false;
  notify(message, server);
}

// Send comes back under the pointer too.
$("send").onclick = (event) => event.detail < 2;
$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !$("code").open) running?.abort();
};
$("new-chat").onclick = () => {
  running?.abort();
  history = [];
  $("turns").replaceChildren();
  notify("");
  showPanel(false);
  $("prompt").focus();
};
$("show-code").onclick = () => {
  if (!checkSettings()) return;
  // What would be sent now or, with nothing typed, what was sent last.
  const sent = history.slice(0, history.findLastIndex(({ role }) => role === "user") + 1);
  const messages = draft() ? [...history, draft()] : sent;
  const example = [{ role: "user", content: "Hello!" }];
  showCode(request(server.model, messages.length ? messages : example), Boolean($("key").value));
};

$("pick").onclick = () => $("files").click();
$("files").onchange = () => {
  addPictures([...$("files").files]);
  $("files").value = "";
};
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Word and Excel add a picture of whatever text is copied from them.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  addPictures([...files]);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addPictures([...event.dataTransfer.files]);
});
$("detail").onchange = measurePictures;

function onReady() {
  resolved(server);
  measurePictures();
}

$("key").value = loadKey();
setKey($("key").value);
const reconnect = watch({ onReady, onLocked: askForKey });
$("key").onchange = () => {
  setKey($("key").value);
  saveKey($("key").value);
  notify("");
  reconnect();
};
$("prompt").focus();
