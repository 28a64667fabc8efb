"""The Python API, as a script uses it."""

import io
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.support.chats import COMPLETIONS, say, user
from tests.support.checkpoints import tiny
from tests.support.server import FAULTY_FAKE, environment, wait_for
from vlserve import LLM, RequestError, SamplingParams
from vlserve.llm import bodies
from vlserve.protocols.openai import read
from vlserve.serving.sampling import Overrides
from vlserve.supervisor import backlog

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
SHORT = SamplingParams(temperature=0, max_tokens=8)
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 84, 3), np.uint8))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llm")


@pytest.fixture(scope="module")
def llm(folder):
    """Its model's tokens are a hash of the prompt and of every pixel."""
    flags = {"data_dir": folder, "max_num_seqs": 4, "max_queued_bytes": 40_000}
    flags |= {"trust_remote_code": True, "tensor_parallel_size": 1, "enable_lora": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backlog, "SHARE", 1)  # room for whole answers, if the engine runs ahead
        for name, value in environment(FAULTY_FAKE).items():
            patch.setenv(name, value)
        with LLM(tiny("qwen2_vl"), limit_mm_per_prompt={"image": 2}, **flags) as running:
            yield running


def texts(results):
    return [result.outputs[0].text for result in results]


def test_one_conversation_or_more_than_memory_holds_are_answered_in_order(llm):
    (result,) = llm.chat(say("Hello."))
    (output,) = result.outputs
    assert (output.text, output.finish_reason, output.logprobs) == ("Hello.", "stop", None)
    assert result.prompt_token_ids and output.token_ids
    words = [f"word {number}" for number in range(20)]
    picture = {"type": "image_pil", "image_pil": PICTURE}
    assert texts(llm.chat([user(picture, f"[[say:{word}]]") for word in words])) == words
    assert llm.chat([]) == []


def test_a_call_stays_in_the_text(llm):
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    (bare,), (offered,) = (
        llm.chat(say(call), tools=t) for t in (None, [{"function": {"name": "f"}}])
    )
    assert (offered.outputs[0].text, offered.outputs[0].finish_reason) == (call, "stop")
    assert len(offered.prompt_token_ids) > len(bare.prompt_token_ids)


def test_each_token_of_a_prompt_but_the_first_is_scored_once(llm):
    ids = np.arange(10, 110)
    params = SamplingParams(max_tokens=1, n=2, prompt_logprobs=1)
    (result,) = llm.generate({"prompt_token_ids": ids}, params)
    first, *rest = result.prompt_logprobs
    assert (first, result.prompt_token_ids) == (None, list(ids))
    ranks = [{token: score.rank for token, score in place.items()} for place in rest]
    assert ranks == [{token: 2, 0: 1} for token in ids[1:]]


