"""Keeps an engine running: starts it, watches it, replaces it, and knows when to give up."""

import asyncio
import itertools
import logging
import time
from pathlib import Path
from typing import Any, Literal

from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError, invalid, unavailable
from vlserve.messages import Capacity, Fault, Load, Sample, Step, Stepped, Submit
from vlserve.metrics import Metrics
from vlserve.spec import Checkpoint
from vlserve.supervisor import canary
from vlserve.supervisor.admission import Admission
from vlserve.supervisor.backlog import Backlog
from vlserve.supervisor.blame import MAX_RESTARTS, RESTART_WINDOW
from vlserve.supervisor.child import Launcher
from vlserve.supervisor.dispatcher import Dispatcher, Verdict
from vlserve.supervisor.features import Features, features_of, find_broken, name
from vlserve.supervisor.generation import Generation, Origin
from vlserve.supervisor.link import EngineLink, Failure
from vlserve.supervisor.outages import Outage, Outages
from vlserve.supervisor.quarantine import Quarantine
from vlserve.supervisor.recorder import Recorder
from vlserve.supervisor.reports import Reports, naming
from vlserve.tasks import TaskSet
from vlserve.types import Prompt, SamplingParams

log = logging.getLogger(__name__)

Status = Literal["starting", "ok", "recovering", "draining", "failed"]
# New engines get this many tries at the canary, and more when they are killed or frozen.
START_ATTEMPTS = 2
OUTSIDE_ATTEMPTS = 5
# After a kill, the new engine idles for this long. Kills come in bursts, as when memory is short,
# and two that met one request at the same token would look like its doing.
SETTLE_SECONDS = 0.3
GRAMMAR_FAILED = (
    "The output constraint could not be followed to its end: it allows no next token, or it takes "
    "more than its share of time or memory. Simplify it."
)
GRAMMAR_BUSY = "Other requests have used up the time for compiling schemas. Try again soon."


class _GivingUp(Exception):
    """Nothing can be served. The message says why."""


