"""A prompt's log-probabilities are those with which its tokens were drawn."""

import pytest
from msgspec import msgpack, structs

from tests.support.engines import Driver, PromptMaker, load, tiny_checkpoint
from tests.support.gpu import gpu_runner
from vlserve.messages import Sample
from vlserve.types import Prompt, SamplingParams

FAMILY = "qwen2_vl"
SCORE = SamplingParams(max_tokens=2, prompt_logprobs=3)


@pytest.fixture(scope="module")
def runner():
    return load(tiny_checkpoint(FAMILY), max_num_batched_tokens=48, max_num_seqs=4)


@pytest.fixture(scope="module")
def written(runner):
    """A prompt that ends with 64 drawn tokens, and their samples."""
    start = PromptMaker(FAMILY, 0).text(5).image(3, 4).text(16).prompt()
    params = SamplingParams(max_tokens=64, temperature=0.3, logprobs=20)
    (samples,) = Driver(runner).run((start, params))
    tokens = tuple(sample.token for sample in samples)
    return structs.replace(start, token_ids=start.token_ids + tokens), samples


def assert_scored(samples, written):
    prompt, drawn = written
    first, second = msgpack.decode(msgpack.encode(samples), type=list[Sample])
    scores = list(first.prompt_scores)
    assert second.prompt_scores is None
    assert [score.token for score in scores] == list(prompt.token_ids[1:])
    for score, sample in zip(scores[-64:], drawn, strict=True):
        ranked = [token for token, _ in sample.top]
        assert score.logprob == pytest.approx(sample.logprob, abs=1e-3)
        assert [token for token, _ in score.top] == ranked[:3]
        assert min(score.rank, 21) == [*ranked, score.token].index(score.token) + 1


def test_scores_are_whole_though_the_prompt_is_cached_and_comes_in_chunks(runner, written):
    driver = Driver(runner)
    driver.run((written[0], SamplingParams(max_tokens=1)))
    for samples in driver.run((written[0], SCORE), (written[0], SCORE)):
        assert_scored(samples, written)


def test_a_gpu_scores_alike_when_the_last_token_runs_in_a_graph(written):
    gpu = gpu_runner(tiny_checkpoint(FAMILY), max_num_batched_tokens=97)
    driver = Driver(gpu)
    assert_scored(driver.run((written[0], SCORE))[0], written)
    assert [step.chunks[0].count for step in driver.steps] == [96, 1, 1]


def test_no_more_logits_exist_at_once_than_the_sampler_is_sized_for(runner, written, monkeypatch):
    logits, rows = runner.model.logits, []
    monkeypatch.setattr(runner.model, "logits", lambda x: (rows.append(len(x)), logits(x))[1])
    Driver(runner).run((written[0], SCORE))
    assert max(rows) == runner.capacity.draft_rows < runner.capacity.max_num_batched_tokens


def test_a_prompt_of_one_token_has_no_scores_and_a_resumed_answer_none_again(runner):
    alone, resumed = Driver(runner).run((Prompt((1,)), SCORE), (Prompt((1, 2)), SCORE, (3,)))
    assert list(alone[0].prompt_scores) == []
    assert resumed[0].prompt_scores is None
