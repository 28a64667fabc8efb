"""The hold on another engine: its processes, its start, and the faults that are seen in it."""

import asyncio
import contextlib
import os
import signal
import sys

import psutil
import pytest

from tests.support.server import wait_for
from tests.support.upstreams import StandIn
from vlserve.errors import ApiError, UsageError
from vlserve.gateway.address import Address
from vlserve.gateway.client import Broken
from vlserve.gateway.engine import Engine
from vlserve.gateway.process import split_command
from vlserve.gateway.watchdog import Flight
from vlserve.tasks import first


@contextlib.asynccontextmanager
async def started(stand_in, command=None, timeout=2):
    engine = Engine(Address.parse(stand_in.url), command or stand_in.words, timeout)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.stop()


async def ask(engine, text, **fields):
    """Returns if the engine gave an answer, or was found to work after an error."""
    engine.watchdog.watch(Flight())
    body = {"model": "stand-in", "messages": [{"role": "user", "content": text}], **fields}
    try:
        await engine.client.ask("/v1/chat/completions", body)
    except (ApiError, Broken):
        await engine.confirm_working()


@pytest.mark.parametrize(
    ("dialect", "planted", "kind", "detail"),
    [
        ("vllm", "raise", "death", "exit status 1"),
        ("sglang", "raise", "death", "SIGKILL"),
        ("vllm", "broken", "exception", "it answers 500"),
        ("vllm", "livelock", "hang", "no progress"),
    ],
)
async def test_a_fault_is_seen_and_no_process_is_left(
    tmp_path, monkeypatch, dialect, planted, kind, detail
):
    if kind == "death":  # an exit that comes later than this after the errors is not waited for
        monkeypatch.setattr("vlserve.gateway.engine.SETTLE_SECONDS", 30)
    stand_in = StandIn(tmp_path, "--dialect", dialect, "--workers")
    async with started(stand_in, timeout=1 if kind == "hang" else 30) as engine:
        assert len(stand_in.survivors()) == 3
        assert engine.counters == ("/metrics" if dialect == "vllm" else None)
        fault = await first(engine.fault(print), ask(engine, f"[[fault:{planted}]]"))
    assert (fault.kind, fault.detail[: len(detail)]) == (kind, detail)
    assert ("a planted fault" in fault.output) == (planted == "raise")
    assert not stand_in.survivors()


async def test_one_failed_request_and_a_full_queue_are_no_faults(tmp_path):
    stand_in = StandIn(tmp_path, "--max-num-seqs", 1, "--step", 0.01)
    async with started(stand_in, timeout=1.5) as engine:
        assert await first(engine.fault(print), ask(engine, "[[fault:fail]]")) is None
        assert await first(engine.fault(print), ask(engine, "Hi", max_tokens=300)) is None


async def test_the_engine_goes_with_a_keeper_that_is_killed(tmp_path):
    stand_in = StandIn(tmp_path)
    async with started(stand_in) as engine:
        os.kill(psutil.Process(engine.pid).ppid(), signal.SIGKILL)
        assert (await engine.fault(print)).detail == "SIGKILL"
        await asyncio.to_thread(wait_for, lambda: not stand_in.survivors())


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-engine"], "cannot run no-such-engine: No such file"),
        (["CUDA_VISIBLE_DEVICES=1", "vllm"], "use env NAME=VALUE"),
        ([sys.executable, "-S", "-c", "raise SystemExit('no GPU')"], r"status 1\).* said no GPU"),
    ],
)
async def test_an_engine_that_cannot_start_is_explained(tmp_path, command, words):
    with pytest.raises(UsageError, match=words):
        async with started(StandIn(tmp_path), command):
            pass


async def test_nothing_is_launched_at_an_address_in_use(tmp_path):
    with StandIn(tmp_path) as stand_in, pytest.raises(UsageError, match="is in use"):
        async with started(stand_in):
            pass


def test_a_command_is_split_as_a_shell_splits_it_and_no_more():
    assert split_command("a 'b c' \\\n $HOME; d") == ["a", "b c", "$HOME;", "d"]
    with pytest.raises(UsageError, match="closing quotation"):
        split_command("a 'b")
