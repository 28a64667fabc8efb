"""vLLM's request log.

At debug level a request has a line with its JSON body, one with its rendered prompt and one with
its parameters, in that order. Older versions put the last two on one line and have no body.
"""

import json
import re
from typing import Any

from cachetools import LRUCache

from replay.importers import dumped, rendered
from replay.importers.fatal_step import FatalStep, logged_id
from replay.importers.found import CUT_LINE, OPEN_REQUESTS, Found, Logged, Open, Unclaimed, as_dict
from replay.importers.lines import Line
from replay.importers.reprs import parse_value
from vlserve.journal.records import Incident

TOO_LONG = "--max-log-len cut it"
ONLY_IN_DUMP = "the log names it only in the dump of a fatal step"
MAX_HELD_PROMPTS = 16

# What the server puts around the id that a body was logged with.
_DECORATION = re.compile(r"^(?:chat)?cmpl-(.+?)(?:[-_]\d{1,4})?$")
_NO_ID = "N/A"  # a generation's body has one, and a token count's has not
_TOKENIZE = "tokenize-"
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
_NOT_TEXT = re.compile(r"\[tool_calls: |<streaming_complete: ")


class Vllm:
    def __init__(self) -> None:
        self.max_log_len: int | None = None  # from the server's start-up lines
        self._cut_at: int | None = None  # the length of the latest body that was cut
        self._unclaimed = Unclaimed()
        self._bodies: LRUCache[str, Open] = LRUCache(OPEN_REQUESTS)
        self._open: LRUCache[str, Open] = LRUCache(OPEN_REQUESTS)
        self._prompts: dict[str, tuple[Line, dict[str, Any], bool]] = {}
        self._output_ids: tuple[str, Any] = ("", None)
        self._fatal: FatalStep | None = None

    def body(self, line: Line, name: str, text: str) -> Found | None:
        if name == _NO_ID:
            return None
        body, problem = self._parse_body(text.rstrip(), line.ended)
        if not problem and not _generates(body):
            return None
        request = Logged.at(line, name, dumped.vllm_body(body), problem)
        known = self._bodies[name] = Open.of(request)
        self._unclaimed.add(known)
        return [request]

    def _parse_body(self, text: str, ended: bool) -> tuple[dict[str, Any], str | None]:
        """Some versions always drop the last character. A cut may happen to look like that."""
        limited = len(text) in (self.max_log_len, self._cut_at)
        for ending in ("", "}") if ended and not limited else ("",):
            try:
                return as_dict(json.loads(text + ending)), None
            except (ValueError, RecursionError):
                continue
        self._cut_at = len(text)
        return as_dict(parse_value(text)), TOO_LONG if limited else CUT_LINE

    def details(self, line: Line, name: str, fields: dict[str, Any], whole: bool) -> Found | None:
        if name.startswith(_TOKENIZE):
            return None
        self._prompts[name] = (line, fields, whole)
        return self.flush(keep=MAX_HELD_PROMPTS)

    def flush(self, keep: int = 0) -> Found:
        """Requests whose prompt was logged, and whose parameters were not."""
        found: Found = []
        for name in list(self._prompts)[: max(len(self._prompts) - keep, 0)]:
            found += self.received(self._prompts[name][0], name, {}, whole=False) or []
        return found

    def received(self, line: Line, name: str, fields: dict[str, Any], whole: bool) -> Found | None:
        _, details, details_whole = self._prompts.pop(name, (line, {}, True))
        fields = {key.replace(" ", "_"): value for key, value in (details | fields).items()}
        params = as_dict(fields.get("params") or fields.get("sampling_params"))
        if name.startswith(_TOKENIZE) or (whole and "temperature" not in params):
            return None  # a token count, an embedding or a score
        if known := self._body_of(line, name, fields.get("prompt")):
            self._open[name] = known
            return []
        body, problem = self._prompt_fields(name, fields)
        constraint = as_dict(params.get("structured_outputs") or params.get("guided_decoding"))
        params["structured_outputs"] = {k: constraint[k] for k in _CONSTRAINTS if constraint.get(k)}
        body |= rendered.sampling_fields(params)
        # The parameters are all there only if the line goes on past them.
        whole = whole and details_whole and (line.ended or "lora_request" in fields)
        request = Logged.at(line, name, body, problem if whole else CUT_LINE)
        self._open[name] = Open.of(request)
        return [request]

    def _body_of(self, line: Line, name: str, prompt: object) -> Open | None:
        """A client's X-Request-Id header changes the id between the body's line and the rest."""
        if known := self._named_body(name):
            self._unclaimed.discard(known)
            return known
        return self._unclaimed.claim(line, None if self._is_limited(prompt) else prompt)

    def _named_body(self, name: str) -> Open | None:
        bare = name.removeprefix("chatcmpl-")
        return self._bodies.get(bare) or self._bodies.get(_DECORATION.sub(r"\1", name))

    def _is_limited(self, value: object) -> bool:
        return isinstance(value, str | list) and len(value) == self.max_log_len

    def _prompt_fields(
        self, name: str, fields: dict[str, Any]
    ) -> tuple[dict[str, Any], str | None]:
        prompt, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        body, problem = rendered.prompt_fields(prompt, ids, [])
        completion = name.startswith("cmpl-")
        if not isinstance(prompt, str):
            if not problem and not completion:
                problem = "the log holds only token ids, which may stand for images"
            return body, TOO_LONG if self._is_limited(ids) else problem
        # The limit counts characters in the one and tokens in the other.
        if self._is_limited(prompt) or (isinstance(ids, list) and len(ids) == len(prompt) > 8):
            return body, TOO_LONG
        if completion:
            return body, None
        if rendered.has_placeholder(prompt):
            problem = rendered.NO_IMAGE
        elif prompt.startswith("<|im_start|>") and not rendered.split_turns(prompt):
            problem = "its prompt ends before the answer's turn, as after --max-log-len"
        return rendered.chat_fields(prompt) or body, problem

    def generated(self, line: Line, name: str, fields: dict[str, Any], whole: bool) -> Found:
        if "output" not in fields:
            self._output_ids = (name, fields.get("output_token_ids") if whole else None)
            return []
        known = self._open.pop(name, None)
        if not known or not whole or "finish_reason" not in fields:
            return []
        earlier = self._output_ids[1] if self._output_ids[0] == name else None
        text, ids = fields["output"], fields.get("output_token_ids", earlier)
        if self._is_limited(text) or _NOT_TEXT.match(str(text)):
            text = None
        reason = fields["finish_reason"]
        reason = str(reason) if reason in ("stop", "length", "tool_calls") else None
        return known.answer(line, text, None if self._is_limited(ids) else ids, reason)

    def dump_begins(self, line: Line, text: str) -> Found:
        earlier = self.fault()
        self._fatal = FatalStep(line)
        return earlier + (self.dump_continues(text) or [])

    def dump_continues(self, text: str) -> Found | None:
        if self._fatal is None:
            return None
        return self.fault() if self._fatal.read(text) else []

    def fault(self) -> Found:
        """The fatal step that is being read, with a request for each id that has none yet."""
        step, self._fatal = self._fatal, None
        if step is None:
            return []
        found, keys = self.flush(), []
        for engines_id in step.ids:
            name = logged_id(engines_id)
            known = self._open.get(engines_id) or self._open.get(name) or self._named_body(name)
            if known is None:
                found.append(request := Logged.at(step.line, name, {"messages": []}, ONLY_IN_DUMP))
                known = self._open[name] = Open.of(request)
            keys.append(known.key)
        detail = f"vLLM's engine failed in a step, which line {step.line.number} of the log dumps"
        suspects = tuple(dict.fromkeys(keys))
        return [
            *found,
            Incident(kind="exception", detail=detail, time=step.line.time, suspects=suspects),
        ]


def _generates(body: dict[str, Any]) -> bool:
    """vLLM gives every chat a `tool_choice`, and a chat to be embedded `add_special_tokens`."""
    if "messages" not in body:
        return "prompt" in body
    embeds = "add_special_tokens" in body or "encoding_format" in body
    return "tool_choice" in body or not embeds
