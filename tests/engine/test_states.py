"""The scheduler of a model with recurrent layers. Blocks hold 4 tokens."""

from tests.engine.test_scheduler import run, scheduler_with, tokens_run
from vlserve.engine.scheduler.scheduler import REGROWTH_STEPS
from vlserve.messages import Sample, Submit
from vlserve.types import Prompt, SamplingParams

SYSTEM = list(range(100, 140))
THINK = [90, 91, 92, 91]


def recurrent(snapshots=4, **changes):
    return scheduler_with(state_slots=8 + snapshots, **changes)


def request(seq, tokens, max_tokens=1):
    return Submit(seq, Prompt(tuple(tokens)), SamplingParams(max_tokens=max_tokens))


def hit(scheduler, seq, tokens):
    scheduler.add(request(seq, tokens))
    return run(scheduler)[0].chunks[0].cached


def test_a_next_turn_reuses_its_prefix_though_the_template_rewrote_the_end():
    for length in range(36, 41):
        scheduler, first = recurrent(), SYSTEM[:length]
        assert hit(scheduler, 1, first + THINK) == 0
        assert length - 8 < hit(scheduler, 2, first + [5] * 20 + THINK) <= length


def test_choices_share_a_prefill_up_to_the_snapshot():
    scheduler = recurrent()
    for seq in range(1, 5):
        scheduler.add(request(seq, SYSTEM))
    assert tokens_run(run(scheduler)) == 40 + 3 * 8


def test_a_system_prompt_is_computed_twice_however_many_share_it():
    scheduler = recurrent(snapshots=8)
    for seq in range(1, 6):
        scheduler.add(request(seq, SYSTEM + [seq] * 20))
    assert tokens_run(run(scheduler)) == 2 * 40 + 5 * 20


def test_the_least_recently_used_snapshot_makes_room():
    scheduler = recurrent(snapshots=2)
    prompts = {name: [ord(name)] * 20 for name in "abc"}
    hits = [hit(scheduler, seq, prompts[name]) for seq, name in enumerate("abacab")]
    assert hits == [0, 0, 12, 0, 12, 0]


def test_without_room_for_a_snapshot_a_prompt_is_not_cut():
    scheduler = recurrent(snapshots=0, max_num_batched_tokens=64)
    scheduler.add(request(1, SYSTEM))
    assert len(run(scheduler)) == 1


def test_an_undone_step_goes_back_to_the_snapshot():
    scheduler = recurrent()
    scheduler.add(request(1, SYSTEM, max_tokens=50))
    scheduler.add(request(2, [2], max_tokens=50))
    run(scheduler, 20)
    assert scheduler.undo(scheduler.plan())
    assert scheduler.plan().chunks[0].start == 32


def test_a_long_prompt_ends_though_every_large_step_runs_out_of_memory():
    scheduler = recurrent(snapshots=0)
    scheduler.add(request(1, [1] * 3 * REGROWTH_STEPS))
    for _ in range(20 * REGROWTH_STEPS):
        if (step := scheduler.plan()) is None:
            break
        if tokens_run([step]) > 1:
            assert scheduler.undo(step)
        else:
            scheduler.commit(step, [Sample(1, 7)] if step.chunks[0].sample else [])
    assert not scheduler.sequences


def test_a_sequence_that_turned_out_not_finite_leaves_no_snapshot():
    scheduler = recurrent()
    scheduler.add(request(1, SYSTEM, max_tokens=50))
    run(scheduler, 5)
    key = scheduler.sequences[1].key(7)
    assert scheduler.cache.states.snapshots.find(key) is not None
    scheduler.commit(scheduler.plan(), [Sample(1, 0, error="non_finite")])
    assert scheduler.cache.states.snapshots.find(key) is None
