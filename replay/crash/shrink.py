"""Shrink what a bundle's requests hold, and keep its sequences and steps in line with them."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from replay.crash import edits
from replay.crash.content import BodyShrinker, Json, shrink_bodies
from replay.crash.search import Search
from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.journal import bodies
from vlserve.journal.bundle import Bundle, stored_spans
from vlserve.multimodal.sources import scheme
from vlserve.prompt.conversation import attachments, parse_messages
from vlserve.protocols.openai import read
from vlserve.serving.prepare import Preparer
from vlserve.spec import Checkpoint
from vlserve.types import Prompt


def shrink_requests(search: Search, settings: Settings, checkpoint: Checkpoint) -> list[str]:
    """Returns a note on each request that had to stay as it was."""
    notes = []
    _shrink_outputs(search)
    with asyncio.Runner() as loop:
        preparer = Preparer(settings, checkpoint)

        def prompts(endpoint: str, body: Json) -> list[Prompt]:
            if "messages" in body:
                found = attachments(parse_messages(body["messages"]))
                if any(scheme(url) not in ("", "data") for part in found for url in part.urls):
                    raise ApiError(400, "invalid_image", "one of its files is not in the bundle")
            prepared = loop.run(preparer.prepare(read(endpoint, body)))
            return [choice.prompt for choice in prepared.choices]

        try:
            shrinkers = []
            for key, request in list(search.best.requests.items()):
                shrinker = _RequestShrinker(search, key, prompts)
                if problem := shrinker.begin():
                    notes.append(f"Request {request.id} is not shrunk: {problem}")
                else:
                    shrinkers.append(shrinker)
            shrink_bodies(shrinkers)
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


class _RequestShrinker(BodyShrinker):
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

    def _fails_with(self, body: Json) -> bool:
        if self._search.out_of_time or self._key not in self._search.best.requests:
            return False
        with contextlib.suppress(ApiError):
            return self._search.attempt(self._bundle_with(body))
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
