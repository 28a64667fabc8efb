"""An engine that speaks as vLLM 0.35 or SGLang 1.0 does, and fails as they do. It has no model.

Token N of an answer is a hash of the conversation and N, so a continued answer can be checked. It
runs sequences in steps, a few at a time, and has child processes that do not die with it.

`[[fault:KIND]]` in a prompt strikes before the first token, and `[[fault:KIND@N]]` before token N:

    raise      the core dies: open requests get 500 (vLLM) or nothing (SGLang), and it exits
    segv       the whole server is gone at once
    livelock   steps go on and nothing comes of them; /health stays 200
    broken     every request gets 500 from then on, and the server stays up
    half       half an event, and then the server is gone
    stall      this request alone is passed over for ever
    cut        half an event, and this request's connection is closed
    fail       this request alone gets 500
    pair       as `raise`, when two such requests run together
    pairkill   SIGKILL, when it runs together with a `pair`
    flaky      as `raise`, one time in three

`[[prefill:SECONDS]]` holds up every request for that long. An image of `--fatal-width` is `raise`.
`[[think]]` makes the first three tokens reasoning, and with tools the answer calls the first.
With `[[loose]]`, open chunks have the finish reason "", and the usage comes with a choice.
"""

import argparse
import asyncio
import base64
import json
import os
import re
import signal
import struct
import subprocess
import sys
import time
import uuid
import zlib

import httptools

MODEL = "stand-in"
KINDS = "raise|segv|livelock|broken|half|stall|cut|fail|pair|pairkill|flaky"
FAULT = re.compile(rf"\[\[fault:({KINDS})(?:@(\d+))?\]\]")
DEAD = "The server had an error while processing your request."
TRACEBACK = """ERROR [core.py:1] EngineCore encountered a fatal error.
ERROR [core.py:1] Traceback (most recent call last):
ERROR [core.py:1]   File "model_runner.py", line 7, in execute_model
ERROR [core.py:1] IndexError: a planted fault of {}"""


def content_of(message):
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Sequence:
    def __init__(self, body, chat, connection):
        self.body, self.chat, self.connection = body, chat, connection
        self.id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        if chat:
            messages = body["messages"]
            continued = body.get("continue_final_message") and not ARGS.never_continue
            self.given = messages[-1]["content"] if continued else ""
            parts = [p for m in messages[: -1 if continued else None] for p in content_of(m)]
        else:
            text, self.given = re.fullmatch(r"(?s)(.*?)((?: w\d+)*)", body["prompt"]).groups()
            parts = [{"text": text}]
        self.text = " ".join(part.get("text", "") for part in parts)
        self.images = [part["image_url"]["url"] for part in parts if "image_url" in part]
        self.hash = zlib.crc32(f"{self.text}{list(map(len, self.images))}".encode())
        self.start = self.position = len(self.given.split())
        self.prompt_tokens = len(self.text.split()) + 64 * len(self.images) + self.start
        self.end = self.start + (body.get("max_completion_tokens") or body.get("max_tokens") or 24)
        fault = FAULT.search(self.text)
        self.fault, self.fault_at = (fault[1], int(fault[2] or 0)) if fault else (None, 0)
        self.loose = "[[loose]]" in self.text
        self.options = body.get("stream_options") or {}

    def token(self, position):
        return zlib.crc32(f"{position}".encode(), self.hash) % 50_000

    def widths(self):
        starts = [base64.b64decode(url.partition(",")[2][:32]) for url in self.images]
        return [struct.unpack(">I", s[16:20])[0] for s in starts if s.startswith(b"\x89PNG")]

    def usage(self):
        made = (self.position - self.start) * self.body.get("n", 1)
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": made}
        return counts | {"total_tokens": self.prompt_tokens + made}

    def call(self, text, whole, last):
        if not (whole or self.position == 1):
            return {"index": 0, "function": {"arguments": text + '"}' * bool(last)}}
        name = self.body["tools"][0]["function"]["name"]
        function = {"name": name, "arguments": '{"words": "' + text + '"}' * bool(last)}
        return {"index": 0, "id": "call_7", "type": "function", "function": function}

    def reply(self, tokens, finish, *, role=False, whole=False):
        text = "".join(f" w{token}" for token in tokens)
        if ARGS.echo and self.chat and (whole or (tokens and self.position == self.start + 1)):
            text = self.given + text
        message = {"content": text} | ({"role": "assistant"} if role or whole else {})
        if tokens and "[[think]]" in self.text and (whole or self.position <= 3):
            thought = "".join(f" w{token}" for token in tokens[:3])
            name = "reasoning" if ARGS.dialect == "vllm" else "reasoning_content"
            message |= {name: thought, "content": text.removeprefix(thought) or None}
        elif tokens and self.body.get("tools"):
            message |= {"content": None, "tool_calls": [self.call(text, whole, finish)]}
            finish = finish and "tool_calls"
        choice = {"message" if whole else "delta": message} if self.chat else {"text": text}
        choice |= {"logprobs": None, "finish_reason": finish or ("" if self.loose else None)}
        if finish:
            choice["stop_reason" if ARGS.dialect == "vllm" else "matched_stop"] = None
        if self.body.get("return_token_ids") and not role:
            choice["token_ids"] = tokens
            if not self.chat and self.position == self.start + 1:
                choice["prompt_token_ids"] = [0] * self.prompt_tokens
        kind = "chat.completion" + ("" if whole else ".chunk") if self.chat else "text_completion"
        reply = {"id": self.id, "object": kind, "created": int(time.time()), "model": MODEL}
        reply["choices"] = [{"index": index, **choice} for index in range(self.body.get("n", 1))]
        if whole or self.options.get("continuous_usage_stats"):
            reply["usage"] = self.usage()
        if finish and "reflect" in self.body:
            reply["reflected"] = self.body["reflect"]
        return reply

    def advance(self):
        send, stream = self.connection, self.body.get("stream")
        if stream and self.chat and self.position == self.start:
            send.event(self.reply([], None, role=True))
        self.position += 1
        finish = "length" if self.position == self.end else None
        if stream:
            send.event(self.reply([self.token(self.position - 1)], finish))
        if finish and stream:
            if self.options.get("include_usage"):
                last = {"provider": "someone"} if self.loose else {"choices": []}
                send.event(self.reply([], None) | last | {"usage": self.usage()})
            send.end_stream()
        elif finish:
            tokens = [self.token(position) for position in range(self.start, self.end)]
            send.json(200, self.reply(tokens, finish, whole=True))


