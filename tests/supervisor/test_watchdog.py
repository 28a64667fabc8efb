from vlserve.messages import Chunk, Encode, Step, Submit
from vlserve.supervisor.watchdog import LONGEST_STEP, Watchdog
from vlserve.types import Prompt, SamplingParams

TIMEOUT = 10


def watching(*seqs, isolated=False):
    watchdog = Watchdog(TIMEOUT)
    for seq in seqs:
        watchdog.watch(Submit(seq, Prompt((1,)), SamplingParams(max_tokens=1), isolated=isolated))
    return watchdog


def decode(seq, position, **more):
    return Step(position, chunks=(Chunk(seq, position, 1, (0,), True),), **more)


def first_fault(watchdog, each_second, seconds=5 * TIMEOUT):
    for second in range(1, seconds):
        each_second(second)
        if fault := watchdog.advance(1):
            return fault.kind, second
    return None


def stepping(watchdog, make_step):
    def run(second):
        watchdog.planned(make_step(second))
        watchdog.stepped()

    return run


def test_silence_is_a_hang_even_when_idle():
    assert first_fault(watching(), lambda _: None) == ("hang", TIMEOUT + 1)


def test_heartbeats_satisfy_only_an_idle_engine():
    idle, busy = watching(), watching(1)
    assert first_fault(idle, lambda _: idle.heard()) is None
    assert first_fault(busy, lambda _: busy.heard()) == ("stall", TIMEOUT + 1)


def test_a_slow_step_that_ticks_is_no_fault_until_it_is_absurdly_long():
    watchdog = watching(1)
    watchdog.planned(decode(1, 0))
    fault = first_fault(watchdog, lambda _: watchdog.heard(), 1000)
    assert fault == ("hang", LONGEST_STEP * TIMEOUT + 1)


def test_running_the_same_chunk_again_and_again_is_a_stall():
    watchdog = watching(1)
    assert first_fault(watchdog, stepping(watchdog, lambda _: decode(1, 5)))[0] == "stall"


def test_waiting_behind_an_older_request_is_not_starvation_but_being_overtaken_is():
    fair, unfair = watching(1, 2), watching(1, 2)
    assert first_fault(fair, stepping(fair, lambda second: decode(1, second))) is None
    fault = first_fault(unfair, stepping(unfair, lambda second: decode(2, second)))
    assert fault == ("starvation", TIMEOUT + 1)


def test_waiting_for_the_encoder_is_not_starvation():
    watchdog = watching(1, 2, 3)

    def step(second):
        return decode(3, second, encodes=(Encode(1, "image", second, second + 1),))

    assert first_fault(watchdog, stepping(watchdog, step)) is None


def test_a_slow_step_that_is_redone_after_a_preemption_is_not_a_stall():
    watchdog = watching(1)
    watchdog.planned(decode(1, 0))
    watchdog.stepped()
    watchdog.planned(decode(1, 0))
    assert first_fault(watchdog, lambda _: watchdog.heard()) is None


def test_suspects_that_take_turns_do_not_starve_however_long_a_round_is():
    count = 2 * TIMEOUT

    def fault(served):
        watchdog = watching(*range(count), isolated=True)
        steps = stepping(watchdog, lambda second: decode(served[second % len(served)], second))
        return first_fault(watchdog, steps, 5 * count)

    assert fault(range(count)) is None
    assert fault(range(1, count))[0] == "starvation"
