"""Runs the scheduler's steps on a real model. See `interface.Runner` for the contract."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from vlserve.config import Settings
from vlserve.engine.runner import memory
from vlserve.engine.runner.embeddings import Embeddings, Work
from vlserve.engine.runner.inputs import Inputs, lay_out
from vlserve.engine.runner.memory import CacheBudget, StepLimits
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sampling.sampler import Drawn, Sampler, read_samples
from vlserve.engine.sampling.scores import Scored, keep, score
from vlserve.engine.sampling.turn import Turn
from vlserve.engine.sequence import SequenceState
from vlserve.kernels.interface import Batch
from vlserve.layers.layer import CacheSize
from vlserve.messages import Capacity, Chunk, Sample, Step
from vlserve.models.interface import ImageRows, Model, Output
from vlserve.resources import available_memory
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams

ALLOCATION_FAILURES = ("DefaultCPUAllocator", "std::bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")

Sizes = TypeVar("Sizes", StepLimits, CacheBudget)


@dataclasses.dataclass(frozen=True)
class Launched:
    """A step whose results may still be on the device."""

    chunks: Sequence[Chunk] = ()
    turns: Sequence[Turn] = ()  # one for each chunk that samples
    sums: Tensor | None = None  # of `Output`; None when the step only encodes or evicts
    drawn: Drawn | None = None  # None when no chunk samples
    scored: Sequence[tuple[Chunk, SequenceState, Scored]] = ()

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Launched":
        return dataclasses.replace(
            self,
            sums=None if self.sums is None else move(self.sums),
            drawn=None if self.drawn is None else Drawn(*map(move, self.drawn)),
            scored=[(chunk, state, Scored(*map(move, own))) for chunk, state, own in self.scored],
        )


class ModelRunner:
    """Finishes each step within `launch`. A GPU's runner overrides the public methods."""

    lookahead = False

    def __init__(self, settings: Settings, checkpoint: Checkpoint, model: Model) -> None:
        self.settings = settings
        self.model = model
        self.kernels, self.ranks = model.kernels, model.ranks
        self.sequences: dict[int, SequenceState] = {}
        self.results: deque[list[Sample]] = deque()
        limits, (token_bytes, state_bytes) = self._agree(self.limits), model.footprint
        if model.tower is not None:
            tokens = memory.longest_pass(model.tower, limits.encoder_cache_tokens)
            self.embeddings = Embeddings(model.tower, tokens)
        grammars = Grammars(checkpoint, self.kernels.tick, self.sequences.values())
        self.sampler = Sampler(self.kernels, grammars, limits.max_num_seqs, model.spec.vocab_size)
        self._logit_rows = limits.logit_rows
        budget = self._agree(lambda: self.cache_budget(limits))
        slots, limits, budget = memory.size_states(settings, state_bytes, limits, budget)
        blocks, context = memory.size_cache(
            settings, checkpoint.text.max_positions, token_bytes, budget, limits.max_num_seqs
        )
        self.model.allocate(CacheSize(blocks, settings.block_size, slots))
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

    def limits(self) -> StepLimits:
        return memory.cpu_limits(self.settings, self.model, self._free_memory())

    def cache_budget(self, limits: StepLimits) -> CacheBudget:
        """Called once the weights are loaded, and before the KV cache exists."""
        return memory.cpu_cache_budget(self.settings, self.model, limits, self._free_memory())

    def _free_memory(self) -> int:
        """Ranks on a CPU share it, and the last to have loaded sees the least."""
        return min(self.ranks.exchange(available_memory())) // self.ranks.size

    def _agree(self, measure: Callable[[], Sizes]) -> Sizes:
        """Each rank measures by itself, and all take the least of each size."""
        with self.ranks.alone():
            own = measure()
        measured = self.ranks.exchange(dataclasses.astuple(own))
        return type(own)(*map(min, zip(*measured, strict=True)))

    def add(self, seq: int, prompt: Prompt, params: SamplingParams, output: Sequence[int]) -> None:
        mrope = self.model.spec.mrope_section is not None
        self.sequences[seq] = SequenceState(prompt, params, output, mrope)

    def remove(self, seq: int) -> None:
        self.sequences.pop(seq, None)

    def launch(self, step: Step) -> None:
        with out_of_memory(), torch.inference_mode():
            self.encode(step)
            launched = self.execute(step.chunks) if step.chunks else Launched()
        self.settle(launched)

    def collect(self) -> list[Sample]:
        return self.results.popleft()

    def follow(self, step: Step) -> None:
        """`launch` for a rank that does not draw. Only the number of its tokens is right."""
        for chunk in step.chunks:
            tokens = self.sequences[chunk.seq].tokens
            tokens += [0] * (chunk.start + chunk.count - len(tokens))
        with out_of_memory(), torch.inference_mode():
            self.encode(step)
            if step.chunks:
                self.execute(step.chunks)

    def encode(self, step: Step) -> None:
        for digest in step.evict:
            self.embeddings.evict(digest)
        works = []
        for encode in step.encodes:
            state, digest = self.sequences[encode.seq], encode.digest
            works.append(Work(encode, state.prompt.pixels[digest], state.grids[digest]))
        if works:
            self.embeddings.encode(works)

    def execute(self, chunks: Sequence[Chunk]) -> Launched:
        states = [self.sequences[chunk.seq] for chunk in chunks]
        for chunk, state in zip(chunks, states, strict=True):
            state.take_blocks(chunk)
        inputs = lay_out(chunks, states, self.settings.block_size)
        token_ids = self.ranks.broadcast(self.token_ids(inputs))
        logits, sums, hidden = self.forward(inputs, token_ids)
        turns, scored, row = [], [], 0
        for chunk, state, start in zip(
            chunks, states, inputs.batch.query_starts.tolist(), strict=False
        ):
            if chunk.score:
                # Only the prompt's last token can be in a graph, and it scores nothing.
                own = sums[:0] if hidden is None else hidden[start : start + chunk.count]
                scored.append(
                    (chunk, state, score(self.model, chunk, state, own, self._logit_rows))
                )
            if chunk.sample:
                index = chunk.start + chunk.count - state.prompt_length
                turns.append(
                    Turn(chunk.seq, state, index, row, start + chunk.count - 1, chunk.draft)
                )
                row += 1 + len(chunk.draft)
        drawn = self.draw(logits, turns, token_ids) if turns and self.ranks.leads else None
        return Launched(chunks, turns, sums, drawn, scored)

    def draw(self, logits: Tensor, turns: Sequence[Turn], token_ids: Tensor) -> Drawn:
        return self.sampler.draw(logits, turns, token_ids)

    def forward(self, inputs: Inputs, token_ids: Tensor) -> Output:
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
            first_wanted=inputs.first_wanted,
        )
        sampled = None if len(inputs.sampled) == len(inputs.slots) else upload(inputs.sampled)
        images = [
            ImageRows(image.rows, self.embeddings[image.digest][:, image.tokens])
            for image in inputs.images
        ]
        return self.model.forward(token_ids, batch, sampled, images)

    def token_ids(self, inputs: Inputs) -> Tensor:
        return self.kernels.upload(inputs.token_ids)

    def settle(self, launched: Launched) -> None:
        """Read a step whose tensors are on the host, and append its tokens."""
        samples: list[Sample] = []
        self.results.append(samples)
        if launched.sums is None:
            return
        spoilt = _non_finite(launched.chunks, launched.sums)
        samples += [Sample(seq, 0, error="non_finite") for seq in spoilt]
        scores = {chunk.seq: keep(state, chunk, own) for chunk, state, own in launched.scored}
        drawn = read_samples(launched.drawn, launched.turns) if launched.drawn else []
        for turn, own in zip(launched.turns, drawn, strict=True):
            if turn.seq in spoilt:
                continue
            if turn.seq in scores:
                own[0] = structs.replace(own[0], prompt_scores=scores[turn.seq])
            samples += own
            tokens = turn.state.tokens
            for position, sample in enumerate(own, turn.state.prompt_length + turn.index):
                if sample.error is None and position == len(tokens):
                    tokens.append(sample.token)


def _non_finite(chunks: Sequence[Chunk], sums: Tensor) -> list[int]:
    """The sequences with such a token. A draft's tokens do not count."""
    finite = np.isfinite(sums.numpy())
    if finite.all():
        return []
    starts = accumulate((chunk.count + len(chunk.draft) for chunk in chunks), initial=0)
    return [
        chunk.seq
        for chunk, start in zip(chunks, starts, strict=False)
        if not finite[start : start + chunk.count].all()
    ]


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
