"""One choice of an answer, from the engine's samples to deltas."""

from vlserve.messages import Sample
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.serving.detokenize import Detokenizer
from vlserve.serving.events import Delta, Score
from vlserve.serving.prepare import Prepared


class Choice:
    def __init__(self, prepared: Prepared, index: int, tokenizer: Tokenizer) -> None:
        sampling, draw, tools = prepared.sampling, prepared.draws[index], prepared.tools
        stops = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop
        self.tokens = 0
        self.stopped = False  # by its text, which the engine knows nothing of
        self._index = index
        self._echo = draw.echo
        self._scored = draw.params.logprobs is not None
        self._token_bytes = tokenizer.token_bytes
        keep_stop = sampling.include_stop_str_in_output
        self._silent = frozenset(() if keep_stop else draw.params.stop_token_ids)
        self._detokenizer = Detokenizer(
            tokenizer,
            [stop for stop in stops if stop],
            keep_stop=keep_stop,
            skip_special=sampling.skip_special_tokens,
            visible=(prepared.tool_format.OPEN, prepared.tool_format.CLOSE) if tools else (),
            min_tokens=sampling.min_tokens,
        )
        self._calls = prepared.tool_format(tools) if tools else None

    def feed(self, sample: Sample) -> Delta:
        self.tokens += 1
        delta = Delta(self._index, "", (sample.token,))
        if self._scored:
            delta.scores = [self._score(sample)]
        if sample.token not in self._silent:
            delta.text = self._detokenizer.feed(sample.token)
        self.stopped = bool(self._detokenizer.stop)
        if self._calls is not None:
            delta.text, delta.calls = self._calls.feed(delta.text)
            self.stopped |= self._calls.done
        if self._echo:
            delta.text, self._echo = self._echo + delta.text, ""
        return delta

    def finish(self, engines_reason: str | None) -> Delta:
        delta = Delta(self._index, self._detokenizer.flush(), stop=self._detokenizer.stop or None)
        delta.finish = "stop" if self.stopped else engines_reason
        if self._calls is not None:
            delta.text, delta.calls = self._calls.finish(delta.text)
            if delta.finish == "stop" and self._calls.called:
                delta.finish = "tool_calls"
        return delta

    def _score(self, sample: Sample) -> Score:
        token, data = sample.token, self._token_bytes
        top = [Score(other, data(other), logprob) for other, logprob in sample.top]
        return Score(token, data(token), sample.logprob, top, self._detokenizer.length)
