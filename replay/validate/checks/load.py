"""Many clients at once, and clients that misbehave."""

import asyncio
import re
import time
from typing import Any

from replay.client import CHAT, Reply
from replay.validate.checks.api import HELLO, STORY, schema_format
from replay.validate.likeness import LOGPROBS, MOST_NOISE, distance
from replay.validate.probe import (
    STOP_SOON,
    STREAM,
    Failed,
    Probe,
    Skipped,
    message,
    user,
)
from vlserve.tasks import together

# Each stream must get this far while all the others are still going: past a default of 16 tokens.
OVERLAP_CHUNKS = 24
BUSY = re.compile(
    rb"^(?:vllm:num_requests_(?:running|waiting)|sglang:num_(?:running|queue)_reqs"
    rb"|llamacpp:requests_(?:processing|deferred))(?:\{.*\})? (\S+)",
    re.MULTILINE,
)


async def _require_overlap(probe: Probe, bodies: list[dict[str, Any]]) -> None:
    """Streams long answers, and hangs up once all are flowing or one has left the rest behind."""
    chunks = [0] * len(bodies)

    async def stream(index: int) -> None:
        def enough(reply: Reply) -> bool:
            chunks[index] = len(reply.times)
            ahead = chunks[index] > 10 * OVERLAP_CHUNKS and reply.times[-1] > probe.patience
            return ahead or min(chunks) >= OVERLAP_CHUNKS

        got = await probe.send(bodies[index], on_output=enough)
        if got.reply.outcome != "left":
            got.answered()
        if min(chunks) >= OVERLAP_CHUNKS:
            return
        if chunks[index] < OVERLAP_CHUNKS:
            got.require(got.reply.choice.finish_reason != "length", "cut off after a few tokens")
            raise Skipped("answers end too soon to overlap: ignore_eos is not honoured")
        flowing = sum(count > 0 for count in chunks)
        raise got.failure(f"{flowing} of {len(bodies)} had begun when one was {max(chunks)} ahead")

    await together(*map(stream, range(len(bodies))))


async def concurrent_chats(probe: Probe) -> None:
    """Five multi-turn streamed chats run together."""
    chats = [(user(probe.inputs.words(8)), message("assistant", "I see."), STORY) for _ in range(5)]
    await _require_overlap(probe, [probe.body(*chat, **probe.endless, **STREAM) for chat in chats])


async def no_max_tokens(probe: Probe) -> None:
    """Ten requests with no max_tokens run together, and their usage is right."""
    fields = probe.endless | {"max_tokens": None} | STREAM
    await _require_overlap(probe, [probe.body(STORY, **fields)] * 10)
    alone = await probe.chat(HELLO)
    for got in await together(
        *(probe.chat(HELLO, max_tokens=None, stop=STOP_SOON) for _ in range(10))
    ):
        total = alone.prompt_tokens + got.count("completion_tokens")
        right = (got.prompt_tokens, got.count("total_tokens")) == (alone.prompt_tokens, total)
        got.require(right, f"usage is {got.reply.usage} for {alone.prompt_tokens} prompt tokens")


async def long_prompts(probe: Probe) -> None:
    """Twenty streams with 1,000-token prompts and max_tokens 1024 all finish."""
    probe.start_clock(allowances=3)
    context = probe.context or 4096
    texts = await probe.words(min(1000, context // 3), count=20)
    fields = {"max_tokens": min(1024, context // 2), "stop": STOP_SOON, **STREAM}
    await together(*(probe.chat(user(text), **fields) for text in texts))


async def greedy_under_load(probe: Probe) -> str:
    """At temperature 0, load changes nothing but rounding; with --deterministic, not even that."""
    ask = user("Describe a harbour in the morning.")
    fields = {"max_tokens": 12, **LOGPROBS}
    alone = await probe.chat(ask, **fields)
    others = [probe.chat(user(probe.inputs.story()), max_tokens=16) for _ in range(8)]
    got = (await together(*others[:4], probe.chat(ask, **fields), *others[4:]))[4]
    ours, theirs = got.reply.choice, alone.reply.choice
    if (ours.text, ours.logprobs) == (theirs.text, theirs.logprobs):
        return "identical"
    gap = distance(ours, theirs)
    detail = f"log-probabilities moved by {gap:.2g}; {ours.text!r}, and alone {theirs.text!r}"
    got.require(not probe.deterministic and gap <= MOST_NOISE, detail)
    return f"log-probabilities moved by {gap:.2g}"


async def _require_prompt_answer(probe: Probe, beside: str) -> None:
    got = await probe.send(probe.body(HELLO), deadline=2 * probe.patience)
    got.require(got.reply.ok, f"a short request beside {beside}: {got.reply.problem}")


async def slow_schema(probe: Probe) -> None:
    """A schema that is slow to compile is served or refused, and holds nobody up."""
    choices = {"enum": [probe.inputs.words(4) for _ in range(1000)]}
    fields = {f"field{n}": {"type": "string", "maxLength": 200 + n} for n in range(100)}
    body = probe.body(HELLO, response_format=schema_format(choice=choices, **fields))

    async def large() -> None:
        got = await probe.send(body)
        if not got.reply.ok:
            got.refused()

    async def short() -> None:
        await asyncio.sleep(0.1)
        await _require_prompt_answer(probe, "a large schema")

    await together(large(), short())


async def stalled_reader(probe: Probe) -> None:
    """A client that stops reading its stream holds nobody up."""
    body = probe.body(STORY, logprobs=True, top_logprobs=20, **probe.endless, **STREAM)
    async with probe.client.unread(CHAT, body):
        for _ in range(3):
            await asyncio.sleep(probe.patience / 20)
            await _require_prompt_answer(probe, "a stream that is not read")


async def _busy(probe: Probe) -> float:
    """Requests running or waiting, once that is none or patience has run out."""
    end = time.monotonic() + probe.patience
    while True:
        reply = await probe.client.send("/metrics", deadline=probe.patience)
        if not (counts := BUSY.findall(reply.content)):
            raise Skipped("/metrics does not count running requests")
        busy = sum(map(float, counts))
        if not busy or time.monotonic() > end:
            return busy
        await asyncio.sleep(0.1)


async def client_leaves(probe: Probe) -> None:
    """The work stops when the client leaves, during the prompt or the answer, streamed or not."""
    if await _busy(probe):
        raise Skipped("the server is busy with other requests")
    (long,) = await probe.words(128)
    cases: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "during the prompt": (probe.body(user(long), **STREAM), {"leave_after": 0.05}),
        "during a stream": (probe.body(STORY, **STREAM), {"on_output": lambda _: True}),
        "with no stream": (probe.body(STORY), {"leave_after": 0.5}),
    }
    for label, (body, leaving) in cases.items():
        got = await probe.send(body | probe.endless, label=label, **leaving)
        if got.reply.outcome != "left":
            got.answered()
        await asyncio.sleep(0.2)
        got.require(not await _busy(probe), f"still running {probe.patience:.3g} s after leaving")


async def health(probe: Probe) -> None:
    """After all the rest, requests are still served; /health is 200 only if they are."""
    got = await probe.canary()
    status = (await probe.send(None, "/health")).reply.status
    if not got.reply.ok:
        link = "yet" if status == 200 else "and"
        raise got.failure(f"{got.reply.problem}, {link} /health gives {status or 'no answer'}")
    if status == 404:
        raise Skipped("requests are served, but there is no /health")
    if status != 200:
        raise Failed(f"requests are served, yet /health gives {status}", probe.latest)
