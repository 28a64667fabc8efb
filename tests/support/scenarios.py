"""Ways in which the same requests reach a model. Each checks that it really happened."""

from msgspec import structs

from tests.support.engines import Driver


def alone(runner, requests):
    return [Driver(runner).run(request)[0] for request in requests]


def batched(runner, requests):
    driver = Driver(runner)
    samples = driver.run(*requests)
    assert max(len(step.chunks) for step in driver.steps) == len(requests)
    return samples


def chunked(runner, requests):
    """Chunks end inside images, and an image pauses after each layer of its tower."""
    driver = _driver(runner, max_num_batched_tokens=7, max_num_seqs=7, encoder_budget=1)
    samples = driver.run(*requests)
    ends = {(c.seq, c.start + c.count) for step in driver.steps for c in step.chunks}
    for seq, (prompt, _) in enumerate(requests):
        if prompt.spans:
            assert any((seq, at) in ends for s in prompt.spans for at in range(s.offset + 1, s.end))
    assert all(work.stop == work.start + 1 for step in driver.steps for work in step.encodes)
    return samples


def after_a_cache_hit(runner, requests):
    driver = Driver(runner)
    driver.run(*requests)
    samples = driver.run(*requests)
    hits = {chunk.seq: chunk.cached for s in driver.steps for chunk in s.chunks if chunk.cached}
    spans = [(seq, span) for seq, r in enumerate(requests, len(requests)) for span in r[0].spans]
    assert hits
    assert not spans or any(span.offset < hits.get(seq, 0) < span.end for seq, span in spans)
    return samples


def after_preemption(runner, requests):
    """Each request runs beside an older one, which takes its blocks as it grows."""
    samples = []
    for prompt, params in requests:
        older = structs.replace(prompt, token_ids=(1,) * 15, spans=(), pixels={})
        blocks = -(-(len(prompt.token_ids) + params.max_tokens) // 16) + 1
        # With drafts, the younger one may end before the older needs its blocks.
        driver = _driver(runner, num_blocks=blocks, max_model_len=16 * blocks, draft_rows=0)
        growing = structs.replace(params, max_tokens=16 * blocks - 15)
        samples.append(driver.run((older, growing), (prompt, params))[1])
        assert driver.load.preemptions
    return samples


def resumed(runner, requests):
    """A new engine takes over after the first tokens."""
    heads = Driver(runner).run(*((p, structs.replace(s, max_tokens=6)) for p, s in requests))
    delivered = [tuple(sample.token for sample in head) for head in heads]
    tails = Driver(runner).run(*((*r, said) for r, said in zip(requests, delivered, strict=True)))
    return [head + tail for head, tail in zip(heads, tails, strict=True)]


SCENARIOS = [alone, batched, chunked, after_a_cache_hit, after_preemption, resumed]


def _driver(runner, **limits):
    """A scheduler that uses less than the runner could take."""
    capacity = runner.capacity
    runner.capacity = structs.replace(capacity, **limits)
    try:
        return Driver(runner)
    finally:
        runner.capacity = capacity
