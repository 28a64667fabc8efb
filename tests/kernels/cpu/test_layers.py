import dataclasses
import gc
import resource
import threading

import numpy as np
import psutil
import pytest
import torch

from tests.support.cpu_cases import (
    ACTIVATIONS,
    ATTENTION_ERROR,
    PRODUCT_ERROR,
    assert_close,
    both,
    dense_layer,
    inputs,
    random_shapes,
    spoiled_cache,
)
from vlserve.kernels.cpu import backend, memory
from vlserve.kernels.cpu.backend import CpuKernels
from vlserve.kernels.interface import Heads
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import decoder_layer, vision_layer

SMALL = Shapes(40, 4, 2, 16)


def decoder(source, lengths):
    """Two layers, their caches, a step that holds these prompts, and its embeddings."""
    shapes = source.shapes
    width = -(-max(lengths) // shapes.block_size)
    tables = np.arange(len(lengths) * width, dtype=np.int32).reshape(-1, width)
    layers = [dense_layer(source) for _ in range(2)]
    caches = [spoiled_cache(source.kernels, shapes, tables.size) for _ in layers]
    batch = source.batch([(0, length) for length in lengths], tables)
    return layers, caches, batch, source.values(sum(lengths), shapes.hidden)


@pytest.mark.parametrize("seed", range(4))
def test_fused_layers_equal_their_operations_and_match_the_reference(kernels, seed):
    shapes = dataclasses.replace(random_shapes(seed), heads=4, kv_heads=2)
    lengths = [[1], [3, 1, 9], [20, 1, 400], [290, 130]][seed]

    def run(source):
        layers, caches, batch, hidden = decoder(source, lengths)
        for layer, cache in zip(layers, caches, strict=True):
            hidden = decoder_layer(source.kernels, hidden, layer, cache, batch)
        return hidden

    unfused, expected = both(kernels, shapes, run)
    assert_close(kernels, unfused, expected, PRODUCT_ERROR, ATTENTION_ERROR)
    layers, caches, batch, hidden = decoder(inputs(kernels, shapes), lengths)
    fused = kernels.fuse_decoder(layers, caches)
    del layers, caches
    assert torch.equal(fused(hidden.clone(), batch, 0, 2), unfused)
    assert torch.equal(fused(fused(hidden, batch, 0, 1), batch, 1, 2), unfused)


@pytest.mark.parametrize("first_wanted", [1, 20, 21, 300, 420, 421])
def test_the_last_layer_leaves_out_only_the_unwanted_rows(instruction_set, first_wanted):
    kernels = CpuKernels(instruction_set, "auto")

    def run(first_wanted):
        layers, caches, batch, hidden = decoder(inputs(kernels, SMALL), [20, 1, 400])
        fused = kernels.fuse_decoder(layers, caches)
        batch = dataclasses.replace(batch, first_wanted=first_wanted)
        before_last = fused(hidden, batch, 0, 1).clone()
        after_last = fused(hidden, batch, 1, 2)
        stored = torch.cat([caches[1].keys, caches[1].values]).view(torch.int32)
        return before_last, after_last, stored

    before_last, whole, stored = run(0)
    _, shortened, also_stored = run(first_wanted)
    assert torch.equal(shortened, torch.cat([before_last[:first_wanted], whole[first_wanted:]]))
    assert torch.equal(also_stored, stored)


@pytest.mark.parametrize("seed", range(4))
def test_a_vision_layer_matches_the_reference(kernels, seed):
    starts = [[0, 5], [0, 64, 70, 134], [0, 420], [0, 100, 390, 391]][seed]

    def run(source):
        layer = dense_layer(source, vision=True, gated=seed == 0, activation=ACTIVATIONS[seed])
        rotation = source.rotation(starts[-1], layer.heads.dim) if seed % 2 else None
        hidden = source.values(starts[-1], source.shapes.hidden)
        if source.kernels is kernels:
            return kernels.fuse_vision(layer)(hidden, starts, rotation)
        return vision_layer(source.kernels, hidden, layer, starts, rotation)

    results = both(kernels, dataclasses.replace(random_shapes(seed), heads=2), run)
    assert_close(kernels, *results, PRODUCT_ERROR, ATTENTION_ERROR)


def test_a_sequence_of_nan_leaves_its_neighbours_untouched(kernels):
    layers, caches, batch, hidden = decoder(inputs(kernels, SMALL), [5, 4, 17])
    fused = kernels.fuse_decoder(layers, caches)
    clean = fused(hidden.clone(), batch, 0, 2)
    hidden[5, 0] = torch.nan
    result = fused(hidden, batch, 0, 2)
    assert result[5:9].isnan().all()
    assert torch.equal(result[:5], clean[:5]) and torch.equal(result[9:], clean[9:])


def test_any_number_of_threads_gives_the_same_bits(instruction_set, threads):
    kernels = CpuKernels(instruction_set, "auto")
    layers, caches, batch, hidden = decoder(inputs(kernels, SMALL), [300, 1, 200])
    fused, results = kernels.fuse_decoder(layers, caches), []
    for count in (1, 2, 5, 17):
        threads(count)
        results.append(fused(hidden.clone(), batch, 0, 2))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_long_call_ticks_on_the_calling_thread(instruction_set, threads, monkeypatch):
    monkeypatch.setattr(backend, "TICK_SECONDS", 0)
    threads(1)
    kernels, callers = CpuKernels(instruction_set, "auto"), []
    layers, caches, batch, hidden = decoder(inputs(kernels, SMALL), [100])
    kernels.tick = lambda: callers.append(threading.get_ident())
    kernels.fuse_decoder(layers, caches)(hidden, batch, 0, 2)
    assert len(callers) > 10 and set(callers) == {threading.get_ident()}


def test_an_error_in_a_tick_reaches_the_caller(instruction_set, threads, monkeypatch):
    monkeypatch.setattr(backend, "TICK_SECONDS", 0)
    threads(1)
    kernels = CpuKernels(instruction_set, "auto")
    linear = kernels.pack(torch.ones(1, 1))

    def closed():
        raise BrokenPipeError

    kernels.tick = closed
    with pytest.raises(BrokenPipeError):
        kernels.linear(torch.ones(100, 1), linear)
    kernels.tick = lambda: None
    assert kernels.linear(torch.ones(100, 1), linear).isfinite().all()


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("slots", 0, 4 * 16),
        ("block_tables", (1, 1), 4),
        ("block_tables", (0, 0), -1),
        ("lengths", 1, 33),
        ("query_starts", 2, 26),
        ("query_starts", 1, -1),
    ],
)
def test_a_batch_that_points_outside_its_memory_is_refused(instruction_set, field, index, value):
    kernels = CpuKernels(instruction_set, "auto")
    layers, caches, batch, hidden = decoder(inputs(kernels, SMALL), [5, 20])
    getattr(batch, field)[index] = value
    with pytest.raises(ValueError, match="outside"):
        kernels.fuse_decoder(layers, caches)(hidden, batch, 0, 2)
    assert caches[0].keys.isnan().all()


