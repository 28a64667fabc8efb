"""The GPU runner against the plain one: on a GPU if there is one, else on a fake device."""

import functools
from unittest import SkipTest, mock

import torch
from msgspec import structs

from tests.support import scenarios
from tests.support.engines import Driver, PromptMaker, load, mixed_requests, tiny_checkpoint
from tests.support.gpu import NARROW_DTYPES, ON_GPU, gpu_runner
from vlserve.engine.runner import model_runner as plain
from vlserve.messages import Abort, Chunk, Step, Stepped, Submit
from vlserve.types import SamplingParams

FAMILY = "qwen2_vl"


@functools.cache
def runners():
    checkpoint = tiny_checkpoint(FAMILY)
    return gpu_runner(checkpoint), load(checkpoint, attention_backend="torch")


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert [(s.token, s.error) for s in got] == [(s.token, s.error) for s in wanted]
        for a, b in zip(got, wanted, strict=True):
            assert a.logprob == b.logprob or abs(a.logprob - b.logprob) < 1e-3


def text(seed, length, **params):
    prompt = PromptMaker(FAMILY, seed).text(length).prompt()
    return prompt, SamplingParams(**{"max_tokens": 8, "seed": seed, "logprobs": 0} | params)


def test_every_way_of_scheduling_gives_the_plain_runners_samples():
    gpu, reference = runners()
    assert gpu.capacity.lookahead and gpu.capacity.details["decode"] == "graphs"
    requests = mixed_requests(FAMILY)
    expected = Driver(reference).run(*requests)
    for scenario in scenarios.SCENARIOS:
        assert_same(scenario(gpu, requests), expected)


def test_the_other_towers_are_profiled_and_served():
    for family in ("idefics3", "qwen2_5_vl", "qwen3_vl", "llama"):
        checkpoint = tiny_checkpoint(family)
        gpu = gpu_runner(checkpoint, enforce_eager=not ON_GPU)  # fake graphs are slow to make
        reference = load(checkpoint, attention_backend="torch")
        requests = mixed_requests(family, max_tokens=3)
        assert_same(Driver(gpu).run(*requests), Driver(reference).run(*requests))


def test_a_hybrid_model_decodes_in_graphs_and_runs_no_draft():
    family = "qwen3_5_moe"
    gpu = gpu_runner(tiny_checkpoint(family), speculative_decoding=True, max_num_seqs=4)
    requests = mixed_requests(family, max_tokens=8)[:3]
    expected = Driver(load(tiny_checkpoint(family), attention_backend="torch")).run(*requests)
    predicted = [
        (prompt, structs.replace(params, prediction=tuple(sample.token for sample in samples)))
        for (prompt, params), samples in zip(requests, expected, strict=True)
    ]
    driver = Driver(gpu)
    assert_same(driver.run(*predicted), expected)
    assert gpu.capacity.details["decode"] == "graphs" and not driver.load.drafted


def test_graphs_run_on_a_cache_of_8_bit_floats():
    graphs, eager = (
        gpu_runner(tiny_checkpoint("qwen2"), kv_cache_dtype="fp8", max_num_seqs=1, enforce_eager=no)
        for no in (False, True)
    )
    assert graphs.capacity.details.items() >= {("decode", "graphs"), ("kv_cache_dtype", "fp8")}
    assert_same(Driver(graphs).run(text(0, 5)), Driver(eager).run(text(0, 5)))


def test_the_images_of_a_step_share_one_pass_of_the_tower():
    gpu, reference = runners()
    tower, params = gpu.model.tower, SamplingParams(max_tokens=2, logprobs=0)
    requests = [(PromptMaker(FAMILY, n).image(n, 3).text(1).prompt(), params) for n in (1, 2, 3)]
    with mock.patch.object(tower, "advance", wraps=tower.advance) as advance:
        together = Driver(gpu).run(*requests)
    assert advance.call_count == len(tower.layers)
    assert_same(together, scenarios.alone(reference, requests))


def test_padding_changes_nothing_as_a_batch_shrinks_through_every_bucket():
    gpu, reference = runners()
    requests = [text(i, 3 + 7 * i, max_tokens=17 - 2 * i, temperature=0.8) for i in range(8)]
    with mock.patch.object(gpu.graphs, "replay", wraps=gpu.graphs.replay) as replay:
        assert_same(Driver(gpu).run(*requests), Driver(reference).run(*requests))
    assert {len(call.args[1]) for call in replay.call_args_list} == set(range(1, 9))


def test_grammars_and_penalties_see_the_token_that_was_in_flight():
    gpu, reference = runners()
    requests = [
        text(0, 5, repetition_penalty=3.0, max_tokens=12),
        text(1, 9, frequency_penalty=-2.0),
        text(2, 4, grammar="start: /[a-c]x[0-9]{3}yz[A-Z]{9}/", temperature=1.0),
        text(3, 6, temperature=1.0, top_k=5, top_p=0.9, min_p=0.01, max_tokens=16),
    ]
    assert_same(Driver(gpu).run(*requests), Driver(reference).run(*requests))


