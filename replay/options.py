"""The kinds of option that `replay`, `validate` and `bench` share."""

import math
import re
from typing import Any

import click

COUNT = click.IntRange(min=1)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class Positive(click.FloatRange):
    """`click.FloatRange` lets NaN through. Unless `finite`, infinity may stand for no limit."""

    def __init__(self, finite: bool = True) -> None:
        super().__init__(min=0, min_open=True)
        self._finite = finite

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if self._finite and not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def image_size(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", value)
    if not match:
        raise click.BadParameter("give WIDTHxHEIGHT, each from 1 to 9999, as in 640x480")
    return int(match[1]), int(match[2])
