"""Which tokens a grammar allows next, through llguidance."""

import functools
import logging
import weakref
from pathlib import Path

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from vlserve.engine.sequence import SequenceState
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

COMPILED_GRAMMARS = 32


class Grammars:
    """A matcher catches up with its sequence's output when asked, which also covers resuming."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS)(self._compile)
        self._matchers: weakref.WeakKeyDictionary[SequenceState, tuple[LLMatcher, int]]
        self._matchers = weakref.WeakKeyDictionary()

    def allowed(self, state: SequenceState, index: int) -> NDArray[np.bool_] | None:
        """For output token `index`: [vocabulary]. None when the grammar cannot go on."""
        assert state.params.grammar is not None
        matcher, consumed = self._matchers.get(state, (None, 0))
        if matcher is None or consumed > index:
            matcher, consumed = self._compiled(state.params.grammar).deep_copy(), 0
        if index > consumed:
            matcher.consume_tokens(state.output(index, consumed))
        self._matchers[state] = matcher, index
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        # Rows of logits past the tokenizer's last token are padded with zeros.
        mask = np.unpackbits(bits, count=self._checkpoint.text.vocab_size, bitorder="little")
        if matcher.is_error() or not mask.any():
            log.warning("A grammar cannot go on: %s", matcher.get_error().partition("\n")[0])
            return None
        return mask.view(np.bool_)

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Built on first use, to keep it out of every start and restart."""
        path = Path(self._checkpoint.folder, "tokenizer.json")
        if not path.is_file():
            converted = Tokenizer(self._checkpoint)  # it owns the file, so it is kept until read
            path = converted.path
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # llguidance must know every stop token, and some are declared only in other files.
        stops = list(self._checkpoint.stop_token_ids)
        unknown = range(tokenizer.get_vocab_size(), max(stops, default=0) + 1)
        tokenizer.add_special_tokens([f"<|undeclared {token}|>" for token in unknown])
        return LLTokenizer(tokenizer.to_str(), eos_token=stops or None)
