"""Run the scheduling and recovery simulation over many seeds."""

from collections import Counter

import click

from tests.support.simulation import simulate


@click.command(help=__doc__)
@click.option("--seeds", default=100_000, show_default=True)
@click.option("--first", default=0, show_default=True)
@click.option("--recurrent", is_flag=True, help="The model also keeps states in slots.")
def main(seeds: int, first: int, recurrent: bool) -> None:
    totals: Counter[str] = Counter()
    failures = 0
    for seed in range(first, first + seeds):
        try:
            totals += simulate(seed, recurrent)
        except Exception as error:
            failures += 1
            click.echo(f"seed {seed}: {error!r}")
    click.echo(f"{seeds} seeds, {failures} failed: {dict(totals)}")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
