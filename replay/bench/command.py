"""The `vlserve bench` command."""

import json
from typing import Any

import click

from replay.options import COUNT, Positive, image_size, json_option
from vlserve.errors import UsageError

WORKLOADS = ("image", "prompt", "streams", "second-turn", "mixed")
DOCUMENT_WORKLOADS = ("pages", "scans")  # these need a model that can read a page


def _object(_: click.Context, __: click.Parameter, value: str) -> dict[str, Any]:
    try:
        fields = json.loads(value)
    except ValueError as error:
        raise click.BadParameter(f"not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise click.BadParameter('give a JSON object, as in {"temperature": 0.7}')
    return fields


def _for_each(flag: str, values: tuple[str, ...], count: int) -> list[str | None]:
    if len(values) not in (0, 1, count):
        raise UsageError(f"give {flag} once, or once for each of the {count} --url")
    return list(values) if len(values) == count else [values[0] if values else None] * count


@click.command(context_settings={"show_default": True})
@click.option(
    "--url",
    "urls",
    multiple=True,
    required=True,
    help="A server to time. Repeat it to compare others with the first.",
)
@click.option(
    "--api-key",
    "keys",
    multiple=True,
    envvar="VLSERVE_API_KEY",
    help="The key. Give it once, or once for each --url.",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    help="Give it once, or once for each --url. Default: the first that the server lists.",
)
@click.option(
    "--workload",
    "names",
    multiple=True,
    type=click.Choice(WORKLOADS + DOCUMENT_WORKLOADS),
    help="The work to time. May be repeated. Default: all but pages and scans.",
)
@click.option(
    "--streams",
    multiple=True,
    type=COUNT,
    default=(1, 10),
    help="How many streams run at once in the streams workload. May be repeated.",
)
@click.option("--repeats", type=COUNT, default=3, help="Timed rounds of each workload.")
@click.option("--warmup", type=click.IntRange(min=0), default=1, help="Untimed rounds before them.")
@click.option("--prompt-tokens", type=COUNT, default=1000, help="Length of the long prompt.")
@click.option(
    "--output-tokens",
    type=click.IntRange(min=2),
    default=128,
    help="Length of each stream's answer.",
)
@click.option(
    "--image-size",
    default="2048x512",
    type=image_size,
    metavar="WxH",
    help="The size of each image.",
)
@click.option(
    "--detail",
    type=click.Choice(["auto", "low", "high"]),
    default="auto",
    help="The detail of each image.",
)
@click.option(
    "--extra-body",
    default="{}",
    callback=_object,
    metavar="JSON",
    help="Fields to set in every request; null removes one.",
)
@click.option("--seed", type=int, help="Repeats a run's inputs, which a server may have cached.")
@click.option(
    "--deadline",
    type=Positive(finite=False),
    default=600.0,
    metavar="SECONDS",
    help="The time allowed for each request.",
)
@json_option
def bench(
    urls: tuple[str, ...],
    keys: tuple[str, ...],
    models: tuple[str, ...],
    names: tuple[str, ...],
    repeats: int,
    warmup: int,
    seed: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time servers side by side on the same work.

    Exits with 1 if a request failed or the servers did not do equal work.
    """
    import uvloop

    from replay.bench.report import print_report
    from replay.bench.run import measure
    from replay.bench.workloads import Options
    from replay.client import Client
    from vlserve.gateway.transport import LeanTransport
    from vlserve.resources import raise_file_limit

    raise_file_limit()
    each = zip(
        urls,
        _for_each("--api-key", keys, len(urls)),
        _for_each("--model", models, len(urls)),
        strict=True,
    )
    clients = [Client(url, key, model, transport=LeanTransport()) for url, key, model in each]
    if len({(client.url, client.model) for client in clients}) < len(clients):
        raise UsageError("a server is named twice: its second turn would be timed on its cache")
    report = uvloop.run(
        measure(
            clients,
            list(dict.fromkeys(names or WORKLOADS)),
            Options(**options),
            repeats=repeats,
            warmup=warmup,
            seed=seed,
            progress=lambda line: click.echo(line, err=True),
        )
    )
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        print_report(report)
    if report["problems"]:
        raise SystemExit(1)
