"""vLLM's dump of the step that killed its engine, which names the requests that were in it."""

import re
from dataclasses import dataclass, field

from replay.importers.lines import Line

# A tensor in the dump breaks it into lines, and the logger begins each with this place.
CONTINUED = "dump_input.py:"

_SCHEDULED = re.compile(r"[(, ]num_scheduled_tokens=\{([^{}]*)\}")
_ENTRY = re.compile(r"(?:^|, )'?([^\s,']+)'?: \d")
_NEW = re.compile(r"\(req_id='?([^\s,']+)'?,")
# The engine adds a number for each of several answers, and a random ending.
_ADDED = re.compile(r"^\d+_(?=[a-z])|-[0-9a-f]{8}$")


@dataclass
class FatalStep:
    line: Line
    ids: list[str] = field(default_factory=list)

    def read(self, text: str) -> bool:
        """Whether the list is whole. Until then it has only the requests that began in the step."""
        if scheduled := _SCHEDULED.search(text):
            self.ids = _ENTRY.findall(scheduled[1])
        else:
            self.ids += _NEW.findall(text)
        return bool(scheduled)


def logged_id(engines_id: str) -> str:
    """The id in the request's other lines."""
    return _ADDED.sub("", engines_id)
