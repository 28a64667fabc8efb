import pytest

from tests.support.fake_runner import FakeRunner
from vlserve.engine.core import Engine
from vlserve.engine.follower import follow
from vlserve.messages import Capacity, Submit
from vlserve.types import Prompt, SamplingParams


def as_engine(runner, submits):
    engine = Engine(runner, lambda _: None)
    for submit in submits:
        engine.handle(submit)
    engine.step()


@pytest.mark.parametrize("take", [as_engine, follow])
def test_the_choices_of_a_request_share_one_copy_of_its_prompt(take):
    capacity = Capacity(
        num_blocks=8, block_size=16, max_model_len=16, max_num_seqs=4, max_num_batched_tokens=16
    )
    runner, params = FakeRunner(capacity, [1]), SamplingParams(max_tokens=4)
    prompts = [Prompt((1, 2)), Prompt((1, 2)), Prompt((1, 3))]
    take(runner, [Submit(seq, prompt, params) for seq, prompt in enumerate(prompts)])
    first, second, other = (runner.sequences[seq][0] for seq in range(3))
    assert first is second and other.token_ids == (1, 3)
