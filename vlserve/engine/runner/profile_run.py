"""The largest work that a runner may be given, made up so that its memory can be measured."""

import math

from msgspec import structs
from torch import Tensor

from vlserve.engine.runner.memory import StepLimits, longest_span
from vlserve.messages import Chunk, StateSlots
from vlserve.models.tower import Encoding, Tower
from vlserve.types import Grid, Pixels, Prompt, SamplingParams

# Every option that takes memory or a kernel of its own.
COSTLY = SamplingParams(
    max_tokens=1,
    temperature=1.0,
    top_p=0.9,
    presence_penalty=1.0,
    bad_words=((0,),),
    logprobs=1,
    prompt_logprobs=1,
)


def encode_largest(tower: Tower, tokens: int) -> tuple[Encoding, Tensor]:
    """A pass of at least this many tokens. Layers are alike, so one of each kind is run."""
    spec = tower.spec
    span = longest_span(tower, tokens)
    rows = math.isqrt(span)
    grid = Grid(1, rows, -(-span // rows))
    side = spec.merge_size * spec.patch_size
    shape = (spec.temporal_patch_size, grid.h * side, grid.w * side)
    pixels = Pixels(*shape, bytes(3 * math.prod(shape)))
    encoding = tower.join([tower.begin(pixels, grid) for _ in range(max(1, tokens // span))])
    for stage in sorted({0, *spec.full_attention_layers[:1], *spec.deepstack_layers}):
        encoding.stage = stage
        tower.advance(encoding)
    return encoding, tower.finish(tower.split(encoding)[0])


def largest_step(
    limits: StepLimits, block_size: int, context: int
) -> list[tuple[Chunk, Prompt, SamplingParams]]:
    """A full batch in which every sequence samples. The first holds at least `context` tokens.

    All of it uses block 0 and state slot 0, so any cache will do, and the results mean nothing.
    """
    work = []
    for seq in range(limits.logit_rows):
        count = 1 if seq else limits.max_num_batched_tokens - limits.logit_rows + 1
        length = 1 if seq else max(count, context)
        blocks = (0,) * -(-length // block_size)
        slots = StateSlots(-1, 0)
        chunk = Chunk(seq, length - count, count, blocks, sample=True, state=slots, score=not seq)
        # With one plain row among them, the sampler has to gather the others.
        plain = structs.replace(COSTLY, temperature=0.0, logprobs=None, logit_bias=((0, 1.0),))
        params = plain if seq == 1 else COSTLY
        if seq >= limits.max_num_seqs:  # a draft's row, which has no token counts of its own
            params = structs.replace(params, presence_penalty=0.0)
        work.append((chunk, Prompt((0,) * length), params))
    return work
