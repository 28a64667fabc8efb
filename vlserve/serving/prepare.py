"""From a request to prompts and sampling parameters. No engine is involved."""

import asyncio
import random
from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from vlserve.checkpoint.registry import family
from vlserve.config import Settings
from vlserve.errors import ApiError, invalid
from vlserve.messages import Capacity
from vlserve.prompt.builder import Built, PromptBuilder
from vlserve.serving import grammar, reasoning
from vlserve.serving.request import Chat, Json, Prompts, Request
from vlserve.serving.sampling import Overrides, answer_length, choice_seed, sampling_params
from vlserve.serving.tools import FORMATS, ToolFormat
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams, ThinkingBudget

# /tokenize counts prompts that are too long to serve, which is what people ask it for.
MAX_COUNTED_TOKENS = 1 << 18
_CHARACTERS_PER_TOKEN = 8  # more than any usual text has
_DESCRIBED = ("param", "kind", "page", "width", "height", "tokens", "spans", "grid", "rows", "cols")


class PreparedChoice(Struct, frozen=True):
    """The sequence that the engine runs for one choice of the reply."""

    prompt: Prompt
    params: SamplingParams
    echo: str = ""
    split: reasoning.Start | None = None  # set if its reasoning is to be split from its text


class Prepared(Struct, frozen=True, kw_only=True):
    request: Request
    seed: int
    choices: tuple[PreparedChoice, ...]  # `sampling.n` for each prompt in turn
    tool_format: type[ToolFormat]


