"""A program that compiles the grammar on its stdin and prints what is wrong with it, if anything.

A compiler given a stranger's input may run long or overflow its stack, so it gets a process that
can die. This file is run by path, and imports nothing of the package.
"""

import signal
import sys

from llguidance import LLMatcher, LLTokenizer


def main(cpu_seconds: float) -> None:
    grammar = sys.stdin.buffer.read().decode()
    # The signal ends the process. Counting CPU time makes the verdict the same on a busy machine.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_bitmask()  # fails if nothing at all fits
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    main(float(sys.argv[1]))
