"""Structured output on real weights: how many sampled answers parse, and how fast they come.

Each round asks for objects, then for free text of the same lengths, so both do the same steps.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import click
import openai
import skimage.data
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from tests.support.chats import jpeg_part, user
from tests.support.server import SMOLVLM, Server


class Sighting(BaseModel):
    animal: Literal["cat", "dog", "horse", "bird"]
    description: str = Field(max_length=120)
    count: int = Field(ge=0, le=20)
    indoors: bool


@click.command()
@click.option("--requests", default=100, show_default=True)
@click.option("--streams", default=10, show_default=True)
def main(requests: int, streams: int) -> None:
    cat = jpeg_part(Image.fromarray(skimage.data.chelsea()), detail="low")
    common = {
        "model": SMOLVLM,
        "messages": user(cat, "Describe the animal in JSON."),
        "temperature": 1,
    }
    with Server(SMOLVLM, show_log=False) as server, ThreadPoolExecutor(streams) as pool:
        completions = server.client.chat.completions

        def constrained(seed: int) -> tuple[bool, int]:
            """Whether the answer ended by itself and parsed, and its length."""
            try:
                reply = completions.parse(
                    **common, seed=seed, response_format=Sighting, max_tokens=500
                )
            except (openai.LengthFinishReasonError, ValidationError):
                return False, 500
            return reply.choices[0].message.parsed is not None, reply.usage.completion_tokens

        def free(length: int) -> None:
            completions.create(**common, max_tokens=length, extra_body={"ignore_eos": True})

        constrained(requests)  # encodes the image and compiles the schema
        valid = tokens = 0
        rounds = []  # seconds with the schema, and without
        for first in range(0, requests, streams):
            began = time.perf_counter()
            results = list(pool.map(constrained, range(first, min(first + streams, requests))))
            between = time.perf_counter()
            list(pool.map(free, [length for _, length in results]))
            rounds.append((between - began, time.perf_counter() - between))
            valid += sum(parsed for parsed, _ in results)
            tokens += sum(length for _, length in results)
    with_schema, without = map(sum, zip(*rounds, strict=True))
    median = statistics.median(plain / held for held, plain in rounds)
    click.echo(
        f"{valid} of {requests} valid, {streams} at a time: {tokens / with_schema:.0f} tokens/s "
        f"with the schema, {tokens / without:.0f} without ({without / with_schema:.0%}; "
        f"{median:.0%} in the median round)"
    )


if __name__ == "__main__":
    main()
