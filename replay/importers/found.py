"""What is found in a log, and what is remembered to join its lines up."""

import itertools
from dataclasses import dataclass
from typing import Any

from replay.client import CHAT, COMPLETIONS
from replay.importers.lines import Line
from vlserve.journal.records import Incident

CUT_LINE = "the line is cut short or damaged"
OPEN_REQUESTS = 50_000  # remembered at most, so that those that never end cannot fill the memory
_keys = itertools.count(1)


@dataclass(frozen=True)
class Logged:
    """A request. `incomplete` says why it is not what the client sent."""

    key: str
    id: str
    line: Line
    body: dict[str, Any]
    incomplete: str | None
    time: float | None

    @classmethod
    def at(
        cls,
        line: Line,
        name: object,
        body: dict[str, Any],
        incomplete: str | None = None,
        time: float | None = None,
    ) -> "Logged":
        label = str(name) if isinstance(name, str | int) else f"line-{line.number}"
        return cls(str(next(_keys)), label, line, body, incomplete, time or line.time)

    @property
    def endpoint(self) -> str:
        return COMPLETIONS if "prompt" in self.body and "messages" not in self.body else CHAT


@dataclass(frozen=True)
class Answer:
    """How the request with this key was answered. None is unknown."""

    key: str
    text: str | None
    token_ids: tuple[int, ...] | None
    finish_reason: str | None
    duration: float | None


Found = list[Logged | Answer | Incident]


@dataclass(frozen=True)
class Open:
    """Enough of a request to know its later lines by."""

    key: str
    time: float | None
    one_answer: bool
    ending: str  # of its last text, which a rendered prompt holds too
    image: str  # the end of its first image's URL

    @classmethod
    def of(cls, request: Logged) -> "Open":
        body, texts = request.body, [request.body.get("prompt")]
        images: list[Any] = []
        for message in as_list(body.get("messages")):
            for part in as_list(as_dict(message).get("content")):
                texts.append(part if isinstance(part, str) else as_dict(part).get("text"))
                image = as_dict(part).get("image_url")
                images += filter(None, [as_dict(image).get("url", image)])
        last = next((t for t in reversed(texts) if isinstance(t, str) and t.strip()), "")
        one = body.get("n") in (None, 1) and not isinstance(body.get("prompt"), list)
        image = str(images[0])[-64:] if images else ""
        return cls(request.key, request.time, one, last.strip()[-200:], image)

    def answer(
        self, line: Line, text: object, ids: object, reason: object, duration: object = None
    ) -> Found:
        """The exact types rule out what a log has cut."""
        if not self.one_answer:
            return []
        if not isinstance(duration, int | float):
            duration = line.time - self.time if line.time and self.time else -1
        return [
            Answer(
                self.key,
                text if type(text) is str else None,
                tuple(ids) if type(ids) is list and is_ids(ids) else None,
                reason if isinstance(reason, str) else None,
                duration if 0 <= duration < 1e9 else None,
            )
        ]


class Unclaimed:
    """Requests that were logged as the client sent them, and will be again as the engine's.

    The two lines may share no id, other requests' lines come between them, and a refused request
    has no second line.
    """

    LIMIT = 1024
    SECONDS = 60

    def __init__(self) -> None:
        self._waiting: list[Open] = []

    def add(self, request: Open) -> None:
        self._waiting.append(request)
        del self._waiting[: -self.LIMIT]

    def discard(self, request: Open) -> None:
        self._waiting = [one for one in self._waiting if one.key != request.key]

    def claim(self, line: Line, prompt: object, image: str = "") -> Open | None:
        """The best match for a rendered prompt; with no prompt to go by, the oldest."""
        if line.time:
            since = line.time - self.SECONDS
            self._waiting = [one for one in self._waiting if (one.time or since) >= since]
        matches = [one for one in self._waiting if image.endswith(one.image) or not image]
        if isinstance(prompt, str):
            matches = [one for one in matches if one.ending in prompt]
            matches.sort(key=lambda one: -len(one.ending))
        if not matches:
            return None
        self.discard(matches[0])
        return matches[0]


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """A lone value is a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)
