"""A model split over ranks gives what it gives whole."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from msgspec import structs

from tests.support import scenarios
from tests.support.checkpoints import FAMILIES, HIDDEN
from tests.support.engines import Driver, PromptMaker, edited, load, mixed_requests, tiny_checkpoint
from tests.support.gpu import FakeCudaDevice, gpu_runner
from tests.support.quantized import quantized
from tests.support.ranks import split, together
from vlserve.config import GIB, Settings
from vlserve.engine.ranks import leader
from vlserve.engine.runner import memory, model_runner
from vlserve.errors import UsageError
from vlserve.layers.weights import Weights
from vlserve.types import SamplingParams

FAMILY = "qwen2_vl"


@functools.cache
def whole(family):
    return load(tiny_checkpoint(family), speculative_decoding=False)


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert [(s.token, s.error) for s in got] == [(s.token, s.error) for s in wanted]
        for a, b in zip(got, wanted, strict=True):
            assert [x for _, x in a.top] == pytest.approx([x for _, x in b.top], abs=1e-4)


def text(seed, length, **params):
    prompt = PromptMaker(FAMILY, seed).text(length).prompt()
    return prompt, SamplingParams(**{"max_tokens": 12, "seed": seed, "logprobs": 3} | params)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [2, 4])  # 4 outnumbers the key heads
def test_every_family_gives_one_ranks_log_probabilities(family, size):
    requests = mixed_requests(family, max_tokens=4)
    with split(tiny_checkpoint(family), size) as (runner, _):
        assert_same(Driver(runner).run(*requests), Driver(whole(family)).run(*requests))


@pytest.mark.parametrize(
    ("family", "form", "stacked"),
    [
        ("qwen2_5_vl", "awq", False),
        ("qwen2_vl", "gptq", False),  # a rank's heads are a quarter of a group
        ("qwen3_vl", "gptq_reordered", False),
        ("qwen3_5", "fp8_ragged", False),
        ("qwen3_5_moe", "w4a16_asymmetric", False),
        ("qwen3_vl_moe", "fp8", True),
    ],
)
def test_quantised_weights_split_within_their_groups_too(family, form, stacked, tmp_path):
    checkpoint, _ = quantized(family, form, tmp_path, stacked=stacked)
    requests = mixed_requests(family, max_tokens=3)[2:3]
    with split(checkpoint, 4) as (runner, _):
        assert_same(Driver(runner).run(*requests), Driver(load(checkpoint)).run(*requests))


@pytest.mark.parametrize("form", ["awq", "fp8"])
def test_a_ranks_codes_are_as_exact_in_the_native_products_as_the_whole(form, tmp_path):
    """The MLP has five groups. Halved, it would be rounded again to fit the products."""
    checkpoint, _ = quantized("llama", form, tmp_path)
    x = torch.randn(50, HIDDEN, generator=torch.Generator().manual_seed(0))
    exact, narrow = (load(checkpoint, dtype=d).model.layers[0].mlp(x) for d in ("float32", "auto"))
    with split(checkpoint, 2, dtype="auto") as (_, ranks):
        summed = sum(rank.model.layers[0].mlp(x) for rank in ranks)
    assert (summed - exact).norm() < 1.5 * (narrow - exact).norm()


def test_every_way_of_scheduling_gives_the_same_bits():
    requests = mixed_requests(FAMILY, max_tokens=8)[2:4]
    with split(tiny_checkpoint(FAMILY), 4) as (runner, ranks):
        first, *others = (scenario(runner, requests) for scenario in scenarios.SCENARIOS[:4])
        for samples in others:
            assert [[s.top for s in x] for x in samples] == [[s.top for s in x] for x in first]
    assert [rank.sequences for rank in ranks] == [{}] * 4


def test_drafts_grammars_and_prompt_scores_need_only_the_leaders_tokens():
    requests = [
        text(0, 9, temperature=1.0, max_tokens=30),
        text(1, 5, grammar="start: /[a-c]x[0-9]{3} is the answer[A-Z]{9}/", temperature=1.0),
        text(2, 40, prompt_logprobs=2, repetition_penalty=2.0),
    ]
    expected = Driver(whole(FAMILY)).run(*requests)
    guess = [sample.token for sample in expected[0]]
    guess[15] += 1
    requests[0] = (requests[0][0], structs.replace(requests[0][1], prediction=tuple(guess)))
    with split(tiny_checkpoint(FAMILY), 2) as (runner, _):
        driver = Driver(runner)
        actual = driver.run(*requests)
    assert_same(actual, expected)
    assert driver.load.drafted > driver.load.drafts_accepted > 10
    scores = ([score.logprob for score in x[2][0].prompt_scores] for x in (actual, expected))
    assert next(scores) == pytest.approx(next(scores), abs=1e-4)


def test_output_biases_count_once_and_a_vocabulary_need_not_divide(tmp_path):
    def change(tensors):
        for name, tensor in list(tensors.items()):
            if name.endswith("_proj.weight"):
                tensors[name.replace("weight", "bias")] = tensor[:, 0].copy()
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = tensors[name][:509]

    changes = {"attention_bias": True, "mlp_bias": True, "vocab_size": 509}
    checkpoint = edited("llama", tmp_path, weights=change, config=lambda c: c.update(changes))
    requests = mixed_requests("llama", temperature=2.0)
    with split(checkpoint, 4) as (runner, _):
        assert_same(Driver(runner).run(*requests), Driver(load(checkpoint)).run(*requests))


def test_a_rank_reads_and_keeps_little_more_than_its_share():
    checkpoint, stored, read = tiny_checkpoint("qwen3_5_moe"), Weights.stored, {}

    def counted(weights, name, *index):
        tensor = stored(weights, name, *index)
        if ".layers." in name or ".blocks." in name or "lm_head" in name or "embed_tokens" in name:
            key = (weights.ranks.rank, weights.ranks.size)
            read[key] = read.get(key, 0) + tensor.untyped_storage().nbytes()
        return tensor

    with mock.patch.object(Weights, "stored", counted), split(checkpoint, 2) as (_, ranks):
        whole = load(checkpoint).model.footprint
    assert max(read[0, 2], read[1, 2]) < 0.55 * read[0, 1]
    assert [2 * part for part in ranks[1].model.footprint] == list(whole)


def test_ranks_on_a_cpu_share_the_free_memory():
    def blocks(runner):
        return runner.capacity.num_blocks * runner.model.footprint.token_bytes

    checkpoint, settings = tiny_checkpoint("llama"), {"max_num_seqs": 512}
    with (
        mock.patch.object(model_runner, "available_memory", lambda: GIB),
        split(checkpoint, 2, **settings) as (_, ranks),
    ):
        assert sum(map(blocks, ranks)) <= blocks(load(checkpoint, **settings))


def test_running_out_of_memory_is_a_fault_since_ranks_cannot_undo_a_step():
    class Done(Exception):
        pass

    with pytest.raises(Done), split(tiny_checkpoint(FAMILY), 2) as (runner, ranks):
        with (
            mock.patch.object(ranks[0], "forward", side_effect=MemoryError("planted")),
            pytest.raises(RuntimeError, match="rank 0 ran out of memory: planted"),
        ):
            Driver(runner).run(text(0, 5))
        raise Done  # the follower waits for the rest of the step


@functools.cache
def make_every_operator():
    """torch makes one's Python object on first use, and crashes later if two threads both did."""
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            getattr(getattr(torch.ops.aten, name), overload or "default")


