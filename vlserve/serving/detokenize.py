"""From tokens to text as they come, at a cost per token that does not grow with the answer."""

import codecs
from collections.abc import Sequence

from vlserve.prompt.tokenizer import Tokenizer


class StopStrings:
    """Passes text on up to the first stop string, holding back what may be the start of one.

    The stop string that ends first wins, so the result does not depend on how the text is cut.
    """

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._keep = keep
        self._held = ""
        self.found = ""  # the stop string
        self.rest = ""  # what came after it

    def feed(self, piece: str) -> str:
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found, self.rest, self._held = text[start:end], text[end:], ""
            return text[: end if self._keep else start]
        cut = next((at for at in range(len(text)) if self._may_start(text, at)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_start(self, text: str, at: int) -> bool:
        if text[at] not in self._initials:
            return False
        tail = text[at:]
        return any(stop.startswith(tail) for stop in self._stops)


class Detokenizer:
    """One answer's text. Only whole characters come out, and nothing of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        keep_stop: bool = False,
        skip_special: bool = True,
        visible: Sequence[str] = (),
        min_tokens: int = 0,
    ) -> None:
        """`visible` names special tokens that are text even when the others are skipped."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._keep_stop = keep_stop
        self._skip_special = skip_special
        self._visible = visible
        self._unguarded = min_tokens  # tokens to come before a stop string counts
        self._filter = StopStrings(stops, keep_stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.stop = ""  # the stop string that ended it
        self.length = 0  # characters decoded, held back or not

    def feed(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        self._unguarded -= 1
        guarded = self._unguarded < 0
        if self._skip_special and self._tokenizer.is_special(token):
            name = data.decode(errors="replace")
            if guarded and name in self._stops:
                text = self.flush()
                self.stop = name
                return text + name if self._keep_stop else text
            if name not in self._visible:
                return ""
        text = self._utf8.decode(data)
        self.length += len(text)
        if guarded:
            text = self._filter.feed(text)
            self.stop = self._filter.found
        return text

    def flush(self) -> str:
        """What was held back, once no token follows."""
        if self.stop:
            return ""
        return self._filter.feed(self._utf8.decode(b"", final=True)) + self._filter.flush()
