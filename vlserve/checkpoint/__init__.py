"""From a hub id or a folder to a `Checkpoint`. Imports neither torch nor transformers."""

from pathlib import Path

from vlserve.checkpoint import hub
from vlserve.checkpoint.defaults import with_defaults
from vlserve.checkpoint.files import WEIGHTS, read_json, weight_names
from vlserve.checkpoint.generation import sampling_defaults, stop_token_ids
from vlserve.checkpoint.quantization import check_flag, read_quantization
from vlserve.checkpoint.registry import family, supported_type
from vlserve.checkpoint.shards import check_size
from vlserve.config import Settings
from vlserve.errors import Unsupported, UsageError
from vlserve.spec import Checkpoint

GATEWAY = "An engine that runs it can serve behind `vlserve gateway --upstream URL`"


def load_checkpoint(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    quantization: str | None = None,
    ranks: int = 1,
) -> Checkpoint:
    """Whatever makes the model unusable is refused before its weights are downloaded."""
    try:
        folder = _local_folder(model)
        if folder is not None:
            checkpoint = describe(model, folder)
            check_flag(quantization, checkpoint.quantization)
            check_size(checkpoint.text, ranks)
        else:
            folder = hub.fetch_config(model, revision)
            stated = read_json(folder / "config.json")
            supported_type(stated)
            check_flag(quantization, read_quantization(stated))
            hub.fetch_small_files(model, folder)
            checkpoint = describe(model, folder, commit=folder.name)
            check_size(checkpoint.text, ranks)
            if weights:
                hub.fetch_weights(model, folder)
        if weights:
            _check_files(folder)
    except (UsageError, OSError) as error:
        cause = " ".join(str(error).split())
        advice = f". {GATEWAY}" if isinstance(error, Unsupported) else ""
        raise UsageError(f"cannot load {model}: {cause}{advice}") from error
    return checkpoint


def checkpoint_for(settings: Settings) -> Checkpoint:
    return load_checkpoint(
        settings.model,
        settings.revision,
        weights=settings.reads_weights,
        quantization=settings.quantization,
        ranks=settings.tensor_parallel_size,
    )


def describe(name: str, folder: Path, commit: str | None = None) -> Checkpoint:
    """Reads the folder's JSON files, and none of its weights."""
    if not (folder / "config.json").is_file():
        raise UsageError("the folder has no config.json")
    stated = read_json(folder / "config.json")
    model_type = supported_type(stated)
    readers, config = family(model_type), with_defaults(stated)
    text = readers.text(config)
    generation = read_json(folder / "generation_config.json")
    return Checkpoint(
        name=name,
        revision=commit,
        folder=str(folder),
        family=model_type,
        config=config,
        dtype=config["dtype"] or (config.get("text_config") or config).get("dtype") or "float32",
        text=text,
        vision=readers.vision(config, folder) if readers.vision else None,
        stop_token_ids=stop_token_ids(folder, generation, text.vocab_size),
        sampling_defaults=sampling_defaults(generation),
        quantization=read_quantization(stated),
    )


def _local_folder(model: str) -> Path | None:
    if not model.strip():
        raise UsageError("the model's name is empty")
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise UsageError("that is a file; give the folder that holds config.json and the weights")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise UsageError("there is no such folder")
    return None


def _check_files(folder: Path) -> None:
    for name in weight_names(folder):
        if not (folder / name).is_file():
            # A missing shard is a broken folder. With no index, the weights are in another format.
            raise (Unsupported if name == WEIGHTS else UsageError)(
                f"{name} is missing; weights are read from safetensors files only, "
                "never from .bin, .pt or .gguf files"
            )
