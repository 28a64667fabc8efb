"""What drafts gain when they are right, and what they cost when they are not.

Two engines share one real model, one with speculation and one without. They write the same answers
and take turns step by step, so that a slow moment of the machine falls on both.
"""

import random
import statistics
import time

import click
import torch
from msgspec import structs

from replay.bench.inputs import Inputs
from tests.support import engines
from tests.support.server import SMOLVLM
from vlserve.checkpoint import load_checkpoint
from vlserve.config import MIB
from vlserve.messages import Submit
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.resources import usable_cores
from vlserve.types import Prompt, SamplingParams

ROUNDS = 3


class Contender(engines.Driver):
    """It has every other block of the runner's cache, and every other sequence id."""

    def __init__(self, runner, requests, speculates: bool) -> None:
        capacity = runner.capacity
        runner.capacity = structs.replace(capacity, draft_rows=capacity.draft_rows * speculates)
        super().__init__(runner)
        runner.capacity, self.seconds, self.answers = capacity, 0.0, [[] for _ in requests]
        pool = self.engine.scheduler.cache.pool
        pool.release(tuple(reversed([pool.take() for _ in range(pool.size)][speculates::2])))
        for number, request in enumerate(requests):
            self.engine.handle(Submit(2 * number + speculates, *request))

    def step(self) -> None:
        """Prompts are not timed."""
        began = time.perf_counter()
        self.engine.step()
        self.seconds += (time.perf_counter() - began) * all(self.answers)
        for sample in self.messages[-1].samples:
            self.answers[sample.seq // 2].append(sample.token)


def race(runner, name: str, requests) -> None:
    ratios = []
    for _ in range(ROUNDS):
        both = plain, drafting = [Contender(runner, requests, on) for on in (False, True)]
        while busy := [contender for contender in both if contender.engine.scheduler.sequences]:
            random.shuffle(busy)  # the second to run the same tokens is the faster
            min(busy, key=lambda contender: sum(map(len, contender.answers))).step()
        assert drafting.answers == plain.answers, "a draft changed a token"
        ratios.append(drafting.seconds / plain.seconds)
    click.echo(
        f"{len(requests):2} at once, {name:<29} {statistics.median(ratios):.3f} of the time "
        f"({min(ratios):.3f} to {max(ratios):.3f}); {drafting.load.drafts_accepted} of "
        f"{drafting.load.drafted} drafted tokens were right"
    )


@click.command(help=__doc__)
@click.option("--model", default=SMOLVLM, show_default=True)
@click.option("--tokens", default=240, show_default=True, help="Of a lone stream's answer.")
def main(model: str, tokens: int) -> None:
    checkpoint, inputs = load_checkpoint(model), Inputs(0)
    encode = Tokenizer(checkpoint).encode
    settings = {"threads": usable_cores(), "max_num_seqs": 64, "kv_cache_memory_bytes": 512 * MIB}
    runner = engines.load(checkpoint, dtype="auto", **settings)
    with torch.inference_mode():
        for cache in runner.model.caches:  # or the first to write to a page would pay for it
            cache.keys.zero_()
            cache.values.zero_()
    prompt = Prompt(tuple(encode("Once upon a time, in a")))

    def request(length: int, seed: int, prediction=()):
        """Sampled, since a small model's greedy text has loops that its own drafts would guess."""
        fields = {"temperature": 1.0, "seed": seed, "prediction": tuple(prediction)}
        return prompt, SamplingParams(max_tokens=length, **fields)

    answer = [sample.token for sample in engines.Driver(runner).run(request(tokens, 0))[0]]
    race(runner, "a right prediction", [request(tokens, 0, answer)])
    race(runner, "random words as prediction", [request(tokens, 0, encode(inputs.words(2000)))])
    for streams, length in ((1, tokens), (8, tokens // 2), (64, tokens // 8)):
        requests = [request(length, seed, answer) for seed in range(1, 1 + streams)]
        race(runner, "another answer as prediction", requests)


if __name__ == "__main__":
    main()
