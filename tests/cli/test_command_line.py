"""Command lines that were written for vLLM or SGLang."""

import os
import shlex

import click
import pytest

from vlserve.cli.foreign import FOREIGN, REFUSED, RENAMED
from vlserve.cli.serve import serve


def read(line):
    """The parameters that are set."""
    params = serve.make_context("serve", shlex.split(line)).params
    return {name: v for name, v in params.items() if v is not None and name != "log_level"}


@pytest.mark.parametrize(
    ("flags", "notes"),
    [
        ("--enable-chunked-prefill --disable-log-requests --pipeline-parallel-size 1", 3),
        ("--trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes", 3),
        ("--async-scheduling --mm-processor-cache-gb 0 --mm-encoder-tp-mode=data -pp 1", 4),
        ("--no-enable-chunked-prefill --no-async-scheduling -dp 1", 3),
        ("--logits_processors mineru_vl_utils:MinerULogitsProcessor --swap-space 4", 2),
        ("""--speculative-config '{"method": "mtp"}' -O3 -cc.mode=0 --pp-size 1""", 4),
        ("--speculative-config.method mtp --speculative-config.num_speculative_tokens 1", 1),
        ("""--media-io-kwargs '{"video": {"num_frames": -1}}'""", 1),
    ],
)
def test_flags_that_change_nothing_get_a_note_each_and_swallow_no_other_word(flags, notes, capsys):
    assert read(f"{flags} acme/eye --port 1") == {"name": "acme/eye", "port": 1}
    assert [line[:8] for line in capsys.readouterr().err.splitlines()] == ["Note: --"] * notes


def test_the_line_that_olmocr_starts_its_server_with_is_taken():
    line = "m --port 30024 --disable-log-requests --uvicorn-log-level warning "
    line += "--served-model-name olmocr --tensor-parallel-size 1 --data-parallel-size 1 "
    params = read(line + """--limit-mm-per-prompt '{"video": 0}' --max-model-len 16384""")
    assert (params["served_model_name"], params["max_model_len"]) == ("olmocr", 16384)
    assert "replicas" not in params


def test_other_names_of_our_flags_are_applied(monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "before")
    line = "--model-path m --context-length=8K --disable-radix-cache --language-model-only"
    assert read(f"{line} --download-dir /models -dp 2") == {
        "replicas": 2,
        "model": "m",
        "max_model_len": 8192,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 0, "video": 0},
    }
    assert os.environ["HF_HUB_CACHE"] == "/models"


def test_all_refusals_come_in_one_message_with_no_note(capsys):
    line = "m --trust-remote-code -pp 2 --enable-lora --prot 1 --port x --logits-processors a:B"
    with pytest.raises(click.UsageError) as refusal:
        read(f"{line} --block-size 3 --seed")
    for part in ("--replicas", "merge the adapter", "nearest is --port", "at most 65535", "'a:B'"):
        assert part in refusal.value.message
    assert "16, 32" in refusal.value.message and "--seed needs" in refusal.value.message
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("line", "names", "model"),
    [
        ("--served-model-name a m", "a", "m"),
        ("--served-model-name a b m --port 1", ("a", "b"), "m"),
        ("m --served-model-name a b", ("a", "b"), "m"),
        ("--served-model-name a b --port 1 m", ("a", "b"), "m"),
        ("--served-model-name a b --model m", ("a", "b"), None),
        ("--served-model-name 'My model, v2'", "My model, v2", None),
        ("--served-model-name a --served-model-name b", "b", None),
    ],
)
def test_served_names_are_told_from_the_model(line, names, model):
    params = read(line)
    assert (params["served_model_name"], params.get("name")) == (names, model)


def test_a_kubernetes_service_named_vlserve_sets_no_port(monkeypatch):
    monkeypatch.setenv("VLSERVE_PORT", "tcp://192.0.2.1:8000")
    assert read("") == {}


def test_no_foreign_flag_hides_behind_one_of_ours():
    own = {name for param in serve.params for name in (*param.opts, *param.secondary_opts)}
    assert not own & {*FOREIGN, *REFUSED, *RENAMED}
    assert {target.partition("=")[0] for target in RENAMED.values()} <= {*own, *FOREIGN}
