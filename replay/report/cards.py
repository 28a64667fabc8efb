"""A page's requests: what each is called, its colour, and which of them the page has room for."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from replay.compare import VERDICTS, Comparison, describe, first_difference
from replay.report import content
from replay.traffic import Source
from vlserve.journal.records import Outcome, Request

MAX_CARDS = 500

# Each is a colour. The worst comes first.
Tone = Literal["bad", "warn", "plain", "good"]
TONES: tuple[Tone, ...] = get_args(Tone)
_VERDICT_TONES: tuple[Tone, ...] = ("bad", "warn", "good", "plain", "plain")


@dataclass(frozen=True)
class Answer:
    name: str
    outcome: Outcome | None
    texts: list[tuple[str, str]]  # each choice, up to and from where it differs


@dataclass(frozen=True)
class Card:
    request: Request
    source: Source
    keys: dict[int, str]  # the request's key in each of the page's sources that has it
    label: str
    tone: Tone
    reason: str = ""
    answers: list[Answer] = field(default_factory=list)


def of_source(source: Source) -> list[Card]:
    cards, suspects = [], source.suspects
    for key, request in source.requests.items():
        outcome = source.outcomes.get(key)
        label, tone = describe(outcome), _tone(outcome)
        if key in suspects:
            label, tone = "suspect", "bad"
        elif request.incomplete:
            label, tone = "incomplete", "warn"
        answers = [_answer("answer", outcome, None)] if outcome else []
        reason = request.incomplete or ""
        cards.append(Card(request, source, {0: key}, label, tone, reason, answers))
    return cards


def of_comparison(
    comparison: Comparison, sources: list[Source], names: tuple[str, str]
) -> list[Card]:
    cards = []
    for pair in comparison.pairs:
        request, differs = pair.request, pair.verdict == "different"
        home = next(i for i, s in enumerate(sources) if s.requests.get(request.key) is request)
        keys = {home: request.key} | ({1: pair.partner} if pair.partner is not None else {})
        answers = [
            _answer(names[0], pair.before, pair.after if differs else None),
            _answer(names[1], pair.after, pair.before if differs else None),
        ]
        tone = _VERDICT_TONES[VERDICTS.index(pair.verdict)]
        cards.append(Card(request, sources[home], keys, pair.verdict, tone, pair.reason, answers))
    return cards


def select(cards: list[Card]) -> list[Card]:
    """The worst first. Where not all fit: the first of what went wrong, the latest of the rest."""
    shown: list[Card] = []
    for tone in TONES:
        group, room = [card for card in cards if card.tone == tone], MAX_CARDS - len(shown)
        shown += group[:room] if tone in ("bad", "warn") else group[max(len(group) - room, 0) :]
    return shown


def count(cards: list[Card]) -> Counter[tuple[str, Tone]]:
    ordered = sorted(cards, key=lambda card: TONES.index(card.tone))
    return Counter((card.label, card.tone) for card in ordered)


def _answer(name: str, outcome: Outcome | None, other: Outcome | None) -> Answer:
    texts = []
    for index, choice in enumerate(outcome.choices if outcome else ()):
        text, cut = content.answer(choice), None
        if other is not None and index < len(other.choices):
            cut = first_difference(text, content.answer(other.choices[index]), whole=True)
        texts.append((text, "") if cut is None else (text[:cut], text[cut:]))
    return Answer(name, outcome, texts)


def _tone(outcome: Outcome | None) -> Tone:
    if outcome is None or outcome.end in ("cut", "left"):
        return "plain"
    if outcome.end == "answered":
        return "good"
    return "warn" if 400 <= (outcome.status or 0) < 500 else "bad"
