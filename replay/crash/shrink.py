"""Shrink what the requests at fault hold: turns, parts, pixels, text and generated tokens."""

import asyncio
import base64
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs
from PIL import Image

from replay.crash import edits
from replay.crash.search import Search, reduce
from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.journal import bodies
from vlserve.journal.bodies import Place
from vlserve.journal.bundle import Bundle, stored_spans
from vlserve.multimodal import images
from vlserve.multimodal.jobs import BadMedia
from vlserve.multimodal.sources import scheme
from vlserve.prompt.conversation import attachments, parse_messages
from vlserve.protocols.openai import read
from vlserve.serving.prepare import Preparer
from vlserve.spec import Checkpoint
from vlserve.types import Prompt

Json = dict[str, Any]

# A fault that needs a long text would otherwise cost a trial for each of its words.
MAX_PIECES = 64
SMALLEST_SIDE = 32
# They do not reach the engine, or reach it only as text, and may say who the user is.
OPTIONAL_FIELDS = (("tools", "tool_choice"), ("user", "metadata", "safety_identifier"))


def shrink_requests(search: Search, settings: Settings, checkpoint: Checkpoint) -> list[str]:
    """Returns a note on each request that had to stay as it was."""
    images.configure()
    notes = []
    _shrink_outputs(search)
    with asyncio.Runner() as loop:
        preparer = Preparer(settings, checkpoint)

        def prompts(endpoint: str, body: Json) -> list[Prompt]:
            if "messages" in body:
                found = attachments(parse_messages(body["messages"]))
                if any(scheme(url) not in ("", "data") for part in found for url in part.urls):
                    raise ApiError(400, "invalid_image", "one of its files is not in the bundle")
            return [draw.prompt for draw in loop.run(preparer.prepare(read(endpoint, body))).draws]

        try:
            shrinkers = []
            for key, request in list(search.best.requests.items()):
                shrinker = _RequestShrinker(search, key, prompts)
                if problem := shrinker.begin():
                    notes.append(f"Request {request.id} is not shrunk: {problem}")
                else:
                    shrinkers.append(shrinker)
            # Every trial runs all the requests, so the dearest parts of each go first.
            kind = _RequestShrinker
            for stage in (kind.shrink_structure, kind.shrink_images, kind.shrink_texts):
                for shrinker in shrinkers:
                    stage(shrinker)
        finally:
            loop.run(preparer.close())
    for seq in list(search.best.sequences):
        if edits.cache_hit(search.best, seq):
            search.attempt(edits.rewritten(search.best, search.best.sequences[seq], keep_hit=False))
    return notes


def _shrink_outputs(search: Search) -> None:
    for seq in list(search.best.sequences):
        bundle = search.best
        if (sequence := bundle.sequences.get(seq)) is None:
            continue
        ends = [c.end for step in bundle.steps for c in step.chunks if c.seq == seq]
        used = sequence.output[: max(0, max(ends, default=0) - len(sequence.token_ids))]
        sequence = structs.replace(sequence, output=used)
        search.attempt(replace(bundle, sequences={**bundle.sequences, seq: sequence}))
        for kept in ((), used[-1:]):
            shorter = structs.replace(sequence, output=kept)
            useful = len(kept) < len(used) and seq in search.best.sequences
            if useful and search.attempt(edits.rewritten(search.best, shorter)):
                break


class _RequestShrinker:
    def __init__(
        self, search: Search, key: str, prompts: Callable[[str, Json], list[Prompt]]
    ) -> None:
        self._search = search
        self._key = key
        self._prompts = prompts
        self._body: Json = {}
        self._draws: dict[int, int] = {}  # which of the request's prompts each sequence has

    def begin(self) -> str | None:
        """Why this request cannot be shrunk, if it cannot."""
        bundle = self._search.best
        request = bundle.requests.get(self._key)
        if request is None or request.body is None:
            return None
        self._body = bodies.join(request, bundle.media.__getitem__)
        try:
            tokens = [prompt.token_ids for prompt in self._prompts(request.endpoint, self._body)]
        except ApiError as error:
            return error.message
        for seq, sequence in bundle.sequences.items():
            if sequence.request == self._key:
                found = sequence.token_ids in tokens
                self._draws[seq] = tokens.index(sequence.token_ids) if found else 0
        same = all(bundle.sequences[seq].token_ids in tokens for seq in self._draws)
        if not same and not self._attempt(self._body):
            return "its body now makes another prompt; if the server had a --chat-template, pass it"
        return None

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
        for pattern in (r"\s*\S{1,24}|\s+", r"(?s)."):
            pieces = re.findall(pattern, _get(self._body, at))
            if pattern == r"(?s)." and len(pieces) > MAX_PIECES:
                break
            reduce(pieces, lambda kept: self._put(at, "".join(kept)), MAX_PIECES)

    def _shrink_image(self, at: Place) -> None:
        """A blank image is best, being no one's document. Failing that, a small one."""
        try:
            image = images.decode(base64.b64decode(_get(self._body, at).partition(",")[2]))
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
        if self._search.out_of_time or self._key not in self._search.best.requests:
            return False
        with contextlib.suppress(ApiError):
            if self._search.attempt(self._bundle_with(body)):
                self._body = body
                return True
        return False

    def _bundle_with(self, body: Json) -> Bundle | None:
        bundle = self._search.best
        request, media = bodies.split(bundle.requests[self._key], body, {})
        prompts = self._prompts(request.endpoint, body)
        pixels = {digest: p.data for prompt in prompts for digest, p in prompt.pixels.items()}
        changed: Bundle | None = replace(
            bundle,
            requests={**bundle.requests, self._key: request},
            media={**bundle.media, **media},
            pixels={**bundle.pixels, **pixels},
        )
        for seq, draw in self._draws.items():
            if changed is not None and (old := changed.sequences.get(seq)):
                prompt = prompts[min(draw, len(prompts) - 1)]
                new = structs.replace(old, token_ids=prompt.token_ids, spans=stored_spans(prompt))
                changed = changed if new == old else edits.rewritten(changed, new)
        return changed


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
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return bodies.data_url("image/png", file.getvalue())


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
