"""Each fault is one count and one log entry. However often it strikes, it has one bundle."""

import logging
from pathlib import Path
from weakref import WeakKeyDictionary

from vlserve.messages import Fault
from vlserve.metrics import Metrics
from vlserve.supervisor.dispatcher import Verdict
from vlserve.supervisor.generation import Generation
from vlserve.supervisor.recorder import Recorder

log = logging.getLogger(__name__)

PHASES = {"intake": "while taking in a request", "step": "in a step", "between": "between steps"}


class Reports:
    def __init__(self, metrics: Metrics, recorder: Recorder) -> None:
        self._metrics = metrics
        self._recorder = recorder
        self._bundles: WeakKeyDictionary[Generation, Path | None] = WeakKeyDictionary()

    async def file(self, verdict: Verdict, known: Path | None = None) -> Path | None:
        """The fault's bundle: `known` if it has one, or that of the fault which it repeats."""
        fault, suspects = verdict.fault, verdict.suspects
        self._metrics.faults.labels(fault.kind).inc()
        if known is None and verdict.repeat and suspects:
            known = self._bundles.get(suspects[0])
        bundle = await self._recorder.write_bundle(fault, known)
        self._bundles.update(dict.fromkeys(suspects, bundle))
        _log(fault, suspects, bundle)
        return bundle


def naming(bundle: Path | None, message: str) -> str:
    return f"{message} Its crash bundle is {bundle.name}." if bundle else message


def _log(fault: Fault, suspects: list[Generation], bundle: Path | None) -> None:
    ids = ", ".join(dict.fromkeys(g.origin.request_id for g in suspects)) or "none"
    log.error(
        "Engine fault (%s): %s, %s. Requests: %s. Bundle: %s",
        *(fault.kind, fault.detail, PHASES[fault.phase], ids, bundle or "none"),
        extra={"stack": fault.stack},
    )
