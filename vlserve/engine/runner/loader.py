"""Loads a model, and gives it the runner that suits its device."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from vlserve.config import Settings
from vlserve.engine.runner import memory
from vlserve.engine.runner.gpu_runner import GpuRunner
from vlserve.engine.runner.model_runner import ModelRunner, out_of_memory
from vlserve.errors import UsageError
from vlserve.kernels.reference import Kernels
from vlserve.kernels.select import select_kernels
from vlserve.layers.weights import RandomWeights, TensorFiles, Weights
from vlserve.models import build_model
from vlserve.models.interface import Model
from vlserve.resources import available_memory, usable_cores
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)


def load(settings: Settings, checkpoint: Checkpoint, tick: Callable[[], None]) -> ModelRunner:
    if (settings.max_model_len or 0) > checkpoint.text.max_positions:
        raise UsageError(
            f"--max-model-len {settings.max_model_len} is longer than the model's context; "
            f"use at most {checkpoint.text.max_positions}"
        )
    torch.set_num_threads(settings.threads or _default_threads())
    kernels = select_kernels(settings, checkpoint, tick)
    try:
        with out_of_memory(), torch.inference_mode():
            model = _load_model(settings, checkpoint, kernels)
            runner = GpuRunner if kernels.device.type == "cuda" else ModelRunner
            return runner(settings, checkpoint, model)
    except MemoryError as error:
        raise UsageError(f"not enough memory to load {checkpoint.name}: {error}") from error


def _default_threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return (int(stated) if stated.isdecimal() else 0) or usable_cores()


def _load_model(settings: Settings, checkpoint: Checkpoint, kernels: Kernels) -> Model:
    if not settings.reads_weights:
        log.warning("USING RANDOM WEIGHTS, as --load-format dummy asks: answers mean nothing")
        return build_model(checkpoint, RandomWeights(kernels))
    began = time.monotonic()
    files = TensorFiles(Path(checkpoint.folder))
    parameters = files.parameters()
    needed = int(parameters * kernels.weight_bytes(checkpoint.dtype))
    on_gpu = kernels.device.type == "cuda"
    free = torch.cuda.mem_get_info(kernels.device)[0] if on_gpu else available_memory()
    # Checked first, because Linux answers a lack of memory by killing the process.
    if needed > free:
        advice = "" if on_gpu or settings.quantization else ", or try --quantization int8"
        raise UsageError(
            f"not enough memory: the weights of {checkpoint.name} take {memory.size(needed)} "
            f"and {memory.size(free)} is free; use a smaller model{advice}"
        )
    log.info("Loading weights: %.1f million parameters", parameters / 1e6)
    model = build_model(checkpoint, Weights(files, kernels))
    log.info("Loaded the weights in %.1f s", time.monotonic() - began)
    return model
