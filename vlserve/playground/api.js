// Calls to the server.

// Found from this file's address, so that pages also work behind a proxy's prefix.
export const ROOT = new URL("..", import.meta.url);

export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

let key = "";

export function setKey(value) {
  key = value.trim();
}

export async function call(path, body, signal) {
  if (/[^\x20-\x7e]/.test(key)) throw new ApiError("An API key is plain ASCII.", 401);
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const options = { headers, signal, cache: "no-store" };
  if (body) {
    headers["content-type"] = "application/json";
    Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  }
  const response = await fetch(new URL(path, ROOT), options).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (!response.ok) {
    const reply = await response.json().catch(() => null);
    const message = reply?.error?.message ?? `The server answered ${response.status}.`;
    throw new ApiError(message, response.status, reply?.error?.code);
  }
  return response;
}

// Yields each chunk of a streamed chat completion. A stream that ends early is an error.
export async function* chat(body, signal) {
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, 500);
      yield chunk;
    }
  }
}
