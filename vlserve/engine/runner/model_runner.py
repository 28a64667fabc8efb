"""Runs the scheduler's steps on a real model. See `interface.Runner` for the contract."""

import contextlib
import dataclasses
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlserve.config import Settings
from vlserve.engine.runner import memory
from vlserve.engine.runner.embeddings import Embeddings
from vlserve.engine.runner.inputs import Inputs, lay_out
from vlserve.engine.runner.memory import CacheBudget, Limits
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sampling.sampler import Drawn, Row, Sampler, read_samples
from vlserve.engine.sequence import SequenceState
from vlserve.errors import UsageError
from vlserve.kernels.interface import Batch
from vlserve.kernels.reference import Kernels
from vlserve.kernels.select import select_kernels
from vlserve.layers.layer import Room
from vlserve.layers.weights import TensorFiles, Weights
from vlserve.messages import Capacity, Chunk, Sample, Step
from vlserve.models import build_model
from vlserve.models.interface import ImageRows, Model, Output
from vlserve.resources import available_memory, usable_cores
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams

log = logging.getLogger(__name__)

ALLOCATION_FAILURES = ("DefaultCPUAllocator", "std::bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclasses.dataclass(frozen=True)
class Launched:
    """A step whose results may still be on the device."""

    chunks: Sequence[Chunk] = ()
    rows: Sequence[Row] = ()  # one for each chunk that samples
    sums: Tensor | None = None  # of `Output`; None when the step only encodes or evicts
    drawn: Drawn | None = None  # None when no chunk samples


class ModelRunner:
    """Finishes each step within `launch`. A GPU's runner overrides the public methods."""

    lookahead = False

    def __init__(self, settings: Settings, checkpoint: Checkpoint, model: Model) -> None:
        self.settings = settings
        self.model = model
        self.kernels = model.kernels
        self.sampler = Sampler(Grammars(checkpoint), self.kernels.upload)
        self.sequences: dict[int, SequenceState] = {}
        self.results: deque[list[Sample]] = deque()
        if model.tower is not None:
            self.embeddings = Embeddings(model.tower)
        limits, (token_bytes, state_bytes) = self.limits(), model.keeps
        budget = self.cache_budget(limits)
        slots, limits, budget = memory.size_states(settings, state_bytes, limits, budget)
        blocks, context = memory.size_cache(
            settings, checkpoint.text.max_positions, token_bytes, budget, limits.max_num_seqs
        )
        self.model.allocate(Room(blocks, settings.block_size, slots))
        self.capacity = Capacity(
            num_blocks=blocks,
            block_size=settings.block_size,
            max_model_len=context,
            encoder_stages=len(model.tower.layers) if model.tower else 1,
            state_slots=slots,
            lookahead=self.lookahead,
            details=self.kernels.describe(),
            **dataclasses.asdict(limits),
        )

    def limits(self) -> Limits:
        return memory.cpu_limits(self.settings, self.model, available_memory())

    def cache_budget(self, limits: Limits) -> CacheBudget:
        """Called once the weights are loaded, and before the KV cache exists."""
        return memory.cpu_cache_budget(self.settings, self.model, limits, available_memory())

    def add(self, seq: int, prompt: Prompt, params: SamplingParams, output: Sequence[int]) -> None:
        mrope = self.model.spec.mrope_section is not None
        self.sequences[seq] = SequenceState(prompt, params, output, mrope)

    def remove(self, seq: int) -> None:
        self.sequences.pop(seq, None)

    def launch(self, step: Step) -> None:
        with out_of_memory(), torch.inference_mode():
            self.encode(step)
            launched = self.decode(step.chunks) if step.chunks else Launched()
        self.settle(launched)

    def collect(self) -> list[Sample]:
        return self.results.popleft()

    def encode(self, step: Step) -> None:
        for digest in step.evict:
            self.embeddings.evict(digest)
        for work in step.encodes:
            state = self.sequences[work.seq]
            pixels, grid = state.prompt.pixels[work.digest], state.grids[work.digest]
            self.embeddings.encode(work.digest, pixels, grid, work.start, work.stop)

    def decode(self, chunks: Sequence[Chunk]) -> Launched:
        states = [self.sequences[chunk.seq] for chunk in chunks]
        for chunk, state in zip(chunks, states, strict=True):
            state.take_blocks(chunk)
        logits, sums = self.forward(lay_out(chunks, states, self.settings.block_size))
        rows = [
            Row(chunk.seq, state, chunk.start + chunk.count - state.prompt_length)
            for chunk, state in zip(chunks, states, strict=True)
            if chunk.sample
        ]
        return Launched(chunks, rows, sums, self.sampler.draw(logits, rows) if rows else None)

    def forward(self, inputs: Inputs) -> Output:
        upload, host = self.kernels.upload, inputs.batch
        batch = Batch(
            query_starts=upload(host.query_starts),
            lengths=upload(host.lengths),
            block_tables=upload(host.block_tables),
            slots=upload(inputs.slots),
            rotation=self.model.rotary(upload(inputs.positions)),
            max_query=inputs.max_query,
            max_length=inputs.max_length,
            host=host,
            states=None if inputs.state_slots is None else upload(inputs.state_slots),
        )
        sampled = None if len(inputs.sampled) == len(inputs.slots) else upload(inputs.sampled)
        images = [
            ImageRows(image.rows, self.embeddings[image.digest][:, image.tokens])
            for image in inputs.images
        ]
        return self.model.forward(self.token_ids(inputs), batch, sampled, images)

    def token_ids(self, inputs: Inputs) -> Tensor:
        return self.kernels.upload(inputs.token_ids)

    def settle(self, launched: Launched) -> None:
        """Read a step whose tensors are on the host, and append its tokens."""
        samples: list[Sample] = []
        self.results.append(samples)
        if launched.sums is None:
            return
        finite = np.isfinite(launched.sums.numpy()).tolist()
        drawn = read_samples(launched.drawn, launched.rows) if launched.drawn else []
        draws = zip(launched.rows, drawn, strict=True)
        end = 0
        for chunk in launched.chunks:
            start, end = end, end + chunk.count
            row, sample = next(draws) if chunk.sample else (None, None)
            if not all(finite[start:end]):
                samples.append(Sample(chunk.seq, 0, error="non_finite"))
            elif row is not None and sample is not None:
                samples.append(sample)
                if sample.error is None and len(row.state.tokens) == chunk.start + chunk.count:
                    row.state.tokens.append(sample.token)


@contextlib.contextmanager
def out_of_memory() -> Iterator[None]:
    """torch reports a failed allocation in several ways, none of them a `MemoryError`."""
    try:
        yield
    except RuntimeError as error:
        known = any(sign in str(error) for sign in ALLOCATION_FAILURES)
        if known or isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(str(error).partition("\n")[0]) from error
        raise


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
            if kernels.device.type != "cuda":
                return ModelRunner(settings, checkpoint, model)
            from vlserve.engine.runner.gpu_runner import GpuRunner

            return GpuRunner(settings, checkpoint, model)
    except MemoryError as error:
        raise UsageError(f"not enough memory to load {checkpoint.name}: {error}") from error


def _default_threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return (int(stated) if stated.isdecimal() else 0) or usable_cores()


def _load_model(settings: Settings, checkpoint: Checkpoint, kernels: Kernels) -> Model:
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
