"""The process that makes grammars' masks with llguidance, each grammar on a budget.

A grammar that overdraws ends the process. So the work is done in a fork, and the next fork need not
load the tokenizer again.
"""

import contextlib
import functools
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from msgspec import msgpack

from vlserve.children import follow_parent
from vlserve.config import GIB
from vlserve.engine.sampling.grammar import Answer, Ask
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.spec import Checkpoint

# A grammar earns CPU time with each token, and can save up to the first figure.
SAVED_SECONDS = 2.0
SECONDS_PER_TOKEN = 0.05
# For a while after one has overdrawn, a mask may use less of the savings, so that a flood of such
# grammars does not cost the whole of them each time.
WARY_SECONDS = 60.0
WARY_SAVED_SECONDS = 0.2
MEMORY = GIB  # for all grammars together
COMPILED_GRAMMARS = 32


class Grammar:
    """Its sequences share one budget, so that more choices do not buy a longer pause."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._seconds = SAVED_SECONDS

    @functools.cached_property
    def start(self) -> LLMatcher:
        return LLMatcher(self._tokenizer, self._source, log_level=0)

    @contextlib.contextmanager
    def budget(self, tokens: int, savings: float = SAVED_SECONDS) -> Iterator[None]:
        """The signal ends the process. CPU time gives a busy machine the same verdict."""
        drawn = min(self._seconds, savings)
        signal.setitimer(signal.ITIMER_PROF, drawn + max(1, tokens) * SECONDS_PER_TOKEN)
        yield
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        self._seconds = min(self._seconds - drawn + left, SAVED_SECONDS)


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, grammar: Grammar, vocabulary: int) -> None:
        self._grammar = grammar
        self._width = -(-vocabulary // 8)
        self._matcher: LLMatcher | None = None
        self._tokens: list[int] = []
        self._drafts = True

    def answer(self, tokens: list[int], draft: Sequence[int], savings: float) -> Answer:
        self._tokens += tokens
        if self._matcher is None:
            # On a budget of its own: what a long output earns must not go to the next mask.
            with self._grammar.budget(len(self._tokens)):
                self._matcher, tokens = self._grammar.start.deep_copy(), []
                if self._tokens:
                    self._matcher.consume_tokens(self._tokens)
        with self._grammar.budget(max(1, len(tokens)) + len(draft), savings):
            return self._answer(self._matcher, tokens, draft)

    def _answer(self, matcher: LLMatcher, tokens: list[int], draft: Sequence[int]) -> Answer:
        if tokens:
            matcher.consume_tokens(tokens)
        if (mask := self._mask(matcher)) is None:
            return Answer(error=matcher.get_error().partition("\n")[0])
        if not self._drafts:
            return Answer(mask)
        masks, forced = self._look_ahead(matcher, mask, draft)
        if matcher.is_error():  # a draft must not decide the answer's fate
            self._matcher, self._drafts = None, False
        return Answer(b"".join(masks), forced)

    def _look_ahead(
        self, matcher: LLMatcher, mask: bytes, draft: Sequence[int]
    ) -> tuple[list[bytes], list[int]]:
        masks, consumed = [mask], 0
        for token in draft:
            if matcher.is_stopped() or not masks[-1][token // 8] >> token % 8 & 1:
                break
            matcher.consume_token(token)
            consumed += 1
            if (after := self._mask(matcher)) is None:
                break
            masks.append(after)
        forced = matcher.compute_ff_tokens()
        if consumed:
            matcher.rollback(consumed)
        return masks, forced

    def _mask(self, matcher: LLMatcher) -> bytes | None:
        # Rows of logits past the tokenizer's last token are padded with zeros.
        mask = matcher.compute_bitmask()[: self._width].ljust(self._width, b"\0")
        return None if matcher.is_error() or mask == bytes(self._width) else mask


def main(channel: Connection) -> None:
    follow_parent()
    checkpoint = msgpack.decode(channel.recv_bytes(), type=Checkpoint)
    tokenizer = _tokenizer(checkpoint)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        most = psutil.Process().memory_info().data + MEMORY
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    channel.send_bytes(b"")
    wary_until = 0.0
    while pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code not in (-signal.SIGPROF, -signal.SIGABRT):
            return  # It may have ended within a message.
        wary_until = time.monotonic() + WARY_SECONDS
        channel.send_bytes(msgpack.encode(Answer(ended=code)))
    follow_parent()
    _serve(channel, tokenizer, checkpoint.text.vocab_size, wary_until)


def _serve(
    channel: Connection, tokenizer: LLTokenizer, vocabulary: int, wary_until: float
) -> NoReturn:
    grammar = functools.lru_cache(COMPILED_GRAMMARS)(functools.partial(Grammar, tokenizer))
    matchers: dict[int, Matcher] = {}
    while True:
        kept, asks = msgpack.decode(channel.recv_bytes(), type=tuple[set[int], list[Ask]])
        savings = WARY_SAVED_SECONDS if time.monotonic() < wary_until else SAVED_SECONDS
        for ask in asks:
            if ask.grammar is not None:
                matchers[ask.matcher] = Matcher(grammar(ask.grammar), vocabulary)
            answer = matchers[ask.matcher].answer(ask.tokens, ask.draft, savings)
            channel.send_bytes(msgpack.encode(answer))
        matchers = {number: matchers[number] for number in kept}


def _tokenizer(checkpoint: Checkpoint) -> LLTokenizer:
    path = Path(checkpoint.folder, "tokenizer.json")
    if not path.is_file():
        converted = Tokenizer(checkpoint)  # it owns the file, so it is kept until read
        path = converted.path
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # llguidance must know every stop token, and some are declared only in other files.
    stops = list(checkpoint.stop_token_ids)
    unknown = range(tokenizer.get_vocab_size(), max(stops, default=0) + 1)
    tokenizer.add_special_tokens([f"<|undeclared {token}|>" for token in unknown])
    return LLTokenizer(tokenizer.to_str(), eos_token=stops or None)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
