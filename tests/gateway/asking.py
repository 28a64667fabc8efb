"""Chats sent to a gateway or to its engine, and what came of each."""

import json
import threading

import httpx

CHAT = "/v1/chat/completions"


def chat(*parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"model": "stand-in", "messages": [{"role": "user", "content": content}], **fields}


class Asked(threading.Thread):
    """One chat, under way from the moment that it is made."""

    def __init__(self, server, text, stream=True, **fields):
        super().__init__(daemon=True)
        self._http, self.body = server.http, chat(text, **fields)
        if stream:
            self.body |= {"stream": True, "stream_options": {"include_usage": True}}
        self.pieces, self.usage, self.finish, self.error = [], None, None, None
        self.start()

    def run(self):
        with self._http.stream("POST", CHAT, json=self.body) as reply:
            self.id = reply.headers["x-request-id"]
            if "event-stream" not in reply.headers["content-type"]:
                return self._take(json.loads(reply.read()))
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    self._take(json.loads(line[6:]))

    def _take(self, reply):
        self.error = reply.get("error")
        if usage := reply.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in reply.get("choices", ()):
            if text := (choice.get("delta") or choice["message"]).get("content"):
                self.pieces.append(text)
            self.finish = choice["finish_reason"]

    def wait(self):
        self.join(60)
        assert not self.is_alive(), "the request hangs"
        return self

    @property
    def text(self):
        return "".join(self.wait().pieces)

    @property
    def code(self):
        return (self.wait().error or {}).get("code")

    @property
    def result(self):
        return self.text, self.finish, self.usage, self.error


def directly(url, body, key="theirs"):
    """What `Asked.result` should be."""
    whole = {k: v for k, v in body.items() if not k.startswith("stream")}
    headers = {"authorization": f"Bearer {key}"}
    reply = httpx.post(url + CHAT, json=whole, headers=headers, trust_env=False, timeout=60).json()
    (choice,), usage = reply["choices"], reply["usage"]
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return choice["message"]["content"], choice["finish_reason"], counts, None