class Core:
    def __init__(self):
        self.queue, self.tokens, self.state = [], 0, "ok"
        self.work = asyncio.Event()

    async def run(self):
        clock = asyncio.get_running_loop().time
        while await self.work.wait():
            due = clock()
            while self.queue:
                due = max(due + ARGS.step, clock())
                await asyncio.sleep(due - clock())
                if self.state == "ok":
                    await self.step()
            self.work.clear()

    async def step(self):
        running = [s for s in self.queue if s.fault != "stall" or s.position < s.fault_at]
        running = running[: ARGS.max_num_seqs]
        for sequence in running:
            if sequence.position == sequence.start:
                note("begin", text=sequence.text, beside=[s.text for s in running])
                if slow := re.search(r"\[\[prefill:([\d.]+)\]\]", sequence.text):
                    await asyncio.sleep(float(slow[1]))
            if self.strike(sequence, running):
                return
        for sequence in running:
            if sequence in self.queue:
                sequence.advance()
                self.tokens += 1
                if sequence.position == sequence.end:
                    self.queue.remove(sequence)

    def strike(self, sequence, running):
        kind = sequence.fault if sequence.position >= sequence.fault_at else None
        if ARGS.fatal_width and ARGS.fatal_width in sequence.widths():
            kind = "raise"
        paired = any(other.fault == "pair" for other in running if other is not sequence)
        if kind in ("pair", "pairkill") and not paired:
            return False
        if kind == "pairkill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "flaky" and (sequence.position > sequence.start or note("luck") % 3):
            return False
        if kind in ("half", "cut"):
            sequence.connection.half(sequence)
        if kind in ("raise", "pair", "flaky"):
            print(TRACEBACK.format(kind), flush=True)
            if ARGS.dialect == "sglang":
                os.kill(os.getpid(), signal.SIGKILL)
            asyncio.get_running_loop().call_later(0.05, os._exit, 1)
            kind = "broken"
        if kind in ("segv", "half"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if kind in ("livelock", "broken"):
            self.state = kind
        for victim in list(self.queue) if kind == "broken" else [sequence] * (kind == "fail"):
            victim.connection.error(500, DEAD)
        return kind is not None


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)
        self.url, self.headers, self.body = b"", {}, b""
        self.streaming, self.sequence = False, None

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, _):
        if self.sequence in CORE.queue:
            CORE.queue.remove(self.sequence)

    def on_url(self, url):
        self.url += url

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        path, prefix = self.url.decode(), ARGS.dialect
        if ARGS.api_key and self.headers.get("authorization") != f"Bearer {ARGS.api_key}":
            self.json(401, {"error": "Unauthorized"})
        elif path == "/health":
            self.whole(200, b"", "text/plain")
        elif path == "/v1/models":
            card = {"id": MODEL, "object": "model", "owned_by": prefix, "root": ARGS.root}
            self.json(200, {"object": "list", "data": [card | {"max_model_len": 8192}]})
        elif path == "/metrics" and ARGS.dialect == "vllm":  # SGLang's need --enable-metrics
            counts = f'vllm:generation_tokens_total{{engine="0"}} {CORE.tokens}\n'
            counts += f"vllm:num_requests_running {len(CORE.queue)}\n"
            self.whole(200, counts.encode(), "text/plain")
        elif path in ("/v1/chat/completions", "/v1/completions"):
            self.generate(json.loads(self.body), "chat" in path)
        elif path.startswith(("/v1/embeddings", "/tokenize", "/playground")):
            method = self.parser.get_method().decode()
            seen = {"method": method, "path": path, "body": self.body.decode()}
            self.json(201, seen | {"headers": self.headers})
        else:
            self.json(404, {"detail": "Not Found"})

    def generate(self, body, chat):
        note("request", body=body)
        if ARGS.hang_up_on and re.search(ARGS.hang_up_on.encode(), self.body):
            return self.transport.close()
        stream, sglang = body.get("stream"), ARGS.dialect == "sglang"
        if body.get("model") != MODEL and not sglang:
            return self.error(404, f"The model `{body.get('model')}` does not exist.")
        if body.get("continue_final_message") and body.get("add_generation_prompt", not sglang):
            return self.error(400, "Cannot set both `continue_final_message` and the prompt.")
        if sglang and chat and stream and body.get("return_token_ids"):
            return self.error(400, "return_token_ids is not supported with streaming.")
        if "stream_options" in body and not stream and not sglang:
            return self.error(400, "Stream options can only be defined when `stream=True`.")
        if CORE.state == "broken":
            return self.error(500, DEAD)
        self.sequence = Sequence(body, chat, self)
        if self.sequence.prompt_tokens > 8192:
            return self.error(400, "This model's maximum context length is 8192 tokens.")
        if stream and not sglang:  # SGLang holds its headers until the first token
            self.begin_stream()
        CORE.queue.append(self.sequence)
        CORE.work.set()

    def error(self, status, message):
        kind = "InternalServerError" if status >= 500 else "BadRequestError"
        error = {"message": message, "type": kind, "param": None, "code": status}
        if self.streaming:
            self.event({"error": error})
            self.end_stream()
        else:
            flat = ARGS.dialect == "sglang"
            self.json(status, {"object": "error", **error} if flat else {"error": error})
        self.connection_lost(None)

    def json(self, status, value):
        self.whole(status, json.dumps(value).encode(), "application/json")

    def whole(self, status, body, kind, cut=None):
        head = f"HTTP/1.1 {status} -\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n"
        self.transport.write(f"{head}connection: close\r\n\r\n".encode() + body[:cut])
        self.transport.close()

    def begin_stream(self):
        self.streaming = True
        self.transport.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
            b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n"
        )

    def event(self, value, cut=None):
        if not self.streaming:
            self.begin_stream()
        self.chunk(f"data: {json.dumps(value)}\n\n".encode()[:cut])

    def half(self, sequence):
        reply = sequence.reply([sequence.token(sequence.position)], None)
        if sequence.body.get("stream"):
            self.event(reply, cut=150)
            self.transport.close()
        else:
            self.whole(200, json.dumps(reply).encode(), "application/json", cut=150)
        self.connection_lost(None)

    def end_stream(self):
        self.chunk(b"data: [DONE]\n\n")
        self.chunk(b"")
        self.transport.close()

    def chunk(self, data):
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%s\r\n" % (len(data), data))


