"""`vlserve doctor`."""

import json
import os
import sys
from collections import Counter
from itertools import chain

import click

from vlserve.logs import setup_logging

COLOURS = {"pass": "green", "fail": "red", "skip": "yellow"}


@click.command(short_help="Show the machine and check every kernel.")
@click.option(
    "--compile-for",
    "architectures",
    metavar="sm_XX",
    multiple=True,
    help="Only compile the Triton kernels for this GPU architecture, which need not be present.",
)
@click.option("--model", help="Use this model's shapes.  [default: Qwen2-VL-7B's]")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(architectures: tuple[str, ...], model: str | None, device: str, as_json: bool) -> None:
    """Print versions, hardware and the chosen back end, and check every kernel.

    Each kernel is compared with the reference, and its relative error is shown. Without a GPU,
    Triton's kernels run in its interpreter. The exit status is 1 if a check fails.
    """
    from vlserve.checkpoint import load_checkpoint
    from vlserve.engine import diagnosis
    from vlserve.kernels.samples import Shapes
    from vlserve.kernels.select import choose_device

    setup_logging()
    where = choose_device(device)
    # Triton reads this when it is first imported, and cannot both interpret and compile.
    os.environ["TRITON_INTERPRET"] = "1" if where.type == "cpu" and not architectures else "0"
    shapes, stored = diagnosis.DEFAULT_SHAPES, "bfloat16"
    if model is not None:
        checkpoint = load_checkpoint(model, weights=False)
        shapes, stored = Shapes.of(checkpoint, shapes.block_size), checkpoint.dtype
    compiled = [diagnosis.compile_checks(architecture, shapes) for architecture in architectures]
    found = diagnosis.environment(where)
    chosen = {} if compiled else diagnosis.chosen(where, shapes, stored)
    if not as_json:
        summary = ", ".join(f"{key}={value}" for key, value in chosen.items())
        for key, value in (found | {"chosen": summary} if chosen else found).items():
            click.echo(f"{key:<18} {value}")
        click.echo()
    rows = []
    parts = compiled or (
        diagnosis.machine_checks(where, device),
        diagnosis.cpu_checks(shapes),
        diagnosis.gpu_checks(where, shapes),
    )
    for row in chain(*parts):
        rows.append(row)
        if not as_json:
            status = click.style(row.status, fg=COLOURS[row.status])
            click.echo(f"{status}  {row.name:<33} {row.detail}")
    counts = Counter(row.status for row in rows)
    totals = {"passed": counts["pass"], "failed": counts["fail"], "skipped": counts["skip"]}
    if as_json:
        checks = [row._asdict() for row in rows]
        click.echo(json.dumps({**totals, "checks": checks, "environment": found, "chosen": chosen}))
    else:
        click.echo("\n" + ", ".join(f"{count} {word}" for word, count in totals.items()))
    sys.exit(1 if totals["failed"] else 0)
