"""How long a kill of the engine holds up an answer, and what memory the server takes.

With no --model, the model has Qwen2-VL-2B's shapes and random weights, and needs 5 GB of memory.
"""

import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import click

from benchmarks.processes import process_tree
from tests.support.checkpoints import tiny
from tests.support.server import Server

DECODER = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 32_768,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
TOWER = {"embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4, "hidden_size": 1536}


def shapes_of_2b(folder: Path, layers: int = 28, **fields: object) -> Path:
    """A checkpoint of Qwen2-VL-2B's shapes, without weights. `fields` are added to its config."""
    shutil.copytree(tiny("qwen2_vl"), folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text()) | DECODER
    config |= {"num_hidden_layers": layers, **fields}
    config["vision_config"] |= TOWER | {"depth": layers + 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def seconds_to_answer(server: Server) -> float:
    began = time.monotonic()
    server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).raise_for_status()
    return time.monotonic() - began


def mebibytes(server: Server) -> int:
    """Of all its processes, with a shared page counted once."""
    return sum(p.memory_full_info().pss for p in process_tree(server.pid)) >> 20


@click.command(help=__doc__)
@click.option("--model")
@click.option("--kills", default=5, show_default=True)
def main(model: str | None, kills: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [model] if model else [shapes_of_2b(Path(folder, "model"))]
        arguments += [] if model else ["--load-format", "dummy"]
        with Server(*arguments, show_log=False) as server:
            click.echo(f"calm: an answer in {seconds_to_answer(server):.2f} s")
            click.echo(f"memory: {mebibytes(server)} MiB")
            for _ in range(kills):
                os.kill(server.health()["engine_pid"], signal.SIGKILL)
                click.echo(f"after a kill: an answer in {seconds_to_answer(server):.2f} s")
            click.echo(f"memory: {mebibytes(server)} MiB")


if __name__ == "__main__":
    main()
