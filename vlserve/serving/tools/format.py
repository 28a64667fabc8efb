"""What every form of tool call shares: calls stand between two tags, in a model's text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from vlserve.serving.detokenize import StopStrings
from vlserve.serving.events import Call
from vlserve.serving.request import Json, Tools


class ToolFormat(ABC):
    """The class gives the grammar of a call, and an instance finds the calls in one choice as it
    streams. What only looks like a call stays text.

    Each state takes what it can of `_buffer`, and says whether the next state should go on.
    """

    OPEN = "<tool_call>"
    CLOSE = "</tool_call>"

    def __init__(self, tools: Tools) -> None:
        self.done = False  # the one call that is allowed is whole, and the rest is of no interest
        self._functions = {function.name: function for function in tools.functions}
        self._parallel = tools.parallel
        self._state: Callable[[], bool] = self._in_text
        self._buffer = ""
        self._space = ""  # whitespace, which is dropped if it turns out to border on a call
        self._after_call = False
        self._begun = self._whole = 0
        self._text: list[str] = []
        self._calls: list[Call] = []

    @staticmethod
    @abstractmethod
    def rules(rule: str, name: str, schema: Json) -> Iterable[str]:
        """Lines of Lark that define `rule` as what stands between the tags of a call of `name`."""

    @abstractmethod
    def _in_tag(self) -> bool:
        """The state after `OPEN`. It leads back to `_in_text`."""

    def _cut_in_tag(self) -> None:
        """The answer has ended in `_in_tag`."""
        self._say(self.OPEN + self._buffer)

    @property
    def called(self) -> bool:
        """There are calls, and none was cut short or malformed."""
        return 0 < self._begun == self._whole

    def feed(self, text: str) -> tuple[str, list[Call]]:
        self._advance(text)
        return self._take()

    def finish(self, text: str) -> tuple[str, list[Call]]:
        self._advance(text)
        if self._state == self._in_tag:
            self._cut_in_tag()
        elif self._state == self._in_text and not self.done:
            self._say(self._buffer)
        if not self._after_call:
            self._text.append(self._space)
        self._buffer = self._space = ""
        return self._take()

    def _advance(self, text: str) -> None:
        self._buffer += text
        while not self.done and self._state():
            pass

    def _take(self) -> tuple[str, list[Call]]:
        taken = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return taken

    def _in_text(self) -> bool:
        tag = StopStrings([self.OPEN])
        text = tag.feed(self._buffer)
        self._say(text)
        self._buffer = tag.rest + tag.flush()
        if tag.found:
            self._state = self._in_tag
        return bool(tag.found)

    def _say(self, text: str) -> None:
        words = text.rstrip()
        if words:
            self._text.append(self._space + words)
            self._space, self._after_call = "", False
        self._space += text[len(words) :]

    def _begin_call(self, name: str) -> None:
        self._calls.append(Call(self._begun, name, ""))
        self._begun += 1
        self._space, self._after_call = "", True

    def _add_arguments(self, text: str) -> None:
        if self._calls:
            self._calls[-1].arguments += text
        elif text:
            self._calls.append(Call(self._begun - 1, None, text))

    def _end_call(self, whole: bool) -> None:
        self._whole += whole
        self.done = not self._parallel
