"""Finds tool calls in a model's text as it streams.

A call is `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, the form that Hermes and Qwen
models write. What only looks like one stays text.
"""

import re
from collections.abc import Callable, Collection

import msgspec
from msgspec import Struct

from vlserve.serving.detokenize import StopStrings

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_AFTER = re.compile(r"\s*\}?\s*")


class Call(Struct):
    """A call, or a further piece of its arguments; only the first piece has the name."""

    index: int
    name: str | None
    arguments: str


class _Written(Struct):
    name: str
    arguments: dict[str, object] | str = {}


class ToolCallParser:
    """Each state takes what it can of `_buffer`, and says whether the next state should go on."""

    def __init__(self, names: Collection[str], limit: int | None = None) -> None:
        self._names = names
        self._limit = limit
        self._state: Callable[[], bool] = self._in_text
        self._buffer = ""
        self._space = ""  # whitespace, which is dropped if it turns out to border on a call
        self._after_call = False
        self._depth = 0
        self._in_string = self._escaped = False
        self._text: list[str] = []
        self._calls: list[Call] = []
        self.count = 0
        self.done = False  # the limit is reached, and the rest is of no interest

    @property
    def called(self) -> bool:
        """There are calls, and the last was not cut short."""
        return self.count > 0 and self._state != self._in_arguments

    def feed(self, piece: str) -> tuple[str, list[Call]]:
        self._advance(piece)
        return self._take()

    def finish(self, piece: str) -> tuple[str, list[Call]]:
        self._advance(piece)
        if self._state == self._in_tag:
            self._close_tag(self._buffer, "")
        elif self._state == self._in_text and not self.done:
            self._say(self._buffer)
        if not self._after_call:
            self._text.append(self._space)
        self._buffer = self._space = ""
        return self._take()

    def _advance(self, piece: str) -> None:
        self._buffer += piece
        while not self.done and self._state():
            pass

    def _take(self) -> tuple[str, list[Call]]:
        taken = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return taken

    def _say(self, text: str) -> None:
        words = text.rstrip()
        if words:
            self._text.append(self._space + words)
            self._space, self._after_call = "", False
        self._space += text[len(words) :]

    def _begin(self, name: str, arguments: str) -> None:
        self._calls.append(Call(self.count, name, arguments))
        self.count += 1
        self._space, self._after_call = "", True

    def _in_text(self) -> bool:
        tag = StopStrings([OPEN])
        text = tag.feed(self._buffer)
        self._say(text)
        self._buffer = self._buffer[len(text) + (len(OPEN) if tag.found else 0) :]
        if tag.found:
            self._state = self._in_tag
        return tag.found

    def _in_tag(self) -> bool:
        head = _HEAD.match(self._buffer)
        if head and head[1] in self._names:
            self._begin(head[1], "")
            self._buffer, self._state = self._buffer[head.end() :], self._in_arguments
            return True
        inside, close, rest = self._buffer.partition(CLOSE)
        if close:
            self._close_tag(inside, close)
            self._buffer, self._state = rest, self._in_text
        return bool(close)

    def _close_tag(self, inside: str, close: str) -> None:
        """A call that is not in the usual order cannot be streamed, but may still be whole."""
        try:
            call = msgspec.json.decode(inside, type=_Written)
        except (msgspec.DecodeError, RecursionError):
            call = None
        if call is None or call.name not in self._names:
            self._say(OPEN + inside + close)
            return
        given = call.arguments
        self._begin(call.name, given if isinstance(given, str) else _dumps(given))
        self.done = self.count == self._limit

    def _in_arguments(self) -> bool:
        end = self._end_of_object()
        arguments = self._buffer[:end]
        self._buffer = self._buffer[len(arguments) :]
        if self._calls:
            self._calls[-1].arguments += arguments
        elif arguments:
            self._calls.append(Call(self.count - 1, None, arguments))
        if end is not None:
            self._state, self._depth = self._after_arguments, 0
            self.done = self.count == self._limit
        return end is not None

    def _end_of_object(self) -> int | None:
        for at, char in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = char == "\\" and not self._escaped
            elif char == '"':
                self._in_string = True
            elif char == "<":  # the model closed the tag before the object
                return at
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None

    def _after_arguments(self) -> bool:
        rest = _AFTER.sub("", self._buffer, count=1)
        if len(rest) < len(CLOSE) and CLOSE.startswith(rest):
            return False
        self._buffer, self._state = rest.removeprefix(CLOSE), self._in_text
        return True


def _dumps(value: object) -> str:
    return msgspec.json.encode(value).decode()
