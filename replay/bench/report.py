"""A benchmark's report as tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from vlserve.logs import printable


def print_report(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    for number, server in enumerate(report["servers"], 1):
        console.print(f"server {number}: {server['url']} ({printable(server['model'])})")
    speed = _table("work", "measure", "server", "median", "min", "max", "ratio", left=2)
    latency = _table(
        "work",
        "server",
        "tokens in\n(cached)",
        "tokens\nout",
        "first token, ms\np50 / p90 / p99",
        "between tokens, ms\np50 / p90 / p99",
        left=1,
    )
    for workload in report["workloads"]:
        for index in range(len(workload["servers"][0]["metrics"])):
            for number, server in enumerate(workload["servers"], 1):
                speed.add_row(workload["name"], *_speed_cells(number, server["metrics"][index]))
        for number, server in enumerate(workload["servers"], 1):
            latency.add_row(workload["name"], str(number), *_latency_cells(server))
    console.print(speed, latency)
    for workload in report["workloads"]:
        for number, server in enumerate(workload["servers"], 1):
            if (rate := server["word_error_rate"]) is not None:
                console.print(f"{workload['name']}: server {number} got {rate:.2%} of words wrong.")
    if len(report["servers"]) > 1:
        console.print("A ratio above 1 means better than server 1.")
    console.print(f"This client used {report['client_cores']:.1%} of a core.")
    for problem in report["problems"]:
        console.print(f"PROBLEM {problem}", style="red", soft_wrap=True)


def _table(*headers: str, left: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", overflow="fold")
    return table


def _speed_cells(number: int, metric: dict[str, Any]) -> list[str]:
    figures = [_figure(metric[key]) for key in ("median", "min", "max")]
    ratio = f"{metric['ratio']:.2f}x" if metric["ratio"] and number > 1 else ""
    return [f"{metric['name']}, {metric['unit']}", str(number), *figures, ratio]


def _latency_cells(server: dict[str, Any]) -> list[str]:
    if server["prompt_tokens"] is None:
        return ["-"] * 4
    cells = [
        f"{server['prompt_tokens']:.0f} ({server['cached_tokens']:.0f})",
        f"{server['completion_tokens']:.0f}",
    ]
    for seconds in (server["first_token_s"], server["between_tokens_s"]):
        ranks = ("p50", "p90", "p99") if seconds else ()
        cells.append(" / ".join(_figure(1000 * seconds[rank]) for rank in ranks) or "-")
    return cells


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
