"""Reading a checkpoint's JSON files, with errors that name the file and the field."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from vlserve.errors import UsageError
from vlserve.text import read_text

T = TypeVar("T")
Config = dict[str, Any]
Size = Annotated[int, msgspec.Meta(ge=1)]
# The bounds keep out NaN and infinity.
Finite = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_json(path: Path) -> Config:
    """Empty for a file that does not exist."""
    try:
        value = json.loads(read_text(path))  # which, unlike msgspec, takes `Infinity`
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UsageError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path.name} does not hold a JSON object")
    return value


def image_processor(folder: Path) -> Config:
    """transformers saves it inside the processor's config; published folders keep it apart."""
    nested = read_json(folder / "processor_config.json").get("image_processor")
    return nested or read_json(folder / "preprocessor_config.json")


def video_processor(folder: Path) -> Config:
    """Older folders have one config for images and video."""
    nested = read_json(folder / "processor_config.json").get("video_processor")
    return nested or read_json(folder / "video_preprocessor_config.json") or image_processor(folder)


def typed(value: Any, kind: type[T], where: str) -> T:
    """A null field counts as absent."""
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where}: {error}") from error


def weight_names(folder: Path) -> list[str]:
    """The files that hold the weights. Shards follow the index: their names have no pattern."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHT_INDEX).exists():
        return [WEIGHTS]
    index = typed(read_json(folder / WEIGHT_INDEX), _Index, WEIGHT_INDEX)
    names = sorted(set(index.weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UsageError(f"{WEIGHT_INDEX} names {name}, which is outside the model's folder")
    return names
