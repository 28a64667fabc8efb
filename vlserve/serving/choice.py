"""One choice of an answer, from the engine's samples to deltas."""

from collections.abc import Iterable, Iterator

from vlserve import messages
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.serving import reasoning
from vlserve.serving.detokenize import Detokenizer
from vlserve.serving.events import Delta, Score, Usage
from vlserve.serving.prepare import Prepared
from vlserve.serving.request import Prompts


class Choice:
    def __init__(self, prepared: Prepared, index: int, tokenizer: Tokenizer, usage: Usage) -> None:
        """Its tokens are added to `usage`."""
        request, own, form = prepared.request, prepared.choices[index], prepared.tool_format
        sampling, tools = request.sampling, request.tools
        self.stopped = False  # by its text, which the engine knows nothing of
        self._index = index
        self._usage = usage
        self._echo, self._offset = own.echo, len(own.echo)
        self._only_echo = isinstance(request.input, Prompts) and request.input.only_echo
        self._scored = own.params.logprobs is not None
        self._tokenizer = tokenizer
        keep_stop = sampling.include_stop_str_in_output
        self._silent = frozenset(() if keep_stop else own.params.stop_token_ids)
        tags = [form.OPEN, form.CLOSE] if tools else []
        tags += [reasoning.OPEN, reasoning.CLOSE] if own.split else []
        self._detokenizer = Detokenizer(
            tokenizer,
            sampling.stop_strings,
            keep_stop=keep_stop,
            skip_special=sampling.skip_special_tokens,
            visible=tags,
            min_tokens=sampling.min_tokens,
        )
        self._reasoning = reasoning.ReasoningParser(own.split == "opened") if own.split else None
        self._shows_reasoning = request.reasoning.include
        self._calls = form(tools) if tools else None

    def feed(self, sample: messages.Sample) -> Delta:
        if self._only_echo:
            return Delta(self._index, self._echo)
        usage, token = self._usage, sample.token
        usage.completion_tokens += 1
        usage.accepted_prediction_tokens += sample.accepted
        usage.rejected_prediction_tokens += sample.rejected
        delta = Delta(self._index, "", (token,))
        if self._scored:
            offset = self._offset + self._detokenizer.length
            delta.scores = [_score(self._tokenizer, token, sample.logprob, sample.top, offset)]
        if token not in self._silent:
            delta.text = self._detokenizer.feed(token)
        self.stopped = bool(self._detokenizer.stop)
        if self._reasoning is not None:
            inside = self._reasoning.inside
            thought, delta.text = self._reasoning.feed(delta.text)
            delta.reasoning = thought if self._shows_reasoning else ""
            usage.reasoning_tokens += inside or self._reasoning.inside
        if self._calls is not None:
            delta.text, delta.calls = self._calls.feed(delta.text)
            self.stopped |= self._calls.done
        if self._echo:
            delta.text, self._echo = self._echo + delta.text, ""
        return delta

    def finish(self, engines_reason: str | None) -> Delta:
        if self._only_echo:
            return Delta(self._index, finish="length")
        delta = Delta(self._index, self._detokenizer.flush(), stop=self._detokenizer.stop or None)
        delta.finish = "stop" if self.stopped else engines_reason
        if self._reasoning is not None:
            thought, delta.text = self._reasoning.finish(delta.text)
            delta.reasoning = thought if self._shows_reasoning else ""
        if self._calls is not None:
            delta.text, delta.calls = self._calls.finish(delta.text)
            if delta.finish == "stop" and self._calls.called:
                delta.finish = "tool_calls"
        return delta


def prompt_scores(
    tokenizer: Tokenizer, first: int, rest: Iterable[messages.Score]
) -> Iterator[Score]:
    text = Detokenizer(tokenizer, skip_special=False)
    yield _score(tokenizer, first, None, (), 0)
    text.feed(first)
    for token, logprob, rank, top in rest:
        score = _score(tokenizer, token, logprob, top, text.length)
        score.rank = rank
        yield score
        text.feed(token)


def _score(
    tokenizer: Tokenizer,
    token: int,
    logprob: float | None,
    top: Iterable[tuple[int, float]],
    offset: int,
) -> Score:
    data = tokenizer.token_bytes
    return Score(token, data(token), logprob, [Score(t, data(t), p) for t, p in top], offset)
