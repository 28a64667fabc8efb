"""The process that loads the tokenizer once, and forks a process for each grammar's masks."""

import contextlib
import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import psutil
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from msgspec import msgpack

from vlserve.channel import Channel
from vlserve.children import fork_child
from vlserve.engine.sampling.mask_client import MEMORY, Answer, Done, Fork, Order, Reap, Reply
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.spec import Checkpoint


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, start: LLMatcher, vocabulary: int) -> None:
        self._start = start
        self._width = -(-vocabulary // 8)
        self._matcher: LLMatcher | None = None
        self._tokens: list[int] = []
        self._drafts = True

    def answer(self, tokens: list[int], draft: Sequence[int]) -> Answer:
        self._tokens += tokens
        if self._matcher is None:
            self._matcher, tokens = self._start.deep_copy(), self._tokens
        matcher = self._matcher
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


def main(control_fd: int) -> None:
    with contextlib.suppress(ConnectionError):
        _fork_on_request(Channel(socket.socket(fileno=control_fd), Fork | Reap))


def _fork_on_request(control: Channel[Fork | Reap]) -> NoReturn:
    checkpoint = msgpack.decode(control.receive_bytes(), type=Checkpoint)
    tokenizer = _tokenizer(checkpoint)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        most = psutil.Process().memory_info().vms + MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    gc.freeze()  # or each fork would copy all that it collects
    control.send(Done())
    while True:
        if isinstance(message := control.receive(), Reap):
            with contextlib.suppress(ProcessLookupError):
                os.kill(message.pid, signal.SIGKILL)
            control.send(Done(os.waitstatus_to_exitcode(os.waitpid(message.pid, 0)[1])))
            continue
        with socket.socket(fileno=socket.recv_fds(control.socket, 1, 1)[1][0]) as sock:
            if not (pid := fork_child()):
                control.socket.close()
                _serve(Channel(sock, Order), tokenizer, checkpoint.text.vocab_size)
        control.send(Done(pid))


def _serve(channel: Channel[Order], tokenizer: LLTokenizer, vocabulary: int) -> NoReturn:
    matchers: dict[int, Matcher] = {}
    while True:
        order = channel.receive()
        # The signal ends the process. Counting CPU time gives a busy machine the same verdict.
        signal.setitimer(signal.ITIMER_PROF, order.seconds)
        began = time.thread_time()
        if order.source is not None:
            start = LLMatcher(tokenizer, order.source, log_level=0)
        matchers = {key: matchers.get(key) or Matcher(start, vocabulary) for key in order.kept}
        answers = [matchers[ask.matcher].answer(ask.tokens, ask.draft) for ask in order.asks]
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.send(Reply(answers, time.thread_time() - began))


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
