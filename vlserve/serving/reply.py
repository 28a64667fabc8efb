"""Follows a job's generations, and makes the reply of them: whole, or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import Sequence

import msgspec

from vlserve.journal.capture import Entry
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.protocols.openai.schema import ChatRequest, Json
from vlserve.protocols.openai.shapes import ChatShape, CompletionShape
from vlserve.serving.backend import Emit
from vlserve.serving.choice import Choice, Piece, join
from vlserve.serving.prepare import Job
from vlserve.supervisor.generation import Generation

_MANY_SCORES = 5000  # would take long enough to write out that other streams would notice
_encode = msgspec.json.Encoder().encode


def event(data: Json) -> bytes:
    return b"data: " + _encode(data) + b"\n\n"


class Reply:
    def __init__(
        self, job: Job, tokenizer: Tokenizer, model: str, entry: Entry, emit: Emit | None
    ) -> None:
        request = job.request
        shape = ChatShape if isinstance(request, ChatRequest) else CompletionShape
        logprobs = job.draws[0].params.logprobs is not None
        self._shape = shape(tokenizer, logprobs, request.return_token_ids)
        self._job = job
        self._entry = entry
        self._emit = emit
        self._choices = [Choice(job, index, tokenizer) for index in range(len(job.draws))]
        self._pieces: list[list[Piece]] = [[] for _ in job.draws]
        self._generations: Sequence[Generation] = ()
        self._head = {
            "id": f"{shape.id_prefix}-{uuid.uuid4().hex}",
            "object": shape.chunk_object if emit else shape.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        # All of a chunk but its choice is encoded once.
        self._before = b"data: " + _encode(self._head)[:-1] + b',"choices":['
        self._after = b'],"usage":null}\n\n' if self._with_usage else b"]}\n\n"
        # Clients' stream helpers need the choices to appear in order, whichever has a token first.
        self._opening = b"".join(map(self._chunk, self._shape.openings(len(job.draws))))
        self.first_token: float | None = None  # on the monotonic clock

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many choices share it."""
        return sum(len(draw.prompt.token_ids) for draw in self._job.draws[:: self._job.request.n])

    @property
    def cached_tokens(self) -> int:
        return sum(each.cached_tokens for each in self._generations[:: self._job.request.n])

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self._choices)

    async def follow(self, generations: Sequence[Generation]) -> None:
        """Returns when every choice has ended. One that fails ends the others."""
        self._generations = generations
        if len(generations) == 1:
            await self._follow(self._choices[0], generations[0])
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    for choice, generation in zip(self._choices, generations, strict=True):
                        group.create_task(self._follow(choice, generation))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        if self._emit and self._with_usage:
            await self._emit(event({**self._head, "choices": [], "usage": self._usage()}))

    async def whole(self) -> Json:
        def choices() -> list[Json]:
            return [self._shape.whole(i, join(pieces)) for i, pieces in enumerate(self._pieces)]

        scores = self.completion_tokens * (1 + (self._job.draws[0].params.logprobs or 0))
        made = await asyncio.to_thread(choices) if scores > _MANY_SCORES else choices()
        return {**self._head, "choices": made, "usage": self._usage()}

    async def _follow(self, choice: Choice, generation: Generation) -> None:
        index, emit, shape = choice.index, self._emit, self._shape
        echo = self._job.draws[index].echo
        async for sample in generation:
            piece = choice.feed(sample)
            if choice.tokens == 1:
                self.first_token = self.first_token or time.monotonic()
                piece.text = echo + piece.text
            if choice.stopped:
                generation.cancel("stop")
            self._record(index, piece)
            if emit is None:
                self._pieces[index].append(piece)
            elif piece.text or piece.calls or shape.reports_tokens:
                await emit(self._events(index, piece))
            if choice.stopped:
                break
        piece = choice.finish(generation.finish_reason)
        self._record(index, piece)
        if emit is None:
            self._pieces[index].append(piece)
        else:
            await emit(self._events(index, piece))

    def _record(self, index: int, piece: Piece) -> None:
        tokens = [sample.token for sample in piece.samples]
        self._entry.output(index, tokens, piece.text, piece.finish_reason)
        for call in piece.calls:
            self._entry.tool_call(index, call.index, call.name or "", call.arguments)

    def _events(self, index: int, piece: Piece) -> bytes:
        opening, self._opening = self._opening, b""
        return opening + self._chunk(self._shape.chunk(index, piece))

    def _chunk(self, choice: Json) -> bytes:
        return self._before + _encode(choice) + self._after

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
