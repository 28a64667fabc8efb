"""The work that is timed. Each round's requests are drawn once and sent to every server."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from replay.bench.inputs import Inputs
from replay.bench.pages import Page
from replay.client import CHAT, Client, Reply
from replay.images import encode
from vlserve.convert.tasks import usual_task

Message = dict[str, Any]
MIXED_TEXT_CHATS = 4
MIXED_IMAGE_CHATS = 2
PAGE_TOKENS = 2048  # about twice what a page needs


@dataclass(frozen=True)
class Options:
    streams: tuple[int, ...] = (1, 10)
    prompt_tokens: int = 1000
    output_tokens: int = 128
    image_size: tuple[int, int] = (2048, 512)
    detail: str = "auto"
    extra_body: dict[str, Any] = field(default_factory=dict)
    deadline: float = 600.0


@dataclass(frozen=True)
class Ask:
    messages: list[Message]
    max_tokens: int
    follows_up: bool = False  # so a prefix-cache hit is meant
    truth: str | None = None  # the words of a page, whose answer is left to end by itself
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str  # "s": less is better; "tokens/s": more is
    of: Callable[[list[Reply]], float]


Answers = list[tuple[Ask, Reply]]


@dataclass(frozen=True)
class Target:
    client: Client
    options: Options

    async def send(self, ask: Ask, flowing: asyncio.Event | None = None) -> tuple[Ask, Reply]:
        # Servers differ in which of these two forbids an early end.
        length = {} if ask.truth else {"min_tokens": ask.max_tokens, "ignore_eos": True}
        body = {
            "model": self.client.model,
            "messages": ask.messages,
            "max_tokens": ask.max_tokens,
            **length,
            **ask.fields,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.options.extra_body,
        }
        reply = await self.client.send(
            CHAT,
            {key: value for key, value in body.items() if value is not None},
            deadline=self.options.deadline,
            on_output=(lambda _: flowing.set()) if flowing else None,
        )
        if flowing:
            flowing.set()
        return ask, reply

    async def together(self, asks: list[Ask]) -> Answers:
        return await asyncio.gather(*map(self.send, asks))

    async def in_turn(self, asks: list[Ask]) -> Answers:
        return [await self.send(ask) for ask in asks]


Round = Callable[[Target], Awaitable[Answers]]


@dataclass(frozen=True)
class Workload:
    name: str
    metrics: tuple[Metric, ...]
    draw: Callable[[], Round]
    untimed: int = 0  # how many of a round's first answers only prepare for the rest


def first_token(reply: Reply) -> float:
    """A lone token may have no text, and then only the reply's end shows it."""
    return reply.times[0] if reply.times else reply.elapsed


def gaps(replies: list[Reply]) -> list[float]:
    return [later - earlier for reply in replies for earlier, later in pairwise(reply.times)]


def _total_rate(replies: list[Reply]) -> float:
    span = max(r.started + r.elapsed for r in replies) - min(r.started for r in replies)
    return sum(int(r.usage["completion_tokens"]) for r in replies) / span


def _decode_rate(replies: list[Reply]) -> float:
    (reply,) = replies
    if len(reply.times) < 2:
        return _total_rate(replies)
    return (int(reply.usage["completion_tokens"]) - 1) / (reply.elapsed - reply.times[0])


FIRST_TOKEN = Metric("first token", "s", lambda replies: first_token(replies[0]))
PREFILL = Metric("prefill", "tokens/s", lambda r: r[0].usage["prompt_tokens"] / first_token(r[0]))
DECODE = Metric("decode", "tokens/s", _decode_rate)
TOTAL = Metric("total", "tokens/s", _total_rate)
WHOLE_PAGE = Metric("whole page", "s", lambda replies: replies[0].elapsed)
LONGEST_PAUSE = Metric("longest pause", "s", lambda replies: max(gaps(replies), default=0.0))


def user(text: str) -> Message:
    return {"role": "user", "content": text}


class Workloads:
    """`long_words` is how many words make a prompt of the length that was asked for."""

    def __init__(self, options: Options, inputs: Inputs, long_words: int, model: str) -> None:
        self._model = model
        self._options = options
        self._inputs = inputs
        self._long_words = long_words

    def named(self, name: str) -> list[Workload]:
        return {
            "image": [Workload(name, (FIRST_TOKEN,), self._image)],
            "prompt": [Workload(name, (PREFILL,), self._prompt)],
            "streams": [self._streams(count) for count in self._options.streams],
            "second-turn": [Workload(name, (FIRST_TOKEN,), self._second_turn, untimed=1)],
            "mixed": [Workload(name, (TOTAL, LONGEST_PAUSE), self._mixed)],
            "pages": [self._pages(name, scanned=False)],
            "scans": [self._pages(name, scanned=True)],
        }[name]

    def _image(self) -> Round:
        asks = self._image_chat(max_tokens=1)[:1]
        return lambda target: target.in_turn(asks)

    def _prompt(self) -> Round:
        text = self._inputs.words(self._long_words)
        return lambda target: target.in_turn([Ask([user(text)], max_tokens=1)])

    def _streams(self, count: int) -> Workload:
        def draw() -> Round:
            asks = self._stories(count)
            return lambda target: target.together(asks)

        return Workload(f"streams-{count}", (DECODE if count == 1 else TOTAL,), draw)

    def _second_turn(self) -> Round:
        asks = self._image_chat(max_tokens=1)
        return lambda target: target.in_turn(asks)

    def _mixed(self) -> Round:
        """Image chats join text streams that are already flowing, and may hold them up."""
        stories = self._stories(MIXED_TEXT_CHATS)
        short = max(self._options.output_tokens // 4, 1)
        chats = [self._image_chat(short) for _ in range(MIXED_IMAGE_CHATS)]

        async def run(target: Target) -> Answers:
            flowing = [asyncio.Event() for _ in stories]
            texts = asyncio.gather(*map(target.send, stories, flowing))
            for event in flowing:
                await event.wait()
            images = await asyncio.gather(*map(target.in_turn, chats))
            return [*await texts, *(answer for chat in images for answer in chat)]

        return run

    def _pages(self, name: str, scanned: bool) -> Workload:
        pages = self._inputs.pages()

        def draw() -> Round:
            ask = self._page(next(pages), scanned)
            return lambda target: target.in_turn([ask])

        return Workload(name, (WHOLE_PAGE, FIRST_TOKEN, DECODE), draw)

    def _page(self, page: Page, scanned: bool) -> Ask:
        """As `vlserve convert` asks for it."""
        image = encode(page.scan(), "JPEG") if scanned else encode(page.image())
        fields = usual_task(self._model).body(image, "" if scanned else page.text)
        return Ask(fields.pop("messages"), PAGE_TOKENS, truth=page.text, fields=fields)

    def _stories(self, count: int) -> list[Ask]:
        tokens = self._options.output_tokens
        return [Ask([user(self._inputs.story())], tokens) for _ in range(count)]

    def _image_chat(self, max_tokens: int) -> list[Ask]:
        """Two turns. The answer between them is fixed, so that all servers get one prompt."""
        first = self._inputs.image_question(self._options.image_size, self._options.detail)
        answer = {"role": "assistant", "content": "It shows patches of many colors."}
        second = [first, answer, user("Which color is the most common?")]
        return [Ask([first], max_tokens), Ask(second, max_tokens, follows_up=True)]