def test_tensors_of_the_wrong_shape_or_type_are_refused(instruction_set):
    kernels = CpuKernels(instruction_set, "auto")
    layers, caches, batch, hidden = decoder(inputs(kernels, SMALL), [5])
    fused = kernels.fuse_decoder(layers, caches)
    for call in [
        lambda: fused(hidden[:4], batch, 0, 2),
        lambda: fused(hidden, batch, 0, 3),
        lambda: fused(hidden, dataclasses.replace(batch, slots=batch.slots.long()), 0, 2),
        lambda: kernels.linear(hidden[:, 1:], layers[0].qkv),
        lambda: kernels.fuse_vision(layers[0])(hidden, [0, 6], None),
        lambda: kernels.fuse_vision(layers[0])(hidden, [0, 7, 5], None),
        lambda: kernels.fuse_decoder(
            [dataclasses.replace(layers[0], heads=Heads(6, 2, 16))], caches[:1]
        ),
        lambda: CpuKernels(instruction_set, "float32").fuse_decoder(layers, caches),
    ]:
        with pytest.raises(ValueError):
            call()


def test_running_out_of_memory_is_a_memory_error(instruction_set):
    kernels = CpuKernels(instruction_set, "auto")
    layer = dense_layer(inputs(kernels, Shapes(4, 8, 8, 256)), vision=True)
    hidden, starts = torch.ones(200_000, 4), range(0, 200_001, 16)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    gc.collect()
    room = psutil.Process().memory_info().vms + (256 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        with pytest.raises(MemoryError):
            kernels.fuse_vision(layer)(hidden, starts, None)
        with pytest.raises(MemoryError):
            memory.allocate(1 << 30)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert kernels.fuse_vision(layer)(hidden[:16], [0, 16], None).isfinite().all()
