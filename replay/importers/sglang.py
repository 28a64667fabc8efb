"""SGLang's request log, text or JSON.

A request has up to three entries: as an OpenAI client sent it, as the engine received it, and as
it finished. The first of them that the log has becomes the request.
"""

from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from replay.importers import dumped, rendered
from replay.importers.found import (
    CUT_LINE,
    OPEN_REQUESTS,
    Found,
    Logged,
    Open,
    Unclaimed,
    as_dict,
    as_list,
)
from replay.importers.lines import Line
from replay.importers.wholeness import is_cut

EVENTS = {
    "Receive OpenAI": "request.received.openai",
    "Receive": "request.received",
    "Finish": "request.finished",
}
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_CONSTRAINTS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
_DEFAULTS = {"temperature": 1.0, "max_new_tokens": 128}
_PROBE = "HEALTH_CHECK"  # how the id of the generation behind /health begins
_PER_REQUEST = ("rid", "text", "input_ids", "image_data", "video_data", "audio_data")


class Sglang:
    def __init__(self) -> None:
        self._unclaimed = Unclaimed()
        self._open: LRUCache[str, Open] = LRUCache(OPEN_REQUESTS)

    def take(self, line: Line, event: str, entry: dict[str, Any], whole: bool) -> Found | None:
        """None if the entry is not about generating."""
        obj = as_dict(entry.get("obj"))
        if event == "request.received.openai":
            return self._sent(line, obj, whole)
        params = as_list(obj.get("sampling_params"))
        if params and as_dict(params[0]).get("max_new_tokens") == 0:
            return None  # an embedding or a score
        if "rid" not in obj:
            obj["rid"] = entry.get("rid")
        if str(obj["rid"]).startswith(_PROBE):
            return None
        if event == "request.received":
            return self._received(line, _unbatch(obj), whole)
        return self._finished(line, obj, as_dict(entry.get("out")), whole)

    def _sent(self, line: Line, body: dict[str, Any], whole: bool) -> Found | None:
        if whole and "messages" not in body and "prompt" not in body:
            return None
        if "add_special_tokens" in body and "ignore_eos" not in body:
            return None  # the defaults of /tokenize, and not those of a generation
        name = body.pop("rid", None)
        request = Logged.at(line, name, dumped.sglang_body(body), None if whole else CUT_LINE)
        self._unclaimed.add(Open.of(request))
        return [request]

    def _received(self, line: Line, objs: list[dict[str, Any]], whole: bool) -> Found:
        images = _flat(objs[0].get("image_data"))
        image = str(as_dict(images[0]).get("url", images[0]))[-64:] if images and whole else ""
        sent = self._unclaimed.claim(line, objs[0].get("text"), image)
        found: Found = []
        for obj in objs:
            if not sent:
                found.append(request := _request(line, obj, whole))
            self._open[str(obj.get("rid"))] = sent or replace(Open.of(request), ending="")
        return found

    def _finished(self, line: Line, obj: dict[str, Any], out: dict[str, Any], whole: bool) -> Found:
        meta, found = as_dict(out.get("meta_info")), Found()
        latency = meta.get("e2e_latency")
        known = self._open.pop(str(obj["rid"]), None)
        if not known:
            # Each of a request's several answers finishes under an id of its own.
            if as_dict(obj.get("sampling_params")).get("n") not in (None, 1) or not obj["rid"]:
                return []
            began = None
            if line.time and isinstance(latency, int | float) and 0 <= latency < line.time:
                began = line.time - latency
            found.append(request := _request(line, obj, whole, began))
            known = replace(Open.of(request), ending="")
        # The prompt may show only now, and with it that two lines were wrongly taken for a pair.
        prompt = obj.get("text")
        if not whole or not out or (isinstance(prompt, str) and known.ending not in prompt):
            return found
        text, ids = (None if is_cut(out.get(k)) else out.get(k) for k in ("text", "output_ids"))
        if isinstance(ids, list) and len(ids) != meta.get("completion_tokens", len(ids)):
            text = ids = None  # only a stream's last piece
        reason = as_dict(meta.get("finish_reason")).get("type")
        return (
            found if reason == "abort" else found + known.answer(line, text, ids, reason, latency)
        )


def _flat(value: object) -> list[Any]:
    return [item for group in as_list(value) for item in as_list(group)]


def _unbatch(obj: dict[str, Any]) -> list[dict[str, Any]]:
    """A batch has a list in each field, with every prompt repeated once for each answer."""
    params = as_list(obj.get("sampling_params")) or [{}]
    ids = as_list(obj.get("input_ids"))
    prompts = obj.get("text") or (ids if ids and isinstance(ids[0], list) else None)
    if not isinstance(prompts, list):
        return [obj]
    n = as_dict(params[0]).get("n")
    count = (
        len(prompts) // n if type(n) is int and n > 1 and len(prompts) % n == 0 else len(prompts)
    )
    batched = [
        name for name in (*_PER_REQUEST, "sampling_params") if isinstance(obj.get(name), list)
    ]
    return [
        obj | {name: obj[name][index] if index < len(obj[name]) else None for name in batched}
        for index in range(count)
    ]


def _request(line: Line, obj: dict[str, Any], whole: bool, time: float | None = None) -> Logged:
    text, images = obj.get("text"), _flat(obj.get("image_data"))
    body, problem = rendered.prompt_fields(text, obj.get("input_ids"), images)
    if isinstance(body.get("prompt"), str) and not is_cut(text):
        body = rendered.chat_fields(body["prompt"]) or body
    if "image_data" not in obj and isinstance(text, str) and rendered.has_placeholder(text):
        problem = rendered.NO_IMAGE
    if _flat(obj.get("video_data")) or _flat(obj.get("audio_data")) or obj.get("input_embeds"):
        problem = "it had video, audio or embeddings"
    given = _DEFAULTS | as_dict(obj.get("sampling_params"))
    params = {_RENAMED.get(name, name): value for name, value in given.items()}
    constraints = {new: given[old] for old, new in _CONSTRAINTS.items() if given.get(old)}
    body |= rendered.sampling_fields(params | {"structured_outputs": constraints})
    if obj.get("stream") is True:
        body["stream"] = True
    return Logged.at(line, obj.get("rid"), body, problem if whole else CUT_LINE, time)