def test_the_host_waits_once_a_step_and_only_after_queueing_the_next():
    gpu, _ = runners()
    events, fence, forward = [], gpu.cuda.fence, gpu.graphs.replay

    def noted_fence():
        wait = fence()
        return lambda: (events.append("wait"), wait())

    def noted_replay(*args):
        events.append("queue")
        return forward(*args)

    for params in ({}, {"presence_penalty": 1.0}, {"min_tokens": 5, "stop_token_ids": (1,)}):
        events.clear()
        with (
            mock.patch.object(gpu.cuda, "fence", noted_fence),
            mock.patch.object(gpu.graphs, "replay", noted_replay),
        ):
            Driver(gpu).run(text(0, 5, max_tokens=5, **params))
        assert events == ["queue", "wait"] * 4 + ["wait"]


def test_a_sequence_may_leave_while_its_step_is_in_flight():
    gpu, reference = runners()
    requests = [text(seed, 6) for seed in range(3)]
    expected = Driver(reference).run(*requests)
    stop = (expected[1][2].token,)
    requests[1] = text(1, 6, stop_token_ids=stop)
    driver = Driver(gpu)
    for seq, request in enumerate(requests):
        driver.engine.handle(Submit(seq, *request))
    for _ in range(2):
        driver.engine.step()
    driver.engine.handle(Abort(0))
    while driver.engine.step():
        pass
    samples = [s for m in driver.messages if isinstance(m, Stepped) for s in m.samples]
    stopped = [sample.token for sample in expected[1]].index(stop[0]) + 1
    got = [[sample for sample in samples if sample.seq == seq] for seq in range(3)]
    assert_same(got, [expected[0][:1], expected[1][:stopped], expected[2]])
    assert not gpu.sequences.keys() & {0, 1, 2}


def test_a_token_in_flight_may_end_a_longer_chunk():
    """As when a sequence is preempted and admitted again before its draw is read."""
    gpu, reference = runners()
    prompt, params = text(0, 5, max_tokens=2)
    gpu.add(99, prompt, params, ())
    gpu.launch(Step(1, chunks=(Chunk(99, 0, 5, (1,), True),)))
    gpu.launch(Step(2, chunks=(Chunk(99, 0, 6, (2,), True),)))
    assert_same([gpu.collect() + gpu.collect()], Driver(reference).run((prompt, params)))
    gpu.remove(99)


def test_nan_fails_its_own_row_though_padded_rows_read_it():
    gpu, reference = gpu_runner(tiny_checkpoint(FAMILY)), runners()[1]
    requests = [text(seed, 6, presence_penalty=0.5 * seed) for seed in range(4)]
    expected = Driver(reference).run(*requests)
    said = [
        {s.token for s in row} | set(r[0].token_ids)
        for row, r in zip(expected, requests, strict=True)
    ]
    index = next(i for i in range(1, 7) if sum(expected[0][i].token in s for s in said) == 1)
    with torch.inference_mode():
        gpu.model.embeddings[expected[0][index].token] = torch.nan
    failed, *others = Driver(gpu).run(*requests)
    assert failed[-1].error == "non_finite"
    assert_same([failed[:-1], *others], [expected[0][: len(failed) - 1], *expected[1:]])


def test_running_out_of_memory_with_a_step_in_flight_loses_nothing():
    gpu, reference = runners()
    requests = [text(seed, 6, temperature=1.0) for seed in range(3)]
    draw, calls = gpu.sampler.draw, iter(range(1000))

    def failing_draw(*args):
        if next(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return draw(*args)

    driver = Driver(gpu)
    with mock.patch.object(gpu.sampler, "draw", failing_draw):
        assert_same(driver.run(*requests), Driver(reference).run(*requests))
    assert any(m.out_of_memory for m in driver.messages if isinstance(m, Stepped))


def test_enforce_eager_captures_nothing():
    gpu = gpu_runner(tiny_checkpoint(FAMILY), enforce_eager=True)
    assert gpu.capacity.details["decode"] == "eager"
    assert_same(Driver(gpu).run(text(0, 5)), Driver(runners()[1]).run(text(0, 5)))


def test_cuda_reports_no_synchronisation_within_a_launch():
    if not ON_GPU:
        raise SkipTest("it needs a GPU")
    gpu, _ = runners()

    def strict_launch(step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            plain.ModelRunner.launch(gpu, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(gpu, "launch", strict_launch):
        samples = Driver(gpu).run(*mixed_requests(FAMILY, temperature=1.0, top_p=0.9))
    assert all(len(row) == 20 for row in samples)


def test_deterministic_samples_are_the_same_bits_however_they_are_scheduled():
    if not ON_GPU:
        raise SkipTest("it needs a GPU")
    gpu = gpu_runner(tiny_checkpoint(FAMILY), dtype=NARROW_DTYPES[0], deterministic=True)
    requests = mixed_requests(FAMILY, temperature=1.0)
    first, *others = (
        [[structs.replace(sample, seq=0) for sample in row] for row in scenario(gpu, requests)]
        for scenario in scenarios.SCENARIOS
    )
    assert all(other == first for other in others)
