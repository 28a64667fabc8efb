"""Recurrent layers and experts on a CPU, with random weights: `python -m benchmarks.hybrid`.

Requests go through the engine's loop in this process: scheduler, model and sampler. A share is the
least time that the work's reading or arithmetic could take, over the time that it took. Limits are
measured again beside each repeat, since a shared machine's speed drifts.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.cpu_kernels import ARITHMETIC
from benchmarks.limits import Limits, seconds
from vlserve.checkpoint import describe
from vlserve.config import Settings
from vlserve.engine.core import Engine
from vlserve.engine.runner.loader import load
from vlserve.messages import Stepped, Submit
from vlserve.types import Prompt, SamplingParams

PROMPT, ANSWER, QUESTION = 1000, 32, 16  # tokens
THINK = [1, 2, 3, 2]  # ends each prompt, and is gone from the next turn's history
TEXT = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
VISION = {"depth": 1, "hidden_size": 64, "num_heads": 1, "intermediate_size": 64}  # never run
MODELS = {
    # Qwen3.5-0.8B.
    "dense": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": TEXT
        | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
        | {"num_attention_heads": 8, "linear_num_value_heads": 16, "vocab_size": 248320},
    },
    # Qwen3.5-35B-A3B's layers: 4 of the 40, with 64 of the 256 experts and a tenth of the head.
    "experts": {
        "model_type": "qwen3_5_moe",
        "text_config": TEXT
        | {"hidden_size": 2048, "num_hidden_layers": 4, "vocab_size": 24832}
        | {"num_attention_heads": 16, "linear_num_value_heads": 32}
        | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512},
    },
}


class Ours:
    def __init__(self, config, settings):
        vision = VISION | {"out_hidden_size": config["text_config"]["hidden_size"]}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | {"vision_config": vision}))
            runner = load(settings, describe("random", Path(folder)), lambda: None)
        self.model, self.times, self.tokens, self.seq = runner.model, [], [], 0
        self.engine = Engine(runner, self.note)

    def note(self, message):
        for sample in message.samples if isinstance(message, Stepped) else ():
            assert sample.error is None
            self.times.append(time.perf_counter())
            self.tokens.append(sample.token)

    def generate(self, prompt, count):
        """Seconds to the first token, and the median between later ones."""
        self.times, self.tokens, self.seq = [time.perf_counter()], [], self.seq + 1
        self.engine.handle(
            Submit(self.seq, Prompt(tuple(prompt)), SamplingParams(max_tokens=count))
        )
        while self.engine.step():
            pass
        return split(self.times)

    def least(self, limits, mode):
        """Seconds for the prompt's arithmetic, and for a decode's reading of its active weights."""
        model, spec = self.model, self.model.spec
        name, (products, attention) = mode.partition(":")[0], ARITHMETIC[mode]
        rule = spec.recurrent
        recurrence = 7 * len(rule.layers) * rule.value_heads * rule.key_dim * rule.value_dim
        scores = 2 * len(model.caches) * spec.heads * spec.head_dim * PROMPT
        arithmetic = PROMPT * (
            2 * model.parameters / limits.arithmetic(name, products)
            + scores / limits.arithmetic(name, attention)
            + recurrence / limits.arithmetic(name, "float32")
        )
        weights = (model.parameters + model.head.parameters) * model.kernels.weight_bytes("float32")
        return arithmetic, weights / statistics.median(limits.bandwidth() for _ in range(5))


class Transformers:
    def __init__(self, config, dtype):
        from transformers import AutoConfig, AutoModelForCausalLM

        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config).text_config)
        self.model = model.to(dtype).to_empty(device="cpu").eval().requires_grad_(False)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.uniform_(-0.03, 0.03)

    def generate(self, prompt, count):
        self.times = []
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        self.model.generate(torch.tensor([prompt]), **lengths, do_sample=False, streamer=self)
        return split(self.times)

    def put(self, tokens):
        """`generate` calls this with the prompt, and then with each token."""
        self.times.append(time.perf_counter())

    def end(self):
        pass


def split(times):
    first, *later = np.diff(times)
    return first, statistics.median(later or [0])


def one_round(ours, peer, limits, mode, number):
    random = np.random.default_rng(number)
    prompt, question = (
        random.integers(0, 20000, n).tolist() for n in (PROMPT - len(THINK), QUESTION)
    )
    arithmetic, reading = ours.least(limits, mode)
    first, step = ours.generate(prompt + THINK, ANSWER)
    history = prompt + ours.tokens + question + THINK
    second = seconds(lambda: ours.generate(history, 1))
    figures = {
        "prompt, tokens/s": PROMPT / first,
        "  share of the arithmetic limit": arithmetic / first,
        "one stream, tokens/s": 1 / step,
        "  share of memory bandwidth": reading / step,
        "second turn's first token, s": second,
        "  share of the first turn's": second / first,
    }
    if peer is not None:
        their_first, their_step = peer.generate(prompt + THINK, ANSWER // 2)
        figures |= {
            "transformers' prompt, tokens/s": PROMPT / their_first,
            "  vlserve's prompt over it": their_first / first,
            "transformers' stream, tokens/s": 1 / their_step,
            "  vlserve's stream over it": their_step / step,
        }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dense", choices=MODELS)
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--peer-dtype", choices=["float32", "bfloat16"], help="also transformers")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    config, limits = MODELS[options.model], Limits()
    flags = {"quantization": options.quantization, "max_num_seqs": 8, "max_model_len": 4096}
    ours = Ours(config, Settings(device="cpu", load_format="dummy", **flags))
    peer = options.peer_dtype and Transformers(config, getattr(torch, options.peer_dtype))
    mode = f"{ours.model.kernels.instruction_set}:{options.quantization or 'auto'}"
    for contender in filter(None, (ours, peer)):
        contender.generate([5] * 8, 2)
    rounds = [one_round(ours, peer, limits, mode, number) for number in range(options.repeats)]
    print(f"{options.model}, {mode}, {limits.threads} threads: medians of {options.repeats}")
    for name in rounds[0]:
        print(f"{name:34}{statistics.median(figures[name] for figures in rounds):8.3f}")


if __name__ == "__main__":
    main()
