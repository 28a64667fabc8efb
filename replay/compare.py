"""Compare how the same requests ended in two runs."""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np

from replay.traffic import Source
from vlserve.journal.records import Choice, Outcome, Request

# `unchecked`: there is no earlier answer to compare with. `skipped`: the request is incomplete.
Verdict = Literal["failed", "different", "identical", "unchecked", "skipped"]
VERDICTS: tuple[Verdict, ...] = ("failed", "different", "identical", "unchecked", "skipped")
PERCENTILES = (50, 90, 99)

# These say how busy a server was, and nothing about the request.
_LOAD_STATUSES = (408, 429, 503, 504)
# A replay sets these, and the request is still the same one.
_INCIDENTAL_FIELDS = ("model", "seed", "return_token_ids", "stream_options")


@dataclass(frozen=True)
class Pair:
    request: Request
    before: Outcome | None
    after: Outcome | None
    verdict: Verdict
    reason: str = ""
    first_different_token: int | None = None
    partner: str | None = None  # the request's key in the second of two captures


@dataclass(frozen=True)
class Death:
    """The server stopped serving during a replay."""

    after: float  # seconds from the start
    cause: str
    request_ids: list[str]  # in flight

    def __str__(self) -> str:
        ids = ", ".join(self.request_ids)
        return f"The server died after {self.after:.1f} s ({self.cause}). In flight: {ids}"


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    death: Death | None = None

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(pair.verdict for pair in self.pairs)
        hung = sum(pair.after is not None and pair.after.end == "hung" for pair in self.pairs)
        return {"requests": len(self.pairs), **{v: found[v] for v in VERDICTS}, "hung": hung}

    @property
    def findings(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.verdict in ("failed", "different")]

    def latencies(self, measure: str) -> tuple[list[float], list[float]]:
        """Before and after, over the same requests wherever both runs timed some."""
        rows = [(seconds(p.before, measure), seconds(p.after, measure)) for p in self.pairs]
        rows = [row for row in rows if None not in row] or rows
        return [a for a, _ in rows if a is not None], [b for _, b in rows if b is not None]

    def as_json(self) -> dict[str, Any]:
        latency = {
            measure: dict(
                zip(("before", "after"), map(percentiles, self.latencies(measure)), strict=True)
            )
            for measure in ("first_token", "duration")
        }
        findings = [
            {
                "request_id": pair.request.id,
                "verdict": pair.verdict,
                "reason": pair.reason,
                "first_different_token": pair.first_different_token,
            }
            for pair in self.findings
        ]
        died = self.death and asdict(self.death)
        return {**self.counts, "latency": latency, "findings": findings, "died": died}


def seconds(outcome: Outcome | None, measure: str) -> float | None:
    return getattr(outcome, measure) if outcome and outcome.end == "answered" else None


def percentiles(values: Sequence[float]) -> dict[str, float]:
    return {f"p{p}": round(float(np.percentile(values, p)), 6) for p in PERCENTILES if values}


def describe(outcome: Outcome | None) -> str:
    if outcome is None or outcome.end == "cut":
        return "unfinished"
    if outcome.end == "error":
        label = " ".join(str(part) for part in (outcome.status, outcome.code) if part)
        return label or "broken"
    return {"left": "client left"}.get(outcome.end, outcome.end)


def judge(request: Request, before: Outcome | None, after: Outcome | None) -> Pair:
    return Pair(request, before, after, *_verdict(request, before, after))


def _verdict(
    request: Request, before: Outcome | None, after: Outcome | None
) -> tuple[Verdict, str, int | None]:
    if after is None and request.incomplete:
        return "skipped", request.incomplete, None
    if after is None:
        if before is None:
            return "unchecked", "neither run saw it end", None
        return "failed", "it never ended", None
    if after.end in ("error", "hung"):
        if before is not None and before.status == after.status and _is_refusal(after):
            return "identical", f"refused with {after.status} both times", None
        return "failed", f"{describe(after)}: {after.message or 'no message'}", None
    if before is None or before.end == "hung" or before.status in _LOAD_STATUSES:
        return "unchecked", f"earlier: {describe(before)}", None
    if before.end == "error":
        return "different", f"{describe(before)} before, and now {describe(after)}", None
    return _compare_answers(before, after)


def _is_refusal(outcome: Outcome) -> bool:
    return 400 <= (outcome.status or 0) < 500 and outcome.status not in _LOAD_STATUSES


