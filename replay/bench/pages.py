"""Pages of a report whose every word is known: plain text, with a table, and in two columns."""

import random
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from PIL import Image, ImageFilter

from replay.bench import pdf
from replay.bench.prose import SECTIONS
from vlserve.multimodal.decoders import open_document

LAYOUTS = ("text", "table", "columns")
_LEFT, _WIDTH, _TOP, _BOTTOM, _GUTTER = 66, 480, 730, 45, 24  # in points
_SIZE = 10  # of the paragraphs' type
_LETTER_WIDTH = 0.42  # of Times, as a share of its size, with room for a line of wide letters
_MONTHS = ("January", "February", "March", "April", "June", "July", "August", "October")
_DISTRICTS = ("Harbour", "Old Town", "Riverside", "Uplands", "Market", "Station", "West End")
_MARKUP = re.compile(r"<[^<>]*>|[#*|]|-{3,}")


@dataclass(frozen=True)
class Page:
    layout: str
    content: str  # for `pdf.write`
    text: str  # all that it shows, in reading order

    def image(self) -> Image.Image:
        return open_document(pdf.write([self.content])).render(0)

    def scan(self) -> Image.Image:
        """Grey, soft and a little askew."""
        turned = self.image().convert("L").rotate(0.3, Image.Resampling.BICUBIC, fillcolor=255)
        return turned.filter(ImageFilter.GaussianBlur(0.5)).point(lambda level: 20 + 0.88 * level)


def pages(seed: int | None = None) -> Iterator[Page]:
    """The layouts in turn, without end. No two pages are alike, and none repeats a paragraph."""
    rng = random.Random(seed)
    for layout in cycle(LAYOUTS):
        sheet, sections = _Sheet(), rng.sample(SECTIONS, len(SECTIONS))
        sheet.lines([f"Report {rng.randrange(10**5, 10**6)} to the council"], "Bold", 17)
        if layout == "columns":
            top, width = sheet.y, (_WIDTH - _GUTTER) // 2
            for x in (_LEFT, _LEFT + width + _GUTTER):
                sheet.x, sheet.y = x, top
                sheet.fill(sections, width)
        else:
            if layout == "table":
                sheet.fill(sections, _WIDTH, bottom=500)
                sheet.table("Table 1. Requests received, by district", _figures(rng))
            sheet.fill(sections, _WIDTH)
        # Shifted, so that no tile of it is in a cache, even where two pages share a paragraph.
        shift = f"1 0 0 1 {rng.uniform(-9, 9):.2f} {rng.uniform(-9, 9):.2f} cm\n"
        yield Page(layout, shift + "".join(sheet.content), " ".join(sheet.words))


def word_error_rate(truth: str, answer: str) -> float:
    """Words changed, added or left out, as a share of the true ones. Markup does not count."""
    expected, found = (_MARKUP.sub(" ", text).split() for text in (truth, answer))
    distances = list(range(len(found) + 1))
    for count, word in enumerate(expected, 1):
        before, distances = distances, [count]
        for at, other in enumerate(found):
            distances.append(
                min(before[at] + (word != other), before[at + 1] + 1, distances[at] + 1)
            )
    return distances[-1] / len(expected)


def _figures(rng: random.Random) -> list[list[str]]:
    months = sorted(rng.sample(_MONTHS, 4), key=_MONTHS.index)
    rows = [["District", *months, "Change"]]
    for district in rng.sample(_DISTRICTS, 6):
        counts = (f"{rng.randrange(100, 20_000):,}" for _ in months)
        rows.append([district, *counts, f"{rng.uniform(0, 30):.1f}%"])
    return rows


class _Sheet:
    """Sets text from the top down."""

    def __init__(self) -> None:
        self.x: float = _LEFT
        self.y: float = _TOP
        self.content: list[str] = []
        self.words: list[str] = []

    def lines(self, lines: Sequence[str], font: str, size: float) -> None:
        for line in lines:
            self._put(self.x, line, font, size)
            self.y -= 1.25 * size
        self.y -= 0.5 * size

    def fill(self, sections: list[tuple[str, str]], width: int, bottom: float = _BOTTOM) -> None:
        """Takes sections from the list for as long as they fit."""
        while True:
            heading, paragraph = sections[-1]
            lines = textwrap.wrap(paragraph, int(width / (_LETTER_WIDTH * _SIZE)))
            if self.y - 1.25 * _SIZE * (len(lines) + 1) < bottom:
                return
            sections.pop()
            self.y -= 0.5 * _SIZE
            self.lines([heading], "Bold", _SIZE + 1)
            self.lines(lines, "Roman", _SIZE)

    def table(self, caption: str, rows: list[list[str]]) -> None:
        self.lines([caption], "Sans", 10)
        width, height = _WIDTH // len(rows[0]), 18
        for number, row in enumerate(rows):
            for x, cell in zip(range(_LEFT, _LEFT + _WIDTH, width), row, strict=True):
                self.content.append(f"0.5 w {x} {self.y - 5:.1f} {width} {height} re S\n")
                self._put(x + 6, cell, "Sans" if number else "Bold", 10)
            self.y -= height
        self.y -= 8

    def _put(self, x: float, words: str, font: str, size: float) -> None:
        self.content.append(pdf.text(x, self.y, words, font, size))
        self.words.append(words)
