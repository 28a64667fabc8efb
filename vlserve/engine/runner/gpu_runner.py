"""The runner for a GPU: it queues a step and returns, and sizes its memory by measurement.

The host waits once for each step, when it reads the samples. By then the next step is queued, with
its input tokens copied on the device from this one's draws.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from vlserve.config import GIB, MIB, Settings
from vlserve.engine.runner import memory, profile_run
from vlserve.engine.runner.cuda_device import CudaDevice, Memory
from vlserve.engine.runner.graphs import DecodeGraphs
from vlserve.engine.runner.inputs import Inputs
from vlserve.engine.runner.memory import CacheBudget, StepLimits, size
from vlserve.engine.runner.model_runner import Launched, ModelRunner, out_of_memory
from vlserve.engine.sampling.sampler import Drawn
from vlserve.engine.sampling.turn import Turn
from vlserve.errors import UsageError
from vlserve.kernels.gpu.base import GpuKernels
from vlserve.kernels.selfcheck import summarize
from vlserve.layers.layer import CacheSize
from vlserve.messages import Sample, Step
from vlserve.models.interface import Model, Output
from vlserve.models.tower import Tower
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

# GPUs this large are also fast enough for long steps.
LARGE_GPU = 70 * GIB
# For the allocator's rounding, and for library code that is loaded on first use.
HEADROOM = 256 * MIB
# The most rows in a step with drafts, and what one more row costs as a share of the step. Both are
# estimates: up to about a hundred rows, a step's time is that of reading the weights. A row adds
# only its draw and its attention, which reads 1% as much for a 7B model at 2,500 tokens.
DRAFT_ROWS, ROW_COST = 64, 0.02


class InFlight(NamedTuple):
    results: Launched  # in host memory, and not to be read before `wait`
    tokens: Tensor | None  # the draws, on the device
    wait: Callable[[], None]


class GpuRunner(ModelRunner):
    lookahead = True

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        model: Model,
        cuda: CudaDevice | None = None,
    ) -> None:
        kernels = model.kernels
        self.cuda = cuda or CudaDevice(kernels.device)
        self.graphs: DecodeGraphs | None = None
        self._in_flight: deque[InFlight] = deque()
        self._capturable = isinstance(kernels, GpuKernels) and kernels.capturable
        self._eager = settings.enforce_eager or not self._capturable
        super().__init__(settings, checkpoint, model)
        self._eager = any(self.ranks.exchange(self._eager))  # a graph pads what the ranks add up
        rows = max(self.capacity.max_num_seqs, self.capacity.draft_rows)
        self._capture(rows, self.capacity.max_model_len, verify=True)
        details = self.capacity.details | {"decode": "graphs" if self.graphs else "eager"}
        self.capacity = structs.replace(self.capacity, details=details)

    def forward(self, inputs: Inputs, token_ids: Tensor) -> Output:
        # Where every token draws, each is a decode or a draft's.
        if inputs.max_query > 1 and len(inputs.sampled) == len(inputs.slots):
            inputs = inputs.row_by_row()
        if self.graphs is not None and self.graphs.covers(inputs):
            return self.graphs.replay(inputs, token_ids)
        return super().forward(inputs, token_ids)

    def draw(self, logits: Tensor, turns: Sequence[Turn], token_ids: Tensor) -> Drawn:
        # A grammar or a ban needs the last token on the host. Waiting for it only now, with the
        # decoder's work queued, keeps the device busy while the masks are made.
        if any(turn.state.needs_history for turn in turns):
            while self._in_flight:
                self._finish()
        return super().draw(logits, turns, token_ids)

    def token_ids(self, inputs: Inputs) -> Tensor:
        token_ids = super().token_ids(inputs)
        if not inputs.unknown:
            return token_ids
        previous, drawn, _ = self._in_flight[-1]
        assert drawn is not None
        rows = {turn.seq: turn.row for turn in previous.turns}
        pairs = [[rows[seq] for seq, _ in inputs.unknown], [place for _, place in inputs.unknown]]
        sources, places = self.kernels.upload(np.array(pairs))
        return token_ids.index_copy_(0, places, drawn.index_select(0, sources))

    def settle(self, launched: Launched) -> None:
        """Queue the copies now: the next step overwrites a graph's outputs."""
        results = launched.moved(self.cuda.download)
        tokens = None if launched.drawn is None else launched.drawn.tokens
        self._in_flight.append(InFlight(results, tokens, self.cuda.fence()))

    def collect(self) -> list[Sample]:
        if not self.results:
            self._finish()
        return super().collect()

    def _finish(self) -> None:
        oldest = self._in_flight.popleft()
        oldest.wait()
        super().settle(oldest.results)

    def limits(self) -> StepLimits:
        self.cuda.release()
        loaded = self.cuda.memory()
        tokens = 8192 if loaded.total >= LARGE_GPU else 2048
        tower, cached, budget = self.model.tower, memory.ENCODER_CACHE_TOKENS, 1
        if tower is not None:
            # The watchdog hears nothing while the host waits, and on a slow GPU one layer of the
            # largest image takes seconds.
            budget = tokens // 2 * len(tower.layers)
            # The largest image may take half of what the weights leave.
            limit = (self._allowance(loaded) + loaded.held) // 2
            while cached > memory.SMALLEST_ENCODER_CACHE and not self._fits(tower, cached, limit):
                cached //= 2
            if cached < memory.ENCODER_CACHE_TOKENS and not tower.spec.tile_size:
                log.info("Memory limits an image or a video to %d tokens", cached)
        limits = memory.step_limits(self.settings, self.model, tokens, budget, cached)
        if not self._capturable:
            return limits
        return memory.with_drafts(limits, self.settings, self.model, DRAFT_ROWS, ROW_COST)

    def cache_budget(self, limits: StepLimits) -> CacheBudget:
        self.cuda.release()
        loaded = self.cuda.memory()
        try:
            with out_of_memory():
                working = self._profile(limits, loaded)
        except MemoryError:
            raise self._too_large(limits, loaded, "more than is left") from None
        self.graphs = None
        self.cuda.release()
        spare = self._allowance(loaded) - loaded.held - working - HEADROOM
        if spare < self.settings.block_size * self.model.footprint.token_bytes:
            raise self._too_large(limits, loaded, size(working + HEADROOM))
        log.info(
            "GPU memory: %s for the weights, %s for the largest step, up to %s for the KV cache",
            *map(size, (loaded.held, working + HEADROOM, spare)),
        )
        return CacheBudget(spare, spare)

    def _allowance(self, loaded: Memory) -> int:
        """What this engine may hold. A cache size that was asked for overrides the fraction."""
        if self.settings.kv_cache_memory_bytes:
            return loaded.reachable
        return min(int(self.settings.gpu_memory_utilization * loaded.total), loaded.reachable)

    def _fits(self, tower: Tower, cached: int, limit: int) -> bool:
        self.cuda.release()
        try:
            with out_of_memory():
                self._hold_images(tower, cached)
        except MemoryError:
            return False
        return self.cuda.memory().peak <= limit

    def _hold_images(self, tower: Tower, cached: int) -> object:
        """A full embedding cache, and the largest image with its activations."""
        kernels = self.kernels
        shape = (1 + len(tower.spec.deepstack_layers), cached, self.model.spec.hidden_size)
        full = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        return full, profile_run.encode_largest(tower, memory.longest_pass(tower, cached))

    def _profile(self, limits: StepLimits, loaded: Memory) -> int:
        """Run the largest work, which also compiles every kernel. Gives its memory in bytes."""
        settings, tower = self.settings, self.model.tower
        # No context outgrows the cache, and the model's own may be too long even to profile.
        room = settings.kv_cache_memory_bytes or self._allowance(loaded) - loaded.held
        context = settings.max_model_len or self.model.spec.max_positions
        context = min(context, max(settings.block_size, room // self.model.footprint.token_bytes))
        self.model.allocate(CacheSize(1, settings.block_size, slots=1))
        self._capture(limits.logit_rows, context, verify=False)
        images = tower and self._hold_images(tower, limits.encoder_cache_tokens)
        # Only the reference's attention takes memory that grows with the context.
        work = profile_run.largest_step(
            limits, settings.block_size, 0 if self._capturable else context
        )
        for chunk, prompt, params in work:
            self.add(chunk.seq, prompt, params, ())
        self.launch(Step(0, chunks=tuple(chunk for chunk, _, _ in work)))
        self.collect()
        self.sequences.clear()
        after = self.cuda.memory()
        del images
        # Kernels' code and the graphs themselves take memory that torch does not count.
        return after.peak - loaded.held + max(0, loaded.reachable - after.reachable)

    def _capture(self, seqs: int, context: int, verify: bool) -> None:
        """Graphs are bound to a cache: they are made once to be measured, and once to be used."""
        if self._eager:
            return
        try:
            self.graphs = DecodeGraphs(self.model, self.cuda, seqs, context)
            if verify:
                self.graphs.verify()
        except Exception as error:  # Running out of memory too: eager steps need less.
            if self.ranks.together:  # The others are part of the way through a graph.
                problem = f"CUDA graphs failed across ranks: {summarize(error)}"
                raise UsageError(f"{problem}; use --enforce-eager") from error
            log.warning("RUNNING WITHOUT CUDA GRAPHS, which failed: %s", summarize(error))
            self.graphs, self._eager = None, True
        if self._eager:
            self.cuda.release()

    def _too_large(self, limits: StepLimits, loaded: Memory, working: str) -> UsageError:
        return UsageError(
            f"not enough GPU memory: the GPU has {size(loaded.total)}, of which this server may "
            f"use {size(self._allowance(loaded))}; the weights take {size(loaded.held)} and the "
            f"largest step {working}, which leaves none for the KV cache; raise "
            f"--gpu-memory-utilization ({self.settings.gpu_memory_utilization}), lower "
            f"--max-num-seqs ({limits.max_num_seqs}) or --max-num-batched-tokens "
            f"({limits.max_num_batched_tokens}), or use a smaller model"
        )