@contextlib.contextmanager
def on_gpus(gpus, **settings):
    make_every_operator()

    def load_one(ranks):
        return gpu_runner(tiny_checkpoint(FAMILY), gpus[ranks.rank], ranks, **settings)

    # `gpu_runner` sets this too, and its threads would restore each other's values.
    with (
        mock.patch.object(memory, "ENCODER_CACHE_TOKENS", 256),
        together(len(gpus), load_one, ordered=False) as loaded,
    ):
        yield loaded


def test_gpu_ranks_replay_graphs_in_step_and_take_the_fuller_gpus_cache():
    gpus = [FakeCudaDevice(), FakeCudaDevice(total=24 * GIB, others=21 * GIB + (767 << 20))]
    settings = {"kv_cache_memory_bytes": None, "max_model_len": 4096, "max_num_seqs": 4}
    requests = [text(i, 3 + 7 * i, max_tokens=4 + 2 * i, temperature=0.8) for i in range(3)]
    requests.append(mixed_requests(FAMILY, max_tokens=3)[2])
    with on_gpus(gpus, **settings) as (runner, ranks):
        assert runner.capacity.lookahead and runner.capacity.details["decode"] == "graphs"
        before = gpus[0].replays
        assert_same(Driver(runner).run(*requests), Driver(whole(FAMILY)).run(*requests))
    assert gpus[0].replays == gpus[1].replays > before
    assert ranks[0].capacity == ranks[1].capacity
    assert runner.capacity.num_blocks * 16 * ranks[0].model.footprint.token_bytes == 1 << 20


def test_if_one_gpu_cannot_capture_all_run_without_graphs():
    gpus = [FakeCudaDevice(), FakeCudaDevice()]
    gpus[1].capture = mock.Mock(side_effect=RuntimeError("no capture"))
    with on_gpus(gpus, max_num_seqs=2) as (runner, _):
        assert runner.capacity.details["decode"] == "eager"
        assert_same(Driver(runner).run(text(0, 5)), Driver(whole(FAMILY)).run(text(0, 5)))


def test_a_capture_that_fails_only_across_ranks_is_refused_with_the_way_out():
    gpus = [FakeCudaDevice(), FakeCudaDevice()]
    capture = gpus[1].capture

    def once(runs):
        gpus[1].capture = mock.Mock(side_effect=RuntimeError("NCCL"))
        return capture(runs)

    gpus[1].capture = once
    with pytest.raises(UsageError, match="--enforce-eager"), on_gpus(gpus, max_num_seqs=2):
        pass


def test_each_rank_gets_a_gpu_and_its_share_of_the_threads():
    def settings(size, device):
        with (
            mock.patch.object(leader, "choose_device", torch.device),
            mock.patch.object(torch.cuda, "device_count", lambda: 4),
        ):
            asked = Settings(tensor_parallel_size=size, device=device, threads=7)
            return [(each.device, each.threads) for each in leader.settings_by_rank(asked)]

    assert settings(2, "cpu") == [("cpu", 3)] * 2
    assert settings(8, "cpu") == [("cpu", 1)] * 8
    assert settings(2, "cuda:2") == [("cuda:2", 3), ("cuda:3", 3)]
    with pytest.raises(UsageError, match="needs 4 GPUs, and from cuda:1 on there are 3"):
        settings(4, "cuda:1")