class Supervisor:
    capacity: Capacity  # once started

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        metrics: Metrics,
        admission: Admission,
        launcher: Launcher,
        recorder: Recorder,
    ) -> None:
        self.given_up = asyncio.Event()
        self.restarts = 0
        self.load = Load()
        self._settings = settings
        self._checkpoint = checkpoint
        self._metrics = metrics
        self._recorder = recorder
        self.status: Status = "starting"
        self._dispatcher = Dispatcher(settings.watchdog_timeout, self)
        self._admission = admission
        self._launcher = launcher
        self._backlog = Backlog(settings)
        self._quarantine = Quarantine()
        self._outages = Outages()
        self._reports = Reports(metrics, recorder)
        self._seqs = itertools.count(1)
        self._link: EngineLink | None = None
        self._tasks = TaskSet()
        metrics.since_progress.set_function(lambda: self._dispatcher.watchdog.since_progress)

    def health(self) -> dict[str, Any]:
        pid = self._link.pid if self._link else None
        health: dict[str, Any] = {
            "status": self.status,
            "engine_pid": pid,
            "restarts": self.restarts,
        }
        if refused := sorted(name(outage.features) for outage in self._outages):
            health["refused"] = refused
        return health

    async def start(self) -> None:
        """Returns when requests can be served, or raises `UsageError`."""
        if failure := await self._launch():
            if failure.fault.stack:
                log.error("The engine failed while starting.", extra={"stack": failure.fault.stack})
            raise UsageError(failure.explain_start())
        self._resume()
        self._tasks.spawn(self._supervise())

    async def stop(self) -> None:
        await self._tasks.cancel()
        self._fail_all("The server is shutting down.")
        await self._kill()
        self.status = "failed" if self.status == "failed" else "draining"

    def submit(
        self, origin: Origin, prompt: Prompt, params: SamplingParams, *, background: bool = False
    ) -> Generation:
        if self.status not in ("ok", "recovering"):
            raise unavailable(f"The server is not taking requests: its status is {self.status}.")
        generation = self._generation(origin, prompt, params, background)
        if refusal := self._refusal(generation):
            raise refusal
        self._admission.take(prompt, background)
        self._backlog.watch(generation)
        self._dispatcher.add(generation)
        return generation

    # What the dispatcher and the link report.

    def submitted(self, submit: Submit, generation: Generation) -> None:
        self._recorder.submitted(submit, generation.origin)

    def released(self, generation: Generation) -> None:
        self._recorder.released(generation.seq, generation.outcome)
        if not _is_canary(generation):
            self._admission.release(generation.prompt, generation.background)

    def taking(self, seq: int) -> None:
        self._recorder.taking(seq)
        self._dispatcher.taking(seq)

    def aborted(self, seq: int) -> None:
        self._recorder.aborted(seq)
        self._dispatcher.aborted(seq)

    def planned(self, step: Step) -> None:
        self._recorder.planned(step)
        if self.status == "ok":
            self._metrics.step_tokens.observe(sum(chunk.count for chunk in step.chunks))
        self._dispatcher.planned(step, time.monotonic())

    def stepped(self, result: Stepped) -> None:
        self._recorder.stepped(result)
        if result.out_of_memory:
            self._metrics.out_of_memory.inc()
            log.warning("A step ran out of memory; its work is retried in smaller steps.")
        self.loaded(result.load)
        if failed := self._dispatcher.stepped(result):
            self._fail_rows(failed, result.index)
        self._backlog.stepped(result.index)

    def loaded(self, load: Load) -> None:
        if self.status == "ok":
            self._metrics.loaded(self.load, load)
        self.load = load

    # Recovery.

    async def _supervise(self) -> None:
        try:
            while True:
                assert self._link is not None
                if failure := await self._link.watch(self._test_is_due):
                    await self._recover(failure)
                elif outage := self._outages.due(time.monotonic()):
                    await self._test_again(outage)
        except _GivingUp as error:
            reason = str(error)
        except Exception:
            log.exception("The supervisor failed.")
            reason = "its supervisor failed"
        log.error("The server gives up: %s.", reason)
        self.status = "failed"
        self._fail_all(f"The server has given up: {reason}.")
        await self._kill()
        self.given_up.set()

    async def _recover(self, failure: Failure, tested: Outage | None = None) -> bool:
        """Replace the engine and resume every request. True if a canary was among the suspects."""
        began = time.monotonic()
        self.status = "recovering"
        self.load = Load(waiting=self.load.waiting)
        self._metrics.loaded(self.load, self.load)
        verdict, bundle = await self._examine(failure, tested.bundle if tested else None)
        if self._dispatcher.blame.too_many_restarts():
            raise _GivingUp(
                f"the engine failed over {MAX_RESTARTS} times in {RESTART_WINDOW:.0f} s"
            )
        await self._replace(failure)
        if verdict.accused is not None:
            await self._judge(verdict.accused, verdict.fault, bundle)
        self._resume()
        seconds = time.monotonic() - began
        self._metrics.restart_seconds.observe(seconds)
        count = len(self._dispatcher.open)
        log.info("The engine restarted in %.1f s; requests resumed: %d.", seconds, count)
        return any(map(_is_canary, verdict.suspects))

    async def _examine(
        self, failure: Failure, known: Path | None = None
    ) -> tuple[Verdict, Path | None]:
        """End the engine. A fault of a canary goes by the bundle `known`, if there is one."""
        verdict = self._dispatcher.fail(
            failure.fault, failure.cause, time.monotonic(), outside=failure.outside
        )
        canaries = list(filter(_is_canary, verdict.suspects))
        bundle = await self._reports.file(verdict, known if canaries else None)
        for generation in canaries:
            self._dispatcher.blame.convict(generation.seq)
        for generation in list(filter(_is_canary, self._dispatcher.open.values())):
            generation.cancel()
        await self._kill()
        return verdict, bundle

    async def _replace(self, failure: Failure) -> None:
        """Start engines until one serves the plain canary."""
        for attempt in itertools.count(1):
            self.restarts += 1
            self._metrics.restarts.inc()
            if (relapse := await self._launch(SETTLE_SECONDS * attempt * failure.outside)) is None:
                return
            failure = relapse
            await self._examine(relapse)
            if attempt >= (OUTSIDE_ATTEMPTS if relapse.outside else START_ATTEMPTS):
                detail = relapse.fault.detail
                raise _GivingUp(f"a new engine cannot serve the simplest request ({detail})")
            if not relapse.outside or attempt == OUTSIDE_ATTEMPTS - 1:
                await self._launcher.discard()  # The fault may be in what was kept.

    async def _launch(self, settle: float = 0) -> Failure | None:
        """Start an engine and put the plain canary through it."""
        self._link = EngineLink(self, self._dispatcher, self._launcher)
        ready = await self._link.start(self._settings.without_secrets(), self._checkpoint)
        if isinstance(ready, Failure):
            return ready
        self.capacity, self.load = ready, Load()
        self._recorder.started(ready)
        await asyncio.sleep(settle)
        return await self._try(Features())

    async def _try(self, features: Features) -> Failure | None:
        """Non-finite logits pass: the engine ran, and each request will get its own error."""
        assert self._link is not None
        origin = Origin(canary.ENDPOINT, canary.ENDPOINT)
        prompt = canary.canary_prompt(
            features, self._checkpoint.vision, self.capacity.max_model_len
        )
        generation = self._generation(origin, prompt, canary.canary_params(features), False)
        self._dispatcher.try_canary(generation)
        return await self._link.watch(lambda: generation.seq not in self._dispatcher.open)

    async def _judge(self, accused: Generation, fault: Fault, bundle: Path | None) -> None:
        """Is it this request that breaks the engine, or any request with one of its features?"""
        downtime = 0.0

        async def breaks(features: Features) -> bool:
            nonlocal downtime
            for _ in range(2):  # A kill or a freeze counts only when it comes back.
                began = time.monotonic()
                if (failure := await self._try(features)) is None:
                    return False
                await self._examine(failure, bundle)
                await self._replace(failure)
                downtime = time.monotonic() - began
                if not failure.outside:
                    break
            return True

        broken = await find_broken(features_of(accused.prompt, accused.params), breaks)
        self._dispatcher.blame.convict(accused.seq)
        if broken is not None:
            self._refuse(Outage(broken, fault.kind, bundle), downtime)
            return
        self._metrics.convictions.inc()
        error = self._quarantine.add(accused, accused.origin.request_id, fault.kind, bundle)
        self._dispatcher.end(accused, error)

    def _refuse(self, outage: Outage, downtime: float) -> None:
        outage.back_off(time.monotonic(), downtime)
        self._outages.begin(outage)
        feature = name(outage.features)
        self._metrics.refused(feature).set(1)
        log.error("%s breaks the engine, and is refused for %.0f s.", feature, outage.pause)

    def _test_is_due(self) -> bool:
        return self._outages.due(time.monotonic()) is not None

    async def _test_again(self, outage: Outage) -> None:
        """A canary takes the risk, so that no client's request has to."""
        began = time.monotonic()
        if (failure := await self._try(outage.features)) is None:
            self._outages.end(outage)
            self._metrics.refused(name(outage.features)).set(0)
            log.info("%s works again.", name(outage.features))
            return
        # The canary may first have waited for a seat, which held up no one.
        began = max(began, time.monotonic() - self._dispatcher.watchdog.since_progress)
        if await self._recover(failure, outage):
            self._refuse(outage, time.monotonic() - began)

    def _resume(self) -> None:
        for generation in list(self._dispatcher.open.values()):
            if refusal := self._refusal(generation):
                self._dispatcher.end(generation, refusal)
        self.status = "ok"
        self._metrics.loaded(self.load, self.load)
        self._dispatcher.resume()

    def _fail_rows(self, failed: list[tuple[Generation, Sample]], step: int) -> None:
        """Rows of a step failed, which takes no restart."""
        spoilt = []
        for generation, sample in failed:
            if sample.error == "grammar":
                self._dispatcher.end(generation, invalid(GRAMMAR_FAILED))
            elif sample.error == "grammar_busy":
                self._dispatcher.end(generation, ApiError(429, "overloaded", GRAMMAR_BUSY))
            elif _is_canary(generation):
                generation.cancel()
            else:
                spoilt.append(generation)
        if spoilt:
            # A request fails as a whole, so its other choices need not come to the same fault.
            origins = {id(generation.origin) for generation in spoilt}
            others = [g for g in self._dispatcher.open.values() if id(g.origin) in origins]
            for generation in others:
                self._dispatcher.withdraw(generation)
            self._tasks.spawn(self._fail_non_finite(spoilt, others, step))

    async def _fail_non_finite(
        self, spoilt: list[Generation], others: list[Generation], step: int
    ) -> None:
        seqs, bundle = tuple(generation.seq for generation in spoilt), None
        fault = Fault(kind="non_finite", detail="non-finite logits", steps=(step,), seqs=seqs)
        try:
            bundle = await self._reports.file(Verdict(fault, spoilt))
        finally:
            message = naming(bundle, "This request made the model's logits non-finite.")
            for generation in spoilt + others:
                self._dispatcher.end(generation, ApiError(500, "engine_fault", message))

    def _refusal(self, generation: Generation) -> ApiError | None:
        return (
            self._misfit(generation)
            or self._quarantine.refusal(generation)
            or self._outages.refusal(generation.prompt, generation.params, time.monotonic())
        )

    def _misfit(self, generation: Generation) -> ApiError | None:
        """The last guard of the engine's limits, which may also shrink at a restart."""
        longest = max((span.length for span in generation.prompt.spans), default=0)
        if (
            generation.length < self.capacity.max_model_len
            and longest <= self.capacity.encoder_cache_tokens
        ):
            return None
        message = f"The request does not fit the context of {self.capacity.max_model_len} tokens."
        return ApiError(400, "context_length_exceeded", message)

    def _generation(
        self, origin: Origin, prompt: Prompt, params: SamplingParams, background: bool
    ) -> Generation:
        def cancel(generation: Generation) -> None:
            self._dispatcher.end(generation, generation.outcome)

        return Generation(next(self._seqs), origin, prompt, params, background, cancel)

    def _fail_all(self, message: str) -> None:
        for generation in list(self._dispatcher.open.values()):
            self._dispatcher.end(generation, unavailable(message))

    async def _kill(self) -> None:
        if self._link is not None:
            link, self._link = self._link, None
            await link.kill()


def _is_canary(generation: Generation) -> bool:
    return generation.origin.endpoint == canary.ENDPOINT
