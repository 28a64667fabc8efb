"""What a request's own rules forbid next, as masks of one bit for each token id.

A grammar, `allowed_token_ids`, `bad_words` and `min_tokens` are absolute. The thinking budget and
the guard against repeats give way where they would leave no token.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from vlserve.engine.sequence import SequenceState
from vlserve.types import NoRepeat, ThinkingBudget

Mask = NDArray[np.uint8]  # the lowest bit first

# Runs of tokens are known by a polynomial hash. Two of a million runs collide once in 10^26.
HASH_MODULUS = (1 << 127) - 1
HASH_BASE = 0x9E3779B97F4A7C15F39CC0605CEDC835 % HASH_MODULUS


class Bans:
    """One sequence's. No token costs more for coming late in a long output."""

    def __init__(self, state: SequenceState, everything: Mask) -> None:
        params = state.params
        self._everything = everything
        allowed = _only(everything, params.allowed_token_ids)
        self._always = _without(allowed, [word[0] for word in params.bad_words if len(word) == 1])
        self._early = _without(self._always, params.stop_token_ids if params.min_tokens else ())
        self._min_tokens = params.min_tokens
        self._output: list[int] = []
        self._words = _BadWords(params.bad_words)
        self._repeats = params.no_repeat and _Repeats(params.no_repeat)
        self._thinking = params.thinking_budget and _Thinking(params.thinking_budget)
        self._followers = [rule for rule in (self._repeats, self._thinking) if rule]

    def masks(
        self, state: SequenceState, index: int, draft: Sequence[int], grammar: Mask | None
    ) -> list[Mask]:
        """For output token `index` and after each draft token, for as long as a token is allowed.

        `grammar` has a mask for each of those places, as far as it goes.
        """
        if state.needs_history:
            self._rewind(index)
            self._advance(state.output(index, len(self._output)))
        masks: list[Mask] = []
        for depth in range(1 + len(draft) if grammar is None else len(grammar)):
            if depth and state.needs_history:
                self._advance(draft[depth - 1 : depth])
            mask = self._mask(index + depth, None if grammar is None else grammar[depth])
            if mask is None:
                break
            masks.append(mask)
        self._rewind(index)
        return masks

    def _mask(self, index: int, grammar: Mask | None) -> Mask | None:
        mask = self._early if index < self._min_tokens else self._always
        if grammar is not None:
            mask = mask & grammar
        mask = _without(mask, self._words.banned(self._output))
        if mask is not self._everything and not np.count_nonzero(mask):
            return None
        if self._thinking and (end := self._thinking.forced(self._output)):
            narrower = _only(mask, end)
        elif self._repeats and (repeats := self._repeats.banned(self._output)):
            narrower = _without(mask, repeats)
        else:
            return mask
        return narrower if narrower.any() else mask

    def _advance(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._output.append(token)
            for rule in self._followers:
                rule.push(self._output)

    def _rewind(self, length: int) -> None:
        while len(self._output) > length:
            for rule in self._followers:
                rule.pop(self._output)
            self._output.pop()


class _BadWords:
    """Those of several tokens."""

    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self._lengths = {len(start) for start in self._endings} - {0}

    def banned(self, output: list[int]) -> list[int]:
        starts = (tuple(output[-length:]) for length in self._lengths if length <= len(output))
        return [token for start in starts for token in self._endings.get(start, ())]


class _Repeats:
    """Counts the runs within the window, by the hash of all but their last token."""

    def __init__(self, rule: NoRepeat) -> None:
        self._size, self._window, self._whitelist = rule.size, rule.window, set(rule.whitelist)
        self._shift = pow(HASH_BASE, rule.size - 1, HASH_MODULUS)
        self._prefixes = [0]  # the hash of each prefix of the output
        self._endings: dict[int, Counter[int]] = {}

    def push(self, output: list[int]) -> None:
        self._prefixes.append((self._prefixes[-1] * HASH_BASE + output[-1] + 1) % HASH_MODULUS)
        self._slide(output, 1)

    def pop(self, output: list[int]) -> None:
        self._slide(output, -1)
        self._prefixes.pop()

    def banned(self, output: list[int]) -> list[int]:
        start = len(output) - self._size + 1
        return list(self._endings.get(self._key(start), ())) if start >= 0 else []

    def _slide(self, output: list[int], sign: int) -> None:
        """The run that the last token ends enters the window, and one may leave it."""
        if self._size <= (self._window or self._size):
            self._count(output, len(output) - self._size, sign)
            if self._window:
                self._count(output, len(output) - self._window - 1, -sign)

    def _count(self, output: list[int], start: int, change: int) -> None:
        if start < 0 or (last := output[start + self._size - 1]) in self._whitelist:
            return
        key = self._key(start)
        endings = self._endings.setdefault(key, Counter())
        endings[last] += change
        if not endings[last]:
            del endings[last]
        if not endings:
            del self._endings[key]

    def _key(self, start: int) -> int:
        prefixes = self._prefixes
        return (prefixes[start + self._size - 1] - prefixes[start] * self._shift) % HASH_MODULUS


class _Thinking:
    """Where in the output the reasoning begins and ends. Only the first one counts."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._began = 0 if budget.opened else None
        self._ended: int | None = None

    def push(self, output: list[int]) -> None:
        if self._began is None:
            self._began = len(output) if _ends_with(output, self._budget.start) else None
        elif self._ended is None and _ends_with(output, self._budget.end):
            self._ended = len(output)

    def pop(self, output: list[int]) -> None:
        if self._ended == len(output):
            self._ended = None
        elif self._began == len(output):
            self._began = None

    def forced(self, output: list[int]) -> tuple[int, ...]:
        """The next token of the closing tag, once that is due."""
        if self._began is None or self._ended or len(output) - self._began < self._budget.tokens:
            return ()
        end = self._budget.end
        written = next((n for n in range(len(end) - 1, 0, -1) if _ends_with(output, end[:n])), 0)
        return end[written : written + 1]


def all_tokens(vocabulary: int) -> Mask:
    return np.packbits(np.ones(vocabulary, np.bool_), bitorder="little")


def _ends_with(output: list[int], run: tuple[int, ...]) -> bool:
    return tuple(output[-len(run) :]) == run


def _only(mask: Mask, tokens: Sequence[int]) -> Mask:
    """With no tokens, the mask as it is."""
    return mask & _bits(tokens, len(mask)) if tokens else mask


def _without(mask: Mask, tokens: Sequence[int]) -> Mask:
    return mask & ~_bits(tokens, len(mask)) if tokens else mask


def _bits(tokens: Sequence[int], width: int) -> Mask:
    ids, bits = np.array(tokens), np.zeros(width, np.uint8)
    ids = ids[ids < 8 * width]  # a tokenizer may have more tokens than the model
    np.bitwise_or.at(bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return bits
