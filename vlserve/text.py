"""Bytes to text, for every file that people save: UTF-8, UTF-16 or UTF-32, with any line ends."""

import codecs
import gzip
import io
import json
import re
from pathlib import Path

# A byte that does not decode becomes a lone surrogate, so that a reader can name its line.
codecs.register_error("vlserve.mark", lambda error: ("\udcff", error.end))
NOT_TEXT = re.compile("[\ud800-\udfff]")


def as_text(file: io.BufferedReader | gzip.GzipFile) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "vlserve.mark")


def read_text(path: Path) -> str:
    with as_text(path.open("rb")) as file:
        text = file.read()
    if cause := damage(text):
        raise UnicodeError(cause)
    return text


def damage(text: str) -> str | None:
    """What to tell a user of a line or file that did not all decode."""
    if text.isascii() or not (found := NOT_TEXT.search(text)):
        return None
    return f"character {found.start() + 1} is cut short or not UTF-8: save the file as UTF-8"
