"""From a client's messages or prompt to a `Prompt`.

The steps go from cheap to costly, and each may refuse the request: its shape, its text, the files,
their headers, and only then their pixels.
"""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlserve.checkpoint.files import image_processor
from vlserve.checkpoint.registry import family
from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError, invalid
from vlserve.multimodal.allowance import Allowance
from vlserve.multimodal.attachment import Attachment, Kind
from vlserve.multimodal.layout import Budget, Layout
from vlserve.multimodal.loader import Decoded, Loader, Visual
from vlserve.multimodal.options import Defaults, every_frame
from vlserve.prompt.chat import ChatRenderer
from vlserve.prompt.conversation import attachments, parse_media, parse_messages, with_pages
from vlserve.prompt.length import encode_within, measure, refuse_long, too_long
from vlserve.prompt.structure import task_tokens
from vlserve.prompt.template import find_templates
from vlserve.prompt.tokenizer import SLOT_ID, Tokenizer, well_formed
from vlserve.spec import Checkpoint
from vlserve.tasks import each, in_thread_if
from vlserve.types import Grid, ImageSpan, Prompt

_SHORT = 2000  # characters of text that are quicker to handle here than in a thread
_TOKEN_LENGTH = 8  # characters: more of a text layer than this for each token is not tokenised
_VIDEO_CONTEXT = 128_000  # qwen-vl-utils gives video nine tenths of at most this


class Media(Struct, frozen=True, kw_only=True):
    """One image or video of a prompt."""

    param: str
    kind: Kind
    page: int | None  # of a document
    width: int
    height: int
    tokens: int  # of all its spans
    spans: int
    grid: Grid  # of each span
    rows: int  # of tiles; 0 when it is not tiled
    cols: int


class Built(Struct, frozen=True):
    prompt: Prompt
    media: list[Media] = []