def _compare_answers(before: Outcome, after: Outcome) -> tuple[Verdict, str, int | None]:
    whole = before.end == after.end == "answered"
    if whole and before.choices and len(before.choices) != len(after.choices):
        return "different", f"{len(before.choices)} choices, and now {len(after.choices)}", None
    pairs = list(zip(before.choices, after.choices, strict=False))
    for index, (old, new) in enumerate(pairs):
        if found := _compare_choices(old, new, whole):
            return "different", (f"choice {index}: " if len(pairs) > 1 else "") + found[0], found[1]
    if before.end == after.end == "left" or any(_comparable(*pair) for pair in pairs):
        return "identical", "" if whole else "as far as both go", None
    return "unchecked", "no answer is on record", None


def _comparable(old: Choice, new: Choice) -> bool:
    return bool(old.token_ids and new.token_ids) or None not in (old.text, new.text)


def _compare_choices(old: Choice, new: Choice, whole: bool) -> tuple[str, int | None] | None:
    """An answer that was cut off is compared as far as it goes."""
    whole = whole or bool(old.finish_reason and new.finish_reason)
    character = token = None
    if old.token_ids is not None and new.token_ids is not None:
        token = first_difference(old.token_ids, new.token_ids, whole)
    quote = ""
    if old.text is not None and new.text is not None:
        character = first_difference(old.text, new.text, whole)
        if character is not None:
            was, now = (text[character : character + 30] for text in (old.text, new.text))
            quote = f": {was!r} became {now!r}"
    if token is not None:
        return f"from token {token}{quote}", token
    if character is not None:
        return f"from character {character}{quote}", None
    # Where the text is unknown, as in a bundle, so is what the server made of the tokens.
    if not whole or old.text is None or new.text is None:
        return None
    if None in (old.token_ids, new.token_ids) and old.tool_calls != new.tool_calls:
        return "the tool calls differ", None
    if old.finish_reason and new.finish_reason and old.finish_reason != new.finish_reason:
        return f"finished by {old.finish_reason}, and now by {new.finish_reason}", None
    return None


def first_difference(a: Sequence[Any], b: Sequence[Any], whole: bool) -> int | None:
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b)) if whole and len(a) != len(b) else None


def compare_sources(first: Source, second: Source) -> Comparison:
    """Requests are paired by content: ids may repeat, and differ between servers."""
    partners = _match(first, second)
    pairs = []
    for key, request in first.requests.items():
        before = first.outcomes.get(key)
        if key in partners:
            pair = judge(request, before, second.outcomes.get(partners[key]))
            pairs.append(replace(pair, partner=partners[key]))
        elif request.incomplete:
            pairs.append(judge(request, before, None))
        else:
            pairs.append(Pair(request, before, None, "different", f"only in {first.name}"))
    taken = set(partners.values())
    for key, request in second.requests.items():
        if key not in taken:
            verdict: Verdict = "skipped" if request.incomplete else "different"
            after = second.outcomes.get(key)
            pairs.append(Pair(request, None, after, verdict, f"only in {second.name}"))
    return Comparison(pairs)


def _match(first: Source, second: Source) -> dict[str, str]:
    """Among requests of equal content, the best evidence of being the same one goes first."""
    left = {key: _fingerprint(request) for key, request in first.requests.items()}
    right = {key: _fingerprint(request) for key, request in second.requests.items()}
    clues: list[Callable[[Request], object]] = [
        lambda request: (request.key, request.id),
        lambda request: (request.id, _seed(request)),
        _seed,
        lambda request: request.id,
        lambda request: None,
    ]
    partners = {}
    for clue in clues:
        waiting: defaultdict[object, deque[str]] = defaultdict(deque)
        for key, fingerprint in right.items():
            waiting[fingerprint, clue(second.requests[key])].append(key)
        for key, fingerprint in list(left.items()):
            if queue := waiting.get((fingerprint, clue(first.requests[key]))):
                partners[key] = queue.popleft()
                del left[key], right[partners[key]]
    return partners


def _seed(request: Request) -> str:
    return str((request.body or {}).get("seed") if request.seed is None else request.seed)


def _fingerprint(request: Request) -> bytes:
    body = {k: v for k, v in (request.body or {}).items() if k not in _INCIDENTAL_FIELDS}
    content = msgspec.json.encode([request.endpoint, body, request.raw], order="sorted")
    return hashlib.sha256(content).digest()
