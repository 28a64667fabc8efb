"""Bugs that no request sets off alone, and traffic to bury them in.

    apple, pear   an exception when the two share a step, if `apple` had a prefix-cache hit
    fig, plum     a hang when the two share a step
    leak, trip    an exception in `trip`, in an engine that has ever run `leak`
    red           an exception while an image with a pure red pixel is encoded

A request is named by having `<<name>>` in its prompt.
"""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from msgspec import structs
from PIL import Image

from tests.support import fake_runner
from tests.support.chats import CHAT
from tests.support.media import image_part

PLANTED_FAKE = "tests.support.planted:load_fake"
PLANTED_UNFORKABLE = "tests.support.planted:load_unforkable"
PLANTED = "tests.support.planted:load_real"

WORDS = ("invoice", "total", "river", "chart", "describe", "table", "label", "north", "count")


class Planted:
    def __init__(self, runner, checkpoint):
        self.runner = runner
        self.capacity = runner.capacity
        self.collect = runner.collect
        self.tokenizer = fake_runner.load_tokenizer(checkpoint)
        self.names, self.prompts, self.hit = {}, {}, set()
        self.leaked = False

    def add(self, seq, prompt, params, output):
        self.names[seq] = re.findall(r"<<(\w+)>>", self.tokenizer.decode(list(prompt.token_ids)))
        self.prompts[seq] = prompt
        self.runner.add(seq, prompt, params, output)

    def remove(self, seq):
        del self.names[seq], self.prompts[seq]
        self.hit.discard(seq)
        self.runner.remove(seq)

    def launch(self, step):
        self.hit.update(chunk.seq for chunk in step.chunks if chunk.cached)
        present = {name: chunk.seq for chunk in step.chunks for name in self.names[chunk.seq]}
        self.leaked |= "leak" in present
        if present.get("apple") in self.hit and "pear" in present:
            raise IndexError(f"index {len(step.chunks)} is out of bounds for the image grids")
        if "fig" in present and "plum" in present:
            wait_for_ever()
        if "trip" in present and self.leaked:
            raise KeyError("a leaked entry")
        for work in step.encodes:
            pixels = np.frombuffer(self.prompts[work.seq].pixels[work.digest].data, np.uint8)
            if (pixels.reshape(-1, 3) == (255, 0, 0)).all(axis=1).any():
                raise OverflowError("too red")
        self.runner.launch(step)


def wait_for_ever():
    time.sleep(3600)


def load_fake(settings, checkpoint, tick):
    return Planted(fake_runner.load(settings, checkpoint, tick), checkpoint)


def load_unforkable(settings, checkpoint, tick):
    runner = load_fake(settings, checkpoint, tick)
    runner.capacity = structs.replace(runner.capacity, details={"device": "cuda:0"}, lookahead=True)
    return runner


def load_real(settings, checkpoint, tick):
    from vlserve.engine.runner.loader import load

    return Planted(load(settings, checkpoint, tick), checkpoint)


def picture(seed, size=(96, 64)):
    cells = np.random.default_rng(seed).integers(40, 220, (3, 4, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def mixed_body(seed, name=None, image=None):
    """A sampled chat with no seed: of one or more turns, every third with an image."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(2, most)))

    messages = [{"role": "system", "content": f"You read documents for team {seed % 4}."}]
    for _ in range(rng.randint(bool(name), 2)):
        messages += [{"role": role, "content": words(8)} for role in ("user", "assistant")]
    parts = [{"type": "text", "text": words(12) + (f" <<{name}>> {words(6)}" if name else "")}]
    if seed % 3 == 0 if image is None else image:
        parts.insert(0, image_part(picture(seed % 30), detail="low"))
    messages.append({"role": "user", "content": parts})
    return {
        "messages": messages,
        "max_tokens": rng.randint(2, 12),
        "temperature": 1.0,
        "ignore_eos": True,
        "stream": seed % 2 == 1,
    }


def post(server, body, request_id):
    return server.http.post(CHAT, json=body, headers={"x-request-id": request_id})


def culprit_bodies(first, second):
    return {first: mixed_body(1000, first, image=True), second: mixed_body(1002, second, False)}


def bury(server, first, second, count):
    """Send `count` requests. Near the end `first`, seen once before, joins the running `second`.

    Returns the bundle that this leaves.
    """
    bodies = culprit_bodies(first, second)
    folder = server.data_dir / "crashes"
    known = set(folder.glob("*"))

    def innocent(number):
        assert post(server, mixed_body(number), f"request-{number}").status_code == 200

    assert post(server, bodies[first], "earlier").status_code == 200
    with ThreadPoolExecutor(8) as pool:
        others = [pool.submit(innocent, number) for number in range(count - 3)]
        others[-min(12, len(others))].result()
        endless = bodies[second] | {"stream": True, "max_tokens": None}
        endless["messages"] = [
            {"role": "system", "content": "[[slow:0.002]]"},
            *endless["messages"][1:],
        ]
        with server.http.stream("POST", CHAT, json=endless, headers={"x-request-id": second}) as r:
            next(lines := r.iter_lines())
            assert post(server, bodies[first], first).status_code == 200
            del lines
        for other in others:
            other.result()
    return min(set(folder.glob("*")) - known)
