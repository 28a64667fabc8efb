"""An image worker: the only kind of process in which a client's file is parsed."""

import os
import resource
import socket
from contextlib import suppress

from vlserve.channel import Channel
from vlserve.multimodal import decoders, jobs, limits
from vlserve.multimodal.jobs import Job
from vlserve.multimodal.work import Work


def _confine() -> None:
    # Native decoders print what they find in a file, which must stay out of the server's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_DATA, (limits.WORKER_MEMORY, limits.WORKER_MEMORY))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # of the server's processes, this one is the cheapest to lose


def main(socket_fd: int) -> None:
    _confine()
    decoders.configure()
    work = Work()
    with socket.socket(fileno=socket_fd) as connection, suppress(ConnectionError):
        channel = Channel[Job](connection, Job)
        channel.send(jobs.Done())
        while True:
            for reply in work.answer(channel.receive(), channel.receive_bytes()):
                channel.send(reply)
