"""Run the scheduling and recovery simulation over many seeds.

On odd seeds the model has recurrent states, and on even ones it speculates.
"""

from collections import Counter

import click

from tests.support.simulation import simulate

REPORT_SEEDS = 1000


@click.command(help=__doc__)
@click.option("--seeds", default=300_000, show_default=True, help="Stop before this seed.")
@click.option("--first", default=0, show_default=True, help="Resume from this seed.")
def main(seeds: int, first: int) -> None:
    totals: Counter[str] = Counter()
    failures = 0
    for seed in range(first, seeds):
        try:
            totals += simulate(seed, recurrent=seed % 2 == 1)
        except Exception as error:
            failures += 1
            click.echo(f"seed {seed}: {error!r}")
        if (done := seed + 1) % REPORT_SEEDS == 0 or done == seeds:
            click.echo(f"seeds {first} up to {done}: {failures} failed; {dict(totals)}")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
