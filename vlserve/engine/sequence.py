"""What the runner knows of a sequence."""

from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vlserve.messages import Chunk
from vlserve.multimodal.positions import positions
from vlserve.types import Grid, Prompt, SamplingParams


class SequenceState:
    """What follows from the request is worked out when a step needs it."""

    def __init__(
        self, prompt: Prompt, params: SamplingParams, output: Sequence[int], mrope: bool
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.prompt_length = len(prompt.token_ids)
        self.tokens = [*prompt.token_ids, *output]
        self.blocks = array("i")
        self.scores: list[list[bytes]] = []  # of the prompt's chunks so far, if they are wanted
        self._mrope = mrope and bool(prompt.spans)
        self.penalized = any(
            (params.repetition_penalty - 1, params.presence_penalty, params.frequency_penalty)
        )
        # A token cannot be drawn until the host knows the one before it.
        self.needs_history = (
            params.grammar is not None
            or bool(params.no_repeat or params.thinking_budget)
            or any(len(word) > 1 for word in params.bad_words)
        )
        self.restricted = self.needs_history or bool(
            params.allowed_token_ids or params.bad_words or params.min_tokens
        )

    def take_blocks(self, chunk: Chunk) -> None:
        if chunk.blocks or chunk.kept != len(self.blocks):
            if chunk.kept > len(self.blocks):
                raise ValueError(f"{chunk} keeps blocks that its sequence was never given")
            self.blocks[chunk.kept :] = array("i", chunk.blocks)

    def output(self, count: int, start: int = 0) -> list[int]:
        """Output tokens [start, count). A replay knows more of them than have been drawn."""
        return self.tokens[self.prompt_length + start : self.prompt_length + count]

    @cached_property
    def positions(self) -> NDArray[np.int64] | None:
        """The prompt's, [3, tokens]; None where each token's position is its index."""
        return positions(self.prompt) if self._mrope else None

    @cached_property
    def shift(self) -> int:
        """A generated token's position, less its index."""
        return 0 if self.positions is None else int(self.positions.max()) + 1 - self.prompt_length

    @cached_property
    def grids(self) -> dict[str, Grid]:
        return {span.digest: span.grid for span in self.prompt.spans}

    @cached_property
    def bias(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """`logit_bias` as ids and amounts."""
        bias = dict(self.params.logit_bias)
        return np.array([*bias], np.int64), np.array([*bias.values()], np.float32)
