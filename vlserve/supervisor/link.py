"""The conversation with one engine process, up to the failure that ends it."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec import structs

from vlserve.config import Settings
from vlserve.messages import (
    Aborted,
    Capacity,
    Crashed,
    Fault,
    FromEngine,
    Heartbeat,
    Idle,
    Load,
    Ping,
    Ready,
    Refused,
    Start,
    Step,
    Stepped,
    Taken,
    Taking,
)
from vlserve.spec import Checkpoint
from vlserve.supervisor.child import EngineProcess, Launcher
from vlserve.supervisor.dispatcher import Dispatcher

# Importing torch or compiling a kernel gives no sign of life for longer than a step may.
LOAD_SILENCE = 600.0
SHORTAGE_WAIT = 2.0  # for the machine to have memory or descriptors again


class Listener(Protocol):
    def taking(self, seq: int) -> None: ...

    def aborted(self, seq: int) -> None: ...

    def planned(self, step: Step) -> None: ...

    def stepped(self, result: Stepped) -> None: ...

    def loaded(self, load: Load) -> None: ...


@dataclass(frozen=True)
class Failure:
    fault: Fault
    cause: str  # equal for faults that look alike
    outside: bool = False  # something other than a request can do this

    def explain_start(self) -> str:
        if self.cause == "refused":
            return self.fault.detail
        hint = "; there may be too little memory for this model" if self.cause == "SIGKILL" else ""
        return f"The engine could not start: {self.fault.detail}{hint}."


class EngineLink:
    def __init__(self, listener: Listener, dispatcher: Dispatcher, launcher: Launcher) -> None:
        self._listener = listener
        self._dispatcher = dispatcher
        self._launcher = launcher
        self._process: EngineProcess  # once `start` has launched it
        self._launched = False
        self._capacity: Capacity | None = None
        self._last_words: Failure | None = None
        self._over = False  # whatever the engine says from here on is ignored
        self._silence = 0.0
        self._standstill = 0.0  # how long it has also been frozen, or had nothing to load
        self._wake = asyncio.Event()

    @property
    def pid(self) -> int | None:
        known = self._launched and (self._process.loads or self._capacity is not None)
        return self._process.pid if known else None

    async def start(self, settings: Settings, checkpoint: Checkpoint) -> Capacity | Failure:
        try:
            self._process, self._launched = await self._launcher.launch(self._receive), True
            await self._process.connect()
        except OSError as error:
            await asyncio.sleep(SHORTAGE_WAIT)
            fault = Fault(kind="death", detail=f"no process could be made ({error.strerror})")
            return Failure(fault, "shortage", outside=True)
        self._process.channel.on_close = self._wake.set
        self._process.channel.send(Start(settings, checkpoint))
        failure = await self.watch(lambda: self._capacity is not None)
        if failure is not None:
            return failure
        assert self._capacity is not None
        self._dispatcher.attach(self._process.channel.send)
        return self._capacity

    async def kill(self) -> None:
        self._over = True
        if self._launched:
            await self._process.kill()

    def _receive(self, message: FromEngine) -> None:
        if self._over:
            return
        self._silence = self._standstill = 0.0
        match message:
            case Step():
                self._listener.planned(message)
            case Stepped():
                self._listener.stepped(message)
            case Taking(seq):
                self._listener.taking(seq)
            case Taken(seq):
                self._dispatcher.taken(seq)
            case Aborted(seq):
                self._listener.aborted(seq)
            case Heartbeat():
                self._dispatcher.watchdog.heard()
            case Idle(load):
                self._listener.loaded(load)
                self._wake.set()
            case Ready(capacity, pid):
                self._launcher.started(self._process, pid)
                self._capacity = capacity
                self._wake.set()
            case Refused(reason):
                self._end(Failure(Fault(kind="exception", detail=reason), "refused"))
            case Crashed(error, stack, kind, outside):
                fault = Fault(kind=kind, detail=error, stack=stack)
                self._end(Failure(fault, error.partition(":")[0], outside))

    def _end(self, failure: Failure) -> None:
        self._last_words, self._over = failure, True
        self._wake.set()

    async def watch(self, done: Callable[[], bool]) -> Failure | None:
        """The engine's failure, or None if `done` comes true first."""
        loop = asyncio.get_running_loop()
        period = min(1.0, self._dispatcher.watchdog.timeout / 10)
        exited = False
        while True:
            if self._last_words is not None:
                return self._last_words
            # After an exit, one more round reads what the engine had still sent.
            if self._process.channel.closed or exited:
                return await self._death()
            if done():
                return None
            exited = self._process.exited
            before = loop.time()
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await self._wake.wait()
            # Time in which this process was held up is not held against the engine.
            if fault := self._advance(min(loop.time() - before, period), period):
                return await self._stuck(fault)

    def _advance(self, seconds: float, period: float) -> Fault | None:
        self._silence += seconds
        if self._capacity is None:
            slow = self._process.loads and not self._process.frozen
            self._standstill = 0.0 if slow else self._standstill + seconds
            if self._silence > LOAD_SILENCE or self._standstill > self._dispatcher.watchdog.timeout:
                still = self._standstill or self._silence
                return Fault(kind="hang", detail=f"loading stood still for {still:.0f} s")
            return None
        if self._silence > period:
            self._process.channel.send(Ping())
        return self._dispatcher.watchdog.advance(seconds)

    async def _death(self) -> Failure:
        self._over = True
        cause = await self._process.cause_of_death()
        stack = await self._process.stacks()
        fault = Fault(kind="death", detail=f"the engine process ended with {cause}", stack=stack)
        return Failure(fault, cause, outside=cause == "SIGKILL")

    async def _stuck(self, fault: Fault) -> Failure:
        self._over = True
        frozen = self._process.frozen
        fault = structs.replace(fault, stack=await self._process.stacks())
        return Failure(fault, "frozen" if frozen else fault.kind, outside=frozen)
