"""The whole server on Triton's kernels, which are interpreted here."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import tiny
from tests.support.media import data_url, noise
from tests.support.server import Server

pytest.importorskip("triton")

PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5}
REQUESTS = [
    ([(84, 56)], {"temperature": 0}),
    ([(56, 56), (56, 84)], {"temperature": 1, "top_p": 0.8, "seed": 1, **PENALTIES}),
    ([], {"temperature": 1, "seed": 2, "structured_outputs": {"regex": "[0-9]{9}"}}),
]


def ask(server, sizes, fields):
    images = [{"type": "image_url", "image_url": {"url": data_url(noise(*s))}} for s in sizes]
    messages = [{"role": "user", "content": [*images, {"type": "text", "text": "What"}]}]
    body = {"messages": messages, "max_tokens": 3, "logprobs": True, **fields}
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["logprobs"]["content"]


def answers(backend):
    flags = ("--device", "cpu", "--attention-backend", backend, "--threads", 1)
    with (
        Server(tiny("qwen2_5_vl"), *flags, env={"TRITON_INTERPRET": "1"}) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert f"backend {backend}" in server.log()
        asked = [pool.submit(ask, server, *request) for request in REQUESTS]
        return [token for answer in asked for token in answer.result()]


def test_images_penalties_and_grammars_are_served_as_by_the_reference():
    interpreted, reference = answers("triton"), answers("torch")
    assert len(interpreted) == 3 * len(REQUESTS)
    assert [token["bytes"] for token in interpreted] == [token["bytes"] for token in reference]
    assert [token["logprob"] for token in interpreted] == pytest.approx(
        [token["logprob"] for token in reference], abs=1e-3
    )
