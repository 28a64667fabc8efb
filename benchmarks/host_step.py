"""The host's share of a decode step on a GPU, measured without one.

The real engine loop, scheduler, GPU runner, sampler and Triton back end run on CPU tensors, and
send their messages down a socket. Kernels and graphs are not launched, and the vocabulary is small
so that the few torch operations on logits cost nothing. So this leaves out the driver's time for
one graph and about ten launches and copies, and FlashInfer's `plan`.
"""

import gc
import random
import socket
import statistics
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import click
import torch

from benchmarks.gpu.model import FIRST_TEXT_TOKEN, write_checkpoint
from tests.support.gpu import FakeCudaDevice
from vlserve.channel import Channel
from vlserve.checkpoint import checkpoint_for
from vlserve.config import GIB, Settings
from vlserve.engine.core import Engine
from vlserve.engine.runner import memory
from vlserve.engine.runner.gpu_runner import GpuRunner
from vlserve.engine.runner.graphs import DecodeGraphs
from vlserve.kernels.gpu.triton_backend import TritonKernels
from vlserve.layers.weights import RandomWeights
from vlserve.messages import Submit, ToEngine
from vlserve.models import build_model
from vlserve.models.interface import Output
from vlserve.types import NoRepeat, Prompt, RepetitionDetection, SamplingParams

PROMPT_TOKENS = 1500
PENALTIES = {"repetition_penalty": 1.05, "presence_penalty": 0.1, "frequency_penalty": 0.1}
SAMPLING = {
    "greedy": {},
    "top_p and all penalties": {"temperature": 0.7, "top_p": 0.9, **PENALTIES},
    "both loop guards": {
        "no_repeat": NoRepeat(30, 90),
        "repetition_detection": RepetitionDetection(1, 100, 4),
    },
}


class IdleDevice(FakeCudaDevice):
    def download(self, tensor):
        return tensor.clone()

    def fence(self):
        return lambda: None

    def capture(self, runs):
        return [lambda: None for _ in runs]


class IdleKernels(TritonKernels):
    def launch(self, kernel, grid, *args, **constants):
        pass

    def draw(self, logits, knobs):
        return super().draw(logits, knobs).random_(logits.shape[1])


def idle_runner(streams: int) -> GpuRunner:
    with (
        tempfile.TemporaryDirectory() as folder,
        torch.inference_mode(),
        mock.patch.object(DecodeGraphs, "verify"),
        mock.patch.object(memory, "ENCODER_CACHE_TOKENS", 256),
    ):
        write_checkpoint(Path(folder), tiny=True)
        settings = Settings(
            model=folder,
            load_format="dummy",
            max_num_seqs=streams,
            max_num_batched_tokens=2048,
            kv_cache_memory_bytes=2 * GIB,
        )
        checkpoint = checkpoint_for(settings)
        kernels = IdleKernels(torch.device("cpu"), torch.float32, deterministic=False)
        model = build_model(checkpoint, RandomWeights(kernels))
        model.forward = _no_forward(model)
        return GpuRunner(settings, checkpoint, model, IdleDevice())


def _no_forward(model):
    def forward(token_ids, batch, sampled=None, images=()):
        rows, spec = len(token_ids if sampled is None else sampled), model.spec
        hidden = torch.zeros(len(token_ids), spec.hidden_size)
        return Output(torch.zeros(rows, spec.vocab_size), hidden.sum(1), hidden)

    return forward


def time_steps(runner: GpuRunner, streams: int, tokens: int, fields: dict) -> tuple[list, float]:
    """The seconds of each step in which every stream decodes, and of the audit at idle."""
    ours, theirs = socket.socketpair()
    reader = threading.Thread(target=lambda: all(iter(lambda: _sip(theirs), b"")))
    reader.start()
    engine, times = Engine(runner, Channel(ours, ToEngine).send), []
    for seq in range(streams):
        ids = random.choices(range(FIRST_TEXT_TOKEN, runner.model.spec.vocab_size), k=PROMPT_TOKENS)
        engine.handle(Submit(seq, Prompt(tuple(ids)), SamplingParams(max_tokens=tokens, **fields)))
    busy, sequences = True, engine.scheduler.sequences
    while busy:
        full = len(sequences) == streams and all(seq.decoding for seq in sequences.values())
        began = time.perf_counter()
        busy = engine.step()
        spent = time.perf_counter() - began
        times += [spent] * full
    ours.close()
    reader.join()
    return times, spent


def _sip(connection: socket.socket) -> bytes:
    """Seldom, since a thread that woke at each message would take the interpreter."""
    time.sleep(0.01)
    return connection.recv(1 << 20)


@click.command(help=__doc__)
@click.option("--streams", default=64, show_default=True)
@click.option("--tokens", default=800, show_default=True)
def main(streams: int, tokens: int) -> None:
    torch.set_num_threads(1)
    runner = idle_runner(streams)
    gc.freeze()  # as the engine process does
    for name, fields in SAMPLING.items():
        times, audit = time_steps(runner, streams, tokens, fields)
        mean, slow = statistics.mean(times), statistics.quantiles(times, n=100)[-1]
        click.echo(
            f"{streams} streams, {name}: {mean * 1e3:.2f} ms a step, {slow * 1e3:.2f} at the 99th "
            f"percentile; {audit * 1e3:.2f} ms to go idle with {runner.capacity.num_blocks} blocks"
        )


if __name__ == "__main__":
    main()