def note(event, **facts):
    """Adds to `--journal`, which outlives the process. For luck, says how often it was tried."""
    if not ARGS.journal:
        return 0
    with open(ARGS.journal, "a+") as journal:
        print(json.dumps({"event": event, "port": ARGS.port, **facts}), file=journal, flush=True)
        if event == "luck":
            journal.seek(0)
            return sum(line.startswith('{"event": "luck"') for line in journal)
    return 0


def start_workers():
    """One that is deaf to SIGTERM in a session of its own, and one whose parent has gone."""
    deaf = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 900"], start_new_session=True)
    script = "sleep 900 >/dev/null 2>&1 & echo $!"
    orphan = subprocess.check_output(["sh", "-c", script], start_new_session=True)
    return [deaf.pid, int(orphan)]


async def main():
    loop = asyncio.get_running_loop()
    note("start", pids=[os.getpid(), *(start_workers() if ARGS.workers else [])])
    await loop.create_server(Connection, "127.0.0.1", ARGS.port, backlog=1024)
    print(f"Uvicorn running on http://127.0.0.1:{ARGS.port}", file=sys.stderr, flush=True)
    await CORE.run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--dialect", choices=["vllm", "sglang", "other"], default="vllm")
    parser.add_argument("--step", type=float, default=0.002, help="Seconds for each step.")
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--root", default=MODEL, help="What /v1/models says that it loaded.")
    parser.add_argument("--echo", action="store_true", help="Repeat the text that it continues.")
    parser.add_argument("--never-continue", action="store_true")
    parser.add_argument("--workers", action="store_true", help="Start child processes.")
    parser.add_argument("--fatal-width", type=int)
    parser.add_argument("--hang-up-on", help="A pattern for the bodies that get no reply.")
    parser.add_argument("--api-key")
    parser.add_argument("--journal")
    ARGS, CORE = parser.parse_args(), Core()
    asyncio.run(main())
