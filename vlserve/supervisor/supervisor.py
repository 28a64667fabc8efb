"""Keeps an engine running: starts it, watches it, replaces it, and knows when to give up."""

import asyncio
import itertools
import logging
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Literal

from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError, invalid
from vlserve.messages import Capacity, Fault, Load, Sample, Step, Stepped, Submit
from vlserve.metrics import Metrics
from vlserve.spec import Checkpoint
from vlserve.supervisor import canary
from vlserve.supervisor.admission import Admission, Quarantine
from vlserve.supervisor.blame import MAX_RESTARTS, RESTART_WINDOW
from vlserve.supervisor.dispatcher import Dispatcher, Verdict
from vlserve.supervisor.generation import Generation, Origin
from vlserve.supervisor.link import EngineLink, Failure
from vlserve.supervisor.recorder import Recorder
from vlserve.types import Prompt, SamplingParams

log = logging.getLogger(__name__)

Status = Literal["starting", "ok", "recovering", "draining", "failed"]
# New engines get this many tries at the canary, and more when they are killed or frozen.
START_ATTEMPTS = 2
OUTSIDE_ATTEMPTS = 5
PHASES = {"intake": "while taking in a request", "step": "in a step", "between": "between steps"}


class Supervisor:
    capacity: Capacity  # once started

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        metrics: Metrics,
        admission: Admission,
        recorder: Recorder | None = None,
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
        self._quarantine = Quarantine()
        self._seqs = itertools.count(1)
        self._link: EngineLink | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        metrics.since_progress.set_function(lambda: self._dispatcher.watchdog.since_progress)

    def health(self) -> dict[str, Any]:
        pid = self._link.pid if self._link else None
        return {"status": self.status, "engine_pid": pid, "restarts": self.restarts}

    async def start(self) -> None:
        """Returns when requests can be served, or raises `UsageError`."""
        if failure := await self._launch(image=False):
            if failure.fault.stack:
                log.error("The engine failed while starting.", extra={"stack": failure.fault.stack})
            raise UsageError(failure.explain_start())
        self._resume()
        self._spawn(self._supervise())

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._fail_all("The server is shutting down.")
        await self._kill()
        self.status = "failed" if self.status == "failed" else "draining"

    def submit(
        self, origin: Origin, prompt: Prompt, params: SamplingParams, *, background: bool = False
    ) -> Generation:
        if self.status not in ("ok", "recovering"):
            raise _unavailable(f"The server is not taking requests: its status is {self.status}.")
        generation = self._generation(origin, prompt, params, background)
        if refusal := self._misfit(generation) or self._quarantine.refusal(generation):
            raise refusal
        self._admission.take(prompt, background)
        self._dispatcher.add(generation)
        return generation

    # What the dispatcher and the link report.

    def submitted(self, submit: Submit, generation: Generation) -> None:
        if self._recorder:
            self._recorder.submitted(submit, generation.origin)

    def released(self, generation: Generation) -> None:
        if self._recorder:
            self._recorder.released(generation.seq, generation.outcome)
        if generation.origin.endpoint != canary.ENDPOINT:
            self._admission.release(generation.prompt, generation.background)

    def planned(self, step: Step) -> None:
        if self._recorder:
            self._recorder.planned(step)
        if self.status == "ok":
            self._metrics.step_tokens.observe(sum(chunk.count for chunk in step.chunks))
        self._dispatcher.planned(step, time.monotonic())

    def stepped(self, result: Stepped) -> None:
        if self._recorder:
            self._recorder.stepped(result)
        if result.out_of_memory:
            self._metrics.out_of_memory.inc()
            log.warning("A step ran out of memory; its work is retried in smaller steps.")
        self.loaded(result.load)
        for generation, sample in self._dispatcher.stepped(result):
            self._spawn(self._fail_row(generation, sample, result.index))

    def loaded(self, load: Load) -> None:
        if self.status == "ok":
            self._metrics.loaded(self.load, load)
        self.load = load

    # Recovery.

    async def _supervise(self) -> None:
        reason = None
        try:
            while reason is None:
                assert self._link is not None
                reason = await self._recover(await self._link.failure())
        except Exception:
            log.exception("The supervisor failed.")
            reason = "its supervisor failed"
        log.error("The server gives up: %s.", reason)
        self.status = "failed"
        self._fail_all(f"The server has given up: {reason}.")
        await self._kill()
        self.given_up.set()

    async def _recover(self, failure: Failure) -> str | None:
        """Replace the engine and resume every request, or return the reason for giving up."""
        began = time.monotonic()
        self.status = "recovering"
        self.load = Load(waiting=self.load.waiting)
        self._metrics.loaded(self.load, self.load)
        verdict, bundle = await self._examine(failure)
        if self._dispatcher.blame.too_many_restarts():
            return f"the engine failed over {MAX_RESTARTS} times in {RESTART_WINDOW:.0f} s"
        accused = verdict.accused
        for attempt in itertools.count(1):
            self.restarts += 1
            self._metrics.restarts.inc()
            relapse = await self._launch(image=bool(accused and accused.prompt.spans))
            if relapse is None:
                break
            await self._examine(relapse)
            if attempt >= (OUTSIDE_ATTEMPTS if relapse.outside else START_ATTEMPTS):
                return f"a new engine cannot serve the simplest request ({relapse.fault.detail})"
        if accused is not None:
            self._convict(accused, verdict.fault, bundle)
        self._resume()
        seconds = time.monotonic() - began
        self._metrics.restart_seconds.observe(seconds)
        count = len(self._dispatcher.open)
        log.info("The engine restarted in %.1f s; requests resumed: %d.", seconds, count)
        return None

    async def _examine(self, failure: Failure) -> tuple[Verdict, Path | None]:
        verdict = self._dispatcher.fail(
            failure.fault, failure.cause, time.monotonic(), outside=failure.outside
        )
        bundle = await self._report(verdict.fault, verdict.suspects)
        for generation in list(self._dispatcher.open.values()):
            if generation.origin.endpoint == canary.ENDPOINT:
                generation.cancel()
        await self._kill()
        return verdict, bundle

    async def _launch(self, image: bool) -> Failure | None:
        """Start an engine and put a canary through it."""
        self._link = link = EngineLink(self, self._dispatcher)
        ready = await link.start(self._settings.without_secrets(), self._checkpoint)
        if isinstance(ready, Failure):
            return ready
        self.capacity, self.load = ready, Load()
        if self._recorder:
            self._recorder.started(ready)
        vision = self._checkpoint.vision if image else None
        prompt = canary.canary_prompt(vision, ready.max_model_len)
        origin = Origin(canary.ENDPOINT, canary.ENDPOINT)
        generation = self._generation(origin, prompt, canary.PARAMS, background=False)
        self._dispatcher.add(generation, canary=True)
        # Non-finite logits pass: the engine ran, and each request will get its own error.
        return await link.failure_before(generation)

    def _convict(self, accused: Generation, fault: Fault, bundle: Path | None) -> None:
        message = _fault_message(f"This request broke the engine ({fault.kind}).", bundle)
        log.error("Request %s is convicted of the fault.", accused.origin.request_id)
        self._metrics.convictions.inc()
        self._quarantine.add(accused, message)
        self._dispatcher.blame.convict(accused.seq)
        self._dispatcher.end(accused, ApiError(500, "engine_fault", message))

    def _resume(self) -> None:
        for generation in list(self._dispatcher.open.values()):
            if refusal := self._misfit(generation) or self._quarantine.refusal(generation):
                self._dispatcher.end(generation, refusal)
        self.status = "ok"
        self._metrics.loaded(self.load, self.load)
        self._dispatcher.resume()

    async def _fail_row(self, generation: Generation, sample: Sample, step: int) -> None:
        """One row of a step failed, which takes no restart."""
        if sample.error == "grammar":
            message = "The output constraint could not be followed to its end. Simplify it."
            self._dispatcher.end(generation, invalid(message))
            return
        message = "This request made the model's logits non-finite."
        try:
            if generation.origin.endpoint != canary.ENDPOINT:
                seqs = (generation.seq,)
                fault = Fault(
                    kind="non_finite", detail="non-finite logits", steps=(step,), seqs=seqs
                )
                message = _fault_message(message, await self._report(fault, [generation]))
        finally:
            self._dispatcher.end(generation, ApiError(500, "engine_fault", message))

    async def _report(self, fault: Fault, suspects: list[Generation]) -> Path | None:
        """One bundle, one count and one log entry for each fault."""
        self._metrics.faults.labels(fault.kind).inc()
        bundle = await self._recorder.write_bundle(fault) if self._recorder else None
        ids = ", ".join(dict.fromkeys(g.origin.request_id for g in suspects)) or "none"
        log.error(
            "Engine fault (%s) %s: %s. Requests: %s. Bundle: %s",
            *(fault.kind, PHASES[fault.phase], fault.detail, ids, bundle or "none"),
            extra={"stack": fault.stack},
        )
        return bundle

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
            self._dispatcher.end(generation, _unavailable(message))

    async def _kill(self) -> None:
        if self._link is not None:
            link, self._link = self._link, None
            await link.kill()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _unavailable(message: str) -> ApiError:
    return ApiError(503, "unavailable", message)


def _fault_message(message: str, bundle: Path | None) -> str:
    return f"{message} Its crash bundle is {bundle.name}." if bundle else message
