"""The events of an answer, as a backend emits them: `Started`, then `Delta`s, then `Usage`."""

import io
from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct, field

from vlserve.serving.request import Json


class Extra(Struct, kw_only=True):
    """Fields of another engine's reply that we do not know, by their place in it."""

    reply: Json = {}
    choice: Json = {}
    message: Json = {}
    usage: Json = {}


class Started(Struct, kw_only=True):
    """The request is sound, and goes to an engine next.

    It comes again if the answer starts over, which it may until a `Delta` has been streamed.
    """

    seed: int | None  # which repeats the draws
    choices: int = 1
    prompt_tokens: int = 0  # if that is known yet
    prompts: Sequence[Sequence[int]] = ()  # their token ids, likewise


class Call(Struct):
    """A tool call, or more of its arguments; only the first part has the name."""

    index: int
    name: str | None
    arguments: str
    id: str | None = None  # if the engine gave it one


class Score(Struct, gc=False):
    """A token's log-probability, and the likeliest tokens in its place."""

    token: int | None
    data: bytes  # which may be part of a character
    logprob: float | None  # None for a prompt's first token
    top: Sequence["Score"] = ()
    offset: int = 0  # of its text, in characters
    rank: int | None = None  # of a prompt's token: 1 is the likeliest


class PromptScored(Struct):
    """More of the scores of a choice's prompt. All of them come before its first `Delta`."""

    index: int
    scores: Sequence[Score]


class Delta(Struct, gc=False):
    """More of one choice. Reasoning comes before text, and text before calls."""

    index: int
    text: str = ""
    tokens: Sequence[int] = ()  # if the engine tells them
    reasoning: str = ""
    calls: Sequence[Call] = ()
    scores: Sequence[Score] = ()
    # Set in a choice's last delta: `stop`, `length`, `tool_calls`, or an engine's own word.
    finish: str | None = None
    stop: str | None = None  # the stop string that ended it
    queued: float | None = None  # seconds from the request's arrival to its first step
    extra: Extra | None = None


class Usage(Struct, kw_only=True):
    prompt_tokens: int = 0  # a prompt counts once, however many choices share it
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    extra: Extra | None = None


Event = Started | PromptScored | Delta | Usage
Emit = Callable[[Event], Awaitable[None]]


class Answer(Struct):
    """The sum of one choice's deltas, but for their scores."""

    text: io.StringIO = field(default_factory=io.StringIO)
    reasoning: io.StringIO = field(default_factory=io.StringIO)
    tokens: list[int] = []
    finish: str | None = None
    stop: str | None = None
    _calls: dict[int, list[Call]] = {}

    def add(self, delta: Delta) -> int:
        """Returns about how many bytes that took."""
        size = self.text.write(delta.text) + self.reasoning.write(delta.reasoning)
        self.tokens += delta.tokens
        self.finish, self.stop = delta.finish, delta.stop
        for call in delta.calls:
            self._calls.setdefault(call.index, []).append(call)
            size += len(call.arguments)
        return size + 40 * len(delta.tokens)

    @property
    def calls(self) -> list[Call]:
        return [
            Call(index, parts[0].name, "".join(part.arguments for part in parts), parts[0].id)
            for index, parts in self._calls.items()
        ]
