"""Runs workloads turn about, checks that every server did the same work, and sums up."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from replay.bench.inputs import Inputs
from replay.bench.pages import word_error_rate
from replay.bench.workloads import (
    Answers,
    Ask,
    Metric,
    Options,
    Target,
    Workload,
    Workloads,
    first_token,
    gaps,
    user,
)
from replay.client import Client, Reply
from replay.output import Progress
from vlserve.errors import UsageError

# Servers may lay out the line breaks around an image differently; a tile more is 64 tokens.
PROMPT_TOLERANCE = 0.01
# Their rounding differs too, and may change a few words or tags of a page.
ANSWER_TOLERANCE = 0.05
# A server's threads spin for a moment after its last step, on the next server's cores.
SETTLE_SECONDS = 0.1


@dataclass
class Timed:
    """One workload on one server. A round is None if it failed."""

    rounds: list[list[Reply] | None] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    word_errors: list[float] = field(default_factory=list)  # the rate of each page

    @property
    def replies(self) -> list[Reply]:
        return [reply for replies in self.rounds for reply in replies or ()]


async def measure(
    clients: Sequence[Client],
    names: Sequence[str],
    options: Options,
    *,
    repeats: int,
    warmup: int,
    seed: int | None,
    progress: Progress,
) -> dict[str, Any]:
    """The report, as `--json` prints it."""
    async with contextlib.AsyncExitStack() as stack:
        targets = [Target(await stack.enter_async_context(c), options) for c in clients]
        inputs = Inputs(seed)
        probes = [inputs.words(4), inputs.words(68)]
        sizes = [await _sizes(target, *probes) for target in targets]
        shortest = [tokens for tokens, _ in sizes]
        long_words = round((options.prompt_tokens - sizes[0][0]) / sizes[0][1])
        catalog = Workloads(options, inputs, long_words + 4, clients[0].model)
        cpu, began = time.process_time(), time.monotonic()
        results, problems = [], []
        for workload in (workload for name in names for workload in catalog.named(name)):
            timed = [Timed() for _ in targets]
            for number in range(-warmup, repeats):
                stage = "warm-up" if number < 0 else f"round {number + 1} of {repeats}"
                progress(f"{workload.name}: {stage}")
                await _run_round(workload, number, targets, timed, shortest)
            results.append(_summary(workload, clients, timed))
            for client, one in zip(clients, timed, strict=True):
                where = f"{workload.name} on {client.url}"
                problems += [f"{where}: {problem}" for problem in dict.fromkeys(one.problems)]
        return {
            "servers": [{"url": client.url, "model": client.model} for client in clients],
            "options": {**vars(options), "repeats": repeats, "warmup": warmup},
            "workloads": results,
            "problems": problems,
            "client_cores": (time.process_time() - cpu) / (time.monotonic() - began),
        }


async def _sizes(target: Target, short: str, long: str) -> tuple[int, float]:
    """The tokens of the shortest prompt, template included, and of each further word."""
    counts = []
    for text in (short, long):
        _, reply = await target.send(Ask([user(text)], max_tokens=1))
        if problem := _failure(reply):
            raise UsageError(f"{target.client.url} cannot be timed: {problem}")
        counts.append(int(reply.usage["prompt_tokens"]))
    return counts[0], max((counts[1] - counts[0]) / (long.count(" ") - short.count(" ")), 0.1)


async def _run_round(
    workload: Workload,
    number: int,
    targets: Sequence[Target],
    timed: Sequence[Timed],
    shortest: Sequence[int],
) -> None:
    """Each round starts with the next server, so that none always has the rested machine."""
    work = workload.draw()
    for turn in range(len(targets)):
        index = (number + turn) % len(targets)
        if len(targets) > 1:
            await asyncio.sleep(SETTLE_SECONDS)
        answers = await work(targets[index])
        failures = [problem for _, reply in answers if (problem := _failure(reply))]
        timed[index].problems += failures[:1] or _shortcuts(answers, shortest[index])[:1]
        if number >= 0:
            replies = [reply for _, reply in answers[workload.untimed :]]
            timed[index].rounds.append(None if failures else replies)
            timed[index].word_errors += [
                word_error_rate(ask.truth, reply.choice.text)
                for ask, reply in answers
                if ask.truth and not failures
            ]


def _failure(reply: Reply) -> str:
    if not reply.ok:
        return reply.problem
    if not all(isinstance(reply.usage.get(k), int) for k in ("prompt_tokens", "completion_tokens")):
        return "its streams report no token counts (stream_options.include_usage)"
    return ""


def _shortcuts(answers: Answers, shortest: int) -> list[str]:
    """Where a server did less than was asked of it."""
    found = []
    for ask, reply in answers:
        if ask.truth:
            if reply.choice.finish_reason != "stop":
                found.append(f"a page ended with {reply.choice.finish_reason!r:.40}, not 'stop'")
        elif (made := reply.usage["completion_tokens"]) != ask.max_tokens:
            found.append(f"generated {made} tokens where {ask.max_tokens} were asked for")
        # Only the template, and by chance the first few words, can have been seen before.
        if not ask.follows_up and (reply.cached_tokens or 0) > shortest:
            found.append(f"took {reply.cached_tokens} tokens of a new prompt from its cache")
    return found


def _check_counts_agree(timed: Timed, baseline: Timed, side: str, tolerance: float) -> None:
    for ours, theirs in zip(timed.rounds, baseline.rounds, strict=True):
        for mine, other in zip(ours or (), theirs or (), strict=False):
            count, expected = mine.usage[f"{side}_tokens"], other.usage[f"{side}_tokens"]
            if abs(count - expected) > tolerance * expected:
                timed.problems.append(f"{count} {side} tokens, but {expected} on the first server")
                return


def _summary(
    workload: Workload, clients: Sequence[Client], timed: Sequence[Timed]
) -> dict[str, Any]:
    servers = []
    for client, one in zip(clients, timed, strict=True):
        _check_counts_agree(one, timed[0], "prompt", PROMPT_TOLERANCE)
        _check_counts_agree(one, timed[0], "completion", ANSWER_TOLERANCE)
        replies = one.replies
        comparable = not one.problems and not timed[0].problems
        servers.append(
            {
                "url": client.url,
                "metrics": [
                    figures(metric, one, timed[0] if comparable else None)
                    for metric in workload.metrics
                ],
                "prompt_tokens": _mean([r.usage["prompt_tokens"] for r in replies]),
                "completion_tokens": _mean([r.usage["completion_tokens"] for r in replies]),
                "cached_tokens": _mean([r.cached_tokens or 0 for r in replies]),
                "word_error_rate": _mean(one.word_errors),
                "first_token_s": percentiles([first_token(reply) for reply in replies]),
                "between_tokens_s": percentiles(gaps(replies)),
                "request_s": percentiles([reply.elapsed for reply in replies]),
            }
        )
    return {"name": workload.name, "servers": servers}


def figures(metric: Metric, timed: Timed, baseline: Timed | None) -> dict[str, Any]:
    """`ratio` is above 1 where this server is better than the baseline, whatever the unit.

    There is none if either median is 0, as the longest pause is when streams arrive in one piece.
    """
    samples = [metric.of(replies) for replies in timed.rounds if replies]
    median = statistics.median(samples) if samples else None
    ratio = None
    if baseline and median:
        base = statistics.median(metric.of(replies) for replies in baseline.rounds if replies)
        if base:
            ratio = base / median if metric.unit == "s" else median / base
    return {
        "name": metric.name,
        "unit": metric.unit,
        "median": median,
        "min": min(samples, default=None),
        "max": max(samples, default=None),
        "samples": samples,
        "ratio": ratio,
    }


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def percentiles(values: list[float]) -> dict[str, float] | None:
    """By nearest rank, so each is a value that was seen."""
    ordered = sorted(values)
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    if not ordered:
        return None
    return {name: ordered[(len(ordered) * rank - 1) // 100] for name, rank in ranks.items()}
