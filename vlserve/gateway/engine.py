"""One upstream engine: its start, and the faults that can be seen in it from outside."""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from vlserve.errors import ApiError, UsageError, unavailable
from vlserve.gateway.address import Address
from vlserve.gateway.client import COUNTERS, Broken, Client, decode
from vlserve.gateway.process import ProcessTree
from vlserve.gateway.quirks import QUIRKS, UNKNOWN
from vlserve.gateway.watchdog import MAX_PATIENCE, Flight, Watchdog
from vlserve.journal import bodies
from vlserve.serving.request import Json
from vlserve.tasks import first

POLL = 0.1
LOGGED_LINES = 40
RECONNECT_SECONDS = 1.0
# For an engine whose core has died to exit, and for its last tokens to have been read.
SETTLE_SECONDS = 1.0
# A new engine gets this many times as long to start as the first took.
RESTART_ALLOWANCE = 5
CHAT = "/v1/chat/completions"
PROBES: dict[str, Json] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"prompt": "Hi"},  # for a model with no chat template
}
# EngineDeadError is what vLLM says of any fault, after the error itself.
_ERROR = re.compile(r"\b(?!EngineDead)[A-Z]\w{0,60}(?:Error|Exception): .{0,60}")


@dataclass(frozen=True)
class Fault:
    # `exception`: it answers everything with an error. `stall`: it failed only one request.
    kind: Literal["death", "exception", "hang", "stall"]
    detail: str
    output: str = ""
    outside: bool = False  # something other than a request can cause it

    @property
    def errors(self) -> list[str]:
        """The exceptions that the engine printed, without the numbers in them."""
        return [re.sub(r"\d+", "0", error)[:50] for error in _ERROR.findall(self.output)]


