"""What `LLM` returns, in vLLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlserve.serving.events import Answer, Delta, Event, PromptScored, Score, Started, Usage


class RequestError(Exception):
    """Why one input has no answer. `status` and `code` are those that the server would send."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message, status, code)
        self.message, self.status, self.code = message, status, code

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Logprob:
    logprob: float
    decoded_token: str
    rank: int | None  # 1 is the likeliest; unknown for a drawn token that is no alternative


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str
    stop_reason: str | None  # the stop string that ended it
    logprobs: list[dict[int, Logprob]] | None  # the token at each place, then its alternatives
    cumulative_logprob: float | None


@dataclass(kw_only=True)
class RequestOutput:
    """The result of one input."""

    request_id: str
    prompt: str | None  # the text that `generate` was given
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    error: RequestError | None = None
    _outputs: list[CompletionOutput] = field(default_factory=list)

    @property
    def outputs(self) -> list[CompletionOutput]:
        """Raises `error` if there is one, so that a failure cannot pass for an empty answer."""
        if self.error is not None:
            raise self.error
        return self._outputs


class Collector:
    """Fills a `RequestOutput` from a request's events."""

    def __init__(self, result: RequestOutput) -> None:
        self._result = result
        self._choices: list[tuple[Answer, list[Score]]] = []

    async def add(self, event: Event) -> None:
        match event:
            case Started():
                self._choices = [(Answer(), []) for _ in range(event.choices)]
                self._result.prompt_token_ids = list(event.prompts[0])
            case PromptScored(index=0):
                scored = self._result.prompt_logprobs = self._result.prompt_logprobs or []
                scored += (_logprobs(score) or None for score in event.scores)
            case Delta():
                answer, scores = self._choices[event.index]
                answer.add(event)
                scores += event.scores
            case Usage():
                self._result.num_cached_tokens = event.cached_tokens
                self._result._outputs = [_output(i, *each) for i, each in enumerate(self._choices)]


def _output(index: int, answer: Answer, scores: Sequence[Score]) -> CompletionOutput:
    assert answer.finish is not None
    return CompletionOutput(
        index=index,
        text=answer.text.getvalue(),
        token_ids=answer.tokens,
        finish_reason=answer.finish,
        stop_reason=answer.stop,
        logprobs=[_logprobs(score) for score in scores] or None,
        cumulative_logprob=sum(score.logprob or 0.0 for score in scores) if scores else None,
    )


def _logprobs(score: Score) -> dict[int, Logprob]:
    ranks = {score.token: score.rank} | {top.token: rank for rank, top in enumerate(score.top, 1)}
    return {
        each.token: Logprob(each.logprob, each.data.decode(errors="replace"), ranks[each.token])
        for each in (score, *score.top)
        if each.token is not None and each.logprob is not None
    }
