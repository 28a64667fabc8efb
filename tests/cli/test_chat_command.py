import io
import socket
import sys

import pytest
from PIL import Image

from tests.support.checkpoints import tiny
from tests.support.server import FAULTY_FAKE, Server
from vlserve.cli import main


@pytest.fixture(scope="module")
def server():
    flags = ["--api-key", "k", "--served-model-name", "eye"]
    with Server(tiny("qwen2_vl"), *flags, runner=FAULTY_FAKE) as running:
        yield running


@pytest.fixture
def chat(server, monkeypatch, capsys):
    def run(*args, stdin="", terminal=False, encoding="utf-8"):
        argv = ["vlserve", "chat", "--url", server.url + "/v1/", "--api-key", "k", *args]
        monkeypatch.setattr(sys, "argv", argv)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode(encoding))))
        monkeypatch.setattr(sys.stdin, "isatty", lambda: terminal)
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run


def test_an_answer_about_an_image_is_printed(chat, server, tmp_path):
    Image.new("RGB", (56, 56)).save(tmp_path / "dark.png")
    status, out, _ = chat("--image", str(tmp_path / "dark.png"), "[[say:Dark\u2028é.]]")
    assert (status, out) == (0, "Dark\u2028é.\n")
    assert server.metric("vllm:mm_cache_queries_total") > 0


def test_the_url_may_be_the_routes_own(chat, server):
    assert chat("--url", f"{server.url}/v1/chat/completions", "[[say:Yes.]]")[:2] == (0, "Yes.\n")


def test_the_prompt_may_come_from_a_pipe(chat):
    for encoding in ("utf-8", "utf-16"):
        assert chat(stdin="[[say:Café.]]\r\n", encoding=encoding)[:2] == (0, "Café.\n")
    status, _, err = chat(stdin="Café?", encoding="cp1252")
    assert status == 2 and "save the file as UTF-8" in err


def test_at_a_terminal_each_turn_carries_the_earlier_ones(chat):
    assert chat(stdin="[[say:Once.]]\nAnd again?\n", terminal=True)[:2] == (0, "Once.\nOnce.\n")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--image", "/no/such.png", "Hi"], "Cannot read /no/such.png"),
        (["--image", __file__, "Hi"], "400"),
        (["--api-key", "wrong", "Hi"], "401"),
        (["[[fault:nan@2]]"], "broke off"),
        (["--temperature", "nan", "Hi"], "--temperature"),
        ([], "Give a prompt"),
    ],
)
def test_a_failure_is_one_line(chat, args, words):
    status, _, err = chat(*args)
    assert (status, len(err.splitlines())) == (2, 1)
    assert words in err


def test_a_local_server_is_reached_past_the_environments_proxy(chat, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert chat("[[say:Near.]]")[:2] == (0, "Near.\n")


def test_no_server_is_one_line(chat):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, _, err = chat("--url", f"127.0.0.1:{unheard.getsockname()[1]}", "Hi")
    assert status == 2
    assert "Is `vlserve serve` running?" in err