class Preparer:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        on_fault: Callable[[str], object] | None = None,
    ) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        if settings.generation_config == "vllm":
            self._checkpoint = structs.replace(checkpoint, sampling_defaults={})
        self._overrides = Overrides(settings.override_generation_config)
        self._builder = PromptBuilder(settings, checkpoint, on_fault)
        self._checker = grammar.GrammarChecker()
        self._tool_format = FORMATS[family(checkpoint.family).tool_format]
        self._seeds = random.Random(settings.seed)
        self.tokenizer = self._builder.tokenizer
        self.max_model_len = settings.max_model_len or checkpoint.text.max_positions
        self._max_span_tokens = self.max_model_len

    async def start(self) -> None:
        await self._builder.start()

    async def close(self) -> None:
        await self._builder.close()

    def fit(self, capacity: Capacity) -> None:
        """Refuse from now on what this engine could not hold."""
        self.max_model_len = capacity.max_model_len
        self._max_span_tokens = capacity.encoder_cache_tokens

    async def prepare(self, request: Request) -> Prepared:
        """Raises `ApiError` for whatever is wrong with the request, cheapest checks first."""
        _refuse_unsupported(request)
        request = self._overrides.apply(request)
        sampling, tools = request.sampling, request.tools
        # Any server takes a seed of 31 bits, so a capture can be sent to any.
        seed = self._seeds.getrandbits(31) if sampling.seed == -1 else sampling.seed
        constraint = await grammar.for_answer(request.format) if request.format else None
        if tools:
            if tools.required:  # there is no text to stop, and a cut call would fit no schema
                sampling = structs.replace(sampling, stop=[], stop_token_ids=[])
                request = structs.replace(request, sampling=sampling)
            constraint = grammar.for_tools(tools, self._tool_format, self.tokenizer, constraint)
        source = constraint.source if constraint else None
        params = sampling_params(request, self._checkpoint, source)
        if constraint:
            await self._checker.check(constraint)
        built = await self._build(request, self.max_model_len - 1)
        if sampling.bad_words or request.prediction:
            params = await asyncio.to_thread(self._with_words, params, request)
        return Prepared(
            request=request,
            seed=seed,
            choices=tuple(self._choices(request, built, params, seed)),
            tool_format=self._tool_format,
        )

    async def tokenize(self, request: Request) -> Json:
        _refuse_unsupported(request)
        try:  # a video is sized to the context, so the real one comes first
            (built,) = await self._build(request, self.max_model_len - 1)
        except ApiError as error:
            if error.code != "context_length_exceeded" or self.max_model_len > MAX_COUNTED_TOKENS:
                raise
            (built,) = await self._build(request, MAX_COUNTED_TOKENS)
        return {
            "count": len(built.prompt.token_ids),
            "max_model_len": self.max_model_len,
            "tokens": built.prompt.token_ids,
            "images": [{key: getattr(media, key) for key in _DESCRIBED} for media in built.media],
        }

    async def _build(self, request: Request, longest: int) -> list[Built]:
        given = request.input
        if isinstance(given, Prompts) and given.media:
            (text,) = given.prompts
            assert isinstance(text, str)
            built = await self._builder.text_with_media(
                text,
                given.media,
                max_tokens=longest,
                max_span_tokens=self._max_span_tokens,
                add_special_tokens=given.add_special_tokens,
                processor_kwargs=given.processor_kwargs,
                files=request.files,
                background=request.background,
            )
            return [built]
        if isinstance(given, Prompts):
            build, special = self._builder.text, given.add_special_tokens
            return [
                await build(prompt, max_tokens=longest, add_special_tokens=special)
                for prompt in given.prompts
            ]
        variables = self._settings.default_chat_template_kwargs | (given.template_kwargs or {})
        built = await self._builder.chat(
            given.messages,
            max_tokens=longest,
            max_span_tokens=self._max_span_tokens,
            tools=given.tools,
            add_generation_prompt=given.add_generation_prompt,
            continue_final_message=given.continue_final_message,
            template_kwargs=variables,
            processor_kwargs=given.processor_kwargs,
            files=request.files,
            background=request.background,
        )
        return [built]

    def _choices(
        self, request: Request, built: Sequence[Built], params: SamplingParams, seed: int
    ) -> list[PreparedChoice]:
        sampling, echoes = request.sampling, [""] * len(built)
        if isinstance(request.input, Prompts) and request.input.echo:
            decode = self.tokenizer.decode
            echoes = [p if isinstance(p, str) else decode(p, False) for p in request.input.prompts]
        choices = []
        for each, echo in zip(built, echoes, strict=True):
            prompt = structs.replace(each.prompt, cache_salt=sampling.cache_salt)
            # The engine is sent a copy of the prompt for each choice.
            most = max(1, self._settings.max_queued_bytes // prompt.nbytes)
            if sampling.n > most:
                raise invalid(f"With a prompt of this size, n can be at most {most}.", "n")
            length = answer_length(sampling, len(prompt.token_ids), self.max_model_len)
            shared, split = self._with_reasoning(params, request, prompt)
            for index in range(sampling.n):
                own = structs.replace(
                    shared,
                    max_tokens=length,
                    seed=choice_seed(seed, index),
                    prompt_logprobs=None if index else request.prompt_logprobs,
                )
                choices.append(PreparedChoice(prompt, own, echo, split))
        return choices

    def _with_words(self, params: SamplingParams, request: Request) -> SamplingParams:
        """Adds the bad words and the prediction. Neither is in the prompt, so none is escaped."""
        encode, longest = self.tokenizer.encode, self.max_model_len
        words = [space + w.lstrip() for w in request.sampling.bad_words for space in ("", " ")]
        banned = dict.fromkeys(tuple(encode(word)) for word in words)
        expected = encode(request.prediction[: _CHARACTERS_PER_TOKEN * longest])[:longest]
        # A draft is run, and a tokenizer may have tokens for which the model has no row.
        known = tuple(token for token in expected if token < self._checkpoint.text.vocab_size)
        return structs.replace(params, bad_words=tuple(filter(None, banned)), prediction=known)

    def _with_reasoning(
        self, params: SamplingParams, request: Request, prompt: Prompt
    ) -> tuple[SamplingParams, reasoning.Start | None]:
        """Adds the reasoning's budget, and makes the grammar bind only after the reasoning.

        Also says how the answer starts, if its reasoning is to be split from its text.
        """
        asked, parser = request.reasoning, self._settings.reasoning_parser
        tokenizer = self.tokenizer
        separate = bool(parser or not asked.include) if asked.separate is None else asked.separate
        separate &= isinstance(request.input, Chat)
        waits = bool(params.grammar and (separate or parser))
        if not (separate or waits) and asked.budget is None:
            return params, None
        start = reasoning.start_of(prompt.token_ids, tokenizer)
        if start == "closed":
            return params, None
        opened = start == "opened"
        able = opened or tokenizer.token_id(reasoning.OPEN) is not None
        if able and asked.budget is not None:
            opening = tuple(tokenizer.encode(reasoning.OPEN))
            closing = tuple(tokenizer.encode(reasoning.CLOSE))
            budget = ThinkingBudget(asked.budget, opening, closing, opened)
            params = structs.replace(params, thinking_budget=budget)
        # Instruct models have the token too, and a grammar that offered it might get it.
        if params.grammar and waits and (opened or (able and (parser or asked.wanted))):
            later = grammar.after_reasoning(params.grammar, opened, tokenizer)
            params = structs.replace(params, grammar=later)
        return params, start if separate else None


def _refuse_unsupported(request: Request) -> None:
    for param, message in request.unsupported.items():
        raise invalid(message, param, "unsupported_parameter")
