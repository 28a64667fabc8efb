"""A sequence's part in the drawing of one step."""

from dataclasses import dataclass

from vlserve.engine.sequence import SequenceState
from vlserve.messages import RowError


@dataclass(slots=True)
class Turn:
    """It draws output token `index` from one row of logits, and another after each draft token."""

    seq: int
    state: SequenceState
    index: int
    row: int  # its first among the step's logits
    place: int  # of that row's input, among the step's tokens
    draft: tuple[int, ...] = ()  # the sampler shortens it to what the sequence's rules can follow
    error: RowError | None = None
    forced: tuple[int, ...] = ()  # what its grammar demands after the draft
