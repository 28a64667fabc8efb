"""`replay minimize`: write the least bundle that still fails, ready for a bug report."""

import functools
import time
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from replay.crash import edits, machine
from replay.crash.machine import Overrides
from replay.crash.repeat import explain_absence
from replay.crash.report import OUT_OF_TIME, Minimized, Sizes, report_files
from replay.crash.rig import Rig
from replay.crash.search import Search, search_for
from replay.crash.shrink import shrink_requests
from replay.output import Progress, require_unused, writing
from vlserve.errors import UsageError
from vlserve.journal.bundle import Bundle, Failure, write_bundle
from vlserve.logs import counted


def _sizes(bundle: Bundle) -> Sizes:
    return Sizes(
        requests=len(bundle.requests),
        steps=len(bundle.steps),
        images=sum(len(request.media) for request in bundle.requests.values()),
        tokens=sum(len(s.token_ids) + len(s.output) for s in bundle.sequences.values()),
    )


def minimize(
    bundle: Bundle, out: Path, asked: Overrides, seconds: float, progress: Progress
) -> Minimized:
    require_unused(out)
    checkpoint = machine.find_checkpoint(bundle, asked.model)
    choices = machine.settings_to_try(bundle, checkpoint, asked)
    progress(f"Loading {checkpoint.name}")
    trials = 0
    with Rig(choices, checkpoint, choices[0].watchdog_timeout) as rig:
        # A hasty search may mistake a slow step for a hang. If it did, search again without haste.
        for hasty in (True, False):
            search = search_for(bundle)(bundle, rig, seconds, hasty)
            progress(f"Looking for the requests at fault among {len(bundle.requests)}")
            if not search.isolate():
                other = f"; the run ends in {search.other} instead" if search.other else ""
                reasons = " ".join(explain_absence(bundle))
                raise UsageError(f"the fault does not come back here{other}. {reasons}")
            progress(f"Shrinking the content of {counted(len(search.best.requests), 'request')}")
            notes = shrink_requests(search, choices[0], checkpoint)
            if search.out_of_time:
                notes.append(OUT_OF_TIME)
            progress("Checking the result")
            confirmed = search.confirm()
            trials += search.trials
            if confirmed:
                break
        else:
            raise UsageError("the fault does not come back every time, so it cannot be minimized")
    small = _finished(search)
    files = report_files(small, conditions=functools.partial(_conditions, small))
    with writing(out):
        write_bundle(small, out.resolve(), files)
    return Minimized(_sizes(bundle), _sizes(small), small, out, trials, notes)


def _finished(search: Search) -> Bundle:
    """The bundle as a record of the fault that it now ends in."""
    bundle, seen = search.best, search.observed
    assert seen is not None and seen.step is not None
    fault = bundle.manifest.fault
    failure = Failure(
        kind=seen.kind,
        detail=seen.detail,
        phase=fault.phase,
        steps=() if search.plans else fault.steps or (seen.step,),
        seqs=fault.seqs if seen.kind == "non_finite" else tuple(bundle.sequences),
    )
    # The other settings name the operator's folders and hosts.
    settings = {k: v for k, v in bundle.manifest.settings.items() if k in machine.HONOURED}
    manifest = structs.replace(
        bundle.manifest, source="minimize", created=time.time(), fault=failure, settings=settings
    )
    return replace(bundle, manifest=manifest, stack=seen.stack, outcomes={})


def _conditions(bundle: Bundle, key: str, name: str) -> list[str]:
    """What must hold for this request when it is sent to a live server."""
    own = [sequence for sequence in bundle.sequences.values() if sequence.request == key]
    lines = [f"`{name}` makes a prompt of {len(own[0].token_ids)} tokens."]
    if hit := max(edits.cache_hit(bundle, sequence.seq) for sequence in own):
        lines.append(f"It finds {hit} tokens in the prefix cache, so send it once beforehand.")
    if output := own[0].output:
        lines.append(f"The model has already generated the token ids {list(output)}.")
    return lines
