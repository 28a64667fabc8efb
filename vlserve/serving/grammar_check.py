"""A program that compiles the grammar on its stdin and prints what is wrong with it, if anything.

A compiler given a stranger's input may run long or overflow its stack, so it gets a process that
can die. This file is run by path, and imports nothing of the package.
"""

import contextlib
import resource
import signal
import sys

from llguidance import LLMatcher, LLTokenizer

MEMORY = 1 << 30
TRIED_BYTES = 64


def main(cpu_seconds: float) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    grammar = sys.stdin.buffer.read().decode()
    # The signal ends the process. Counting CPU time makes the verdict the same on a busy machine.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    mask = matcher.compute_bitmask()  # fails if nothing at all fits
    sys.stdout.buffer.write(matcher.get_error().encode())
    # Most grammars that are slow to follow show it early, and here they hold up no one. Only the
    # time counts: a model need not take this path.
    for turn in range(TRIED_BYTES):
        allowed = [byte for byte in range(256) if mask[byte // 8] >> byte % 8 & 1]
        if not allowed or not matcher.consume_token(allowed[turn % len(allowed)]):
            break
        mask = matcher.compute_bitmask()


if __name__ == "__main__":
    main(float(sys.argv[1]))
