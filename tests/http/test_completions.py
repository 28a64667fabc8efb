import openai
import pytest

from tests.support.chats import COMPLETIONS, events


def complete(server, prompt, **fields):
    return server.client.completions.create(model="any", prompt=prompt, **fields)


def test_a_text_and_its_token_ids_get_the_same_answer(server):
    ids = server.http.post("/tokenize", json={"prompt": "Once upon"}).json()["tokens"]
    by_text, by_ids = (complete(server, p, max_tokens=8, temperature=0) for p in ("Once upon", ids))
    openai.types.Completion.model_validate(by_text.model_dump())
    assert by_text.choices == by_ids.choices
    assert by_text.usage.prompt_tokens == len(ids)


def test_token_zero_is_an_ordinary_token(server):
    assert complete(server, [0, 0, 0], max_tokens=2).usage.total_tokens == 5


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_tells_its_prompts_token_ids_once(server, stream):
    body = {"prompt": [[5, 6], [7]], "n": 2, "max_tokens": 3, "return_token_ids": True}
    response = server.http.post(COMPLETIONS, json=body | {"stream": stream})
    replies = events(response.text) if stream else [response.json()]
    choices = [choice for reply in replies for choice in reply["choices"]]
    told = [(c["index"], c["prompt_token_ids"]) for c in choices if "prompt_token_ids" in c]
    assert sorted(told) == [(0, [5, 6]), (1, [5, 6]), (2, [7]), (3, [7])]


def test_each_prompt_of_a_list_gets_n_choices_in_turn(server):
    fields = {"max_tokens": 8, "n": 2, "seed": 3, "temperature": 1}
    together = complete(server, ["A", [5, 6, 7]], **fields)
    alone = [c.text for p in ("A", [5, 6, 7]) for c in complete(server, p, **fields).choices]
    assert [(c.index, c.text) for c in together.choices] == list(enumerate(alone))
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (4, 32)


def test_echo_leads_with_the_prompt_streamed_or_not(server):
    prompt = "X[[say: Y]]"
    ids = server.http.post("/tokenize", json={"prompt": prompt}).json()["tokens"]
    assert complete(server, ids, echo=True).choices[0].text == prompt + " Y"
    body = {"prompt": prompt, "echo": True, "stream": True, "stop": "X"}
    choices = [e["choices"][0] for e in events(server.http.post(COMPLETIONS, json=body).text)]
    assert "".join(choice["text"] for choice in choices) == prompt + " Y"
    assert choices[-1]["finish_reason"] == "stop"


def test_logprobs_have_the_shape_of_this_endpoint(server):
    scores = complete(server, "[[say:AéB]]", logprobs=2, max_tokens=4).choices[0].logprobs
    assert scores.tokens == ["A", "\\xc3", "\\xa9", "B"]
    assert scores.text_offset == [0, 1, 1, 2]
    for token, logprob, top in zip(
        scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True
    ):
        assert (len(top), top[token]) == (2, logprob)
    none = complete(server, "[[say:A]]", logprobs=0, max_tokens=1).choices[0].logprobs
    assert list(none.top_logprobs[0]) == ["A"]
    assert complete(server, "A", logprobs=False, max_tokens=1).choices[0].logprobs is None
