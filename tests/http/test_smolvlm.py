"""Real weights, a real photograph and real clients."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import skimage.data
from PIL import Image

from tests.support import other_clients
from tests.support.chats import jpeg_part, user
from tests.support.other_clients import Animal
from tests.support.server import ROOT, SMOLVLM, Server


@pytest.fixture(scope="module")
def smolvlm():
    with Server(
        SMOLVLM, "--deterministic", "--mm-processor-kwargs", '{"detail": "low"}'
    ) as running:
        yield running


@pytest.fixture(scope="module")
def question():
    cat = jpeg_part(Image.fromarray(skimage.data.chelsea()), detail="low")
    return user(cat, "What animal is this?")


def test_a_streamed_answer_about_a_photograph_is_right(smolvlm, question):
    stream = smolvlm.strict_client.chat.completions.create(
        model=SMOLVLM, messages=question, temperature=0, max_tokens=40, stream=True
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert "cat" in "".join(choice.delta.content for choice in choices).lower()
    assert choices[-1].finish_reason == "stop"


def test_the_readmes_example_prints_the_answer_that_it_shows(smolvlm, monkeypatch, capsys):
    program, _, answer, *_ = (ROOT / "README.md").read_text().split("```python")[1].split("```")
    monkeypatch.chdir(ROOT)
    exec(program.replace("http://127.0.0.1:8000", smolvlm.url), {})
    assert capsys.readouterr().out.strip() == answer.removeprefix("text").strip()


def test_sampled_answers_parse(smolvlm, question):
    def parse(seed):
        reply = smolvlm.strict_client.chat.completions.parse(
            model=SMOLVLM, messages=question, response_format=Animal, seed=seed, max_tokens=200
        )
        return reply.choices[0].message.parsed

    first = parse(0)  # alone, since the client builds its models on first use, without a lock
    with ThreadPoolExecutor(3) as pool:
        assert [type(parsed) for parsed in (first, *pool.map(parse, (1, 2, 3)))] == [Animal] * 4


@pytest.mark.parametrize("package", other_clients.CLIENTS)
def test_other_clients_work_with_an_image_a_stream_and_a_schema(smolvlm, question, package):
    program = [sys.executable, "-P", other_clients.__file__]
    result = subprocess.run(
        [*program, package, f"{smolvlm.url}/v1"],
        input=json.dumps(question),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    answers = json.loads(result.stdout.splitlines()[-1])
    assert "cat" in answers["whole"].lower()
    assert "".join(answers["pieces"]) == answers["whole"]
    assert Animal(**answers["object"]).kind == "cat"
    Animal(**answers["call"])
