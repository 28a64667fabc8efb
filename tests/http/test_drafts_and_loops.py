"""`prediction` and the loop guards, as clients send them, on a small real model."""

import pytest

from tests.support.chats import CHAT, user
from tests.support.engines import edited
from tests.support.server import Server

# One token each, in a tokenizer whose first ids are the printable ASCII characters.
LETTERS = [ord(letter) - ord("!") for letter in "bdfjkqvxz"]
SAMPLED = {"temperature": 2, "seed": 1, "allowed_token_ids": LETTERS, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    def add_tokens_that_have_no_row(tokenizer):
        first = tokenizer["added_tokens"][-1]
        more = [first | {"id": first["id"] + n, "content": f"<|spare{n}|>"} for n in range(1, 300)]
        tokenizer["added_tokens"] += more

    folder = tmp_path_factory.mktemp("model")
    edited("qwen2", folder, tokenizer=add_tokens_that_have_no_row)
    with Server(folder, "--threads", 1) as server:
        yield server


def ask(server, prediction=None, **fields):
    expected = prediction and {"type": "content", "content": prediction}
    body = {"messages": user("Go."), "max_tokens": 60, "prediction": expected, **SAMPLED, **fields}
    reply = server.http.post(CHAT, json=body).raise_for_status().json()
    return reply["choices"][0], reply["usage"]


def test_a_prediction_is_counted_and_changes_nothing(real):
    plain, _ = ask(real, logprobs=True)
    text = plain["message"]["content"]
    choice, usage = ask(real, text[:30] + "A" + text[31:], logprobs=True)
    details = usage["completion_tokens_details"]
    assert choice == plain
    assert details["accepted_prediction_tokens"] > 40 and details["rejected_prediction_tokens"]
    drafts, accepted, drafted = (
        real.metric(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "accepted_tokens", "draft_tokens")
    )
    assert 0 < drafts < accepted < drafted


def test_a_stop_string_within_a_draft_ends_the_answer_there(real):
    text = ask(real)[0]["message"]["content"]
    for start in (40, 41):
        (plain, counted), (choice, usage) = (
            ask(real, prediction, stop=text[start : start + 6]) for prediction in (None, text)
        )
        assert choice == plain and choice["message"]["content"] == text[:start]
        assert usage["completion_tokens"] == counted["completion_tokens"]


def test_a_predicted_token_that_the_model_lacks_is_passed_over(real):
    plain, _ = ask(real)
    text = plain["message"]["content"]
    assert ask(real, f"{text[:30]}<|spare299|>{text[30:]}")[0] == plain
    assert real.health()["restarts"] == 0


def test_a_loop_ends_the_answer(real):
    rule = {"max_pattern_size": 3, "min_count": 5}
    choice, _ = ask(real, "b" * 60, allowed_token_ids=LETTERS[:1], repetition_detection=rule)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("b" * 5, "repetition")


@pytest.mark.parametrize(
    "xargs", [{"no_repeat_ngram_size": 3, "debug": False}, {"ngram_size": 3, "window_size": 90}]
)
def test_no_run_comes_twice_under_a_guard(real, xargs):
    def runs(**fields):
        text = ask(real, temperature=0, frequency_penalty=0, **fields)[0]["message"]["content"]
        return {text[start : start + 3] for start in range(58)}

    assert len(runs()) < len(runs(vllm_xargs=xargs)) == 58