class PromptBuilder:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        on_fault: Callable[[str], object] | None = None,
    ) -> None:
        """`on_fault` is told the kind of each fault of an image worker."""
        folder = Path(checkpoint.folder)
        self.tokenizer = Tokenizer(checkpoint)
        self._vocab_size = checkpoint.text.vocab_size
        self._geometry = None
        self._placeholders: dict[Kind, str] = {}
        self._fillers: dict[Kind, int] = {}
        if make_geometry := family(checkpoint.family).geometry:
            geometry = make_geometry(checkpoint, image_processor(folder))
            self._geometry, self._placeholders = geometry, geometry.placeholders
            self._fillers = {kind: self._id(token) for kind, token in geometry.fillers.items()}
        self._renderers = {
            name: ChatRenderer(source, self.tokenizer, self._placeholders)
            for name, source in find_templates(folder, settings.chat_template).items()
            if name in ("default", "tool_use")
        }
        # The model knows the tokens of its own template, whichever one is in use.
        templates = [text for renderer in self._renderers.values() for text in renderer.written]
        templates += find_templates(folder, None).values()
        self.tokenizer.allow(task_tokens(self.tokenizer, templates, self._geometry))
        abilities = [renderer.abilities for renderer in self._renderers.values()]
        if settings.chat_template and not any(can.string or can.parts for can in abilities):
            raise UsageError("--chat-template: the template does not write out a user's message")
        try:
            self._defaults = Defaults(settings.mm_processor_kwargs, "--mm-processor-kwargs")
        except ApiError as error:
            raise UsageError(error.message) from None
        self.loader = Loader(settings, on_fault or (lambda kind: None))

    async def start(self) -> None:
        if self._geometry is not None:
            self.loader.pool.warm()

    async def close(self) -> None:
        await self.loader.pool.close()

    async def text(
        self, prompt: str | list[int], *, max_tokens: int, add_special_tokens: bool = True
    ) -> Built:
        """A plain completion's prompt. It has no template, so control tokens in it are meant."""
        if isinstance(prompt, str):
            refuse_long(prompt, max_tokens, "prompt")

            def encode() -> list[int]:
                return encode_within(
                    self.tokenizer, well_formed(prompt), max_tokens, "prompt", add_special_tokens
                )

            ids = await in_thread_if(len(prompt) >= _SHORT, encode)
        else:
            ids = prompt
            if len(ids) > max_tokens:
                raise too_long(f"{len(ids):,}", max_tokens, "prompt")
        if not all(type(i) is int and 0 <= i < self._vocab_size for i in ids):
            raise invalid(f"token ids must be from 0 to {self._vocab_size - 1}", "prompt")
        if not ids:
            raise invalid("the prompt is empty", "prompt")
        return Built(Prompt(tuple(ids)))

    async def text_with_media(
        self,
        prompt: str,
        media: dict[Kind, list[Any]],
        *,
        max_tokens: int,
        max_span_tokens: int,
        add_special_tokens: bool,
        processor_kwargs: dict[str, Any] | None,
        files: dict[str, bytes],
        background: bool,
    ) -> Built:
        """A completion's prompt that holds the model's own placeholder for each item."""
        given = parse_media(media)
        self._check_counts(given)
        plain = await self.text(prompt, max_tokens=max_tokens)
        places: dict[int, Attachment] = {}
        for kind, placeholder in self._placeholders.items():
            starts = [found.start() for found in re.finditer(re.escape(placeholder), prompt)]
            items = [item for item in given if item.kind == kind]
            if len(starts) != len(items):
                counts = f"it has {len(starts)}, and multi_modal_data has {len(items)}"
                raise invalid(
                    f"the prompt needs a {placeholder} for each {kind}: {counts}", "prompt"
                )
            places |= dict(zip(starts, items, strict=True))
        defaults = Defaults(processor_kwargs or {}, "mm_processor_kwargs")
        items = self._with_defaults([item for _, item in sorted(places.items())], defaults)
        budget = _budget(items, len(plain.prompt.token_ids), max_tokens, max_span_tokens)
        with self.loader.reader.allowance(background) as allowance:
            opened = await self.loader.open_all(items, files, allowance, "multi_modal_data")
            return await self._with_media(
                well_formed(prompt),
                "prompt",
                opened,
                max_tokens,
                budget,
                allowance,
                add_special_tokens,
            )

    async def chat(
        self,
        messages: Any,
        *,
        max_tokens: int,
        max_span_tokens: int,
        tools: list[Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        template_kwargs: dict[str, Any] | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        files: dict[str, bytes] | None = None,
        background: bool = False,
    ) -> Built:
        """`files` gets each file's bytes by URL as they are read, also if the request then fails.

        Work in the `background` leaves a worker free for other requests.
        """
        renderer = self._renderer(bool(tools))
        defaults = Defaults(processor_kwargs or {}, "mm_processor_kwargs")
        extras = [tools, template_kwargs]

        def render(pages: list[int]) -> tuple[list[Attachment], str, list[int]]:
            conversation = parse_messages(messages)
            conversation = with_pages(conversation, pages) if pages else conversation
            items = attachments(conversation)
            self._check_counts(items)
            refuse_long([conversation, extras], max_tokens, "messages")
            flags = add_generation_prompt, continue_final_message
            text = renderer.render(conversation, tools, *flags, template_kwargs or {})
            return items, text, encode_within(self.tokenizer, text, max_tokens, "messages")

        long = measure([messages, extras], _SHORT) > _SHORT
        items, text, ids = await in_thread_if(long, partial(render, []))
        if not ids:
            raise invalid("the chat template made an empty prompt", "messages")
        if not items:
            return Built(Prompt(tuple(ids)))
        items = self._with_defaults(items, defaults)
        with self.loader.reader.allowance(background) as allowance:
            opened = await self.loader.open_all(items, {} if files is None else files, allowance)
            if any(len(pages) > 1 for pages in opened):
                _, text, ids = await asyncio.to_thread(render, [len(pages) for pages in opened])
                opened = [[page] for pages in opened for page in pages]
            budget = _budget(items, len(ids), max_tokens, max_span_tokens)
            return await self._with_media(text, "messages", opened, max_tokens, budget, allowance)

    def _renderer(self, with_tools: bool) -> ChatRenderer:
        name = "tool_use" if with_tools and "tool_use" in self._renderers else "default"
        if name not in self._renderers:
            advice = "use /v1/completions, or serve it with --chat-template"
            raise invalid(f"this model has no chat template: {advice}", "messages")
        return self._renderers[name]

    async def _with_media(
        self,
        text: str,
        param: str,
        opened: list[list[Visual]],
        max_tokens: int,
        budget: Budget,
        allowance: Allowance,
        add_special_tokens: bool = False,
    ) -> Built:
        """`opened` has what goes in the place of each of the text's placeholders."""
        visuals = [visual for pages in opened for visual in pages]
        layouts = [self._layout(visual, budget) for visual in visuals]
        in_spans = sum(layout.tokens for layout in layouts)
        if in_spans > max_tokens:
            raise too_long(f"more than {in_spans:,}", max_tokens, param, in_spans)

        text = self._expand(text, opened, layouts)
        encode = partial(self.tokenizer.encode_escaped, text, add_special_tokens)
        ids = await in_thread_if(len(text) >= _SHORT, encode)
        total = len(ids) + in_spans - sum(layout.spans for layout in layouts)
        if total > max_tokens:
            raise too_long(f"{total:,}", max_tokens, param, in_spans)

        pairs = list(zip(visuals, layouts, strict=True))
        decoded = await each(lambda pair: self.loader.decode(*pair, allowance), pairs)
        text_layer = await self._text_layer(decoded, max_tokens)
        prompt = self._assemble(ids, pairs, decoded, text_layer)
        return Built(prompt, [_media(*pair) for pair in pairs])

    async def _text_layer(self, decoded: list[Decoded], max_tokens: int) -> tuple[int, ...]:
        text = " ".join(page.text for page in decoded if page.text)[: max_tokens * _TOKEN_LENGTH]
        if not text:
            return ()
        ids = await asyncio.to_thread(self.tokenizer.encode_escaped, self.tokenizer.escape(text))
        return tuple(ids[:max_tokens])

    def _with_defaults(self, items: list[Attachment], defaults: Defaults) -> list[Attachment]:
        """A part's options go over the request's, and those over the server's."""
        chosen, videos = [], 0
        for item in items:
            base = defaults.of(item.kind, videos).over(self._defaults.of(item.kind, videos))
            options = item.options.over(base)
            if options.do_sample_frames is False and not item.listed:
                options = every_frame(options)
            chosen.append(replace(item, options=options))
            videos += item.kind == "video"
        return chosen

    def _check_counts(self, items: list[Attachment]) -> None:
        for item in items:
            if item.kind not in self._placeholders:
                raise invalid(f"{item.param}: this model takes no {item.kind}s", item.param)
        self.loader.check_counts(items)

    def _layout(self, visual: Visual, budget: Budget) -> Layout:
        assert self._geometry is not None
        item = visual.item
        lay_out = self._geometry.image if item.kind == "image" else self._geometry.video
        with item.named_in_errors(visual.page):
            return lay_out(visual.header, item.options, budget)

    def _expand(self, text: str, opened: list[list[Visual]], layouts: list[Layout]) -> str:
        """Users' text is escaped, so every placeholder in `text` is the template's."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._placeholders.values()))})", text)
        if pieces[1::2] != [self._placeholders[pages[0].item.kind] for pages in opened]:
            raise invalid("the chat template does not place each image exactly once", "messages")
        texts = (layout.text for layout in layouts)
        pieces[1::2] = ["".join(islice(texts, len(pages))) for pages in opened]
        return "".join(pieces)

    def _assemble(
        self,
        ids: list[int],
        pairs: list[tuple[Visual, Layout]],
        decoded: list[Decoded],
        text_layer: tuple[int, ...],
    ) -> Prompt:
        tokens: list[int] = []
        spans: list[ImageSpan] = []
        start = 0
        for (visual, layout), pieces in zip(pairs, decoded, strict=True):
            grid = layout.grid
            for digest, _ in pieces.spans:
                slot = ids.index(SLOT_ID, start)
                tokens += ids[start:slot]
                spans.append(ImageSpan(len(tokens), grid.tokens, grid, digest, layout.time_step))
                tokens += [self._fillers[visual.item.kind]] * grid.tokens
                start = slot + 1
        pixels = dict(piece for pieces in decoded for piece in pieces.spans)
        return Prompt((*tokens, *ids[start:]), tuple(spans), pixels, text_layer=text_layer)

    def _id(self, token: str) -> int:
        if (token_id := self.tokenizer.token_id(token)) is None:
            raise UsageError(f"the checkpoint's tokenizer has no {token} token")
        return token_id


def _budget(items: list[Attachment], text: int, max_tokens: int, max_span_tokens: int) -> Budget:
    """Videos share what `text` tokens leave of the context."""
    videos = sum(item.kind == "video" for item in items)
    room = min(int(0.9 * min(max_tokens + 1, _VIDEO_CONTEXT)), max_tokens - text)
    return Budget(max_span_tokens, room // max(videos, 1))


def _media(visual: Visual, layout: Layout) -> Media:
    return Media(
        param=visual.item.param,
        kind=visual.item.kind,
        page=visual.page,
        width=visual.header.width,
        height=visual.header.height,
        tokens=layout.tokens,
        spans=layout.spans,
        grid=layout.grid,
        rows=layout.rows,
        cols=layout.cols,
    )
