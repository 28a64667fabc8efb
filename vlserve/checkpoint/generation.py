"""A checkpoint's stop tokens and sampling defaults."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from vlserve.checkpoint.files import read_json, typed
from vlserve.checkpoint.special_tokens import read_special_tokens
from vlserve.spec import Positive


class _Stops(Struct):
    eos_token_id: int | list[int] = []


class _Sampling(Struct):
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Positive | None = None


class _Token(Struct):
    content: str
    id: int = -1


class _TokenizerConfig(Struct):
    added_tokens_decoder: dict[int, _Token] = {}


class _Tokenizer(Struct):
    added_tokens: list[_Token] = []


def stop_token_ids(folder: Path, generation: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """The union of three sources, since each alone leaves out the end of a turn in some model."""
    config = read_json(folder / "config.json")
    ids = _tokenizer_stops(folder)
    for source, where in (
        (config, "config.json"),
        (config.get("text_config") or {}, "config.json"),
        (generation, "generation_config.json"),
    ):
        stops = typed(source, _Stops, where).eos_token_id
        ids += stops if isinstance(stops, list) else [stops]
    return tuple(sorted({token for token in ids if 0 <= token < vocab_size}))


def _tokenizer_stops(folder: Path) -> list[int]:
    name = "tokenizer_config.json"
    config = typed(read_json(folder / name), _TokenizerConfig, name)
    eos = read_special_tokens(folder).named.get("eos_token")
    ids = [index for index, token in config.added_tokens_decoder.items() if token.content == eos]
    if ids or not eos:
        return ids
    tokenizer = typed(read_json(folder / "tokenizer.json"), _Tokenizer, "tokenizer.json")
    return [token.id for token in tokenizer.added_tokens if token.content == eos]


def sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    """Only what the file states. `do_sample: false` is a temperature of 0."""
    stated = structs.asdict(typed(generation, _Sampling, "generation_config.json"))
    if not stated.pop("do_sample"):
        stated["temperature"] = 0.0
    return {name: value for name, value in stated.items() if value is not None}
