"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Hermes and Qwen write it."""

import re

import msgspec
from msgspec import Struct

from vlserve.prompt.conversation import parse_arguments
from vlserve.serving.lark import json_rule, literal
from vlserve.serving.request import Json, Tools
from vlserve.serving.tools.format import ToolFormat

# Llama models say `parameters`, and others pick it up from the schema that they were shown.
_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_AFTER = re.compile(r"\s*\}?\s*")


class _Written(Struct):
    name: str
    arguments: Json | str | None = None
    parameters: Json | str | None = None


class Hermes(ToolFormat):
    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._arguments: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = False

    @staticmethod
    def rules(rule: str, name: str, schema: Json) -> list[str]:
        head = literal(f'\n{{"name": "{name}", "arguments": ')
        return [f'{rule}: {head} {rule}_json "}}\\n"', f"{rule}_json: {json_rule(schema)}"]

    def _in_tag(self) -> bool:
        head = _HEAD.match(self._buffer)
        if head and head[1] in self._functions:
            self._begin_call(head[1])
            self._buffer, self._state = self._buffer[head.end() :], self._in_arguments
            self._arguments, self._depth = [], 0
            return True
        inside, close, rest = self._buffer.partition(self.CLOSE)
        if close:
            self._close_tag(inside, close)
            self._buffer, self._state = rest, self._in_text
        return bool(close)

    def _cut_in_tag(self) -> None:
        self._close_tag(self._buffer, "")

    def _close_tag(self, inside: str, close: str) -> None:
        """A call that is not in the usual order cannot be streamed, but may still be whole."""
        try:
            call = msgspec.json.decode(inside, type=_Written)
        except (msgspec.DecodeError, RecursionError):
            call = None
        if call is None or call.name not in self._functions:
            self._say(self.OPEN + inside + close)
            return
        given = call.arguments or call.parameters or {}
        arguments = given if isinstance(given, str) else literal(given)
        self._begin_call(call.name)
        self._add_arguments(arguments)
        self._end_call(parse_arguments(arguments) is not None)

    def _in_arguments(self) -> bool:
        text, ended = self._take_object()
        self._add_arguments(text)
        self._arguments.append(text)
        if ended:
            self._state = self._after_arguments
            self._end_call(parse_arguments("".join(self._arguments)) is not None)
        return ended

    def _after_arguments(self) -> bool:
        if self._buffer.lstrip().startswith(","):
            self._state, self._depth = self._in_other_keys, 1
            return True
        rest = _AFTER.sub("", self._buffer, count=1)
        if len(rest) < len(self.CLOSE) and self.CLOSE.startswith(rest):
            return False
        self._buffer, self._state = rest.removeprefix(self.CLOSE), self._in_text
        return True

    def _in_other_keys(self) -> bool:
        _, ended = self._take_object()
        if ended:
            self._state = self._after_arguments
        return ended

    def _take_object(self) -> tuple[str, bool]:
        """What the buffer holds of the open object, and whether that is all of it."""
        end = None
        for at, char in enumerate(self._buffer):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = char == "\\" and not self._escaped
            elif char == '"':
                self._in_string = True
            elif char in "{}<":
                self._depth += 1 if char == "{" else -1
                if char == "<" or self._depth == 0:  # the model may close the tag too soon
                    end = at + (char == "}")
                    break
        text = self._buffer[:end]
        self._buffer = self._buffer[len(text) :]
        return text, end is not None
