from msgspec import structs

from vlserve.engine.scheduler.scheduler import BACKGROUND_PERIOD, REGROWTH_STEPS, Scheduler
from vlserve.messages import Capacity, Sample, Submit
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams


def scheduler_with(**changes):
    limits = {
        "num_blocks": 100,
        "block_size": 4,
        "max_model_len": 400,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 16,
        "encoder_cache_tokens": 64,
        "encoder_stages": 4,
        "encoder_budget": 16,
    }
    return Scheduler(Capacity(**limits | changes))


def text(seq, length, *, token=None, max_tokens=300, **more):
    prompt = Prompt((seq if token is None else token,) * length)
    return Submit(seq, prompt, SamplingParams(max_tokens=max_tokens), **more)


def images(seq, digests, length, before=0):
    grid = Grid(1, 1, length)
    spans = tuple(ImageSpan(before + i * length, length, grid, d) for i, d in enumerate(digests))
    pixels = dict.fromkeys(digests, Pixels(1, 1, 1, bytes(3)))
    prompt = Prompt((0,) * (spans[-1].end + 1), spans, pixels)
    return Submit(seq, prompt, SamplingParams(max_tokens=1))


def run(scheduler, limit=10_000):
    steps = []
    while len(steps) < limit and (step := scheduler.plan()):
        scheduler.commit(step, [Sample(chunk.seq, 7) for chunk in step.chunks if chunk.sample])
        steps.append(step)
    return steps


def tokens_run(steps):
    return sum(chunk.count for step in steps for chunk in step.chunks)


def test_no_output_room_is_reserved():
    scheduler = scheduler_with()
    for seq in range(1, 9):
        scheduler.add(text(seq, 2, max_tokens=398))
    assert len(run(scheduler, 2)[-1].chunks) == 8


def test_a_stream_gets_a_token_in_every_step_while_a_large_image_is_encoded():
    scheduler = scheduler_with()
    scheduler.add(text(1, 2))
    run(scheduler, 1)
    scheduler.add(images(2, ["large"], 40))
    steps = run(scheduler, 4)
    assert [(work.start, work.stop) for s in steps for work in s.encodes] == [
        (stage, stage + 1) for stage in range(4)
    ]
    assert all(step.chunks[0].seq == 1 and step.chunks[0].sample for step in steps)


def test_tiles_are_encoded_one_a_step_and_a_later_text_request_does_not_wait_for_them():
    scheduler = scheduler_with()
    scheduler.add(images(1, "abcde", 4))
    scheduler.add(text(2, 3, max_tokens=1))
    steps = run(scheduler)
    assert [len(step.encodes) for step in steps] == [1] * 5
    assert steps[0].chunks[-1].seq == 2 and steps[0].chunks[-1].sample


def test_an_image_after_other_text_is_not_encoded_again():
    scheduler = scheduler_with()
    scheduler.add(images(1, "a", 4))
    run(scheduler)
    scheduler.add(images(2, "a", 4, before=1))
    assert not any(step.encodes for step in run(scheduler))
    assert (scheduler.load().image_queries, scheduler.load().image_hits) == (2, 1)


def test_equal_prompts_that_arrive_together_share_one_prefill():
    scheduler = scheduler_with()
    for seq in range(1, 5):
        scheduler.add(text(seq, 41, token=9, max_tokens=1))
    assert tokens_run(run(scheduler)) == 41 + 3


def test_the_newest_sequence_is_the_one_preempted():
    scheduler = scheduler_with(num_blocks=8, max_model_len=32)
    scheduler.add(text(1, 4, max_tokens=20))
    scheduler.add(text(2, 4, max_tokens=20))
    steps = run(scheduler)
    assert scheduler.load().preemptions == 1
    assert all(1 in step.seqs for step in steps[:20])


def test_a_live_request_takes_a_background_seat_and_has_its_first_step_to_itself():
    scheduler = scheduler_with(max_num_seqs=2)
    scheduler.add(text(1, 2, background=True))
    scheduler.add(text(2, 2, background=True))
    run(scheduler, 3)
    scheduler.add(text(3, 5))
    assert [step.seqs for step in run(scheduler, 2)] == [{3}, {1, 3}]


def test_background_prompts_advance_rarely_beside_a_live_stream():
    scheduler = scheduler_with()
    scheduler.add(text(1, 2))
    scheduler.add(text(2, 200, background=True))
    steps = run(scheduler, 2 * BACKGROUND_PERIOD + 1)
    assert sum(2 in step.seqs for step in steps) == 2


def test_background_steps_are_short_only_where_live_requests_come():
    for live, size in ((False, 16), (True, 4)):
        scheduler = scheduler_with()
        if live:
            scheduler.add(text(1, 2, max_tokens=1))
            run(scheduler)
        scheduler.add(text(2, 200, background=True))
        assert tokens_run(run(scheduler, 1)) == size


def test_steps_shrink_after_running_out_of_memory_and_grow_back():
    scheduler = scheduler_with()
    scheduler.add(text(1, 20))
    assert scheduler.undo(scheduler.plan())
    assert tokens_run(run(scheduler, 1)) == 8
    run(scheduler, REGROWTH_STEPS)
    scheduler.add(text(2, 20))
    assert tokens_run(run(scheduler, 1)) == 16


def test_the_smallest_step_cannot_shrink():
    scheduler = scheduler_with()
    scheduler.add(text(1, 1))
    assert not scheduler.undo(scheduler.plan())


def test_a_batch_line_that_holds_the_encoder_does_not_starve_a_suspect():
    scheduler = scheduler_with()
    scheduler.add(structs.replace(images(1, "a", 16), background=True))
    (begun,) = run(scheduler, 1)
    assert [work.stop for work in begun.encodes] == [1]
    scheduler.add(text(2, 1))
    scheduler.add(structs.replace(images(3, "b", 16), isolated=True))
    steps = run(scheduler, BACKGROUND_PERIOD)
    assert any(chunk.seq == 3 for step in steps for chunk in step.chunks)
