"""From Python's objects to a request's body, so that both meet the same checks."""

import dataclasses
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from vlserve.errors import invalid
from vlserve.llm.params import SamplingParams
from vlserve.multimodal.formats import data_url
from vlserve.serving.request import Json

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs"}
_PROMPT_KEYS |= {"cache_salt", "multi_modal_uuids"}


def chat(messages: Any, params: SamplingParams, fields: Json) -> bytes:
    scores = {} if params.logprobs is None else {"logprobs": True, "top_logprobs": params.logprobs}
    given = {"messages": _messages(messages), "separate_reasoning": False}
    return _encode({**_sampling(params), **scores, **fields, **given})


def completion(prompt: Any, params: SamplingParams, fields: Json) -> bytes:
    given = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    if unknown := sorted(given.keys() - _PROMPT_KEYS):
        raise invalid(f"A prompt has no key {unknown[0]!r}.", unknown[0])
    given.pop("multi_modal_uuids", None)  # media are known by their bytes
    if "prompt_token_ids" in given:
        given["prompt"] = [int(token) for token in given.pop("prompt_token_ids")]
    elif not isinstance(given.get("prompt"), str):
        raise invalid("A prompt is a text, or has the key prompt or prompt_token_ids.", "prompt")
    if isinstance(media := given.get("multi_modal_data"), Mapping):
        given["multi_modal_data"] = {kind: _items(kind, each) for kind, each in media.items()}
    return _encode({**_sampling(params), **fields, **given})


def _sampling(params: SamplingParams) -> Json:
    fields = dataclasses.asdict(params)
    fields["vllm_xargs"] = fields.pop("extra_args")
    return {name: value for name, value in fields.items() if value is not None}


def _messages(value: Any) -> Any:
    """With each `image_pil` part as an `image` part."""
    if isinstance(value, list | tuple):
        return [_messages(item) for item in value]
    if isinstance(value, Mapping) and "image_pil" in value:
        options = {name: item for name, item in value.items() if name != "image_pil"}
        return options | {"type": "image", "image": value["image_pil"]}
    if isinstance(value, Mapping) and "content" in value:
        return {**value, "content": _messages(value["content"])}
    return value


def _items(kind: str, given: Any) -> list[Any]:
    if given is None:
        return []
    if kind != "video":
        return list(given) if isinstance(given, list | tuple) else [given]
    several = isinstance(given, list) and not any(map(_is_frame, given))
    return [_video(video) for video in (given if several else [given])]


def _is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", None) in (2, 3)


def _video(video: Any) -> Any:
    """vLLM takes frames in a pair with their metadata, which gives their rate."""
    if not isinstance(video, tuple):
        return video
    frames, about = video
    times = np.asarray(about.get("frames_indices", range(len(frames)))) / about["fps"]
    rate = (len(times) - 1) / np.ptp(times) if len(times) > 1 else about["fps"]
    return {"url": frames, "fps": float(rate)}


def _encode(body: Json) -> bytes:
    return msgspec.json.encode(_with_urls(body))


def _with_urls(value: Any) -> Any:
    """Pictures, files' contents and paths become data URLs, and a video's array a list of them."""
    if isinstance(value, Mapping):
        return {str(key): _with_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "ndim", None) == 4:
        return [_with_urls(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        value = value.read_bytes()
    elif isinstance(value, Image.Image):
        value = _lossless(value)
    elif hasattr(value, "__array__"):
        value = _lossless(_picture(np.asarray(value)))
    return data_url(value) if isinstance(value, bytes) else value


def _picture(array: np.ndarray[Any, Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[0] == 3 and array.shape[2] != 3:  # as torch lays it out
        array = array.transpose(1, 2, 0)
    scaled = array.dtype != np.uint8 and 0 < array.max() <= 1
    # Bicubic resizing of floats, as qwen-vl-utils does it, overshoots a little.
    if array.ndim not in (2, 3) or scaled or not -128 < array.min() <= array.max() < 384:
        raise ValueError("an array must be one image, with values from 0 to 255")
    return Image.fromarray(array.clip(0, 255).round().astype(np.uint8))


def _lossless(image: Image.Image) -> bytes:
    """With its orientation and profile, so that it is seen as its file would be."""
    file = io.BytesIO()
    image.load()  # a TIFF is turned as it loads, and then drops its orientation
    exif = Image.Exif()
    exif[Base.Orientation] = image.getexif().get(Base.Orientation, 1)
    image.save(file, "PNG" if image.mode in _PNG_MODES else "TIFF", exif=exif, compress_level=1)
    return file.getvalue()
