"""vlserve, over HTTP, beside transformers' `generate`: `python -m benchmarks.versus_transformers`.

The two take turns, and every round has new inputs. Also reports vlserve's peak memory.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import skimage.data
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.limits import OPERATIONS, seconds
from benchmarks.processes import peak_bytes, process_tree
from benchmarks.quality import message
from tests.support.server import SMOLVLM, Server
from vlserve.resources import usable_cores

QUESTION = "What is in this picture?"


class Transformers:
    def __init__(self, dtype):
        torch.set_num_threads(usable_cores())
        self.model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype)
        self.processor = AutoProcessor.from_pretrained(SMOLVLM, padding_side="left")

    def generate(self, chats, tokens, images=None):
        """Returns the prompts' length."""
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        inputs = self.processor(text=texts, images=images, padding=True, return_tensors="pt")
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        self.model.generate(**inputs.to(self.model.dtype), **lengths, do_sample=False)
        return inputs["input_ids"].shape[1]


def ask(server, messages, tokens):
    body = {"messages": messages, "max_tokens": tokens, "min_tokens": tokens, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def streams(server, peer, count, tokens, number):
    """Tokens a second, for the peer and then for vlserve."""
    texts = [f"{number}.{i}: Tell me a long story about {'a very ' * i}cat." for i in range(count)]
    chats = [[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in texts]
    with ThreadPoolExecutor(count) as pool:
        ours = seconds(lambda: list(pool.map(lambda chat: ask(server, chat, tokens), chats)))
    return count * tokens / seconds(lambda: peer.generate(chats, tokens)), count * tokens / ours


def photo(server, peer, number):
    """Seconds to the first token: the peer's, vlserve's, and vlserve's in a second turn."""
    pixels = np.array(Image.fromarray(skimage.data.coffee()).resize((640, 480)))
    pixels = np.roll(pixels, 17 * (number + 1), axis=1)
    chat = [message(pixels, QUESTION)]
    start = time.perf_counter()
    reply = ask(server, chat, 1)
    first = time.perf_counter() - start
    chat += [reply["choices"][0]["message"], {"role": "user", "content": "What colour is it?"}]
    second = seconds(lambda: ask(server, chat, 1))
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    start = time.perf_counter()
    length = peer.generate([[{"role": "user", "content": content}]], 1, [[Image.fromarray(pixels)]])
    assert length == reply["usage"]["prompt_tokens"]
    return time.perf_counter() - start, first, second


def peak_memory(pid):
    """The sum of the peaks of a process and its descendants, in MiB."""
    return sum(peak_bytes(process.pid) for process in process_tree(pid)) / 2**20


def medians(rounds):
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    faster = "bfloat16" if "bfloat16" in OPERATIONS["avx512"] else "float32"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-dtype", default=faster, choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    peer, rounds = Transformers(getattr(torch, options.peer_dtype)), range(options.repeats)
    with Server(SMOLVLM, show_log=False) as server:
        streams(server, peer, 2, 2, -1)
        print(f"transformers in {options.peer_dtype}, then vlserve")
        for count in (1, 10):
            theirs, ours = medians(streams(server, peer, count, options.tokens, n) for n in rounds)
            print(f"{count} at once: {theirs:.0f} and {ours:.0f} tokens/s ({ours / theirs:.1f}x)")
        theirs, first, second = medians(photo(server, peer, n) for n in rounds)
        print(f"640x480 photo: {theirs:.1f} and {first:.1f} s ({theirs / first:.1f}x)")
        print(f"second turn: {second * 1e3:.0f} ms (1/{first / second:.0f} of the first)")
        print(f"peak memory of vlserve: {peak_memory(server.pid):.0f} MiB")


if __name__ == "__main__":
    main()
