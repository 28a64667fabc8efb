"""Keeps the engines running: starts each, watches it, restarts it, and knows when to give up."""

import asyncio
import logging
import time
from collections.abc import Sequence

from vlserve.errors import UsageError
from vlserve.gateway.dispatcher import Dispatcher, Reporter
from vlserve.gateway.engine import POLL, RECONNECT_SECONDS, Engine, Fault
from vlserve.gateway.history import History
from vlserve.gateway.ticket import Upstream
from vlserve.supervisor.blame import MAX_RESTARTS, RESTART_WINDOW
from vlserve.tasks import TaskSet

log = logging.getLogger(__name__)

START_ATTEMPTS = 3


class Fleet:
    def __init__(self, engines: Sequence[Engine], seats: int, reporter: Reporter) -> None:
        self.upstreams = [Upstream(engine, since=time.monotonic()) for engine in engines]
        self.dispatcher = Dispatcher(self.upstreams, seats, reporter)
        self.restarts = 0
        self.given_up = asyncio.Event()
        self._reporter = reporter
        self._started = False
        self._tasks = TaskSet()

    async def start(self) -> None:
        """Returns when one engine serves, and so do all that we launch.

        Others that already listen are awaited too, but only for one watchdog timeout.
        """
        launches = {u: self._tasks.spawn(self._keep(u)) for u in self.upstreams}
        self.dispatcher.start()
        awaited = [u for u in launches if u.engine.command or await u.engine.client.listens()]
        began = told = time.monotonic()
        while True:
            for task in launches.values():
                if task.done():
                    task.result()
            late = [u for u in self.upstreams if u.status == "starting"]
            overdue = time.monotonic() - began > self.upstreams[0].engine.watchdog.timeout
            if len(late) < len(launches) and not any(
                u in awaited and (u.engine.command or not overdue) for u in late
            ):
                self._started = True
                return
            if time.monotonic() - told > (3 if told == began else 30):
                told = time.monotonic()
                for upstream in late:
                    log.info("Waiting for %s: %s.", upstream.engine.url, upstream.engine.problem)
            await asyncio.sleep(POLL / 10)

    async def stop(self) -> None:
        await self._tasks.cancel()
        await self.dispatcher.stop()
        await asyncio.gather(*(upstream.engine.stop() for upstream in self.upstreams))

    async def _keep(self, upstream: Upstream) -> None:
        engine = upstream.engine
        try:
            await engine.start()
            reason = None
            while reason is None:
                upstream.status, upstream.history = "ok", History()
                self.dispatcher.router.dispatch()
                fault = await engine.fault(lambda flight: flight.owner.interrupt())
                reason = await self._recover(upstream, fault)
            log.error("The gateway gives up on %s: %s.", engine.url, reason)
        except UsageError as error:
            if engine.output or self._started:
                log.error("%s", error, extra={"stack": engine.last_lines})
            raise
        except Exception:
            log.exception("The gateway met a bug while it watched %s.", engine.url)
        finally:
            upstream.status = "failed"
            if all(other.status == "failed" for other in self.upstreams):
                self.given_up.set()
        await engine.stop()

    async def _recover(self, upstream: Upstream, fault: Fault) -> str | None:
        """Returns when the engine serves again, or with the reason for giving it up."""
        engine, metrics = upstream.engine, self._reporter.metrics
        upstream.status, upstream.since, upstream.trial_size = "recovering", time.monotonic(), 1
        await self.dispatcher.fail(upstream, fault)
        await engine.stop()
        if engine.command and self.dispatcher.blame.too_many_restarts():
            return f"engines failed over {MAX_RESTARTS} times in {RESTART_WINDOW:.0f} s"
        failures = 0
        while True:
            try:
                await engine.start()
                break
            except UsageError as error:
                log.error("%s", error, extra={"stack": engine.last_lines})
                await engine.stop()
                failures += engine.command is not None
                if failures == START_ATTEMPTS:
                    return "a new engine does not start"
                await asyncio.sleep(RECONNECT_SECONDS * (failures or 10))
        self.restarts += 1
        metrics.restarts.inc()
        metrics.restart_seconds.observe(seconds := time.monotonic() - upstream.since)
        log.info("%s serves again after %.1f s.", engine.url, seconds)
        return None
