"""A replay gives every sequence the cache and images that it had, so it draws the same tokens."""

import random

import pytest
from msgspec import structs

from replay.bundles import read_bundle
from replay.crash import edits
from replay.crash.script import write_script
from replay.crash.worker import play
from tests.support import engines
from tests.support.fake_runner import FakeRunner, calm_output
from tests.support.recordings import RecordedEngine
from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.journal import flight
from vlserve.journal.bundle import stored_spans, write_bundle
from vlserve.messages import Capacity, Fault
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams

ALPHABET = list(range(400))


def random_prompt(rng):
    """Made of few distinct pieces, so that prefixes and images are often shared."""
    tokens, spans, pixels = [], [], {}
    for _ in range(rng.randint(1, 4)):
        piece = rng.randrange(5)
        if piece < 2:
            tokens += [piece] * (20 + 13 * piece)
            continue
        grid, image = Grid(1, 2, 2 * piece), Pixels(1, 1, 1, bytes([piece] * 3))
        spans.append(ImageSpan(len(tokens), grid.tokens, grid, image.digest(grid)))
        pixels[spans[-1].digest] = image
        tokens += [9] * grid.tokens
    tokens += rng.choices(ALPHABET, k=rng.randint(1, 9))
    return Prompt(tuple(tokens), tuple(spans), pixels)


async def busy_bundle(rng, folder, seed):
    """With cache hits, preemptions, half-made images, cancels, drafts and overlapping steps."""
    capacity = Capacity(
        num_blocks=rng.choice([14, 60]),
        block_size=16,
        max_model_len=200,
        max_num_seqs=6,
        max_num_batched_tokens=rng.choice([24, 64]),
        encoder_cache_tokens=rng.choice([16, 40]),
        encoder_stages=3,
        encoder_budget=rng.choice([8, 100]),
        lookahead=rng.random() < 0.5,
        # One model in three has recurrent layers, and so no drafts.
        **({"draft_rows": 12} if seed % 3 else {"state_slots": rng.choice([7, 9, 40])}),
    )
    settings = Settings(crash_dump_folder=str(folder))
    live = RecordedEngine(
        FakeRunner(capacity, ALPHABET), settings, engines.tiny_checkpoint("llama")
    )
    for seq in range(1, 25):
        params = SamplingParams(max_tokens=rng.randint(1, 30), temperature=1.0, seed=seq)
        prompt = random_prompt(rng)
        if seq % 2:
            nearly = [
                token - (token % 5 == 1) for token in calm_output(prompt, params, ALPHABET, 200)
            ]
            params = structs.replace(params, prediction=tuple(nearly))
        live.submit(seq, prompt, params)
        for _ in range(rng.randrange(9)):
            live.engine.step()
        if rng.random() < 0.15:
            live.abort(rng.randint(1, seq))
    fault = Fault(kind="hang", detail="", steps=(live.steps[-1].index,))
    return read_bundle(await live.recorder.write_bundle(fault)), capacity


def drawn(bundle, runner):
    """Each token that the replay draws, by sequence and place in its output."""
    script = write_script(bundle, runner.capacity)
    collect, steps, tokens = runner.collect, iter(script.launches), {}

    def note():
        samples, ends = collect(), {c.seq: c.start + c.count for c in next(steps).step.chunks}
        for sample in samples:
            place = ends[sample.seq] - len(bundle.sequences[sample.seq].token_ids)
            tokens[sample.seq, place] = sample.token
            ends[sample.seq] += 1
        return samples

    runner.collect = note
    play(runner, script, lambda event: None)
    assert not runner.sequences
    return tokens


def assert_same_tokens(bundle, capacity):
    tokens = drawn(bundle, FakeRunner(capacity, ALPHABET))
    recorded = {
        (c.seq, place): sequence.output[place]
        for step in bundle.steps
        for c in step.chunks
        if c.sample
        and (place := c.end - len((sequence := bundle.sequences[c.seq]).token_ids))
        < len(sequence.output)
    }
    assert recorded.items() <= tokens.items()
    return len(recorded)


