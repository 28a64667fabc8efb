import logging
import re

import pytest

from tests.support.engines import Driver, load, tiny_checkpoint
from vlserve.config import GIB, MIB
from vlserve.engine.runner import loader, memory, model_runner
from vlserve.errors import UsageError
from vlserve.types import Prompt, SamplingParams

BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4  # tokens, layers, keys and values, heads, their size, float32


@pytest.fixture
def machine(monkeypatch):
    def capacity(free=8 * GIB, family="qwen2", **settings):
        for module in (loader, model_runner):
            monkeypatch.setattr(module, "available_memory", lambda: free)
        return load(tiny_checkpoint(family), attention_backend="torch", **settings).capacity

    return capacity


def advice(machine, pattern, **settings):
    with pytest.raises(UsageError) as refusal:
        machine(**settings)
    return int(re.search(pattern, str(refusal.value))[1])


def test_the_default_cache_is_no_larger_than_could_be_used(machine):
    assert machine(max_num_seqs=3).num_blocks == 3 * 4096 // 16


def test_the_default_cache_of_a_small_model_is_a_gigabyte_at_most(machine):
    assert machine(64 * GIB, max_num_seqs=2000).num_blocks * BLOCK_BYTES == GIB


def test_the_default_cache_leaves_half_of_a_small_machine_free(machine):
    assert 0 < machine(512 * MIB, max_num_seqs=1000).num_blocks * BLOCK_BYTES < 256 * MIB


def test_the_context_is_lowered_to_what_the_cache_holds_and_logged(machine, caplog):
    caplog.set_level(logging.INFO)
    capacity = machine(kv_cache_memory_bytes=10 * BLOCK_BYTES + 5)
    assert (capacity.num_blocks, capacity.max_model_len) == (10, 160)
    assert "from 4096 to 160 tokens" in caplog.text


def test_a_sequence_can_fill_the_whole_cache():
    model = load(tiny_checkpoint("qwen2"), kv_cache_memory_bytes=2 * BLOCK_BYTES)
    (samples,) = Driver(model).run((Prompt((1,) * 20), SamplingParams(max_tokens=12)))
    assert (model.capacity.max_model_len, len(samples)) == (32, 12)


def test_a_context_past_the_cache_is_refused_with_two_values_that_work(machine):
    flags = {"kv_cache_memory_bytes": 10 * BLOCK_BYTES, "max_model_len": 1000}
    shorter = advice(machine, r"use --max-model-len (\d+)", **flags)
    larger = advice(machine, r"or --kv-cache-memory-bytes (\d+)", **flags)
    assert machine(**flags | {"max_model_len": shorter}).max_model_len == 160
    assert machine(**flags | {"kv_cache_memory_bytes": larger}).max_model_len == 1000


def test_a_cache_sized_for_a_context_without_its_scales_still_holds_it(machine):
    capacity = machine(kv_cache_memory_bytes=32 * BLOCK_BYTES, max_model_len=33 * 16)
    assert (capacity.num_blocks, capacity.max_model_len) == (33, 33 * 16)


def test_a_context_past_the_models_is_refused(machine):
    assert advice(machine, r"at most (\d+)", max_model_len=4097) == 4096


@pytest.mark.parametrize("asked", [1, 100 * GIB])
def test_an_impossible_cache_is_refused_with_the_range_that_works(machine, asked):
    for pattern in (r"from (\d+)", r"to (\d+)"):
        size = advice(machine, pattern, free=GIB, kv_cache_memory_bytes=asked)
        assert machine(GIB, kv_cache_memory_bytes=size).num_blocks == size // BLOCK_BYTES


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"free": 1000}, "the weights of"),
        ({"free": 100 * MIB}, "the largest step"),
        ({"max_num_batched_tokens": 10**8}, r"--max-num-batched-tokens \(100000000\)"),
    ],
)
def test_too_little_memory_gets_one_line(machine, settings, cause):
    with pytest.raises(UsageError, match=f"^not enough memory: .*{cause}.*$"):
        machine(**settings)


def test_a_small_machine_takes_smaller_images(machine):
    large, small = (machine(free, "qwen2_vl").encoder_cache_tokens for free in (8 * GIB, 600 * MIB))
    assert memory.SMALLEST_ENCODER_CACHE <= small < large == 16384


def test_every_running_sequence_fits_in_a_step(machine):
    assert machine(max_num_seqs=128, max_num_batched_tokens=16).max_num_seqs == 16
    assert machine(max_num_seqs=3000).max_num_batched_tokens == 3000
