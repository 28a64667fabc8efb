// The request as a program to run elsewhere.

import { ROOT } from "./api.js";
import { $ } from "./dom.js";

const SHOWN_URL_LENGTH = 48;

// The body goes through a quoted here-document: it has no size limit and the shell expands nothing.
function curl(base, body, keyed) {
  return [
    `curl '${base.replaceAll("'", "%27")}/chat/completions' \\`,
    ...(keyed ? [`  -H "Authorization: Bearer $VLSERVE_API_KEY" \\`] : []),
    `  -H 'Content-Type: application/json' \\`,
    `  --data-binary @- <<'JSON'`,
    JSON.stringify(body, null, 2),
    "JSON\n",
  ].join("\n");
}

// The body holds only strings, numbers, lists and objects, which Python spells as JSON does.
function python(base, body, keyed) {
  const literal = (value) => JSON.stringify(value, null, 4).replaceAll("\n", "\n    ");
  const key = keyed ? 'os.environ["VLSERVE_API_KEY"]' : '"EMPTY"';
  return [
    ...(keyed ? ["import os\n"] : []),
    "from openai import OpenAI\n",
    `client = OpenAI(base_url=${literal(base)}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    ...Object.entries(body).map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "print(reply.choices[0].message.content)\n",
  ].join("\n");
}

function shortened(body) {
  const shorten = (name, value) =>
    ["url", "file_data"].includes(name) ? `${value.slice(0, SHOWN_URL_LENGTH)}…` : value;
  return JSON.parse(JSON.stringify(body, shorten));
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP to another machine has no clipboard API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  if (!document.execCommand("copy")) throw new Error("Copying was refused.");
}

export function showCode(body, keyed) {
  const base = new URL("v1", ROOT).href;
  const write = (body) =>
    ({ curl, python })[$("languages").querySelector(":checked").value](base, body, keyed);
  const render = () => {
    $("snippet").textContent = write(shortened(body));
    $("copy").textContent = "Copy";
  };
  $("languages").onchange = render;
  $("close-code").onclick = () => $("code").close();
  $("copy").onclick = () =>
    copy(write(body)).then(
      () => ($("copy").textContent = "Copied"),
      () => ($("copy").textContent = "Not allowed"),
    );
  render();
  $("code").showModal();
}
