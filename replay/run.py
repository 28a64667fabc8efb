"""Send recorded requests to a server again."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from replay.client import CHAT, Client, Reply
from replay.compare import Comparison, Death, judge
from replay.output import Progress, new_capture
from replay.traffic import Source, digests
from vlserve.errors import UsageError
from vlserve.gateway.engine import PROBES
from vlserve.journal import bodies
from vlserve.journal.records import Choice, End, Incident, Outcome, Request, ToolCall
from vlserve.journal.segments import SegmentWriter
from vlserve.resources import raise_file_limit

# For requests that come with no arrival times.
DEFAULT_CONCURRENCY = 8
PROGRESS_SECONDS = 10.0
PROBE_SECONDS = 30.0

_ENDS: dict[str, End] = {
    "ok": "answered",
    "error": "error",
    "broken": "error",
    "timeout": "hung",
    "left": "left",
}


@dataclass(frozen=True)
class Pace:
    speed: float = 1.0
    max_gap: float | None = None
    concurrency: int | None = None  # if set, the recorded timing is ignored
    deadline: float = 600.0

    def offsets(self, requests: list[Request]) -> list[float] | None:
        """When to send each request, in seconds from the start; None if timing plays no part."""
        times = [request.time for request in requests if request.time is not None]
        if self.concurrency is not None or len(times) < len(requests):
            return None
        offsets = [0.0] * len(times)
        for index in range(1, len(times)):
            gap = (times[index] - times[index - 1]) / self.speed
            offsets[index] = offsets[index - 1] + min(gap, self.max_gap or gap)
        return offsets


async def send_again(
    source: Source, client: Client, pace: Pace, out: Path | None, progress: Progress
) -> Comparison:
    requests = source.complete_requests()
    raise_file_limit()  # or a lack of sockets here would count as the server's failure
    chosen = bool(client.model)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(client)
        segments = stack.enter_context(new_capture(out, "run", client.model)) if out else None
        served = [] if chosen else [card.get("id") for card in client.cards]
        replay = _Replay(source, client, pace, served, segments, progress)
        try:
            await replay.send_all(requests)
        except* (UsageError, OSError) as errors:
            raise errors.exceptions[0] from None
    return Comparison(
        [
            judge(request, source.outcomes.get(key), replay.outcomes.get(key))
            for key, request in source.requests.items()
        ],
        replay.death,
    )


class _Replay:
    def __init__(
        self,
        source: Source,
        client: Client,
        pace: Pace,
        kept_models: list[Any],
        out: SegmentWriter | None,
        progress: Progress,
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.death: Death | None = None
        self._source = source
        self._client = client
        self._pace = pace
        self._kept_models = kept_models
        self._out = out
        self._progress = progress
        self._began = self._reported = time.monotonic()
        self._in_flight: dict[str, Request] = {}
        self._examining = False
        self._ask_for_token_ids = True
        self._id_counts = Counter(request.id for request in source.requests.values())

    async def send_all(self, requests: list[Request]) -> None:
        offsets = self._pace.offsets(requests)
        sending = f"Sending {len(requests)} requests to {self._client.url}"
        async with asyncio.TaskGroup() as tasks:
            if offsets is None:
                concurrency = min(len(requests), self._pace.concurrency or DEFAULT_CONCURRENCY)
                self._progress(f"{sending}, {concurrency} at a time")
                queue = iter(requests)
                for _ in range(concurrency):
                    tasks.create_task(self._send_each(queue))
            else:
                self._progress(f"{sending} over {offsets[-1]:,.1f} s")
                start = time.monotonic()
                for request, offset in zip(requests, offsets, strict=True):
                    await asyncio.sleep(start + offset - time.monotonic())
                    tasks.create_task(self._send(request))

    async def _send_each(self, queue: Iterator[Request]) -> None:
        for request in queue:
            await self._send(request)

    async def _send(self, request: Request) -> None:
        before = self._source.outcomes.get(request.key)
        files = {d: await asyncio.to_thread(self._source.file, d) for d in digests(request)}
        if self._out is not None:
            self._out.append(structs.replace(request, time=time.time()), files)
        self._in_flight[request.key] = request
        asked = self._ask_for_token_ids
        reply = await self._post(request, before, files, asked)
        if asked and reply.status in (400, 422) and b"return_token_ids" in reply.content:
            # A server that refuses fields which it does not know is compared by text. Others name
            # the field only because they quote the body, and refuse the request without it too.
            reply = await self._post(request, before, files, False)
            if reply.status not in (400, 422):
                self._ask_for_token_ids = False
        if _suggests_death(reply) and not (self.death or self._examining):
            await self._examine(request, reply)
        del self._in_flight[request.key]
        after = self.outcomes[request.key] = outcome_of(request.key, reply)
        if self._out is not None:
            self._out.append(after)
        if time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._progress(f"{len(self.outcomes)} done")

    async def _examine(self, failed: Request, reply: Reply) -> None:
        """The server has died if the simplest request fails too."""
        after, when, suspects = time.monotonic() - self._began, time.time(), dict(self._in_flight)
        path = failed.endpoint if failed.endpoint in PROBES else CHAT
        body = {"model": self._client.model, "max_tokens": 1, **PROBES[path]}
        self._examining = True
        probe = await self._client.send(
            path, body, deadline=min(PROBE_SECONDS, self._pace.deadline)
        )
        self._examining = False
        # Behind a long queue, a probe may time out on a server that works.
        if not _suggests_death(probe) or (
            probe.outcome == "timeout" and reply.outcome != "timeout"
        ):
            return
        cause = bodies.scrub(reply.problem)
        self.death = Death(round(after, 3), cause, [request.id for request in suspects.values()])
        self._progress(str(self.death))
        if self._out is not None:
            kind = "hang" if reply.outcome == "timeout" else "death"
            self._out.append(Incident(kind=kind, detail=cause, time=when, suspects=tuple(suspects)))

    async def _post(
        self, request: Request, before: Outcome | None, files: dict[str, bytes], token_ids: bool
    ) -> Reply:
        body = files[request.raw] if request.raw else self._body(request, before, files, token_ids)
        headers = {"content-type": "application/json"}
        # Some servers use the id as their own key, so one that repeats is not sent.
        plain = request.id.isascii() and request.id.isprintable() and 0 < len(request.id) <= 200
        if plain and self._id_counts[request.id] == 1:
            headers["x-request-id"] = request.id.strip()
        seconds, tokens = leaving(request, before)
        return await self._client.send(
            request.endpoint,
            body,
            deadline=self._pace.deadline,
            headers=headers,
            leave_after=seconds,
            on_output=(lambda reply: reply.received >= tokens) if tokens else None,
        )

    def _body(
        self, request: Request, before: Outcome | None, files: dict[str, bytes], token_ids: bool
    ) -> dict[str, Any]:
        body = bodies.join(request, files.__getitem__)
        model = body.get("model")
        refused_for_it = before is not None and before.status == 404
        replaceable = isinstance(model, str | None) and not refused_for_it
        if replaceable and model not in self._kept_models:
            body["model"] = self._client.model
        if request.seed is not None:
            body["seed"] = request.seed
        if token_ids and not body.get("return_token_ids"):
            body["return_token_ids"] = True
        return body


def _suggests_death(reply: Reply) -> bool:
    """Whether a dead server could have given it. A busy one gives 503."""
    if reply.outcome == "error":
        return reply.streamed or (reply.status >= 500 and reply.status != 503)
    return reply.outcome in ("broken", "timeout")


def leaving(request: Request, before: Outcome | None) -> tuple[float | None, int | None]:
    """A client that left a stream leaves after as many tokens, any other after as many seconds."""
    if before is None or before.end != "left":
        return None, None
    if (request.body or {}).get("stream") and before.completion_tokens:
        return None, before.completion_tokens
    return before.duration, None


def outcome_of(key: str, reply: Reply) -> Outcome:
    # What a server sends is stored only if it has the type that a reader expects.
    choices = tuple(
        Choice(
            text=choice.text,
            token_ids=tuple(t for t in choice.token_ids if type(t) is int) or None,
            tool_calls=tuple(ToolCall(**call) for _, call in sorted(choice.tool_calls.items())),
            finish_reason=str(choice.finish_reason) if choice.finish_reason else None,
        )
        for _, choice in sorted(reply.choices.items())
    )
    code = reply.error.get("code")
    return Outcome(
        key=key,
        end=_ENDS[reply.outcome],
        status=reply.status if reply.status >= 300 else None,
        code=code if isinstance(code, str) else None,
        message=None if reply.outcome in ("ok", "left") else bodies.scrub(reply.problem),
        choices=choices,
        prompt_tokens=_count(reply.usage.get("prompt_tokens")),
        cached_tokens=_count(reply.cached_tokens),
        completion_tokens=_count(reply.usage.get("completion_tokens")) or reply.received or None,
        first_token=None if reply.first_token is None else round(reply.first_token, 6),
        duration=round(reply.elapsed, 6),
    )


def _count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None