class Engine:
    """Each life is `start`, `fault` and `stop`. With no command, someone else runs the engine."""

    def __init__(self, address: Address, command: list[str] | None, timeout: float) -> None:
        self.url = address.url
        self.client = Client(address)
        self.command = command
        self.watchdog = Watchdog(timeout)
        self.cards: list[Json] = []  # from /v1/models
        self.details: dict[str, str] = {}  # for a bug report
        self.quirks = UNKNOWN
        self.counters: str | None = None  # the route at which its work was seen to show
        self.problem = "it has not been asked yet"  # why it does not serve yet
        self._process: ProcessTree | None = None
        self._probe_path = next(iter(PROBES))
        self._first_start: float | None = None
        self._doubted = asyncio.Event()
        self._probed_at = 0.0  # when the latest probe to be answered was sent

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def output(self) -> str:
        """The last of it, without the key, which an engine may print among its arguments."""
        output = bodies.scrub(self._process.output) if self._process else ""
        key = self.client.address.credentials.get("authorization", "").partition(" ")[2]
        return output.replace(key, "[key]") if key else output

    @property
    def last_lines(self) -> str:
        return "\n".join(line[:500] for line in self.output.splitlines()[-LOGGED_LINES:])

    def model_for(self, name: object) -> object:
        """A name that it lists, such as an adapter's, is kept. Any other means its model."""
        return name if any(card["id"] == name for card in self.cards) else self.cards[0]["id"]

    async def start(self) -> None:
        """Returns when it has answered a probe. Raises `UsageError` if it never will."""
        self.watchdog = Watchdog(self.watchdog.timeout)
        if self.command is None:
            return await self._await_service()
        if await self.client.listens():
            raise UsageError(f"{self.url} is in use: stop what runs there, or leave out --launch")
        began, self._process = time.monotonic(), ProcessTree()
        await self._process.start(self.command)
        limit = self._first_start and max(
            RESTART_ALLOWANCE * self._first_start, MAX_PATIENCE * self.watchdog.timeout
        )
        try:
            async with asyncio.timeout(limit):
                cause = await first(self._await_service(), self._process.exit())
        except TimeoutError:
            raise UsageError(f"{self.url} does not serve after {limit:.0f} s") from None
        if cause is not None:
            await self._process.stop()
            last = "".join(self.output.strip().splitlines()[-1:])[:300] or "nothing"
            raise UsageError(f"the engine ended ({cause}) before {self.url} served. It said {last}")
        self._first_start = self._first_start or time.monotonic() - began

    async def stop(self) -> None:
        if self._process is not None:
            await self._process.stop()

    async def fault(self, on_stall: Callable[[Flight], object]) -> Fault:
        """Watches until the engine as a whole has failed. It is left as it is, for `stop`."""
        fault = await first(
            self._watch_exit(),
            self._watch_progress(on_stall),
            self._watch_probes(),
            self._watch_counters(),
        )
        if self._process is not None and fault.kind != "hang":
            with contextlib.suppress(TimeoutError):
                fault = await asyncio.wait_for(self._watch_exit(), SETTLE_SECONDS)
        return replace(fault, output=self.output)

    async def confirm_working(self) -> None:
        """After an error: returns once the engine is seen to work, and never if it has failed."""
        watchdog, asked_at = self.watchdog, time.monotonic()
        settled = watchdog.now + SETTLE_SECONDS
        watchdog.doubts += 1
        try:
            # Behind a full queue, a probe would take longer than other requests' progress.
            while self._probed_at < asked_at and watchdog.progress_at < settled:
                self._doubted.set()
                await asyncio.sleep(POLL / 10)
        finally:
            watchdog.doubts -= 1

    async def continues(self) -> bool:
        """Whether it honours `continue_final_message`. If not, it would start a second answer."""
        if self.quirks.continues is None:
            plain, continued = [await self._try_continuing(flag) for flag in (False, True)]
            self.quirks = replace(self.quirks, continues=continued not in (None, plain))
        return bool(self.quirks.continues)

    async def _try_continuing(self, continuing: bool) -> tuple[object, object] | None:
        """What it makes of a chat that ends with its own turn, or None if it refuses that."""
        turns = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1 2"}]
        body = {"model": self.cards[0]["id"], "messages": turns, "max_tokens": 1, "temperature": 0}
        body |= {"add_generation_prompt": False, "continue_final_message": continuing}
        try:
            reply = decode(await self.client.ask(CHAT, body))
        except ApiError as error:
            if error.status not in (400, 422):
                raise
            return None
        return reply.get("choices"), (reply.get("usage") or {}).get("total_tokens")

    async def _await_service(self) -> None:
        seconds, errors = self.watchdog.timeout, 0
        for attempt in itertools.count():
            try:
                return await asyncio.wait_for(self._first_answer(), seconds)
            except TimeoutError:
                self.problem, seconds = "it does not answer a request", seconds * 1.5
            except Broken as error:
                self.problem = str(error)
            except ApiError as error:
                self.problem = f"it answers {error.status}: {error.message.rstrip('.')}"
                if error.status in (401, 403):
                    raise UsageError(f"{self.url} wants a valid API key: {self.problem}") from None
                errors += error.status not in (429, 502, 503, 504)
                if errors > 2 and (self.command or error.status < 500):
                    message = f"{self.url} cannot serve the simplest request: {self.problem}"
                    raise UsageError(message) from None
            await asyncio.sleep(min(POLL * (1 + attempt // 50), RECONNECT_SECONDS))

    async def _first_answer(self) -> None:
        if not (cards := await self.client.models()):
            raise unavailable("/v1/models names no model")
        self.cards = cards
        before = {path: await self.client.counters(path) for path in COUNTERS}
        for self._probe_path in PROBES:
            try:
                reply = await self._ask_for_a_token()
                break
            except ApiError as error:
                if error.status not in (400, 404, 422) or self._probe_path == list(PROBES)[-1]:
                    raise
        moved = [path for path in COUNTERS if await self.client.counters(path) != before[path]]
        self.counters = next(iter(moved), None)
        version = reply.get("system_fingerprint")  # llama.cpp's build
        with contextlib.suppress(ApiError, Broken):
            version = decode(await self.client.ask("/version")).get("version") or version
        self.details = {"server": str(cards[0].get("owned_by") or "unknown")}
        self.details |= {"version": str(version)} if version else {}
        self.quirks = QUIRKS.get(self.details["server"], UNKNOWN)

    async def _ask_for_a_token(self) -> Json:
        body = {"model": self.cards[0]["id"], "max_tokens": 1, **PROBES[self._probe_path]}
        return decode(await self.client.ask(self._probe_path, body))

    async def _watch_exit(self) -> Fault:
        if self._process is not None:
            cause = await self._process.exit()
            return Fault("death", cause, outside=cause in ("SIGKILL", "SIGTERM"))
        while await self.client.listens() or await self.client.listens():
            await asyncio.sleep(RECONNECT_SECONDS)
        return Fault("death", "it takes no connections")

    async def _watch_progress(self, on_stall: Callable[[Flight], object]) -> Fault:
        # Ticks are counted, not timed, so a pause of our own is never taken for the engine's.
        tick = min(POLL, self.watchdog.timeout / 10)
        while not self.watchdog.advance(tick):
            for flight in self.watchdog.stalled():
                self.watchdog.forget(flight)
                on_stall(flight)
            await asyncio.sleep(tick)
        frozen = self._process is not None and self._process.frozen
        return Fault("hang", f"no progress for {self.watchdog.silence:.0f} s", outside=frozen)

    async def _watch_probes(self) -> Fault:
        """Asks for one token whenever there is doubt. Two failures in a row are a fault."""
        failed = False
        while True:
            while not (failed or self._doubted.is_set() or self.watchdog.wants_probe):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL):
                        await self._doubted.wait()
            self._doubted.clear()
            sent_at, asked_at = self.watchdog.now, time.monotonic()
            try:
                await self._ask_for_a_token()
            except Broken as error:
                fault = Fault("death", str(error))
            except ApiError as error:
                if error.status in (429, 503):  # engines give either for a full queue
                    failed = False
                    await asyncio.sleep(self.watchdog.timeout / 10)
                    continue
                fault = Fault("exception", f"it answers {error.status}: {error.message[:300]}")
            else:
                self.watchdog.probed(sent_at)
                self._probed_at, failed = asked_at, False
                continue
            if failed:
                return fault
            failed = True

    async def _watch_counters(self) -> Fault:
        """Unstreamed requests show nothing until they end, so a silent engine is asked."""
        watchdog = self.watchdog
        before, read_at = None, 0.0
        while True:
            await asyncio.sleep(watchdog.timeout / 10)
            if self.counters is None or watchdog.silence < watchdog.timeout / 10:
                continue
            now = await self.client.counters(self.counters)
            # A reading from before other progress would count that progress twice.
            if now and before and now != before and read_at >= watchdog.progress_at:
                watchdog.progressed()
            before, read_at = now, watchdog.now
