import subprocess
import sys
import time

import psutil
import pytest

from tests.support.server import environment
from vlserve import stack_dump
from vlserve.journal.stacks import innermost

# Like a forked engine that hangs while its other thread reads messages.
HANGS = """
import os, signal, sys, threading, time
from vlserve import children, stack_dump

def run(depth):
    return [run(depth - 1) for _ in range(2)] if depth else None

def wait_for_ever():
    print(os.getpid(), flush=True)
    time.sleep(3600)

# What importing asyncio does, from Python 3.12 on.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
stack_dump.enable(int(sys.argv[1]))
if children.fork_child():
    sys.exit(os.wait())
threading.Thread(target=run, args=[60], daemon=True).start()
wait_for_ever()
"""


@pytest.mark.parametrize("frozen", [False, True])
def test_every_dump_is_whole_and_shows_the_hung_frame_while_another_thread_runs(frozen):
    with stack_dump.new_file() as file:
        fd = file.fileno()
        command = [sys.executable, "-c", HANGS, str(fd)]
        parent = subprocess.Popen(command, pass_fds=[fd], stdout=subprocess.PIPE, env=environment())
        try:
            child = psutil.Process(int(parent.stdout.readline()))
            for _ in range(100):
                # The last dump's handler cannot be asked again until it has returned.
                while child.status() != psutil.STATUS_SLEEPING:
                    time.sleep(0.0001)
                while frozen and child.status() != psutil.STATUS_STOPPED:
                    child.suspend()
                stack_dump.request(child.pid)
                deadline = time.monotonic() + 60
                while not stack_dump.is_whole(fd):
                    assert parent.poll() is None and time.monotonic() < deadline
                    time.sleep(0.0001)
                stack = stack_dump.take(fd)
                assert stack.count("File ") == 2 and stack.endswith("in <module>\n")
                assert innermost(stack).function == "wait_for_ever"
        finally:
            parent.kill()
            parent.communicate()
