from contextlib import ExitStack

import pytest

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.supervisor.admission import Admission
from vlserve.types import Prompt


def refused(limits, nbytes=0, background=False, waiting=0):
    try:
        with limits.hold(nbytes, background, waiting):
            return False
    except ApiError as error:
        assert (error.status, error.code) == (429, "overloaded")
        return True


@pytest.fixture
def limits():
    return Admission(Settings(max_num_seqs=2, max_queued_requests=1, max_queued_bytes=100))


def test_requests_are_bounded_and_places_are_given_back(limits):
    with ExitStack() as held:
        for _ in range(3):
            held.enter_context(limits.hold(0, False, 0))
        assert refused(limits)
    assert not refused(limits)


def test_a_full_cache_makes_the_queue_count_sooner(limits):
    assert refused(limits, waiting=1)


def test_background_work_leaves_room_for_live_requests(limits):
    with ExitStack() as held:
        for _ in range(5):
            held.enter_context(limits.hold(10, True, 0))
        assert refused(limits, 1, background=True)
        assert not refused(limits, 50)
        assert refused(limits, 51)


def test_a_request_larger_than_the_byte_limit_runs_alone(limits):
    assert not refused(limits, 1000)


def test_the_choices_of_a_batch_line_take_no_live_place(limits):
    prompt = Prompt((1,))
    with limits.hold(0, True, 0):
        for _ in range(8):
            limits.take(prompt, background=True)
        assert not refused(limits, waiting=8)
        assert refused(limits, waiting=9)


def test_a_prompt_counts_once_until_its_last_choice_ends(limits):
    prompt = Prompt((1, 2))
    with limits.hold(0, False, 0), limits.hold(0, False, 0):
        for _ in range(2):
            limits.take(prompt, background=False)
        for expected in (prompt.nbytes, 0):
            limits.release(prompt, background=False)
            assert limits.bytes == expected
