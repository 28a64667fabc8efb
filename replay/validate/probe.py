"""What a check works with: the server, the time left, and ways to fail that name the request."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.bench.inputs import Inputs
from replay.client import CHAT, Client, Reply

Message = dict[str, Any]

STREAM: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
# Ends any model's answer within a few tokens, where `max_tokens` is not to be used.
STOP_SOON = ["e", "a", ".", "\n"]


@dataclass(frozen=True)
class Request:
    path: str
    body: Mapping[str, Any] | bytes | None


class Failed(Exception):
    def __init__(self, detail: str, request: Request | None) -> None:
        super().__init__(detail)
        self.request = request


class Unanswered(Failed):
    """The server may be gone or stuck."""


class Skipped(Exception):
    """This server gives the check nothing to judge by."""


@dataclass(frozen=True)
class Exchange:
    request: Request
    reply: Reply
    label: str = ""  # which of a check's cases this is

    @property
    def text(self) -> str:
        return self.reply.choice.text

    @property
    def prompt_tokens(self) -> int:
        return self.count("prompt_tokens")

    def count(self, name: str) -> int:
        value = self.reply.usage.get(name)
        if not isinstance(value, int):
            raise self.failure(f"usage has no {name}")
        return value

    def failure(self, detail: str) -> Failed:
        kind = Unanswered if self.reply.outcome in ("timeout", "broken") else Failed
        return kind(f"{self.label}: {detail}" if self.label else detail, self.request)

    def require(self, condition: object, detail: str) -> None:
        if not condition:
            raise self.failure(detail)

    def answered(self) -> "Exchange":
        self.require(self.reply.ok, self.reply.problem)
        return self

    def refused(self) -> str:
        """The message of what must be a client's error in OpenAI's shape."""
        reply = self.reply
        self.require(not reply.ok, "accepted where a 400 was due")
        self.require(reply.status in (400, 413, 422), f"a 400 was due; got {reply.problem}")
        wrapped = isinstance(reply.body, dict) and isinstance(reply.body.get("error"), dict)
        message = reply.error.get("message")
        self.require(wrapped and message, 'the refusal is not {"error": {"message": ...}}')
        return str(message)


def user(*parts: str | dict[str, Any]) -> Message:
    return message("user", *parts)


def message(role: str, *parts: str | dict[str, Any]) -> Message:
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": role, "content": parts[0]}
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content}


class Probe:
    """One run of the checks. `allowance` is the seconds that each may take."""

    def __init__(self, client: Client, allowance: float, deterministic: bool = False) -> None:
        self.client = client
        self.allowance = allowance
        self.deterministic = deterministic
        self.inputs = Inputs()
        self.controls: dict[str, Exchange] = {}
        self.latest: Request | None = None
        self._end = 0.0

    def start_clock(self, allowances: float = 1) -> None:
        self._end = time.monotonic() + self.allowance * allowances
        self.latest = None

    @property
    def time_left(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    @property
    def patience(self) -> float:
        """How long something that should happen at once may take."""
        return self.allowance / 8

    @property
    def context(self) -> int | None:
        card = self.client.card
        length = card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")
        return length if isinstance(length, int) else None

    @property
    def endless(self) -> dict[str, Any]:
        """Fields that keep a model talking until the client leaves."""
        tokens = min((self.context or 2048) - 256, 4096)
        return {"max_tokens": tokens, "min_tokens": tokens, "ignore_eos": True}

    def body(self, *messages: Message, **fields: Any) -> dict[str, Any]:
        """A short greedy chat request. A field given as None is left out."""
        body = {"model": self.client.model, "messages": messages, "max_tokens": 4, "temperature": 0}
        return {key: value for key, value in (body | fields).items() if value is not None}

    async def send(
        self,
        body: Mapping[str, Any] | bytes | None,
        path: str = CHAT,
        label: str = "",
        **options: Any,
    ) -> Exchange:
        request = self.latest = Request(path, body)
        options.setdefault("deadline", self.time_left)
        return Exchange(request, await self.client.send(path, body, **options), label)

    async def chat(self, *messages: Message, label: str = "", **fields: Any) -> Exchange:
        """A request that must be answered."""
        return (await self.send(self.body(*messages, **fields), label=label)).answered()

    async def canary(self) -> Exchange:
        """The least request there is, to see whether anything is served."""
        return await self.send(self.body(user("Hello"), max_tokens=1), deadline=self.allowance / 2)

    async def words(self, tokens: int, count: int = 1) -> list[str]:
        """New texts of about so many of this model's tokens."""
        short, long = [await self.chat(user(self.inputs.words(n)), max_tokens=1) for n in (4, 68)]
        each = (long.prompt_tokens - short.prompt_tokens) / 64
        long.require(each > 0, "prompt_tokens does not grow with the prompt")
        return [self.inputs.words(round(tokens / each)) for _ in range(count)]
