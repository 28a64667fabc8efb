import re
import subprocess
import sys

import click
import pytest

from tests.support.server import ROOT, environment
from vlserve.cli import main
from vlserve.cli.options import Setting, SettingsCommand, settings_options
from vlserve.cli.serve import serve
from vlserve.config import Settings


@click.command(cls=SettingsCommand)
@settings_options()
def show(settings):
    return settings


def parse(*args):
    return show.main(list(args), standalone_mode=False)


def test_no_flag_gives_the_defaults():
    assert parse() == Settings()


def test_every_setting_is_a_flag_with_help_and_a_variable():
    flags = {param.name: param for param in serve.params if isinstance(param, Setting)}
    assert set(flags) == set(Settings.__struct_fields__)
    assert all(flag.help and flag.envvar == f"VLSERVE_{n.upper()}" for n, flag in flags.items())


def test_the_docs_list_each_flag_with_its_help():
    page = (ROOT / "docs/serving.md").read_text()
    rows = dict(re.findall(r"^\| `(--[\w\[\]-]+)[^`]*` \| (.*) \|$", page, re.M))
    listed = {name.replace("[no-]", ""): text.replace("`", "") for name, text in rows.items()}
    assert listed == {p.opts[0]: p.help for p in serve.params if isinstance(p, click.Option)}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--max-model-len 8k", 8000),
        ("--max_model_len=8K", 8192),
        ("--max-model-len 25.6k", 25600),
        ("--max-model-len auto", None),
        ("--max-model-len -1", None),
        ("--kv-cache-memory-bytes 4G", 4 << 30),
        ("--kv-cache-memory-bytes 1.5GiB", 3 << 29),
        ("--kv-cache-memory-bytes 2GB", 2 * 10**9),
        ("--dtype half", "float16"),
        ("--attention-backend FLASHINFER", "flashinfer"),
        ("--attention-backend TRITON_ATTN", "triton"),
        ("--block-size 32", 32),
        ("--quantization None", None),
        ("--quantization awq_marlin", "awq"),
        ("--seed 0", 0),
        ("--port 0", 0),
        ("--enforce-eager", True),
        ("--no-enable-prefix-caching", False),
        ('--limit-mm-per-prompt {"image":{"count":4},"audio":0}', {"image": 4}),
        ("--limit-mm-per-prompt image=4,video=0", {"image": 4, "video": 0}),
        ("--limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video=1", {"image": 4, "video": 1}),
        ("--mm-processor-kwargs.do_image_splitting False", {"do_image_splitting": False}),
        ('--default-chat-template-kwargs.names ["Ann","Bo"]', {"names": ["Ann", "Bo"]}),
        ('--mm-processor-kwargs.size {"a":1,"b":2}', {"size": {"a": 1, "b": 2}}),
        ("--default-chat-template-kwargs.motto Hi,there=1", {"motto": "Hi,there=1"}),
        ("--allowed-media-domains a.test b.test,c.test", ("a.test", "b.test", "c.test")),
        ('--allowed-origins ["https://A.test/","*"]', ("https://a.test", "*")),
    ],
)
def test_vllms_spellings_are_understood(line, value):
    field = re.match(r"--(?:no-)?([\w-]+)", line)[1].replace("-", "_")
    assert parse(*line.split()) == Settings(**{field: value})


def test_variables_set_flags_and_the_command_line_wins(monkeypatch):
    monkeypatch.setenv("VLSERVE_PORT", "9000")
    monkeypatch.setenv("VLSERVE_MAX_NUM_SEQS", "3")
    monkeypatch.setenv("VLSERVE_ENABLE_PREFIX_CACHING", "0")
    monkeypatch.setenv("VLSERVE_DETERMINISTIC", "true")
    monkeypatch.setenv("VLSERVE_LIMIT_MM_PER_PROMPT", '{"image": 2, "video": 0}')
    assert parse("--port", "1") == Settings(
        port=1,
        max_num_seqs=3,
        enable_prefix_caching=False,
        deterministic=True,
        limit_mm_per_prompt={"image": 2, "video": 0},
    )
    monkeypatch.setenv("VLSERVE_PORT", "http")
    with pytest.raises(click.UsageError, match="VLSERVE_PORT cannot be 'http'"):
        parse()


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["--port", "70000"], "at most 65535"),
        (["--max-num-seqs", "0"], "at least 1"),
        (["--max-model-len", "9" * 400 + "k"], "whole number"),
        (["--gpu-memory-utilization", "90"], "Default: 0.9"),
        (["--request-timeout", "nan"], "above 0"),
        (["--watchdog-timeout", "inf"], "above 0"),
        (["--block-size", "17"], "16, 32, 64, 128"),
        (["--quantization", "gguf"], "awq, compressed-tensors, fp8"),
        (["--api-key", ""], "not empty"),
        (["--limit-mm-per-prompt", "images=2"], '{"image": 8'),
        (["--mm-processor-kwargs", "{"], "JSON object"),
        (["--allowed-origins", "example.com"], "https://"),
        (["-tp", "0"], "--tensor-parallel-size cannot be"),
        (["--pipeline-parallel-size", "2"], "--tensor-parallel-size"),
        (["--prot", "1"], "--port"),
        (["one", "--model", "two"], "one model"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_impossible_value_gets_one_line_with_what_would_work(args, advice, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["vlserve", "serve", *args])
    with pytest.raises(SystemExit) as exit_:
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == 2
    assert advice in line


def test_help_lists_every_command_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "vlserve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), check=True)
    commands = set(re.findall(r"^  ([a-z-]+) ", result.stdout, re.M))
    assert commands >= {"serve", "chat", "run-batch", "doctor", "replay", "bench", "validate"}
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert not imported & {"torch", "transformers", "litestar", "numpy"}
