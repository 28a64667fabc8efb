"""The largest work that a runner may be given, made up so that its memory can be measured."""

import math

from msgspec import structs
from torch import Tensor

from vlserve.engine.runner.memory import Limits
from vlserve.messages import Chunk, StateSlots
from vlserve.models.tower import Encoding, Tower
from vlserve.types import Grid, Pixels, Prompt, SamplingParams

# Every option that makes the sampler copy its logits.
COSTLY = SamplingParams(max_tokens=1, temperature=1.0, top_p=0.9, min_p=0.01, logprobs=1)


def encode_largest(tower: Tower, tokens: int) -> tuple[Encoding, Tensor]:
    """An image of at least this many tokens. Layers are alike, so one of each kind is run."""
    spec = tower.spec
    rows = math.isqrt(tokens)
    grid = Grid(1, rows, -(-tokens // rows))
    side = spec.merge_size * spec.patch_size
    shape = (spec.temporal_patch_size, grid.h * side, grid.w * side)
    encoding = tower.begin(Pixels(*shape, bytes(3 * math.prod(shape))), grid)
    for stage in sorted({0, *spec.full_attention_layers[:1], *spec.deepstack_layers}):
        encoding.stage = stage
        tower.advance(encoding)
    return encoding, tower.finish(encoding)


def largest_step(
    limits: Limits, block_size: int, context: int
) -> list[tuple[Chunk, Prompt, SamplingParams]]:
    """A full batch in which every sequence samples. The first holds at least `context` tokens.

    All of it uses block 0 and state slot 0, so any cache will do, and the results mean nothing.
    """
    work = []
    for seq in range(limits.max_num_seqs):
        count = 1 if seq else limits.max_num_batched_tokens - limits.max_num_seqs + 1
        length = 1 if seq else max(count, context)
        blocks = (0,) * -(-length // block_size)
        chunk = Chunk(seq, length - count, count, blocks, sample=True, state=StateSlots(-1, 0))
        # With one plain row among them, the sampler has to gather the others.
        plain = structs.replace(COSTLY, temperature=0.0, logprobs=None, logit_bias=((0, 1.0),))
        work.append((chunk, Prompt((0,) * length), plain if seq == 1 else COSTLY))
    return work
