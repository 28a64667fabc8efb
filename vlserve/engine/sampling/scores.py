"""Log-probabilities of a prompt's own tokens, in memory that does not grow with a step's length."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlserve.engine.sequence import SequenceState
from vlserve.messages import Chunk, PromptScores
from vlserve.models.interface import Model


class Scored(NamedTuple):
    """A chunk's part of `PromptScores`."""

    ids: Tensor
    logprobs: Tensor
    ranks: Tensor


def score(model: Model, chunk: Chunk, state: SequenceState, hidden: Tensor, rows: int) -> Scored:
    """Score the token after each of the chunk's. Logits are made for `rows` tokens at a time."""
    kernels, following = model.kernels, chunk.start + 1
    targets = kernels.upload(
        np.array(state.prompt.token_ids[following : following + chunk.count], np.int64)
    )
    width = 1 + min(state.params.prompt_logprobs or 0, model.spec.vocab_size)
    ids = targets.new_empty(len(targets), width)
    logprobs = torch.empty(ids.shape, device=ids.device)
    ranks = torch.empty_like(targets)
    for start in range(0, len(targets), rows):
        slab = slice(start, min(start + rows, len(targets)))
        every = model.logits(hidden[slab]).log_softmax(1)
        ids[slab] = torch.cat([targets[slab, None], every.topk(width - 1).indices], dim=1)
        logprobs[slab] = every.gather(1, ids[slab])
        ranks[slab] = 1 + (every > logprobs[slab, :1]).sum(1)
        kernels.tick()
    return Scored(ids.int(), logprobs, ranks.int())


def keep(state: SequenceState, chunk: Chunk, scored: Scored) -> PromptScores | None:
    """Add a chunk's scores, on the host by now, to its sequence's. The last chunk gives all."""
    if chunk.start == 0:
        state.scores.clear()
    state.scores.append([tensor.numpy().tobytes() for tensor in scored])
    if not chunk.sample:
        return None
    parts, state.scores = state.scores, []
    return PromptScores(scored.ids.shape[1], *map(b"".join, zip(*parts, strict=True)))
