"""Tells each line's format, so that a file may mix them, and hands it to that format's reader."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replay.importers import fatal_step
from replay.importers.found import CUT_LINE, Answer, Found, Logged, as_dict
from replay.importers.lines import HEAD, Line, Pieces, Warn, read_lines, without_colours
from replay.importers.reprs import parse_fields, parse_value
from replay.importers.sglang import EVENTS, Sglang
from replay.importers.sglang_dump import is_dump, read_dump
from replay.importers.vllm import Vllm
from vlserve.journal.records import Incident

# The first match in a line counts: any later one is inside a user's text. None of these matches
# the logging call itself, which a traceback may quote.
_ENTRY = re.compile(
    r"""
    (?P<sglang>Receive\ OpenAI|Receive|Finish):\ (?=obj=(?:\w+\(|\{'))
    | (?=(?P<json>\{"timestamp":\ ?"[^"]*",\ ?"event":\ ?"request\.))
    | Request\ (?P<body>[^\s%]\S*)\ JSON\ body:\ (?=\{)
    | Request\ (?P<details>[^\s%]\S*)\ details:\ (?=prompt)
    | Received\ request\ (?P<received>[^\s%{]\S*):\ (?=prompt:|params:)
    | (?P<fatal>Dumping\ scheduler\ output\ for\ model\ execution):\ (?=\w+\()
    | Generated\ response\ (?P<generated>[^\s%]\S*?)
      (?:\ \(streaming\ (?P<piece>delta|complete)\))?(?:\ details)?:\ (?=output)
    """,
    re.VERBOSE,
)
# Much quicker to look for than the above, and most lines have none.
_CLUES = ("obj=", '"request.', "equest ", "Generated response", "Dumping sch")
_START_UP = re.compile(r"non-default args: |args: Namespace\(")
_MAX_LOG_LEN = re.compile(r"max_log_len(?:=|': )(\d{1,12})")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_NEXT_OBJECT = re.compile(r"[\s,\[\ufeff]*(?=\{)")
# Where log collectors put a line, and its time.
_WRAPPED = ("log", "message", "msg", "MESSAGE", "textPayload")
_WRAPPED_TIME = (
    *("time", "timestamp", "@timestamp", "asctime", "ts", "__REALTIME_TIMESTAMP"),
    *("created", "created_at", "date", "datetime"),
)
LOST_ANSWER = f"{CUT_LINE}, so its answer is left out"
_decoder = json.JSONDecoder()


class Reader:
    """One reader for all the files of a log: a request may end in a later file than it began."""

    def __init__(self, warn: Warn) -> None:
        self.skipped_lines = 0
        self._warn = warn
        self._sglang = Sglang()
        self._vllm = Vllm()
        self._docker = Pieces()

    def read(self, paths: list[Path]) -> Iterator[Logged | Answer | Incident]:
        for path in paths:
            if is_dump(path):
                yield from read_dump(path)
                continue
            for line, text in read_lines(path, self._warn):
                yield from self._counted(line, text, wrappers=2)
        for line, text in self._docker.rest():
            yield from self._counted(line, text, wrappers=0)
        yield from self._vllm.flush() + self._vllm.fault()

    def _counted(self, line: Line, text: str, wrappers: int) -> Found:
        if not text or text.isspace():
            return []
        text = without_colours(text)
        is_json = _JSON_START.match(text)
        found = self._json(line, text.lstrip(), wrappers) if is_json else self._text(line, text)
        self.skipped_lines += found is None
        return found or []

    def _text(self, line: Line, text: str) -> Found | None:
        head = text[:HEAD]
        entry = _ENTRY.search(head) if any(clue in head for clue in _CLUES) else None
        if not entry:
            if fatal_step.CONTINUED in head:
                return self._vllm.dump_continues(text)
            if "args: " in head and _START_UP.search(head):
                limit = _MAX_LOG_LEN.search(text)
                self._vllm.max_log_len = int(limit[1]) if limit else None
            return None
        if entry["json"]:
            return self._json(line, text[entry.start() :], wrappers=0)
        line = line.stamped(text[: entry.start()])
        if entry["fatal"]:
            return self._vllm.dump_begins(line, text)
        if entry["body"]:
            return self._vllm.body(line, entry["body"], text[entry.end() :])
        if entry["piece"] == "delta":
            return []
        if entry["sglang"] and text.startswith("obj=Embedding", entry.end()):
            return None
        fields, whole = parse_fields(text, entry.end())
        if not whole and (entry["generated"] or entry["sglang"] == "Finish"):
            self._warn(f"{line}: {LOST_ANSWER}")
        if entry["sglang"]:
            return self._sglang.take(line, EVENTS[entry["sglang"]], fields, whole)
        if entry["details"]:
            return self._vllm.details(line, entry["details"], fields, whole)
        if entry["received"]:
            return self._vllm.received(line, entry["received"], fields, whole)
        return self._vllm.generated(line, entry["generated"], fields, whole)

    def _json(self, line: Line, text: str, wrappers: int) -> Found | None:
        values, whole = _json_values(text)
        results = [
            self._object(line, as_dict(value), whole or index < len(values) - 1, wrappers)
            for index, value in enumerate(values)
        ]
        if any(result is not None for result in results):
            return [one for result in results for one in result or ()]
        if not whole:
            self._warn(f"{line}: {CUT_LINE}")
        return None

    def _object(
        self, line: Line, entry: dict[str, Any], whole: bool, wrappers: int
    ) -> Found | None:
        if entry.get("event") in EVENTS.values():
            line = line.timed(entry.get("timestamp"))
            if not whole and entry["event"] == EVENTS["Finish"]:
                self._warn(f"{line}: {LOST_ANSWER}")
            return self._sglang.take(line, entry["event"], entry, whole)
        for stamp in _WRAPPED_TIME:
            line = line.timed(entry.get(stamp))
        body = as_dict(entry.get("body") or entry.get("request")) or entry
        if "messages" in body or "prompt" in body or (not whole and _opens_request(entry)):
            return [Logged.at(line, entry.get("custom_id"), body, None if whole else CUT_LINE)]
        inner = next((entry[key] for key in _WRAPPED if isinstance(entry.get(key), str)), None)
        if inner is None or not wrappers:
            return None
        lines = [(line, inner)]
        if "log" in entry and "stream" in entry:
            lines = self._docker.add(str(entry["stream"]), line, inner, inner.endswith("\n"))
        return [one for at, text in lines for one in self._counted(at, text, wrappers - 1)]


def _opens_request(entry: dict[str, Any]) -> bool:
    return "model" in entry or ("custom_id" in entry and "response" not in entry)


def _json_values(text: str) -> tuple[list[Any], bool]:
    """A line's objects, which are several in an array or where a line break was lost.

    If the second is false, the last object is only what could be saved of it.
    """
    values: list[Any] = []
    at = 0
    while start := _NEXT_OBJECT.match(text, at):
        try:
            value, at = _decoder.raw_decode(text, start.end())
        except (ValueError, RecursionError):
            return [*values, parse_value(text[start.end() :])], False
        values.append(value)
    return values, True
