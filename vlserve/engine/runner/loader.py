"""Loads a model, and gives it the runner that suits its device."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from msgspec import structs

from vlserve.checkpoint.shards import Shard
from vlserve.config import Settings
from vlserve.engine.interface import Runner
from vlserve.engine.ranks.leader import lead
from vlserve.engine.runner import memory
from vlserve.engine.runner.gpu_runner import GpuRunner
from vlserve.engine.runner.model_runner import ModelRunner, out_of_memory
from vlserve.errors import UsageError
from vlserve.kernels.quantized import FP8_BY_ROW
from vlserve.kernels.reference import Kernels
from vlserve.kernels.select import select_kernels
from vlserve.layers.files import TensorFiles
from vlserve.layers.ranks import SINGLE, Ranks
from vlserve.layers.weights import RandomWeights, Weights, in_decoder_layer
from vlserve.models import build_model
from vlserve.models.interface import Model
from vlserve.resources import available_memory, usable_cores
from vlserve.spec import Checkpoint, Scheme

log = logging.getLogger(__name__)


def load(settings: Settings, checkpoint: Checkpoint, tick: Callable[[], None]) -> Runner:
    if (settings.max_model_len or 0) > checkpoint.text.max_positions:
        raise UsageError(
            f"--max-model-len {settings.max_model_len} is longer than the model's context; "
            f"use at most {checkpoint.text.max_positions}"
        )
    settings = structs.replace(settings, threads=settings.threads or _default_threads())
    if settings.tensor_parallel_size > 1:
        return lead(settings, checkpoint, tick, load_rank)
    return load_rank(settings, checkpoint, tick, SINGLE)


def load_rank(
    settings: Settings, checkpoint: Checkpoint, tick: Callable[[], None], ranks: Ranks
) -> ModelRunner:
    """This process's part of the model. All ranks call it together."""
    torch.set_num_threads(settings.threads or 1)
    own = Shard(ranks.rank, ranks.size).split_decoder("", checkpoint.text)
    kernels = select_kernels(settings, structs.replace(checkpoint, text=own), tick)
    if len(set(ranks.exchange(kernels.dtype))) > 1:
        raise UsageError("these GPUs differ in their number formats; use --dtype float16")
    try:
        with out_of_memory(), torch.inference_mode():
            model = _load_model(settings, checkpoint, kernels, ranks)
            runner = GpuRunner if kernels.device.type == "cuda" else ModelRunner
            return runner(settings, checkpoint, model)
    except MemoryError as error:
        raise UsageError(f"not enough memory to load {checkpoint.name}: {error}") from error


def _default_threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return (int(stated) if stated.isdecimal() else 0) or usable_cores()


def _load_model(
    settings: Settings, checkpoint: Checkpoint, kernels: Kernels, ranks: Ranks
) -> Model:
    convert = _conversion(settings, checkpoint)
    if not settings.reads_weights:
        log.warning("USING RANDOM WEIGHTS, as --load-format dummy asks: answers mean nothing")
        return build_model(checkpoint, RandomWeights(kernels, convert, ranks))
    began = time.monotonic()
    files = TensorFiles(Path(checkpoint.folder))
    parameters, needed = _weigh(files, checkpoint, kernels, convert)
    on_gpu = kernels.device.type == "cuda"
    free = torch.cuda.mem_get_info(kernels.device)[0] if on_gpu else available_memory()
    free = min(ranks.exchange(free)) * (ranks.size if on_gpu else 1)
    # Checked first, because Linux answers a lack of memory by killing the process.
    if needed > free:
        advice = f", or try --quantization {'fp8' if on_gpu else 'int8'}"
        if settings.quantization or checkpoint.quantization:
            advice = ""
        if on_gpu:
            advice += ", or split it over more GPUs with --tensor-parallel-size"
        raise UsageError(
            f"not enough memory: the weights of {checkpoint.name} take {memory.size(needed)} "
            f"and {memory.size(free)} is free; use a smaller model{advice}"
        )
    log.info("Loading weights: %.1f million parameters", parameters / 1e6)
    weights = Weights(files, kernels, checkpoint.quantization, convert, ranks)
    model = build_model(checkpoint, weights)
    log.info("Loaded the weights in %.1f s", time.monotonic() - began)
    return model


def _conversion(settings: Settings, checkpoint: Checkpoint) -> Scheme | None:
    """What the decoder's layers are quantised to as they load."""
    if checkpoint.quantization is None:
        return FP8_BY_ROW if settings.quantization == "fp8" else None
    return None if settings.reads_weights else next(iter(checkpoint.quantization.schemes), None)


def _weigh(
    files: TensorFiles, checkpoint: Checkpoint, kernels: Kernels, convert: Scheme | None
) -> tuple[int, int]:
    """The parameters, and the bytes that they will take."""
    parameters, needed = 0, 0.0
    for name in files:
        count, stored = files.parameters(name, checkpoint.quantization)
        if convert is not None and in_decoder_layer(name):
            stored = convert.format
        parameters += count
        needed += count * kernels.weight_bytes(stored or checkpoint.dtype)
    return parameters, int(needed)
