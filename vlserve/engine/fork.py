"""A fork of a process that has loaded the model is a fresh engine, for the price of no load.

It shares the weights' pages. A page that it writes to becomes its own, so whatever goes wrong in it
leaves the original as it was.
"""

import ctypes
import gc
import os
import sys
import threading

import psutil

from vlserve.engine.interface import Runner

_OMP_PAUSE_HARD = 2


def prepare_to_fork(runner: Runner) -> bool:
    """False if a fork would not work: it inherits neither a GPU nor any thread but the caller's."""
    on_cpu = runner.capacity.details.get("device", "").startswith("cpu")
    if sys.platform != "linux" or not on_cpu or threading.active_count() > 1:
        return False
    # GNU OpenMP would wait for ever for its lost threads, so it is told to let them go first.
    for path in {mapped.path for mapped in psutil.Process().memory_maps()}:
        if os.path.basename(path).startswith("libgomp"):
            pause = getattr(ctypes.CDLL(path), "omp_pause_resource_all", None)
            if pause is None or pause(_OMP_PAUSE_HARD) != 0:
                return False
    # A fork would write to, and so copy, the objects that it collects and the heap that is free.
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return True
