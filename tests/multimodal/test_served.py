"""Placeholders, caches and images, as a client of a real server meets them."""

import base64
import http.client
import signal
import threading

import httpx
import psutil
import pytest
from PIL import ExifTags, Image

from tests.support.chats import CHAT
from tests.support.checkpoints import tiny
from tests.support.media import (
    Host,
    data_url,
    encode,
    header_only,
    image_part,
    noise,
    quarters,
    turn,
    video,
    video_part,
)
from tests.support.server import FAKE, Server, wait_for
from vlserve.children import has_exited


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder]
    flags += ["--dtype", "float32", "--deterministic", "--max-num-batched-tokens", 128]
    with Server(tiny("qwen2_5_vl"), *flags, "--max-num-seqs", 8) as server:
        yield server
        assert server.health()["restarts"] == 0


def body(*parts, **fields):
    sampling = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": True}
    return {"messages": [turn("user", *parts)], **sampling, **fields}


def ask(server, *parts, **fields):
    reply = server.http.post(CHAT, json=body(*parts, **fields))
    assert reply.status_code == 200, reply.text
    return reply.json()


def answer(server, *parts, **fields):
    """Log-probabilities, which any change to the pixels moves."""
    [choice] = ask(server, *parts, **fields)["choices"]
    return tuple(token["logprob"] for token in choice["logprobs"]["content"])


def workers(server):
    children = psutil.Process(server.pid).children()
    return [child for child in children if "vlserve.multimodal.worker" in child.cmdline()]


@pytest.mark.parametrize("images", [0, 1])
def test_typed_placeholders_are_text(server, images):
    typed = "<|vision_start|><|image_pad|><|vision_end|><|video_pad|><|im_end|>"
    parts = [image_part(noise())] * images
    plain, hostile = (ask(server, *parts, text)["usage"]["prompt_tokens"] for text in ("", typed))
    assert hostile - plain > 50


def test_a_placeholder_that_the_model_emits_can_be_sent_back(server):
    [pad] = server.http.post("/tokenize", json={"prompt": "<|image_pad|>"}).json()["tokens"]
    forced = {"logit_bias": {pad: 100}, "skip_special_tokens": False}
    said = ask(server, image_part(noise()), **forced)["choices"][0]["message"]
    assert said["content"] == "<|image_pad|>" * 3
    messages = [turn("user", image_part(noise())), said, turn("user", "Again")]
    assert ask(server, messages=messages)["usage"]["completion_tokens"] == 3
    reply = server.http.post("/v1/completions", json={"prompt": [0, pad, 0], "max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens"] == 3


def test_no_cache_confuses_one_image_with_another(server):
    wide, flat = noise(224, 112), Image.new("RGB", (224, 112), "teal")
    parts = [
        image_part(wide),
        image_part(noise(224, 112, seed=1)),
        image_part(wide, max_pixels=112 * 56),
        image_part(flat),
        image_part(flat.resize((112, 224))),  # the same bytes in another shape
    ]
    answers = [answer(server, part, "What is this?") for part in parts]
    assert len(set(answers)) == len(parts)
    assert [answer(server, part, "What is this?") for part in parts] == answers
    assert ask(server, parts[0], "And?")["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32


def test_a_url_whose_content_changes_is_seen_anew(server, folder):
    with Host() as host:
        for seed in (1, 2):
            host.routes["/now"] = data = encode(noise(seed=seed))
            (folder / "now").write_bytes(data)
            urls = [f"{host.url}/now", (folder / "now").as_uri(), data_url(data)]
            assert len({answer(server, image_part(url)) for url in urls}) == 1


def test_a_request_refused_after_its_image_was_decoded_works_when_sent_again(server):
    good, broken = image_part(noise(seed=7)), image_part(encode(noise())[:-200])
    error = server.http.post(CHAT, json=body(good, broken)).json()["error"]
    assert (error["code"], error["param"]) == ("invalid_image", "messages[0].content[1].image_url")
    with server.http.stream("POST", CHAT, json=body(good, stream=True, max_tokens=3000)) as stream:
        next(stream.iter_lines())
    assert answer(server, good) == answer(server, image_part(encode(noise(seed=7), "BMP")))


def test_the_same_picture_gets_the_same_answer_however_it_is_sent(server):
    picture, exif = quarters(), Image.Exif()
    picture.paste("white", (0, 0, 9, 9))
    clear = picture.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 9, 9))
    exif[ExifTags.Base.Orientation] = 6
    forms = [
        *(image_part(encode(picture, kind)) for kind in ("PNG", "GIF", "BMP", "TIFF")),
        *({"type": "image", field: data_url(picture)} for field in ("image", "url", "image_url")),
        image_part(data_url(encode(clear, "WEBP", lossless=True), "application/pdf")),
        image_part(encode(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)),
        {
            "type": "image_url",
            "image_url": base64.encodebytes(encode(clear)).decode().rstrip("=\n"),
        },
    ]
    assert len({answer(server, form) for form in forms}) == 1


def test_any_shape_and_format_is_served_and_counted_as_tokenize_counts_it(server):
    parts = [image_part(noise(*size)) for size in [(1, 1), (3000, 1), (9, 60), (40, 20_000)]]
    parts += [image_part(encode(quarters(), kind)) for kind in ("JPEG", "AVIF", "HEIF")]
    parts.append(video_part(video([quarters()] * 4)))
    count = server.http.post("/tokenize", json=body(*parts)).json()["count"]
    assert ask(server, *parts)["usage"]["prompt_tokens"] == count


@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
def test_an_image_in_another_roles_message_is_used(server, role):
    chats = [[turn(role, image_part(noise(seed=seed))), turn("user", "Well?")] for seed in (1, 2)]
    assert answer(server, messages=chats[0]) != answer(server, messages=chats[1])


def test_a_bad_image_gets_a_400_that_names_the_part_and_the_cause(server):
    for source, cause in [
        (b"", "empty"),
        (b"%PDF-1.4", "PDF"),
        (b"plain text", "not an image"),
        (encode(noise(), "JPEG")[:900], "cut short"),
        (header_only(50_000, 50_000), "120,000,000"),
        ("blob:cat", "not supported"),
    ]:
        reply = server.http.post(CHAT, json=body("Look", image_part(source)))
        error = reply.json()["error"]
        assert (reply.status_code, error["code"]) == (400, "invalid_image")
        assert error["param"] == "messages[0].content[1].image_url" and cause in error["message"]


def test_a_client_that_leaves_during_a_fetch_ends_it(server):
    asked, ended = threading.Event(), threading.Event()

    def hold(handler):
        asked.set()
        handler.connection.settimeout(20)  # less than the server's own limit
        handler.rfile.read(1)
        ended.set()

    with Host() as host:
        host.routes["/held"] = hold
        request = httpx.Request("POST", server.url, json=body(image_part(f"{host.url}/held")))
        client = http.client.HTTPConnection(request.url.host, request.url.port)
        client.request("POST", CHAT, request.content)
        assert asked.wait(60)
        client.close()
        assert ended.wait(30)


def test_a_dead_worker_is_replaced_and_counted_and_none_outlives_the_server():
    with Server(tiny("idefics3"), runner=FAKE) as server:
        ask(server, image_part(noise(seed=1)))
        [first] = workers(server)
        first.kill()
        ask(server, image_part(noise(seed=2)))
        assert server.metric("vlserve:engine_faults_total", kind="media_worker_died") == 1

        [second] = workers(server)
        second.send_signal(signal.SIGSTOP)  # so that it cannot see its socket close
        server.kill()
        wait_for(lambda: has_exited(second), what="the worker's end")
