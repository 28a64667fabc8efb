from types import SimpleNamespace

import pytest

from vlserve.messages import Chunk, Encode, Fault, Step
from vlserve.supervisor.dispatcher import Dispatcher
from vlserve.supervisor.generation import Generation, Origin
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams

PROMPT = Prompt((1, 2), (ImageSpan(0, 1, Grid(1, 1, 1), "a"),), {"a": Pixels(1, 1, 1, bytes(3))})


class Front:
    def __init__(self):
        observer = SimpleNamespace(submitted=lambda *_: None, released=lambda _: None)
        self.dispatcher = Dispatcher(10, observer)
        self.start()

    def start(self):
        self.sent = []
        self.dispatcher.attach(self.sent.append)
        self.dispatcher.resume()

    def add(self, seq, background=False, max_tokens=4):
        params = SamplingParams(max_tokens=max_tokens, seed=seq)
        generation = Generation(
            seq, Origin(str(seq), ""), PROMPT, params, background, self.cancelled
        )
        self.dispatcher.add(generation)
        return generation

    def cancelled(self, generation):
        self.dispatcher.end(generation, None)

    def hang(self, outside=False):
        verdict = self.dispatcher.fail(Fault(kind="hang", detail=""), "hang", 0, outside=outside)
        self.start()
        return verdict


def step_of(seq):
    return Step(1, chunks=(Chunk(seq, 0, 2, (0,), True),))


@pytest.mark.parametrize("outside", [False, True])
def test_a_client_that_gives_up_on_its_own_hang_and_retries_is_still_accused(outside):
    front = Front()
    for seq in (1, 2):
        generation = front.add(seq)
        assert front.sent[-1].isolated == (seq == 2 and not outside)
        front.dispatcher.planned(step_of(seq), 0)
        generation.cancel()
        verdict = front.hang(outside)
        assert verdict.suspects == [generation]
        assert verdict.accused is (generation if seq == 2 and not outside else None)


def test_a_request_that_left_while_its_image_was_encoded_is_a_suspect_too():
    front = Front()
    _, leaver = front.add(1), front.add(2, max_tokens=5)
    front.dispatcher.planned(Step(1, (), (Encode(2, "a", 0, 1),), step_of(1).chunks), 0)
    leaver.cancel()
    assert front.hang().fault.seqs == (1, 2)


def test_after_a_fault_outside_a_step_live_requests_come_back_before_batch_lines():
    front = Front()
    front.add(1), front.add(2), front.add(3, background=True)
    front.hang()
    assert [submit.seq for submit in front.sent] == [2]


def test_a_fault_while_a_request_is_taken_in_is_not_charged_to_the_step_in_flight():
    front = Front()
    front.add(1)
    front.dispatcher.planned(step_of(1), 0)
    newcomer = front.add(2, max_tokens=5)
    front.dispatcher.taking(2)
    verdict = front.hang()
    assert (verdict.fault.phase, verdict.suspects, verdict.accused) == ("intake", [newcomer], None)
    assert [submit.isolated for submit in front.sent] == [False, True]
    front.dispatcher.taking(2)
    assert front.hang().accused is newcomer


def test_a_request_that_left_is_a_suspect_until_the_engine_has_dropped_it():
    front = Front()
    front.add(1).cancel()
    front.add(2, max_tokens=5).cancel()
    front.dispatcher.aborted(1)
    front.add(3, max_tokens=6)
    assert front.hang().fault.seqs == (2, 3)
