"""`replay crash`: does the fault come back, and whose is it?"""

import pdb
from dataclasses import asdict, dataclass
from typing import Any

from replay.crash import edits, machine, worker
from replay.crash.faults import Observed
from replay.crash.machine import Overrides
from replay.crash.rig import Rig
from replay.crash.schedule import Playback, Schedule, write_schedule
from replay.crash.script import Launch, write_script
from replay.crash.search import Search, search_for
from replay.output import Progress
from vlserve.config import Settings
from vlserve.engine.interface import Runner, load_runner
from vlserve.engine.reporter import crash_report
from vlserve.errors import UsageError
from vlserve.journal.bundle import Bundle, Failure
from vlserve.spec import Checkpoint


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
            if self.observed.kind in ("stall", "starvation") or self.recorded.phase != "step":
                when = "after"
            lines.append(f"Reproduced {when} step {self.observed.step}: {self.observed}")
            lines.append(f"Requests at fault: {', '.join(self.request_ids) or 'none'}")
        return "\n".join(lines)


class _Debugger(pdb.Pdb):
    def set_quit(self) -> None:
        """`runcall` would return as if the step had run."""
        super().set_quit()
        raise KeyboardInterrupt


def repeat(
    bundle: Bundle,
    asked: Overrides,
    last: int | None,
    progress: Progress,
    scheduler: bool | None = None,
) -> Result:
    fault = bundle.manifest.fault
    checkpoint = machine.find_checkpoint(bundle, asked.model)
    choices = machine.settings_to_try(bundle, checkpoint, asked)
    progress(f"Loading {checkpoint.name}")
    with Rig(choices, checkpoint, choices[0].watchdog_timeout) as rig:
        search = search_for(bundle, scheduler)(bundle, rig)
        search.best = _window(search.best, last)
        differences = machine.differences(bundle, checkpoint, rig.capacity)
        notes = [f"The recorded settings do not work here: {why}" for why in rig.refusals[:1]]
        differences += _smaller_cache(search, rig)
        work = "the scheduler on" if search.plans else f"{len(search.best.steps)} steps of"
        progress(f"Running {work} {len(search.best.requests)} requests")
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


def _smaller_cache(search: Search, rig: Rig) -> list[str]:
    then, now = search.best.manifest.limits.num_blocks, rig.capacity.num_blocks
    fact = f"cache blocks: {then} then, {now} now"
    if search.plans:
        return [fact] if now < then else []
    renumbered = write_script(search.best, rig.capacity).renumbered
    return [f"{fact}, so they are renumbered"] if renumbered else []


def explain_absence(bundle: Bundle) -> list[str]:
    fault = bundle.manifest.fault
    if fault.kind == "death" and "SIGKILL" in fault.detail:
        return ["SIGKILL comes from outside the engine, most often from the OOM killer."]
    if search_for(bundle).plans and bundle.steps and bundle.steps[0].index > 1:
        return [f"What the scheduler did before step {bundle.steps[0].index} is not on record."]
    return []


def debug(
    bundle: Bundle,
    asked: Overrides,
    last: int | None,
    progress: Progress,
    scheduler: bool | None = None,
) -> bool:
    """Run in this process, and stop at the failing step. True if that step then failed."""
    checkpoint = machine.find_checkpoint(bundle, asked.model)
    progress(f"Loading {checkpoint.name}")
    runner = _load(machine.settings_to_try(bundle, checkpoint, asked), checkpoint)
    try:
        if search_for(bundle, scheduler).plans:
            bundle = _window(edits.between_steps(bundle), last)
            return _debug_scheduler(runner, write_schedule(bundle, runner.capacity), progress)
        return _debug_steps(runner, _window(bundle, last), progress)
    except UsageError:
        raise
    except Exception as error:
        progress(crash_report(error).stack)
        pdb.post_mortem(error.__traceback__)
        return True


def _debug_scheduler(runner: Runner, schedule: Schedule, progress: Progress) -> bool:
    playback = Playback(runner, schedule, lambda _: None)
    if fault := playback.run():
        progress(f"Reproduced: {fault.kind} ({fault.detail}). This is the loop's next turn.")
        _Debugger().runcall(playback.engine.step)
    return fault is not None


def _debug_steps(runner: Runner, bundle: Bundle, progress: Progress) -> bool:
    script = write_script(bundle, runner.capacity)
    failing = bundle.manifest.fault.steps or [launch.recorded for launch in script.launches[-1:]]
    events: list[worker.Event] = []

    def start(launch: Launch) -> None:
        if launch.rebuild or launch.recorded not in failing:
            runner.launch(launch.step)
            return
        progress(f"Step {launch.recorded} is the one that failed; `c` runs it.")
        _Debugger().runcall(runner.launch, launch.step)

    worker.play(runner, script, events.append, start)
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
