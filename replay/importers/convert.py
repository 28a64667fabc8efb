"""Writes what a log holds as a capture."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from replay.importers.found import Answer, Logged
from replay.importers.lines import Line
from replay.importers.reader import Reader
from replay.importers.times import FORMS
from replay.importers.wholeness import plain_text, settle
from replay.output import new_capture
from vlserve.errors import UsageError
from vlserve.journal import bodies, records
from vlserve.logs import printable

FLAGS = (
    "SGLang logs whole requests with --log-requests --log-requests-level 3; vLLM with "
    "--enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG, without --max-log-len (and "
    "--enable-log-outputs for the answers)"
)
MAX_WARNINGS = 10


def convert(paths: Sequence[Path], out: Path) -> dict[str, int]:
    """Writes the capture and returns its counts. What is wrong with the log goes to stderr."""
    for path in paths:
        if path.is_dir() or not path.exists():
            raise UsageError(f"{path} is a folder" if path.is_dir() else f"{path} does not exist")
    counts = Counter[str]()

    def warn(message: str) -> None:
        counts["warnings"] += 1
        if counts["warnings"] <= MAX_WARNINGS:
            click.echo(printable(message), err=True)

    reader = Reader(warn)
    untimed: Line | None = None
    with new_capture(out, "import") as capture:
        for found in reader.read(list(paths)):
            if not isinstance(found, Logged):
                capture.append(_outcome(found) if isinstance(found, Answer) else found)
                continue
            request, files = _request(found)
            capture.append(request, files)
            counts["requests"] += 1
            if request.time is None and found.line.unread_time:
                counts["untimed"] += 1
                untimed = untimed or found.line
            if request.incomplete:
                counts["incomplete"] += 1
                warn(f"{found.line}: request {request.id} is incomplete: {request.incomplete}")
    if counts["warnings"] > MAX_WARNINGS:
        click.echo(f"... and {counts['warnings'] - MAX_WARNINGS} more", err=True)
    if untimed:
        message = (
            f"{untimed}: the time {untimed.unread_time!r} is in a form that is not read, so "
            f"{counts['untimed']} requests have none. The known forms are {FORMS}."
        )
        click.echo(printable(message), err=True)
    if not counts["requests"]:
        names = ", ".join(map(str, paths))
        raise UsageError(f"no chat or completion requests found in {names}. {FLAGS}")
    if counts["incomplete"]:
        click.echo(f"Incomplete requests are never sent again. {FLAGS}.", err=True)
    return {
        "requests": counts["requests"],
        "incomplete": counts["incomplete"],
        "skipped_lines": reader.skipped_lines,
    }


def _request(found: Logged) -> tuple[records.Request, dict[str, bytes]]:
    body, problem = settle(found.body)
    request = records.Request(
        key=found.key,
        id=plain_text(found.id),
        endpoint=found.endpoint,
        time=found.time,
        incomplete=found.incomplete or problem,
    )
    return bodies.split(request, body, None)


def _outcome(found: Answer) -> records.Outcome:
    text, reason = (value and plain_text(value) for value in (found.text, found.finish_reason))
    choice = records.Choice(text=text, token_ids=found.token_ids, finish_reason=reason)
    return records.Outcome(
        key=found.key, end="answered", choices=(choice,), duration=found.duration
    )
