"""Where a decode step's time goes: `python -m benchmarks.decode_step`.

The engine's parts are timed in this process. The front end's is its CPU time in a real server,
streaming the same work. It runs beside the engine, so its share is of all the cores' time.
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.limits import seconds
from benchmarks.processes import cpu_seconds, process_tree
from tests.support import engines
from tests.support.server import SMOLVLM, Server
from vlserve.checkpoint import load_checkpoint
from vlserve.resources import usable_cores
from vlserve.types import Prompt, SamplingParams

IDLE_SECONDS = 2


def timed(spent, name, function):
    def wrapper(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent[name] += time.perf_counter() - start
        return result

    return wrapper


def engine_parts(runner, spent, count, tokens):
    """Seconds a step: in the kernels, in the rest of the runner, and in the scheduler."""
    driver, params = engines.Driver(runner), SamplingParams(max_tokens=tokens)
    spent.clear()
    total = seconds(lambda: driver.run(*((Prompt((100 + i,)), params) for i in range(count))))
    parts = spent["kernels"], spent["runner"] - spent["kernels"], total - spent["runner"]
    return [part / len(driver.steps) for part in parts]


def served(server, count, tokens):
    """Seconds a step, and the front end's CPU seconds a step."""

    def stream(number):
        messages = [{"role": "user", "content": f"Story number {number}:"}]
        body = {"messages": messages, "max_tokens": tokens, "min_tokens": tokens, "temperature": 0}
        server.http.post("/v1/chat/completions", json=body | {"stream": True}).raise_for_status()

    front_end = [psutil.Process(server.pid)]
    before = cpu_seconds(front_end)
    with ThreadPoolExecutor(count) as pool:
        total = seconds(lambda: list(pool.map(stream, range(count))))
    return total / tokens, (cpu_seconds(front_end) - before) / tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    tokens, cores, spent = parser.parse_args().tokens, usable_cores(), Counter()
    # With drafts, a step would give more than one token.
    settings = {"threads": cores, "max_num_seqs": 10, "speculative_decoding": False}
    runner = engines.load(load_checkpoint(SMOLVLM), dtype="auto", **settings)
    runner.launch = timed(spent, "runner", runner.launch)
    runner.kernels._call = timed(spent, "kernels", runner.kernels._call)
    engine_parts(runner, spent, 10, 4)
    with Server(SMOLVLM, "--no-speculative-decoding", show_log=False) as server:
        served(server, 10, 4)
        for count in (1, 10):
            kernels, rest, scheduler = engine_parts(runner, spent, count, tokens)
            step, front_end = served(server, count, tokens)
            print(
                f"{count} at once, ms a step: {step * 1e3:.2f} served; "
                f"kernels {kernels * 1e3:.2f}, inputs and sampling {rest * 1e3:.2f}, "
                f"scheduler {scheduler * 1e3:.2f}, front end {front_end * 1e3:.2f}; "
                f"the last two are {(scheduler + front_end) / step:.1%} of the step and "
                f"{(scheduler + front_end / cores) / step:.1%} of the cores' time"
            )
        processes = process_tree(server.pid)
        time.sleep(0.5)
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        print(f"idle: {(cpu_seconds(processes) - before) / IDLE_SECONDS:.1%} of a core")


if __name__ == "__main__":
    main()
