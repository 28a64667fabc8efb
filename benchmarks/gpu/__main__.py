"""Run the GPU tests, then time the engine and the server on Qwen2.5-VL-7B's shapes.

The weights are random, so nothing is downloaded. Without a GPU the shapes are tiny, and the figures
say nothing of one. The exit status is 1 if a part fails; a missed target is only shown.
"""

import argparse
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from msgspec import structs

from benchmarks.gpu import checks, contenders, model, pages, work
from benchmarks.gpu.parts import Report
from vlserve.config import Settings

STAGES = ("tests", "timings", "pages")
TARGETS = "decode at 0.75 of the limit, prefill at 0.55, 6 pages a second, and 5 times transformers"


def main() -> int:
    options, on_gpu = _options(), torch.cuda.is_available()
    # For the parts' processes, which also must not keep their output if one of them dies.
    os.environ.update(TRITON_INTERPRET="0" if on_gpu else "1", PYTHONUNBUFFERED="1")
    report, stages = Report(options.json), options.only or STAGES
    report.run("machine", checks.machine)
    if "tests" in stages:
        report.run("doctor", checks.doctor)
        for module in checks.TESTS:
            report.run(module, checks.tests, module)
    installed = [name for name in ("flashinfer", "triton") if find_spec(name)]
    backends = options.attention_backend or (installed if on_gpu else ["auto"])
    with tempfile.TemporaryDirectory() as folder:
        model.write_checkpoint(Path(folder), tiny=not on_gpu)
        settings = Settings(
            model=folder,
            load_format="dummy",
            speculative_decoding=False,  # random weights write loops, which drafts would guess
            enforce_eager=options.enforce_eager,
            deterministic=options.deterministic,
            kv_cache_dtype=options.kv_cache_dtype,
            quantization=options.quantization,
        )
        each = [structs.replace(settings, attention_backend=name) for name in backends]
        _time(report, stages, each, work.workloads(tiny=not on_gpu))
    print(f"\nTargets on an H100: {TARGETS}.\nThe results are in {options.json}.")
    print(f"FAILED: {', '.join(report.failed)}." if report.failed else "All passed.")
    return 1 if report.failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", action="append", choices=STAGES, help="may be repeated")
    parser.add_argument("--json", type=Path, default="gpu-results.json", metavar="FILE")
    parser.add_argument(
        "--attention-backend",
        action="append",
        choices=("flashinfer", "triton", "torch"),
        help="time this one; may be repeated (default: triton, and flashinfer if it is installed)",
    )
    parser.add_argument("--enforce-eager", action="store_true")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--quantization", choices=("fp8",))
    return parser.parse_args()


def _time(report: Report, stages: list[str], each: list[Settings], works: list[work.Work]) -> None:
    """Our own parts come first, so that a run which is cut short still has them."""
    ours, peers = {}, []
    for settings in each:
        engine, server = (f"{part}, {settings.attention_backend}" for part in ("engine", "server"))
        if "timings" in stages:
            ours[engine] = report.run(engine, contenders.time_engine, settings, works[:-1])
        if "pages" in stages:
            ours[server] = report.run(server, pages.time_server, settings, works[-1])
    for stage, some in (("timings", works[:-1]), ("pages", works[-1:])):
        if stage in stages:
            peers += report.run(
                f"transformers, {stage}", contenders.time_transformers, each[0], some
            )
    if ours:
        report.run("comparison", contenders.compare, each[0], works, ours, peers)


if __name__ == "__main__":
    sys.exit(main())
