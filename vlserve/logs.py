"""Logging for every process of the server. Only a real entry starts at a line's first column."""

import logging
import os
import re
import sys

LEVEL_VARIABLE = "VLSERVE_LOG_LEVEL"
LEVELS = ("debug", "info", "warning", "error")

# Whatever a terminal or a log reader may take for a line break, a command or a change of direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, but for tabs and line feeds."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        entry = super().format(record)
        if stack := getattr(record, "stack", ""):
            entry += "\n" + stack.rstrip()
        return printable(entry).replace("\n", "\n  | ")


def setup_logging() -> None:
    """Log to stderr: our own entries at the level in the environment, libraries from warnings."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    level = os.environ.get(LEVEL_VARIABLE, "").lower()
    logging.getLogger("vlserve").setLevel(level.upper() if level in LEVELS else logging.INFO)
