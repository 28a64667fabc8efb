"""`replay crash`: does the fault come back, and whose is it?"""

import pdb
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from replay.crash import edits, machine, worker
from replay.crash.faults import Observed
from replay.crash.machine import Overrides
from replay.crash.rig import Rig
from replay.crash.script import Launch, write_script
from replay.crash.search import Search
from vlserve.config import Settings
from vlserve.engine.interface import Runner, load_runner
from vlserve.engine.reporter import last_words
from vlserve.errors import UsageError
from vlserve.journal.bundle import Bundle, Failure
from vlserve.spec import Checkpoint

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Result:
    recorded: Failure
    observed: Observed | None  # the recorded fault, if it came back
    other: Observed | None  # any other fault that ended the run
    request_ids: list[str]
    differences: list[str]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        seen = self.observed or self.other
        return {
            "reproduced": self.observed is not None,
            "fault": self.recorded.kind,
            "request_ids": self.request_ids,
            "detail": self.recorded.detail,
            "observed": seen and asdict(seen),
            "differences": self.differences,
            "notes": self.notes,
        }

    def as_text(self) -> str:
        lines = [f"Differs from the recording: {fact}" for fact in self.differences] + self.notes
        if seen := self.observed or self.other:
            lines += [seen.stack] if seen.stack else []
        if self.observed is None:
            lines.append(f"Not reproduced: {self.recorded.kind} ({self.recorded.detail})")
        else:
            when = "while rebuilding the caches for" if self.observed.rebuilding else "in"
            lines.append(f"Reproduced {when} step {self.observed.step}: {self.observed}")
            lines.append(f"Requests at fault: {', '.join(self.request_ids) or 'none'}")
        return "\n".join(lines)


class _Debugger(pdb.Pdb):
    def set_quit(self) -> None:
        """`runcall` would return as if the step had run."""
        super().set_quit()
        raise KeyboardInterrupt


def repeat(bundle: Bundle, asked: Overrides, last: int | None, progress: Progress) -> Result:
    fault = bundle.manifest.fault
    checkpoint = machine.find_checkpoint(bundle, asked.model)
    choices = machine.settings_to_try(bundle, checkpoint, asked)
    progress(f"Loading {checkpoint.name}")
    with Rig(choices, checkpoint, choices[0].watchdog_timeout) as rig:
        search = Search(_window(bundle, last), rig)
        differences = machine.differences(bundle, checkpoint, rig.capacity)
        notes = [f"The recorded settings do not work here: {why}" for why in rig.refusals[:1]]
        if write_script(search.best, rig.capacity).renumbered:
            then, now = bundle.manifest.limits.num_blocks, rig.capacity.num_blocks
            differences.append(f"cache blocks: {then} then, {now} now, so they are renumbered")
        progress(f"Running {len(search.best.steps)} steps of {len(search.best.requests)} requests")
        if not search.confirm():
            return Result(
                fault, None, search.other, [], differences, notes + explain_absence(bundle)
            )
        observed = search.observed
        progress("The fault came back. Looking for the requests at fault")
        ids = search.culprits()
        if not ids:
            notes.append("The fault does not come back every time: these are only the suspects.")
            ids = [r.id for r in edits.only(bundle, fault.seqs).requests.values()]
        return Result(fault, observed, None, ids, differences, notes)


def explain_absence(bundle: Bundle) -> list[str]:
    fault = bundle.manifest.fault
    if fault.kind == "death" and "SIGKILL" in fault.detail:
        return ["SIGKILL comes from outside the engine, most often from the OOM killer."]
    if fault.kind in ("stall", "starvation") or not fault.steps:
        return [
            "The fault struck outside any step, and steps are run here with no scheduler. "
            "`vlserve replay run BUNDLE --url URL` sends the same requests to a server."
        ]
    return []


def debug(bundle: Bundle, asked: Overrides, last: int | None, progress: Progress) -> bool:
    """Run in this process, and stop at the failing step. True if that step then failed."""
    checkpoint = machine.find_checkpoint(bundle, asked.model)
    progress(f"Loading {checkpoint.name}")
    runner = _load(machine.settings_to_try(bundle, checkpoint, asked), checkpoint)
    bundle = _window(bundle, last)
    script = write_script(bundle, runner.capacity)
    failing = bundle.manifest.fault.steps or [launch.recorded for launch in script.launches[-1:]]
    events: list[worker.Event] = []

    def start(launch: Launch) -> None:
        if launch.rebuild or launch.recorded not in failing:
            runner.launch(launch.step)
            return
        progress(f"Step {launch.recorded} is the one that failed; `c` runs it.")
        _Debugger().runcall(runner.launch, launch.step)

    try:
        worker.play(runner, script, events.append, start)
    except Exception as error:
        progress(last_words(error).stack)
        pdb.post_mortem(error.__traceback__)
        return True
    return any(isinstance(event, worker.NonFinite) for event in events)


def _window(bundle: Bundle, last: int | None) -> Bundle:
    bundle = edits.until_fault(bundle)
    return bundle if last is None else edits.last(bundle, last)


def _load(choices: list[Settings], checkpoint: Checkpoint) -> Runner:
    try:
        return load_runner(choices[0], checkpoint, lambda: None)
    except UsageError:
        if len(choices) == 1:
            raise
    return _load(choices[1:], checkpoint)
