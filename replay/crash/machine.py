"""Fit a bundle to this machine, and say how the two differ."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import structs

from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.journal.bundle import MANIFEST, Bundle
from vlserve.journal.manifest import server_manifest
from vlserve.messages import Capacity
from vlserve.resources import usable_cores
from vlserve.spec import Checkpoint

# No setting that is a path, an address or a template is ever taken from a bundle.
HONOURED = (
    "load_format",
    "dtype",
    "quantization",
    "threads",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "attention_backend",
    "enforce_eager",
    "deterministic",
    "speculative_decoding",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "watchdog_timeout",
)
# Rebuilding a cache in smaller steps than this would be slow.
MIN_STEP_TOKENS = 512


@dataclass(frozen=True)
class Overrides:
    """What the user asked for, in place of what the bundle says."""

    model: str | None = None
    device: str | None = None
    dtype: str | None = None
    kv_cache_memory_bytes: int | None = None
    watchdog_timeout: float | None = None
    chat_template: str | None = None


def find_checkpoint(bundle: Bundle, model: str | None) -> Checkpoint:
    manifest = bundle.manifest
    weights = manifest.settings.get("load_format") != "dummy"
    if model is not None:
        checkpoint = load_checkpoint(model, weights=weights)
    elif manifest.model is None:
        raise UsageError(f"{MANIFEST} names no model: pass --model")
    else:
        commit = re.fullmatch(r"[0-9a-f]{40}", manifest.revision or "")
        try:
            checkpoint = load_checkpoint(
                manifest.model, commit[0] if commit else None, weights=weights
            )
        except UsageError as error:
            raise UsageError(
                f"the bundle's model is not at hand, so pass --model: {error}"
            ) from None
    if misfit := _misfit(bundle, checkpoint):
        raise UsageError(f"{checkpoint.name} cannot run a bundle of {manifest.model}: {misfit}")
    return checkpoint


def _misfit(bundle: Bundle, checkpoint: Checkpoint) -> str | None:
    vision = checkpoint.vision
    for sequence in bundle.sequences.values():
        if (highest := max(sequence.token_ids + sequence.output)) >= checkpoint.text.vocab_size:
            return f"it has no token {highest}"
        for span in sequence.spans:
            if vision is None:
                return "it takes no images"
            unit = vision.patch_size * vision.merge_size
            if span.shape[1:] != (span.grid[1] * unit, span.grid[2] * unit):
                return "it cuts images into patches of another size"
    return None


def settings_to_try(bundle: Bundle, checkpoint: Checkpoint, asked: Overrides) -> list[Settings]:
    """The recorded settings, then the least that any machine needs to run the same steps."""
    manifest = bundle.manifest
    honoured = {name: manifest.settings[name] for name in HONOURED if name in manifest.settings}
    try:
        recorded = msgspec.convert(honoured, Settings)
    except msgspec.ValidationError as error:
        raise UsageError(f"{MANIFEST}: in `settings`: {error}") from None
    recorded = structs.replace(
        recorded,
        model=checkpoint.name,
        device=device_kind(manifest.engine),
        block_size=manifest.limits.block_size,
        threads=recorded.threads and min(recorded.threads, usable_cores()),
        max_num_seqs=manifest.limits.max_num_seqs,
        max_num_batched_tokens=manifest.limits.max_num_batched_tokens,
    )
    chunks = [step.chunks for step in bundle.steps]
    lengths = [len(s.token_ids) + len(s.output) for s in bundle.sequences.values()]
    plain = structs.replace(
        recorded,
        device="auto",
        dtype="auto",
        quantization=None if recorded.quantization == "int8" else recorded.quantization,
        attention_backend="auto",
        deterministic=False,
        kv_cache_dtype="auto",
        kv_cache_memory_bytes=None,
        max_model_len=min(max([MIN_STEP_TOKENS, *lengths]) + 8, manifest.limits.max_model_len),
        max_num_seqs=max([1, *map(len, chunks)]),
        max_num_batched_tokens=max([MIN_STEP_TOKENS, *(sum(c.count for c in s) for s in chunks)]),
    )
    choices = [recorded, plain]
    # An overflow comes back only in the number format in which it happened.
    if (dtype := manifest.engine.get("dtype")) in ("float32", "bfloat16", "float16"):
        choices.insert(1, structs.replace(plain, dtype=dtype))
    if asked.device not in (None, "auto") and not str(asked.device).startswith(recorded.device):
        del choices[0]
    given: dict[str, Any] = {k: v for k, v in vars(asked).items() if v is not None}
    choices = [structs.replace(choice, **given) for choice in choices]
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


def device_kind(details: dict[str, str]) -> str:
    return "cpu" if details.get("device", "cpu").startswith("cpu") else "cuda"


def differences(bundle: Bundle, checkpoint: Checkpoint, capacity: Capacity) -> list[str]:
    then = bundle.manifest
    now = server_manifest(Settings(), checkpoint, capacity.details)
    facts = [("model", then.model, now.model), ("revision", then.revision, now.revision)]
    for old, new in (
        (then.engine, now.engine),
        (then.hardware, now.hardware),
        (then.versions, now.versions),
    ):
        facts += [(name, old.get(name), new.get(name)) for name in {**old, **new}]
    return [
        f"{name}: {old or 'none'} then, {new or 'none'} now"
        for name, old, new in facts
        if old != new
    ]
