"""What a restart keeps, and what it does without."""

import os
import re
import resource
import shutil
import signal
import time

import psutil

from tests.support.brake import Brake
from tests.support.checkpoints import tiny
from tests.support.load import Stream
from tests.support.planted import PLANTED_UNFORKABLE
from tests.support.server import FAKE, Server, wait_for


def engine(server):
    return psutil.Process(server.health()["engine_pid"])


def strike(server, process, blow=signal.SIGKILL):
    restarts = server.health()["restarts"]
    process.send_signal(blow)
    wait_for(lambda: (now := server.health())["restarts"] > restarts and now["status"] == "ok")


def goes_on(stream):
    """Two kills at one token of a lone request would look like its own doing."""
    count = len(stream.tokens)
    wait_for(lambda: len(stream.tokens) > count + 2)


def test_a_real_model_restarts_with_no_load_and_gives_the_same_tokens(tmp_path):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    # A second thread brings OpenMP's pool to life, which no fork inherits.
    with Server(folder, "--threads", 2) as server:
        calm = Stream(server, "hello " * 200, image=1).wait().tokens
        zygote = engine(server).parent()
        assert zygote.ppid() == server.pid
        (folder / "model.safetensors").unlink()
        for blow in (signal.SIGKILL, signal.SIGSEGV):
            strike(server, engine(server), blow)
            assert engine(server).parent() == zygote
            assert Stream(server, "hello " * 200, image=1).wait().tokens == calm
        assert "ended with SIGSEGV" in server.log()
        assert zygote.children() == [engine(server)]


def test_the_loss_of_the_zygote_costs_one_load_and_no_request(tmp_path):
    brake = Brake(tmp_path, FAKE)
    with Server(tiny("llama"), env=brake.env) as server:
        with brake.slowing():
            stream = Stream(server, "[[slow:0.02]]", max_tokens=100)
            wait_for(lambda: stream.tokens)
            engine(server).parent().suspend()
            strike(server, engine(server))
            goes_on(stream)
            strike(server, engine(server).parent())
        assert len(stream.wait().tokens) == 100
        assert server.health()["restarts"] == 2


def test_where_a_model_cannot_be_forked_the_next_process_is_waiting():
    with Server(tiny("llama"), runner=PLANTED_UNFORKABLE) as server:
        for _ in range(2):
            children = psutil.Process(server.pid).children()
            (spare,) = [child for child in children if child != engine(server)]
            strike(server, engine(server))
            assert engine(server) == spare
        assert Stream(server, "hello").wait().finish_reason == "length"


def load_endlessly(*_):
    print("loading in", os.getpid(), flush=True)
    time.sleep(300)


def test_a_long_load_outlasts_a_pause_but_not_a_freeze():
    runner = f"{__name__}:load_endlessly"
    with Server(tiny("llama"), "--watchdog-timeout", 3, runner=runner, wait=False) as server:
        loader = psutil.Process(int(wait_for(lambda: re.search(r"in (\d+)\n", server.log()))[1]))
        time.sleep(3.5)
        loader.suspend()
        time.sleep(0.5)
        loader.resume()
        time.sleep(0.5)
        assert "ERROR" not in server.log()
        loader.suspend()
        assert server.process.wait(60) != 0 and "loading stood still" in server.log()


def test_an_engine_is_replaced_when_no_descriptor_is_free():
    with Server(tiny("llama"), runner=FAKE) as server:
        stream = Stream(server, "[[slow:0.02]]", max_tokens=200)
        wait_for(lambda: stream.tokens)
        zygote = engine(server).parent()
        used = {int(fd) for fd in os.listdir(f"/proc/{server.pid}/fd")}
        first_free = min(set(range(len(used) + 1)) - used)
        psutil.Process(server.pid).rlimit(resource.RLIMIT_NOFILE, (first_free, first_free))
        strike(server, engine(server))
        goes_on(stream)
        strike(server, zygote)
        assert len(stream.wait().tokens) == 200
