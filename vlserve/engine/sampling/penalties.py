"""How often each sequence has used each token, kept on the device for its penalties."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlserve.engine.sampling.turn import Turn
from vlserve.engine.sequence import SequenceState
from vlserve.kernels.reference import Kernels
from vlserve.kernels.sampling import IN_PROMPT, PER_USE

# A repetition penalty is held within this factor of 1, so that no logit overflows.
PENALTY_LIMIT = 1e20


@dataclass(slots=True)
class _Tally:
    slot: int
    amounts: tuple[float, float, float]  # repetition, presence and frequency
    counted: int = 0  # output tokens


class Penalties:
    """Counts stop short of a step's own input tokens, which the kernel adds as it goes.

    So the host never waits for the latest draw, and a rejected draft leaves nothing to take back.
    """

    def __init__(self, kernels: Kernels, slots: int, vocabulary: int) -> None:
        self._kernels = kernels
        self._counts = torch.empty(slots, vocabulary, dtype=torch.int32, device=kernels.device)
        self._tallies = weakref.WeakKeyDictionary[SequenceState, _Tally]()

    def apply(self, logits: Tensor, turns: Sequence[Turn], token_ids: Tensor) -> None:
        """`token_ids` are the step's inputs."""
        vocabulary = logits.shape[1]
        rows: list[int] = []  # flat, which numpy reads faster than tuples
        amounts: list[float] = []
        places, counted = [], []
        for turn in turns:
            known = turn.index - 1 if turn.index else 0
            tally = self._tallies.get(turn.state)
            if tally is None or tally.counted > known:
                tally = self._begin(turn.state, turns)
            for token in turn.state.output(known, tally.counted):
                places.append(tally.slot * vocabulary + token)
            counted.append((tally, known))
            uncounted = turn.place + 1 - (turn.index - known)
            for depth in range(1 + len(turn.draft)):
                rows += (turn.row + depth, tally.slot, uncounted, turn.place + depth + 1)
                amounts += tally.amounts
        self._add(self._counts.view(-1), places, PER_USE)
        # Only now: a step that runs out of memory before this point comes again.
        for tally, known in counted:
            tally.counted = known
        tables = np.array(rows, np.int32).reshape(-1, 4), np.array(amounts).reshape(-1, 3)
        self._kernels.penalize(logits, self._counts, token_ids, *tables)

    def _begin(self, state: SequenceState, turns: Sequence[Turn]) -> _Tally:
        """The slot is a free one, or else that of a sequence outside this step."""
        self._tallies.pop(state, None)
        if len(self._tallies) == len(self._counts):
            present = {turn.state for turn in turns}
            del self._tallies[next(other for other in self._tallies if other not in present)]
        slot = min(set(range(len(self._counts))) - {t.slot for t in self._tallies.values()})
        self._add(self._counts[slot].zero_(), list(set(state.prompt.token_ids)), IN_PROMPT)
        params = state.params
        factor = min(max(params.repetition_penalty, 1 / PENALTY_LIMIT), PENALTY_LIMIT)
        tally = _Tally(slot, (factor, params.presence_penalty, params.frequency_penalty))
        self._tallies[state] = tally
        return tally

    def _add(self, counts: Tensor, places: list[int], amount: int) -> None:
        if places:
            where = self._kernels.upload(np.array(places))
            counts.index_add_(0, where, counts.new_full(where.shape, amount))
