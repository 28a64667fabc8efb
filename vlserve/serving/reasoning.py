"""A model's reasoning, which stands between two tags at the start of its answer."""

from collections.abc import Sequence
from typing import Literal

from vlserve.prompt.tokenizer import Tokenizer
from vlserve.serving.detokenize import StopStrings

OPEN = "<think>"
CLOSE = "</think>"

# What a chat template did: it opened the reasoning, closed an empty one, or left it to the model.
Start = Literal["opened", "closed", "free"]


def start_of(prompt: Sequence[int], tokenizer: Tokenizer) -> Start:
    tail = tokenizer.decode(prompt[-2 * len(CLOSE) :], False).rstrip()
    return "opened" if tail.endswith(OPEN) else "closed" if tail.endswith(CLOSE) else "free"


class ReasoningParser:
    """Splits text as it streams. The line breaks beside the tags are dropped."""

    def __init__(self, opened: bool) -> None:
        self.inside = opened
        self._undecided = not opened
        self._after_tag = opened
        self._held = ""  # what may be the opening tag, or line breaks before the closing one
        self._close = StopStrings([CLOSE])

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the rest."""
        if self._undecided:
            text, self._held = self._held + text, ""
            head = text.lstrip()
            if len(head) < len(OPEN) and OPEN.startswith(head):
                self._held = text
                return "", ""
            self._undecided = False
            if head.startswith(OPEN):
                self.inside = self._after_tag = True
                text = head.removeprefix(OPEN)
        if not self.inside:
            return "", self._trimmed(text)
        thought = self._held + self._trimmed(self._close.feed(text))
        said = thought.rstrip("\n")
        self._held = thought[len(said) :]
        if not self._close.found:
            return said, ""
        self.inside, self._after_tag, self._held = False, True, ""
        return said, self._trimmed(self._close.rest)

    def finish(self, text: str) -> tuple[str, str]:
        reasoning, rest = self.feed(text)
        if self.inside:
            return reasoning + (self._held + self._close.flush()).rstrip("\n"), ""
        return reasoning, rest + self._held

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
