"""SGLang's crash dumps, made here in the shape that its `write_crash_dump` gives them."""

import os
import pickle
import sys
import types
from dataclasses import dataclass, field

import pytest

from replay.sources import open_source
from tests.support.load import noise_url
from vlserve.errors import UsageError
from vlserve.journal import bodies

PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
FINISHED = {"finish_reason": {"type": "stop"}, "completion_tokens": 2}


@dataclass
class ImageData:
    url: str
    detail: str = "auto"


@dataclass
class GenerateReqInput:
    rid: str
    text: str | None = None
    input_ids: tuple | None = None
    image_data: list | None = None
    sampling_params: dict = field(default_factory=lambda: {"max_new_tokens": 9})
    stream: bool = False


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def turn(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def dump(tmp_path, monkeypatch):
    def write(records, protocol=4, **more):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "sglang_io", module := types.ModuleType("sglang_io"))
            for kind in (ImageData, GenerateReqInput):
                patch.setattr(kind, "__module__", "sglang_io")
                setattr(module, kind.__name__, kind)
            data = pickle.dumps({"server_args": {}, "requests": records, **more}, protocol)
        (path := tmp_path / "crash_dump_2026-01-01_00-00-00.pkl").write_bytes(data)
        return path

    return write


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_finished_requests_have_answers_and_the_others_are_suspects(dump, protocol):
    image = noise_url(1)
    answer = {"text": "Hello.", "output_ids": [5, 6], "meta_info": FINISHED}
    seeing = GenerateReqInput("b", turn(f"{PLACE}What?"), image_data=[ImageData(image)])
    records = [
        (GenerateReqInput("a", turn("Hi")), answer, 1.7e9, 1.7e9 + 2),
        (GenerateReqInput("HEALTH_CHECK_1", input_ids=(0,)), {}, 1.7e9, 1.7e9 + 1),
        (seeing, {"text": "A"}, 1.7e9 + 1, 1.7e9 + 5),
        ({"rid": "c", "input_ids": (7, 8)}, {}, 1.7e9 + 3, 1.7e9 + 5),
    ]
    with open_source(dump(records, protocol)) as source:
        a, b, c = source.requests.values()
        assert source.suspects == {b.key, c.key}
        assert [r.time - a.time for r in (b, c)] == [1, 3]
        outcome = source.outcomes[a.key]
        assert (outcome.choices[0].text, outcome.duration) == ("Hello.", 2)
        assert (a.body["messages"], a.body["max_tokens"]) == (
            [{"role": "user", "content": "Hi"}],
            9,
        )
        assert bodies.join(b, source.file)["messages"][0]["content"][0]["image_url"]["url"] == image
        assert c.body["prompt"] == [7, 8]
    assert "sglang_io" not in sys.modules


def test_nothing_that_it_names_is_called(dump, tmp_path):
    trap = Trap(tmp_path / "sprung")
    request = GenerateReqInput("a", turn(PLACE), image_data=[trap])
    with open_source(dump([(request, {}, 1.7e9, 1.7e9)], launch_command=trap)) as source:
        assert [r.incomplete for r in source.requests.values()] == ["the log left out its images"]
    assert not trap.path.exists()


def test_a_pickle_that_is_no_good_dump_is_refused_by_name(dump):
    nested = [1]
    for _ in range(40):
        nested = [nested, nested]
    whole = dump([(GenerateReqInput("a", turn("Hi")), {}, 1.7e9, 1.7e9)]).read_bytes()
    vast = dump([(GenerateReqInput("a", input_ids=nested), {}, 1.7e9, 1.7e9)])
    cases = {
        vast.read_bytes(): "too often",
        whole[:-20]: "cut short",
        pickle.dumps({"weights": [1]}): "no dump of SGLang",
        b"\x80\x04Nr\xff\xff\xff\x7f.": "out of range",
    }
    for data, words in cases.items():
        vast.write_bytes(data)
        with pytest.raises(UsageError, match=words), open_source(vast):
            pass
