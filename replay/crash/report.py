"""What `replay minimize` leaves: a report that is ready to send, and a summary of its work."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vlserve.journal import bodies
from vlserve.journal.bundle import Bundle, Traffic

REPORT = "report.md"
BODIES = "bodies"
# Of an engine's output. The bundle has more.
CURL = "curl -H 'Content-Type: application/json' -d"  # Ubuntu 22.04's has no --json
REPORTED_LINES = 200
OUT_OF_TIME = "The time limit passed. Minimize the result again to go further."


class Sizes(NamedTuple):
    requests: int
    steps: int
    images: int
    tokens: int


@dataclass(frozen=True)
class Minimized:
    before: Sizes
    after: Sizes
    bundle: Bundle | Traffic
    out: Path
    trials: int
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        sizes: dict[str, Any] = {}
        for name, before, after in zip(Sizes._fields, self.before, self.after, strict=True):
            sizes |= {f"{name}_before": before, f"{name}_after": after}
        return sizes | {
            "request_ids": [request.id for request in self.bundle.requests.values()],
            "fault": self.bundle.manifest.fault.kind,
            "trials": self.trials,
            "notes": self.notes,
        }

    def as_text(self) -> str:
        rows = zip(Sizes._fields, self.before, self.after, strict=True)
        sizes = ", ".join(f"{name} {before} -> {after}" for name, before, after in rows)
        written = f"Wrote {self.out}, which still fails. Start with {self.out / REPORT}."
        return "\n".join([*self.notes, f"After {self.trials} trials: {sizes}", written])


def report_files(
    bundle: Bundle | Traffic,
    url: str = "http://127.0.0.1:8000",
    together: bool = True,
    notes: Sequence[str] = (),
    conditions: Callable[[str, str], list[str]] | None = None,
) -> dict[str, bytes]:
    """Each request's body, and the report.

    `conditions` gives, for a request's key and its file's name, what must hold when it is sent.
    """
    files, lines = {}, [*_heading(bundle, url), "", "## Requests", ""]
    lines += [line for note in notes if note != OUT_OF_TIME for line in (note, "")]
    several = len(bundle.requests) > 1
    if several:
        order = "at the same time" if together else "in this order and with the bundle's timing"
        lines += [f"The fault needs all of these, {order}.", ""]
    for number, request in enumerate(bundle.requests.values(), 1):
        if request.body is not None:
            name = f"{BODIES}/{number}.json"
            body = bodies.join(request, bundle.media.__getitem__)
            files[name] = json.dumps(body, indent=2, ensure_ascii=False).encode() + b"\n"
            lines += [*conditions(request.key, name), ""] if conditions else []
            background = " &" if several and together else ""
            lines += [f"    {CURL} @{name} {url}{request.endpoint}{background}", ""]
    if stack := bundle.stack.splitlines():
        title = "Stack" if isinstance(bundle, Bundle) else "The engine's last output"
        stack = stack if isinstance(bundle, Bundle) else stack[-REPORTED_LINES:]
        lines += [f"## {title}", "", *(f"    {line}" for line in stack), ""]
    return {**files, REPORT: "\n".join(lines).encode()}


def _heading(bundle: Bundle | Traffic, url: str) -> list[str]:
    """The command that launches an engine may hold keys, and is left for the reader to add."""
    manifest = bundle.manifest
    flags = "" if isinstance(bundle, Bundle) else f" --url {url} --launch COMMAND"
    groups = {
        "engine": manifest.engine,
        "hardware": manifest.hardware,
        "versions": manifest.versions,
    }
    return [
        f"# Engine fault: {manifest.fault.kind}",
        "",
        f"    {manifest.fault.detail}",
        "",
        "To repeat it, in this folder:",
        "",
        f"    vlserve replay crash .{flags}",
        "",
        f"- model: {manifest.model}" + (f" at {manifest.revision}" if manifest.revision else ""),
        *(
            f"- {title}: " + ", ".join(f"{name} {value}" for name, value in facts.items())
            for title, facts in groups.items()
            if facts
        ),
    ]
