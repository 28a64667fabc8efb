"""What is recorded of each request: its metrics, its capture record and its line in the log."""

import logging
import time
from dataclasses import dataclass

from vlserve.errors import ApiError
from vlserve.journal.capture import Entry
from vlserve.metrics import Metrics
from vlserve.serving.events import Delta, Started, Usage

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Progress:
    """Of one choice: when its first and its latest token came, and how many have."""

    first: float
    latest: float
    tokens: int = 0


class Account:
    def __init__(self, metrics: Metrics, request_id: str, endpoint: str, quiet: bool) -> None:
        self.id = request_id
        self.endpoint = endpoint
        self.arrival = time.monotonic()
        self.entry: Entry | None = None
        self.files: dict[str, bytes] = {}
        self._metrics = metrics
        self._level = logging.DEBUG if quiet else logging.INFO
        self._started: Started | None = None
        self._usage: Usage | None = None
        self._choices: dict[int, _Progress] = {}
        self._per_prompt = 1
        self._unfinished = 0

    @property
    def _tokens(self) -> int:
        return sum(choice.tokens for choice in self._choices.values())

    async def started(self, event: Started, per_prompt: int) -> None:
        """Returns when the request is on disk. `per_prompt` is how many choices share a prompt."""
        self._started, self._unfinished, self._per_prompt = event, event.choices, per_prompt
        self._choices = {}
        if self.entry is not None:
            await self.entry.admit(event.seed, self.files)

    def delta(self, delta: Delta) -> None:
        metrics, index = self._metrics, delta.index
        if self.entry is not None:
            self.entry.output(index, delta.tokens, delta.text, delta.finish)
            for call in delta.calls:
                self.entry.tool_call(index, call.index, call.name or "", call.arguments)
        # An engine that tells no ids sends about a token at a time, and `usage` makes up the rest.
        count = len(delta.tokens) or delta.finish is None
        choice = self._choices.get(index)
        if choice is None:
            now = time.monotonic()
            if not self._choices and self._started:
                metrics.prompted(self._started.prompt_tokens * self._per_prompt)
            choice = self._choices[index] = _Progress(now, now)
            metrics.first_token.observe(now - self.arrival)
        elif count:
            now = time.monotonic()
            metrics.between_tokens.observe(now - choice.latest)
            choice.latest = now
        choice.tokens += count
        metrics.generation_tokens += count
        if delta.finish is not None:
            self._unfinished -= 1
            reason = "stop" if delta.finish == "tool_calls" else delta.finish
            first, last = choice.first - self.arrival, choice.latest - self.arrival
            metrics.finished(reason, choice.tokens, delta.queued, first, last)

    def usage(self, usage: Usage) -> None:
        self._usage = usage
        if self._started and not self._started.prompt_tokens:
            self._metrics.prompted(usage.prompt_tokens * self._per_prompt)
        self._metrics.generation_tokens += max(0, usage.completion_tokens - self._tokens)
        choices = max(len(self._choices), self._per_prompt)
        prompts = choices // self._per_prompt
        self._metrics.used(usage.prompt_tokens, usage.cached_tokens, prompts, choices)

    def failed(self) -> None:
        """The backend ended the request, and not the client or a deadline."""
        self._metrics.failed.inc(max(0, self._unfinished))
        self._unfinished = 0

    def end(self, error: ApiError | None = None, *, left: bool = False) -> None:
        self._metrics.cancelled.inc(max(0, self._unfinished))
        usage = self._usage
        told = usage or self._started
        if self.entry is not None:
            self.entry.end(
                error,
                left=left,
                media=self.files,
                prompt_tokens=told.prompt_tokens if told else None,
                cached_tokens=usage.cached_tokens if usage else None,
            )
        self.files = {}  # a traceback may keep this object
        # An error's message may quote the request, so it stays out of the log.
        outcome = f"{error.status} {error.code}" if error else "client left" if left else "200"
        if told and self._choices:
            wait = min(choice.first for choice in self._choices.values()) - self.arrival
            outcome += f", {told.prompt_tokens} tokens in"
            outcome += f" ({usage.cached_tokens} cached)" if usage else ""
            outcome += f", {usage.completion_tokens if usage else self._tokens} out"
            outcome += f", first in {wait:.2f} s"
        elapsed = time.monotonic() - self.arrival
        log.log(self._level, "%s %s: %s, done in %.2f s", self.endpoint, self.id, outcome, elapsed)
