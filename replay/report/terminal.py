"""Plain tables. A cell may hold a stranger's text, so none is read as markup or control codes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len

from replay.compare import PERCENTILES, Comparison, describe, percentiles, seconds
from replay.report.content import duration, turns
from replay.traffic import Source
from vlserve.logs import counted, printable

MAX_FINDINGS = 20
MEASURES = {"first_token": "first token", "duration": "whole answer"}


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut to the terminal's width: an id must be whole to be searched for."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
        click.echo("  ".join(padded).rstrip())


def print_comparison(comparison: Comparison, names: tuple[str, str]) -> None:
    if findings := comparison.findings:
        rows = [(p.request.id, p.verdict, p.reason) for p in findings[:MAX_FINDINGS]]
        table(("request", "result", "detail"), rows)
        more = len(findings) - MAX_FINDINGS
        say(f"and {more} more, which --json and --html list\n" if more > 0 else "")
    timings = [
        (title, name, *map(duration, percentiles(values).values()))
        for measure, title in MEASURES.items()
        for name, values in zip(names, comparison.latencies(measure), strict=True)
        if values
    ]
    if timings:
        table(("latency", "", *(f"p{p}" for p in PERCENTILES)), timings)
        say("")
    counts = comparison.counts
    extras = {"hung": "of the failed hung", "unchecked": "with nothing to compare"}
    extras["skipped"] = "incomplete and skipped"
    parts = [f"{counts[name]} {name}" for name in ("identical", "different", "failed")]
    parts += [f"{counts[name]} {text}" for name, text in extras.items() if counts[name]]
    say(f"{counts['requests']} requests: {', '.join(parts)}")
    if comparison.death:
        say(str(comparison.death))


def listing(source: Source) -> dict[str, Any]:
    entries, suspects = [], source.suspects
    for key, request in source.requests.items():
        outcome = source.outcomes.get(key)
        timing = ("prompt_tokens", "cached_tokens", "completion_tokens", "first_token", "duration")
        entries.append(
            {
                "request_id": request.id,
                "time": request.time,
                "endpoint": request.endpoint,
                "images": len(request.media),
                "outcome": describe(outcome),
                "suspect": key in suspects,
                "message": outcome and outcome.message,
                "incomplete": request.incomplete,
                **{name: getattr(outcome, name, None) for name in timing},
            }
        )
    outcomes = (source.outcomes.get(key) for key in source.requests)
    return {
        "requests": len(entries),
        "failed": sum(o is not None and o.end in ("error", "hung") for o in outcomes),
        "incomplete": sum(bool(request.incomplete) for request in source.requests.values()),
        "images": len({m.digest for request in source.requests.values() for m in request.media}),
        "steps": len(source.steps),
        "fault": source.fault and source.fault.kind,
        "faults": [{"kind": i.kind, "time": i.time, "detail": i.detail} for i in source.incidents],
        "entries": entries,
    }


def print_source(source: Source) -> None:
    summary = listing(source)
    start = min((r.time for r in source.requests.values() if r.time is not None), default=0.0)
    rows = []
    for request, entry in zip(source.requests.values(), summary["entries"], strict=True):
        last = "".join(turn.text for turn in turns(request, source)[-1:])
        remark = entry["incomplete"] or entry["message"] or " ".join(last[:200].split())[:48]
        rows.append(
            (
                "" if request.time is None else f"{request.time - start:.3f}",
                request.id,
                "suspect" if entry["suspect"] else _state(entry),
                *(entry[n] for n in ("images", "prompt_tokens", "cached_tokens")),
                entry["completion_tokens"],
                *(duration(entry[name]) for name in MEASURES),
                remark,
            )
        )
    table(
        ("at, s", "request", "outcome", "images", "in", "cached", "out", "first", "whole", ""), rows
    )
    ends = Counter(_state(entry) for entry in summary["entries"])
    detail = "".join(f", {count} {name}" for name, count in ends.most_common())
    images = counted(summary["images"], "distinct image")
    say(f"\n{counted(summary['requests'], 'request')}, {images}{detail}")
    for measure, title in MEASURES.items():
        values = [s for o in source.outcomes.values() if (s := seconds(o, measure)) is not None]
        if values:
            say(
                f"{title}: "
                + ", ".join(f"{p} {duration(v)}" for p, v in percentiles(values).items())
            )
    if models := dict.fromkeys(m.model for m in source.manifests if m.model):
        say(f"model: {', '.join(models)}")
    if fault := source.fault:
        steps = f", with {counted(len(source.steps), 'step')} on record" if source.steps else ""
        say(f"fault: {fault.kind} ({fault.detail}){steps}")
    for incident in source.incidents:
        when = "" if incident.time is None else f" at {incident.time - start:.3f} s"
        bundle = f", in the bundle {incident.bundle}" if incident.bundle else ""
        say(f"fault{when}: {incident.kind} ({incident.detail}){bundle}")


def _cell(value: object) -> str:
    return "" if value is None else printable(" ".join(str(value).split()))


def _state(entry: dict[str, Any]) -> str:
    return "incomplete" if entry["incomplete"] else str(entry["outcome"])