async def test_each_input_may_have_its_own_parameters_inside_a_running_loop(llm):
    each = [SamplingParams(max_tokens=3, n=2, logprobs=1), SamplingParams(stop="c")]
    first, second = llm.generate(["a", {"prompt": "[[say:abcd]]"}], each)
    assert (first.prompt, [len(output.token_ids) for output in first.outputs]) == ("a", [3, 3])
    output = first.outputs[0]
    scores = [
        at[token].logprob for at, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    assert output.cumulative_logprob == pytest.approx(sum(scores))
    assert (second.outputs[0].text, second.outputs[0].stop_reason) == ("ab", "c")
    assert texts(llm.generate({"prompt_token_ids": first.prompt_token_ids}, SHORT)) == texts(
        llm.generate("a", SHORT)
    )


def test_a_picture_gives_one_answer_however_it_is_passed(llm, tmp_path):
    PICTURE.save(tmp_path / "a.png")
    exif, turned = Image.Exif(), io.BytesIO()
    exif[274] = 6
    PICTURE.rotate(90, expand=True).save(turned, "PNG", exif=exif)
    forms = [PICTURE, PICTURE.convert("CMYK"), Image.open(turned), np.asarray(PICTURE)]
    forms += [tmp_path / "a.png", (tmp_path / "a.png").read_bytes(), PICTURE.rotate(180)]
    parts = [{"type": "image_pil", "image_pil": form} for form in forms]
    *same, other = texts(llm.chat([user(part, "What?") for part in parts], SHORT))
    assert len(set(same)) == 1 and other not in same

    prompt = f"<|im_start|>user\n{PLACEHOLDER}What?<|im_end|>\n<|im_start|>assistant\n"
    given = {"prompt": prompt, "multi_modal_data": {"image": PICTURE}}
    assert texts(llm.generate(given, SHORT)) == same[:1]


def test_a_pillow_part_keeps_its_options(llm):
    part = {"type": "image_pil", "image_pil": PICTURE}
    whole, small = llm.chat([user(part), user(part | {"min_pixels": 1, "max_pixels": 784})], SHORT)
    assert len(small.prompt_token_ids) < len(whole.prompt_token_ids)


def test_a_parameter_that_is_not_set_leaves_the_operators_default():
    body = json.loads(bodies.completion("a", SamplingParams(), {}))
    overrides = Overrides({"presence_penalty": 1.5, "frequency_penalty": 0.5, "temperature": 0.25})
    got = overrides.apply(read(COMPLETIONS, body)).sampling
    assert (got.presence_penalty, got.frequency_penalty, got.temperature) == (1.5, 0.5, 0.25)


def test_a_video_is_taken_as_frames_or_as_one_array(llm):
    frames = [PICTURE, PICTURE.rotate(180)] * 2
    array = np.stack(frames)
    as_torch = array.transpose(0, 3, 1, 2).astype(np.float32), {"fps": 2.0}
    prompt = PLACEHOLDER.replace("image", "video")
    prompt = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    forms = frames, array, list(array), [array], [as_torch]
    inputs = [{"prompt": prompt, "multi_modal_data": {"video": form}} for form in forms]
    results = llm.generate(inputs, SHORT) + llm.chat(user({"type": "video", "video": array}), SHORT)
    assert len(set(texts(results))) == 1


def test_bad_inputs_and_an_engine_fault_lose_no_other_result(llm, folder):
    inputs = [
        {"prompt": PLACEHOLDER, "multi_modal_data": {"image": b"not a picture"}},
        {"prompt": PLACEHOLDER * 2, "multi_modal_data": {"image": PICTURE}},
        {"prompt": PLACEHOLDER * 3, "multi_modal_data": {"image": [PICTURE] * 3}},
        {"prompt": PLACEHOLDER, "multi_modal_data": {"image": folder / "missing.png"}},
        {"prompt": object()},
        {"promt": "a"},
        {"prompt": ["a", "b"]},
        {"prompt_token_ids": [1], "multi_modal_data": {"image": PICTURE}},
        {"prompt": PLACEHOLDER, "multi_modal_data": {"image": np.asarray(PICTURE) / 255}},
        {"prompt": PLACEHOLDER, "multi_modal_data": {"image": np.asarray(PICTURE) * 257.0}},
        {"prompt": PLACEHOLDER, "multi_modal_data": {"audio": b"sound"}},
        {"prompt": PLACEHOLDER, "multi_modal_data": {"video": ([PICTURE], {})}},
        "[[fault:raise]]",
        "[[say:Kept.]]",
    ]
    *bad, fatal, good = llm.generate(inputs, SHORT)
    assert [result.error.status for result in bad] == [400] * len(bad)
    assert "multi_modal_data.image[0]" in bad[0].error.message
    assert (fatal.error.code, texts([good])) == ("engine_fault", ["Kept."])
    assert any(bundle.name in str(fatal.error) for bundle in (folder / "crashes").iterdir())
    with pytest.raises(RequestError, match="it has 2, and multi_modal_data has 1"):
        texts(bad[1:])


def test_an_interrupted_call_frees_the_engine(llm):
    def interrupt():
        wait_for(lambda: llm._service.backend.load.running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    endless = ["[[slow:0.05]]"] * 9
    wait_for(lambda: not llm._service.backend.load.running)
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        llm.generate(endless)
    wait_for(lambda: not llm._service.backend.admission.live, 10)
    assert texts(llm.generate("[[say:Free.]]")) == ["Free."]


def test_closing_ends_another_threads_call(tmp_path, monkeypatch):
    for name, value in environment(FAULTY_FAKE).items():
        monkeypatch.setenv(name, value)
    with ThreadPoolExecutor(1) as pool, LLM(tiny("llama"), data_dir=tmp_path) as llm:
        call = pool.submit(llm.generate, ["[[slow:0.05]]"] * 20_000, SHORT, use_tqdm=False)
        wait_for(lambda: llm._service.backend.load.running)
    with pytest.raises(RuntimeError, match="closed during the call"):
        call.result()


def test_wrong_keywords_are_named_together():
    with pytest.raises(ValueError, match=r"--enable-lora.*--max-num-seqs cannot be '0'"):
        LLM("any", max_num_seqs=0, enable_lora=True)


def test_a_script_needs_no_guard_and_leaves_no_engine_behind(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import psutil\n"
        "from vlserve import LLM\n"
        f"llm = LLM(model={str(tiny('llama'))!r}, data_dir='.', record='capture')\n"
        "print(llm.generate('[[say:Done.]]')[0].outputs[0].text)\n"
        "print(*(child.pid for child in psutil.Process().children(recursive=True)))\n"
    )
    options = {"env": environment(FAULTY_FAKE), "cwd": tmp_path, "capture_output": True}
    ran = subprocess.run([sys.executable, script], text=True, **options)
    answer, *children = ran.stdout.split()
    assert (ran.returncode, answer, "Traceback" in ran.stderr) == (0, "Done.", False)
    assert children and "1/1" in ran.stderr
    wait_for(lambda: not any(psutil.pid_exists(int(pid)) for pid in children))
    assert any(b'"Done."' in path.read_bytes() for path in (tmp_path / "capture").rglob("*.jsonl"))
