"""Stand-in engines for the gateway and for `replay`, and what they saw."""

import itertools
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.server import Server, wait_for

# Above Ray's ports, and below those that the system hands out. The workers of one run have
# neighbouring process ids, and so a hundred ports each.
_FIRST_PORT = 20_000 + os.getpid() % 120 * 100
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 100))


def free_port():
    """One that no other test takes before it is bound, or between an engine's lives."""
    return next(port for port in _PORTS if not listens(port))


def listens(port):
    with socket.socket() as knock:
        return knock.connect_ex(("127.0.0.1", port)) == 0


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def gateway(*engines, flags=(), launch=True, **options):
    """In front of anything that has a `url`, and to be launched a `command`."""
    for engine in engines:
        flags = (
            *flags,
            "--upstream",
            engine.url,
            *(("--launch", engine.command) if launch else ()),
        )
    return Server(None, *flags, **options)


class StandIn:
    """Give `command` to something that launches it, or run it here with `with`."""

    def __init__(self, folder, *flags, journal=True):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._journal = Path(folder) / f"stand-in-{self.port}.jsonl"
        self._journal.touch()
        script = Path(__file__).with_name("stand_in.py")
        self.words = [sys.executable, "-P", str(script), "--port", str(self.port), *map(str, flags)]
        self.words += ["--journal", str(self._journal)] if journal else []
        self.command = shlex.join(self.words)
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self.words, stderr=subprocess.DEVNULL)
        wait_for(lambda: listens(self.port), what="the stand-in's port")
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, kill

    def events(self, kind):
        *whole, _ = self._journal.read_text().split("\n")
        return [event for event in map(json.loads, whole) if event["event"] == kind]

    def bodies(self, holding=""):
        return [e["body"] for e in self.events("request") if holding in json.dumps(e["body"])]

    def survivors(self):
        return [pid for event in self.events("start") for pid in event["pids"] if alive(pid)]
