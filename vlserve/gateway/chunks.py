"""From another engine's chat and completion replies, whole or in chunks, to our events."""

from typing import Any

from vlserve.gateway.client import Broken
from vlserve.serving.events import Call, Delta, Extra, Score, Usage
from vlserve.serving.request import Json

# What events carry themselves. The rest goes on as it is, in their `extra`.
_REPLY = frozenset({"id", "object", "created", "model", "choices", "usage"})
_CHOICE = frozenset({"index", "delta", "message", "text", "finish_reason", "token_ids"})
_MESSAGE = frozenset({"role", "content", "reasoning", "reasoning_content", "tool_calls"})
_USAGE = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_IN_EVERY_CHUNK = {"system_fingerprint", "service_tier"}


def read(reply: Json, asked: Json, continued: bool = False) -> tuple[list[Delta], Usage | None]:
    """The usage is the attempt's so far. `asked` is the client's body."""
    try:
        usage = _usage(reply)
        if not (reply.get("usage") or asked.get("timings_per_token")):
            reply.pop("timings", None)  # it was we who asked
        if continued or not asked.get("return_token_ids"):
            for holder in (reply, *(reply.get("choices") or ())):
                holder.pop("prompt_token_ids", None)  # the prompt is ours, or it was we who asked
        deltas = _deltas(reply)
    except (TypeError, ValueError, LookupError, AttributeError):
        raise Broken("its reply has the wrong shape") from None
    return deltas, usage


def adds(extra: Extra | None) -> bool:
    """Whether a chunk that says nothing else is worth passing on."""
    return extra is not None and bool(
        extra.choice or extra.message or extra.reply.keys() - _IN_EVERY_CHUNK
    )


def _deltas(reply: Json) -> list[Delta]:
    deltas = []
    for choice in reply.get("choices") or ():
        whole = "message" in choice
        message = choice.get("delta") or choice.get("message") or {}
        delta = Delta(
            int(choice.get("index") or 0),
            _text(message.get("content") or choice.get("text")),
            choice.get("token_ids") or (),
            _text(message.get("reasoning_content") or message.get("reasoning")),
            finish=_text(choice.get("finish_reason")) or None,
        )
        if calls := message.get("tool_calls"):
            delta.calls = [_call(place, call) for place, call in enumerate(calls)]
        if logprobs := choice.get("logprobs"):
            delta.scores = [_score(entry) for entry in logprobs.get("content") or ()]
        if isinstance(stop := choice.get("stop_reason") or choice.get("matched_stop"), str):
            delta.stop = stop
        nulls = whole or delta.finish is not None  # in each chunk they would only cost time
        rest = _rest(reply, _REPLY, nulls), _rest(choice, _CHOICE, nulls)
        if (in_message := _rest(message, _MESSAGE, nulls)) or any(rest):
            delta.extra = Extra(reply=rest[0], choice=rest[1], message=in_message)
        deltas.append(delta)
    return deltas


def _usage(reply: Json) -> Usage | None:
    if not (usage := reply.get("usage")):
        if "predicted_n" not in (timings := reply.get("timings") or {}):  # llama.cpp's
            return None
        cached = int(timings.get("cache_n") or 0)
        return Usage(
            prompt_tokens=cached + int(timings["prompt_n"]),
            cached_tokens=cached,
            completion_tokens=int(timings["predicted_n"]),
        )
    return Usage(
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        cached_tokens=_detail(usage, "prompt_tokens_details", "cached_tokens"),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        reasoning_tokens=_detail(usage, "completion_tokens_details", "reasoning_tokens"),
        extra=Extra(reply=_rest(reply, _REPLY, False), usage=_rest(usage, _USAGE, False)),
    )


def _rest(holder: Json, known: frozenset[str], nulls: bool) -> Json:
    return {k: v for k, v in holder.items() if k not in known and (nulls or v is not None)}


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError("a text is no string")
    return value or ""


def _call(place: int, call: Json) -> Call:
    function = call.get("function") or {}
    index = place if call.get("index") is None else int(call["index"])
    name, arguments = function.get("name") or None, _text(function.get("arguments"))
    return Call(index, name, arguments, call.get("id"))


def _score(entry: Json) -> Score:
    data = bytes(entry.get("bytes") or _text(entry.get("token")).encode())
    top = [_score(other) for other in entry.get("top_logprobs") or ()]
    return Score(entry.get("id"), data, entry.get("logprob"), top)


def _detail(usage: Json, group: str, name: str) -> int:
    return int((usage.get(group) or {}).get(name) or usage.get(name) or 0)
