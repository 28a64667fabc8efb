"""An image worker: the only kind of process in which a client's file is parsed."""

import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

from vlserve.channel import Channel
from vlserve.children import follow_parent
from vlserve.multimodal import images, jobs, limits
from vlserve.multimodal.jobs import BadMedia, Job, Reply


def answer(job: Job, data: bytes) -> Iterator[Reply]:
    try:
        yield from _work(job, data)
    except BadMedia as error:
        yield jobs.Refused(str(error))
    except MemoryError:
        yield jobs.Refused(
            f"decoding needs more than the limit of {limits.WORKER_MEMORY >> 20} MiB"
        )
    except Exception as error:  # on a damaged file, decoders raise almost anything
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        yield jobs.Refused(f"the file is cut short or damaged ({reason.strip()[:200]!a})")


def _work(job: Job, data: bytes) -> Iterator[Reply]:
    if isinstance(job, jobs.ProbeImage):
        yield images.probe(data)
        return
    if isinstance(job, jobs.DecodeImage):
        yield from map(jobs.Piece, images.prepare(images.decode(data), job.recipe))
    else:
        from vlserve.multimodal import video  # FFmpeg takes a while to load

        if isinstance(job, jobs.ProbeVideo):
            yield video.probe(data)
            return
        for frame in video.decode(data, job.indices):
            yield from map(jobs.Piece, images.prepare(frame, job.recipe))
    yield jobs.Done()


def _confine() -> None:
    # Native decoders print what they find in a file, which must stay out of the server's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_DATA, (limits.WORKER_MEMORY, limits.WORKER_MEMORY))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # of the server's processes, this one is the cheapest to lose


def main() -> None:
    follow_parent()
    _confine()
    images.configure()
    with socket.socket(fileno=int(sys.argv[1])) as connection, suppress(ConnectionError):
        channel = Channel[Job](connection, Job)
        channel.send(jobs.Done())
        while True:
            for reply in answer(channel.receive(), channel.receive_bytes()):
                channel.send(reply)


if __name__ == "__main__":
    main()
