"""From a request's fields to `SamplingParams`."""

import hashlib
from collections.abc import Iterable

from msgspec import structs

from vlserve.errors import ApiError, UsageError, invalid
from vlserve.serving.body import convert
from vlserve.serving.request import Json, Repetition, Request, Sampling
from vlserve.spec import Checkpoint
from vlserve.types import RepetitionDetection, SamplingParams

# Below these, sampling is the same as taking the likeliest token, and the arithmetic is unsafe.
MIN_TEMPERATURE = 1e-5
MIN_TOP_P = 1e-9

_OPENAI_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_SHAPE = {"temperature", "top_p", "top_k"}
_OVERRIDABLE = (*_OPENAI_DEFAULTS, "presence_penalty", "frequency_penalty", "max_new_tokens")


class Overrides:
    """--override-generation-config: fields that count as sent, unless a request has its own."""

    def __init__(self, given: Json) -> None:
        flag = "--override-generation-config"
        if unknown := sorted(given.keys() - _OVERRIDABLE):
            raise UsageError(f"{flag} takes {', '.join(_OVERRIDABLE)}, and not {unknown[0]}.")
        try:
            read = convert(given | {"max_tokens": given.get("max_new_tokens")}, Sampling)
        except ApiError as error:
            message = error.message.replace("max_tokens", "max_new_tokens")
            raise UsageError(f"{flag}: {message}") from None
        self._cap = read.max_tokens
        self._values = {name: getattr(read, name) for name in given.keys() - {"max_new_tokens"}}

    def apply(self, request: Request) -> Request:
        values = {name: v for name, v in self._values.items() if not _sent(request, name)}
        if self._cap:
            values["max_tokens"] = min(self._cap, request.sampling.max_tokens or self._cap)
        if not values:
            return request
        return structs.replace(request, sampling=structs.replace(request.sampling, **values))


def sampling_params(
    request: Request, checkpoint: Checkpoint, grammar: str | None
) -> SamplingParams:
    """All but what needs a tokenizer, and what differs between a request's choices."""
    sampling, vocabulary = request.sampling, checkpoint.text.vocab_size
    allowed = tuple(dict.fromkeys(sampling.allowed_token_ids or ()))
    _check_ids(allowed, vocabulary, "allowed_token_ids")
    _check_ids(request.no_repeat.whitelist if request.no_repeat else (), vocabulary, "vllm_xargs")
    _check_ids(sampling.logit_bias, vocabulary, "logit_bias")
    _check_ids(sampling.stop_token_ids, vocabulary, "stop_token_ids")
    if grammar is not None and (sampling.ignore_eos or sampling.min_tokens):
        param = "ignore_eos" if sampling.ignore_eos else "min_tokens"
        raise invalid(f"{param} cannot be used when a format decides where the answer ends.", param)
    stops = [*(() if sampling.ignore_eos else checkpoint.stop_token_ids), *sampling.stop_token_ids]
    if sampling.min_tokens and len(set(stops)) >= vocabulary:
        raise invalid("stop_token_ids leaves no token to reach min_tokens with.", "stop_token_ids")
    if sampling.min_tokens and allowed and set(allowed) <= set(stops):
        raise invalid(
            "Every allowed token stops the answer before min_tokens.", "allowed_token_ids"
        )

    given = {name: v for name in _OPENAI_DEFAULTS if (v := getattr(sampling, name)) is not None}
    # Mixing the two would let a checkpoint's top_k of 1 cancel the request's temperature.
    dropped = _SHAPE if given.keys() & _SHAPE else ()
    own = {name: v for name, v in checkpoint.sampling_defaults.items() if name not in dropped}
    value = _OPENAI_DEFAULTS | own | given
    greedy = value["temperature"] < MIN_TEMPERATURE or value["top_p"] < MIN_TOP_P
    return SamplingParams(
        max_tokens=1,
        temperature=0.0 if greedy else value["temperature"],
        top_p=1.0 if greedy else value["top_p"],
        top_k=int(value["top_k"]) if 0 < value["top_k"] < vocabulary else 0,
        min_p=value["min_p"],
        repetition_penalty=value["repetition_penalty"],
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=tuple(sampling.logit_bias.items()),
        min_tokens=sampling.min_tokens,
        stop_token_ids=tuple(dict.fromkeys(stops)),
        logprobs=request.logprobs,
        grammar=grammar,
        allowed_token_ids=allowed,
        no_repeat=request.no_repeat,
        repetition_detection=_detection(sampling.repetition_detection),
    )


def answer_length(sampling: Sampling, prompt_tokens: int, context: int) -> int:
    """Clients send one `max_tokens` for every turn and every server, so it is only a ceiling."""
    room = context - prompt_tokens
    if sampling.min_tokens > room:
        raise invalid(
            f"This model's maximum context length is {context} tokens. The prompt has "
            f"{prompt_tokens}, so min_tokens can be at most {room}.",
            "min_tokens",
            "context_length_exceeded",
        )
    length = min(sampling.max_tokens or room, room)
    if sampling.min_tokens > length:
        raise invalid(f"min_tokens can be at most {length}, the longest answer.", "min_tokens")
    return length


def choice_seed(seed: int, index: int) -> int:
    """The first choice draws as it would alone. Hashing keeps nearby seeds' choices apart."""
    seed %= 1 << 64
    if index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest())


def _sent(request: Request, name: str) -> bool:
    """Only the body tells a penalty of 0 from none, and only `sampling` knows other spellings."""
    return bool(getattr(request.sampling, name)) or request.body.get(name) is not None


def _detection(given: Repetition | None) -> RepetitionDetection | None:
    if given is None or not given.max_pattern_size:
        return None
    if given.min_count < 2 or given.min_pattern_size > given.max_pattern_size:
        message = "It needs a min_count of 2 or more, and min_pattern_size <= max_pattern_size."
        raise invalid(f"Invalid repetition_detection. {message}", "repetition_detection")
    return RepetitionDetection(given.min_pattern_size or 1, given.max_pattern_size, given.min_count)


def _check_ids(ids: Iterable[int], vocabulary: int, param: str) -> None:
    if not all(0 <= token < vocabulary for token in ids):
        raise invalid(f"{param} takes token ids from 0 to {vocabulary - 1}.", param)
