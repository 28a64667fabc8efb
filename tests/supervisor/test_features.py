"""A fault that follows a feature costs that feature only."""

import asyncio

import pytest
from msgspec import structs

from tests.batches.test_server import results, submit, wait
from tests.support import engines
from tests.support.batches import CHAT, line
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.media import image_part
from tests.support.planted import picture
from tests.support.server import FAULTY_FAKE, Server, wait_for
from vlserve.supervisor import canary, features, outages
from vlserve.types import SamplingParams

SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    broken = tmp_path_factory.mktemp("features") / "broken"
    env = {"VLSERVE_TEST_BROKEN": str(broken)}
    with Server(tiny("qwen2_vl"), runner=FAULTY_FAKE, env=env) as server:
        server.broken = broken
        yield server


def ask(server, content="hello", **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, **fields}
    return server.http.post(CHAT, json=body)


def test_broken_features_are_refused_and_come_back_while_the_rest_is_served(server):
    asked = {
        "images": {"content": [image_part(picture(1))]},
        "structured_outputs": {"response_format": SCHEMA},
        "frequency_penalty+logit_bias": {"frequency_penalty": 1, "logit_bias": {"5": 1}},
    }
    calm = Stream(server, "[[slow:0.02]]", max_tokens=60).wait().tokens
    server.broken.write_text("images grammar frequency_penalty+logit_bias")
    stream = Stream(server, "[[slow:0.02]]", max_tokens=60)
    wait_for(lambda: stream.tokens)
    for name, fields in asked.items():
        refused = ask(server, temperature=1, **fields)
        error = refused.json()["error"]
        assert (refused.status_code, error["code"]) == (503, "feature_unavailable")
        assert error["param"] == name and int(refused.headers["retry-after"]) > 1
        assert any(b.name in error["message"] for b in (server.data_dir / "crashes").iterdir())
        assert ask(server, **fields).json()["error"]["code"] == "feature_unavailable"
        assert server.metric("vlserve:feature_refused", feature=name) == 1
    assert stream.wait().tokens == calm
    assert ask(server, frequency_penalty=1, logprobs=True).status_code == 200
    assert server.health()["refused"] == sorted(asked)
    assert server.metric("vlserve:convictions_total") == 0
    assert len(list((server.data_dir / "crashes").iterdir())) == len(asked)

    draft = server.broken.with_name("draft")  # a retest that found it empty would break every step
    draft.write_text("logprobs")
    draft.replace(server.broken)
    lines = [line(f"n{i}", max_tokens=2, logprobs=i > 0) for i in range(30)]
    batch = wait(server.client, submit(server.client, lines), lambda batch: batch.errors)
    assert batch.status == "in_progress" and "logprobs" in batch.errors.data[0].message

    server.broken.unlink()
    batch = wait(server.client, batch)
    assert batch.errors is None and len(results(server.client, batch.output_file_id)) == 30
    wait_for(lambda: "refused" not in server.health(), 120)
    assert server.metric("vlserve:feature_refused") == 0
    assert {ask(server, **fields).status_code for fields in asked.values()} == {200}


def test_poison_requests_cannot_have_a_working_feature_refused(server):
    for number in range(3):
        reply = ask(server, f"[[fault:raise]] {number}", logprobs=True)
        assert reply.json()["error"]["code"] == "engine_fault"
    assert ask(server, logprobs=True).status_code == 200


def test_a_batch_whose_lines_keep_breaking_the_engine_fails_with_that_cause(server):
    before = server.health()["restarts"]
    lines = [line(f"n{i}", f"[[fault:raise]] line {i}", max_tokens=2) for i in range(200)]
    batch = wait(server.client, submit(server.client, lines))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "engine_fault")
    assert ask(server).status_code == 200
    assert server.health()["restarts"] - before < 30


def test_every_optional_field_is_a_feature():
    fields = {field.name for field in structs.fields(SamplingParams)}
    assert fields - features.EXAMPLES.keys() == {"max_tokens", "seed", "stop_token_ids"}


def test_a_real_model_serves_the_canary_of_every_feature():
    checkpoint = engines.tiny_checkpoint("qwen2_vl")
    driver = engines.Driver(engines.load(checkpoint))
    every = frozenset({features.IMAGES, features.VIDEO, *features.EXAMPLES})
    for used in [frozenset({one}) for one in every] + [every - {"allowed_token_ids"}]:
        request = canary.canary_prompt(used, checkpoint.vision, 64), canary.canary_params(used)
        assert features.features_of(*request) == used
        (samples,) = driver.run(request)
        assert [sample.error for sample in samples] == [None] * request[1].max_tokens, used


@pytest.mark.parametrize("broken", ["", "b", "ac", "abcd"])
def test_the_fewest_features_that_break_the_engine_are_found_in_two_restarts(broken):
    restarts = []

    async def breaks(tried):
        restarts.extend([tried] * (bool(broken) and tried >= set(broken)))
        return tried in restarts

    found = asyncio.run(features.find_broken(frozenset("abcd"), breaks))
    assert found == (frozenset(broken) or None) and len(restarts) <= 2


def test_pauses_double_and_outlast_what_a_failed_test_costs():
    outage, pauses = outages.Outage(frozenset({"logprobs"}), "exception", None), []
    for downtime in (0.1, 0.1, 3, 0.1, 0.1, 0.1, 0.1, 60):
        outage.back_off(0, downtime)
        pauses.append(outage.next_test)
    assert pauses == [10, 20, 60, 120, 240, 480, 600, 1200]
