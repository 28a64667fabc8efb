"""Guesses one sequence's next tokens, by looking its latest ones up in texts that it may copy.

Texts are strings with a character for each token id, so that a search is one call to `find`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

LONGEST_DRAFT = 16
# The most tokens that are looked up. A match grows longer than this as it is followed.
LONGEST_KEY = 4
# How far back a sequence's own tokens are searched.
OWN_TOKENS = 8192
# Of the tokens that came while no draft was asked for, only the latest are followed.
CATCH_UP = LONGEST_DRAFT + 1
# The chance that a guess is right, by the length of the match before it, until there is a record.
EXPECTED_CHANCES = (0.3, 0.4, 0.6, 0.7, 0.8, 0.8, 0.8, 0.8, 0.9)
OWN_CHANCES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.4, 0.5, 0.5, 0.7)
# A record weighs about this many of its latest trials.
MEMORY = 32


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # for each, that it and all before it are right
    predicted: bool = False  # it is from the request's `prediction`


class _Source:
    """A text, the place in it that the output seems to have reached, and how often that was so.

    Every token tries the guess that was due, drafted or not: a useless text never costs a row.
    """

    def __init__(self, text: str, chances: Sequence[float]) -> None:
        self.text = text
        self._cursor = self._matched = 0
        self._chances = list(chances)
        self._trials = [2] * len(chances)

    def follow(self, latest: str) -> None:
        """The sequence has one more token, and now ends with these."""
        hit = self.text.startswith(latest[-1], self._cursor)
        level = min(self._matched, len(self._chances) - 1)
        self._trials[level] = min(self._trials[level] + 1, MEMORY)
        self._chances[level] += (hit - self._chances[level]) / self._trials[level]
        self._cursor += hit
        self._matched = self._matched + 1 if hit else 0
        for length in range(self._matched + 1, len(latest) + 1):
            if (place := self.find(latest[-length:])) < 0:
                break
            self._cursor, self._matched = place + length, length

    def find(self, key: str) -> int:
        """A copy moves forward, so the first place from here on is the likeliest."""
        place = self.text.find(key, max(0, self._cursor - len(key)))
        return place if place >= 0 else self.text.rfind(key, 0, self._cursor)

    def guess(self, least: float) -> tuple[list[int], list[float]]:
        """Tokens and their chances, for as long as those stay above `least`."""
        chances, chance = [], 1.0
        for ahead in range(min(LONGEST_DRAFT, len(self.text) - self._cursor)):
            chance *= self._chances[min(self._matched + ahead, len(self._chances) - 1)]
            if chance <= least:
                break
            chances.append(chance)
        return [*map(ord, self.text[self._cursor : self._cursor + len(chances)])], chances


class _Own(_Source):
    """The prompt and the output so far."""

    def follow(self, latest: str) -> None:
        self.text += latest[-1]
        super().follow(latest)
        if len(self.text) >= 2 * OWN_TOKENS:
            self._cursor = max(0, self._cursor - OWN_TOKENS)
            self.text = self.text[OWN_TOKENS:]

    def find(self, key: str) -> int:
        return self.text.rfind(key, 0, len(self.text) - 1)


class Drafter:
    def __init__(
        self, prompt: Sequence[int], prediction: Sequence[int], text_layer: Sequence[int]
    ) -> None:
        self._followed = len(prompt)
        self._own = _Own(_text(prompt[-OWN_TOKENS:]), OWN_CHANCES)
        self._prediction = _Source(_text(prediction), EXPECTED_CHANCES)
        others = (self._prediction, _Source(_text(text_layer), EXPECTED_CHANCES))
        self._sources = [*(source for source in others if source.text), self._own]

    def draft(self, tokens: Sequence[int], least: float) -> Draft:
        """The most promising continuation of the prompt and output, `tokens`."""
        start = max(self._followed, len(tokens) - CATCH_UP)
        self._own.text += _text(tokens[self._followed : start])
        for stop in range(start + 1, len(tokens) + 1):
            latest = _text(tokens[max(0, stop - LONGEST_KEY) : stop])
            for source in self._sources:
                source.follow(latest)
        self._followed = len(tokens)
        drafts = [Draft(*s.guess(least), s is self._prediction) for s in self._sources]
        return max(drafts, key=lambda draft: sum(draft.chances))


def _text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
