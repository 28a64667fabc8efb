"""Shrink a request's body while a fault stays: its turns, parts, pixels and text."""

import base64
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from PIL import Image

from replay.crash.reduce import reduce
from replay.images import data_url
from vlserve.journal import bodies
from vlserve.journal.bodies import Place
from vlserve.multimodal import decoders
from vlserve.multimodal.jobs import BadMedia

Json = dict[str, Any]

# A fault that needs a long text would otherwise cost a trial for each of its words.
MAX_PIECES = 64
SMALLEST_SIDE = 32
# They do not reach the engine, or reach it only as text, and may say who the user is.
OPTIONAL_FIELDS = (("tools", "tool_choice"), ("user", "metadata", "safety_identifier"))


def shrink_bodies(shrinkers: Sequence["BodyShrinker"]) -> None:
    """Every trial runs all the requests, so the slowest parts of each go first."""
    decoders.configure()
    kind = BodyShrinker
    for stage in (kind.shrink_structure, kind.shrink_images, kind.shrink_texts):
        for shrinker in shrinkers:
            stage(shrinker)


class BodyShrinker(ABC):
    _body: Json

    @abstractmethod
    def _fails_with(self, body: Json) -> bool:
        """Whether the fault comes back with this body. If so, it is kept."""

    def shrink_images(self) -> None:
        for at in _places(self._body, _is_image):
            self._shrink_image(at)

    def shrink_texts(self) -> None:
        for at in _places(self._body, _is_text):
            self._shrink_text(at)

    def shrink_structure(self) -> None:
        for fields in OPTIONAL_FIELDS:
            if not self._body.keys().isdisjoint(fields):
                self._attempt({k: v for k, v in self._body.items() if k not in fields})
        self._shrink_list(("messages",))
        self._shrink_list(("prompt",))
        for at in _places(self._body, _is_parts):
            self._shrink_list(at)

    def _shrink_list(self, at: Place) -> None:
        if isinstance(items := _get(self._body, at), list):
            reduce(items, lambda kept: self._put(at, kept), MAX_PIECES)

    def _shrink_text(self, at: Place) -> None:
        if not _get(self._body, at) or self._put(at, ""):
            return

        def fails(kept: list[str]) -> bool:
            return self._put(at, "".join(kept))

        words = reduce(re.findall(r"\s*\S{1,24}|\s+", _get(self._body, at)), fails, MAX_PIECES)
        if len(text := "".join(words)) <= MAX_PIECES:
            reduce(text, fails, MAX_PIECES)

    def _shrink_image(self, at: Place) -> None:
        """A blank image is best, being no one's document. Failing that, a small one."""
        try:
            image = decoders.open_document(
                base64.b64decode(_get(self._body, at).partition(",")[2])
            ).render(0)
        except (BadMedia, OSError, ValueError):
            return
        if at[-1] == "url":
            self._put((*at[:-1], "detail"), "low")
        if self._put(at, _png(Image.new("RGB", (SMALLEST_SIDE, SMALLEST_SIDE), "gray"))):
            return
        blank = Image.new("RGB", image.size, "gray")
        image = blank if self._put(at, _png(blank)) else image
        while smaller := next((s for s in _smaller(image) if self._put(at, _png(s))), None):
            image = smaller

    def _put(self, at: Place, value: Any) -> bool:
        return self._attempt(_with(self._body, at, value))

    def _attempt(self, body: Json) -> bool:
        if fails := self._fails_with(body):
            self._body = body
        return fails


def _smaller(image: Image.Image) -> Iterator[Image.Image]:
    """The whole at half the size, then each half."""
    width, height = image.size
    if min(width, height) >= 2 * SMALLEST_SIDE:
        yield image.reduce(2)
    if width >= 2 * SMALLEST_SIDE:
        yield image.crop((0, 0, width // 2, height))
        yield image.crop((width // 2, 0, width, height))
    if height >= 2 * SMALLEST_SIDE:
        yield image.crop((0, 0, width, height // 2))
        yield image.crop((0, height // 2, width, height))


def _png(image: Image.Image) -> str:
    return data_url(image, compress_level=3)


def _is_parts(at: Place, value: Any) -> bool:
    return isinstance(value, list) and (at[2:] == ("content",) or at[:-1] == ("prompt",))


def _is_image(at: Place, value: Any) -> bool:
    return isinstance(value, str) and value.startswith("data:") and bodies.holds_media(at)


def _is_text(at: Place, value: Any) -> bool:
    named = at[0] == "prompt" or "content" in at[-2:-1] or at[-1] in ("content", "text")
    return isinstance(value, str) and named and at[-1] != "type" and not bodies.holds_media(at)


def _places(body: Json, wanted: Callable[[Place, Any], bool]) -> list[Place]:
    def walk(value: Any, at: Place) -> Iterator[Place]:
        if wanted(at, value):
            yield at
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(item, (*at, key))

    return [at for field in ("messages", "prompt") for at in walk(body.get(field), (field,))]


def _get(body: Json, at: Place) -> Any:
    return body.get(str(at[0])) if len(at) == 1 else bodies.holder(body, at)[at[-1]]


def _with(holder: Any, at: Place, value: Any) -> Any:
    """A copy that shares all but the path to this place."""
    copy = holder.copy()
    copy[at[0]] = value if len(at) == 1 else _with(holder[at[0]], at[1:], value)
    return copy
