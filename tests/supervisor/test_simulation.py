from collections import Counter

import pytest

from tests.support.simulation import simulate
from vlserve.engine.scheduler import sequence
from vlserve.engine.scheduler.blocks import BlockPool
from vlserve.engine.scheduler.cache_manager import CacheManager
from vlserve.engine.scheduler.scheduler import Scheduler
from vlserve.engine.scheduler.states import States
from vlserve.supervisor import dispatcher


@pytest.mark.parametrize("recurrent", [False, True])
def test_every_request_ends_once_with_the_right_tokens(recurrent):
    totals = sum((simulate(seed, recurrent) for seed in range(300)), Counter())
    for event in ("restarts", "convictions", "preemptions", "prefix hits", "out of memory"):
        assert totals[event] > 100, f"the seeds hardly exercise {event}"
    assert min(totals["features refused"], totals["features restored"]) > 10
    drafts = totals["drafts accepted"], totals["drafts rejected"]
    assert drafts == (0, 0) if recurrent else min(drafts) > 1000


def keys_ignore_images(monkeypatch):
    monkeypatch.setattr(sequence, "repr", lambda value: "", raising=False)


def blocks_are_published_before_their_step_succeeds(monkeypatch):
    run = Scheduler._run

    def run_and_publish(self, seq, stop, draft):
        start, computed = seq.planned, seq.computed
        run(self, seq, stop, draft)
        self.cache.publish(seq, start, min(stop, len(seq.tokens)))
        seq.computed = computed

    monkeypatch.setattr(Scheduler, "_run", run_and_publish)


def rejected_drafts_count_as_computed(monkeypatch):
    advance = Scheduler._advance

    def advance_too_far(self, seq, chunk, samples):
        reason = advance(self, seq, chunk, samples)
        if chunk.draft and seq.blocks:
            stop = min(len(seq.tokens), chunk.start + 1 + len(chunk.draft))
            self.cache.publish(seq, chunk.start, stop)
        return reason

    monkeypatch.setattr(Scheduler, "_advance", advance_too_far)


def preemption_leaks_a_block(monkeypatch):
    preempt = CacheManager.preempt

    def leak(self, seq):
        self.pool.share(seq.blocks[:1])
        preempt(self, seq)

    monkeypatch.setattr(CacheManager, "preempt", leak)


def a_cache_hit_takes_no_ownership(monkeypatch):
    monkeypatch.setattr(BlockPool, "share", lambda self, blocks: None)


def a_restart_repeats_the_last_token(monkeypatch):
    submit = dispatcher.Submit
    monkeypatch.setattr(
        dispatcher,
        "Submit",
        lambda seq, prompt, params, output, *rest: submit(seq, prompt, params, output[:-1], *rest),
    )


def an_undone_step_advances_a_state_twice(monkeypatch):
    monkeypatch.setattr(States, "spoilt_by", lambda self, chunk: False)
    monkeypatch.setattr(States, "_marks", lambda self, seq, found: [])


def a_hit_reads_a_stale_state(monkeypatch):
    seat = States.seat

    def seat_without_the_snapshot(self, seq, found):
        seat(self, seq, found)
        if seq.computed:
            self.commit(seq, seq.computed, -1)

    monkeypatch.setattr(States, "seat", seat_without_the_snapshot)


def a_snapshot_is_offered_before_its_step_succeeds(monkeypatch):
    plan = States.plan

    def plan_and_publish(self, seq, stop):
        stop, slots = plan(self, seq, stop)
        if slots.target < self.snapshots.size:
            self.snapshots.publish(slots.target, self._key(seq, stop))
        return stop, slots

    monkeypatch.setattr(States, "plan", plan_and_publish)


def a_seat_keeps_its_slot(monkeypatch):
    monkeypatch.setattr(States, "release", lambda self, seq, forget: None)


PAGED_BUGS = [
    keys_ignore_images,
    blocks_are_published_before_their_step_succeeds,
    rejected_drafts_count_as_computed,
    preemption_leaks_a_block,
    a_cache_hit_takes_no_ownership,
    a_restart_repeats_the_last_token,
]
RECURRENT_BUGS = [
    an_undone_step_advances_a_state_twice,
    a_hit_reads_a_stale_state,
    a_snapshot_is_offered_before_its_step_succeeds,
    a_seat_keeps_its_slot,
]


@pytest.mark.parametrize("plant", PAGED_BUGS + RECURRENT_BUGS)
def test_the_simulation_finds_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(300):
            simulate(seed, recurrent=plant in RECURRENT_BUGS)