@pytest.mark.parametrize("seed", range(25))
async def test_any_part_of_a_bundle_draws_the_recorded_tokens(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(flight, "MAX_STEPS", rng.choice([20, 1024]))
    bundle, capacity = await busy_bundle(rng, tmp_path, seed)
    assert assert_same_tokens(bundle, capacity) > 0
    for _ in range(6):
        some = rng.sample(sorted(bundle.sequences), rng.randint(1, len(bundle.sequences)))
        part = edits.last(edits.only(bundle, some), rng.choice([1, 5, 30, 999]))
        assert_same_tokens(part, capacity)


@pytest.mark.parametrize("seed", range(12))
async def test_a_smaller_machine_draws_the_same_tokens(seed, tmp_path):
    bundle, capacity = await busy_bundle(random.Random(seed), tmp_path, seed)
    steps = tuple(
        structs.replace(
            step,
            chunks=tuple(
                structs.replace(c, blocks=tuple(block**3 for block in c.blocks))
                for c in step.chunks
            ),
        )
        for step in bundle.steps
    )
    bundle = type(bundle)(**vars(bundle) | {"steps": steps})
    needed = max(len({b for c in step.chunks for b in c.blocks}) for step in steps)
    small = structs.replace(capacity, num_blocks=needed, lookahead=False, encoder_stages=2)
    assert write_script(bundle, small).renumbered
    assert assert_same_tokens(bundle, small) > 20
    with pytest.raises(UsageError, match=f"needs {needed} cache blocks"):
        write_script(bundle, structs.replace(small, num_blocks=needed - 1))


@pytest.mark.parametrize("seed", range(5))
async def test_a_whole_history_is_run_exactly_as_recorded(seed, tmp_path):
    bundle, capacity = await busy_bundle(random.Random(seed), tmp_path, seed)
    launches = write_script(bundle, capacity).launches
    assert [launch.recorded for launch in launches] == [step.index for step in bundle.steps]
    assert capacity.state_slots or any(c.draft for step in bundle.steps for c in step.chunks)
    for launch, step in zip(launches, bundle.steps, strict=True):
        assert launch.overlaps == step.overlaps
        for ours, recorded in zip(
            launch.step.chunks + launch.step.encodes, step.chunks + step.encodes, strict=True
        ):
            assert structs.asdict(ours).items() >= structs.asdict(recorded).items()


@pytest.mark.parametrize("seed", range(20))
async def test_a_rewritten_sequence_runs_as_its_new_prompt_and_disturbs_no_other(seed, tmp_path):
    rng = random.Random(seed)
    bundle, capacity = await busy_bundle(rng, tmp_path / "crashes", seed)
    bundle = edits.last(bundle, rng.choice([3, 40, 999]))
    checked = 0
    for old in bundle.sequences.values():
        prompt, params = random_prompt(rng), SamplingParams(**structs.asdict(old.sampling))
        if len(prompt.token_ids) > len(old.token_ids):
            continue
        output = calm_output(prompt, params, ALPHABET, 999)[: len(old.output)]
        new = structs.replace(
            old, token_ids=prompt.token_ids, spans=stored_spans(prompt), output=tuple(output)
        )
        bundle.pixels.update({digest: p.data for digest, p in prompt.pixels.items()})
        if (changed := edits.rewritten(bundle, new)) is not None:
            write_bundle(changed, tmp_path / str(old.seq))
            roomy = structs.replace(capacity, encoder_cache_tokens=60, num_blocks=99)
            checked += assert_same_tokens(read_bundle(tmp_path / str(old.seq)), roomy)
        if checked > 150:
            break
    assert checked or len(bundle.steps) < 10


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_5"])
async def test_a_real_model_draws_the_recorded_tokens_from_rebuilt_caches(family, tmp_path):
    checkpoint = engines.tiny_checkpoint(family)
    flags = {"max_num_batched_tokens": 24, "max_model_len": 256}
    settings = Settings(crash_dump_folder=str(tmp_path))
    live = RecordedEngine(engines.load(checkpoint, **flags), settings, checkpoint)
    requests = engines.mixed_requests(family, temperature=1.0, repetition_penalty=1.3, max_tokens=6)
    for round_ in range(2):
        for number, request in enumerate(requests):
            live.submit(10 * round_ + number, *request)
        half = len(live.steps)
        live.finish()
    bundle = read_bundle(await live.recorder.write_bundle(Fault(kind="hang", detail="")))
    tail = edits.last(bundle, len(live.steps) - half)
    assert any(chunk.cached for step in tail.steps for chunk in step.chunks)
    assert drawn(tail, engines.load(checkpoint, **flags)) == {
        (seq, place): token
        for seq, sequence in tail.sequences.items()
        for place, token in enumerate(sequence.output)
    }
