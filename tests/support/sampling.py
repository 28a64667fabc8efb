"""The sampler on logits that a test gives it."""

import torch

from tests.support.engines import tiny_checkpoint
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sampling.sampler import Sampler, read_samples
from vlserve.engine.sampling.turn import Turn
from vlserve.engine.sequence import SequenceState
from vlserve.kernels.reference import Kernels
from vlserve.types import Prompt, SamplingParams


def turn(prompt=(0,), output=(), index=None, draft=(), **settings):
    state = SequenceState(Prompt(prompt), SamplingParams(max_tokens=99, **settings), output, False)
    return Turn(0, state, len(output) if index is None else index, 0, 0, draft)


def new_sampler(vocabulary, seqs):
    kernels = Kernels(torch.device("cpu"), torch.float32)
    return Sampler(kernels, Grammars(tiny_checkpoint("qwen2")), seqs, vocabulary)


def sample(logits, *turns, sampler=None):
    """The samples, and the logits as they were drawn from. The turns are laid out as decodes."""
    logits, token_ids = torch.tensor(logits, dtype=torch.float32), []
    for one in turns:
        one.row = one.place = len(token_ids)
        token_ids += [one.state.tokens[one.state.prompt_length + one.index - 1], *one.draft]
    sampler = sampler or new_sampler(logits.shape[1], len(turns))
    drawn = sampler.draw(logits, turns, torch.tensor(token_ids))
    return [sample for own in read_samples(drawn, turns) for sample in own], logits.tolist()
