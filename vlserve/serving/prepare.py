"""From a request's body to prompts and sampling parameters. No engine is involved."""

import random
from collections.abc import Callable, Sequence
from typing import Any, cast

from msgspec import Struct, structs

from vlserve.config import Settings
from vlserve.errors import ApiError, invalid
from vlserve.messages import Capacity
from vlserve.prompt.builder import Built, PromptBuilder
from vlserve.protocols.openai import schema
from vlserve.protocols.openai.schema import (
    ChatRequest,
    CompletionRequest,
    Function,
    Json,
    NamedTool,
)
from vlserve.serving import grammar
from vlserve.serving.body import convert
from vlserve.serving.sampling import answer_length, choice_seed, sampling_params
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams

# /tokenize counts prompts that are too long to serve, which is what people ask it for.
MAX_COUNTED_TOKENS = 1 << 18
_DESCRIBED = ("param", "kind", "width", "height", "tokens", "spans", "grid", "rows", "cols")

Request = ChatRequest | CompletionRequest
Files = dict[str, bytes]  # by URL


class Draw(Struct, frozen=True):
    """One sequence for the engine, which makes one choice of the reply."""

    prompt: Prompt
    params: SamplingParams
    echo: str = ""


class Job(Struct, frozen=True, kw_only=True):
    request: Request
    seed: int
    draws: tuple[Draw, ...]  # `request.n` for each prompt in turn
    tools: tuple[str, ...]  # the functions that the answer may call
    max_calls: int | None


class Preparer:
    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        on_fault: Callable[[str], object] | None = None,
    ) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._builder = PromptBuilder(settings, checkpoint, on_fault)
        self._checker = grammar.GrammarChecker()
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

    async def prepare(
        self, endpoint: str, body: Json, files: Files | None = None, background: bool = False
    ) -> Job:
        """Raises `ApiError` for whatever is wrong with the request, cheapest checks first.

        `files` gets the bytes of each image or video as it is read.
        """
        request = self._read(body, chat=endpoint == schema.CHAT)
        # Any server takes a seed of 31 bits, so a capture can be sent to any.
        seed = self._seeds.getrandbits(31) if request.seed == -1 else request.seed
        functions = _callable(request) if isinstance(request, ChatRequest) else []
        single = isinstance(request, ChatRequest) and (
            isinstance(request.tool_choice, NamedTool) or not request.parallel_tool_calls
        )
        constraint = await grammar.for_answer(request)
        if functions:
            required = cast(ChatRequest, request).tool_choice != "auto"
            if required:  # there is no text to stop, and a call that was cut would fit no schema
                request = structs.replace(request, stop=[], stop_token_ids=[])
            constraint = grammar.for_tools(
                functions, self.tokenizer, required=required, parallel=not single, answer=constraint
            )
        params = sampling_params(request, self._checkpoint, constraint and constraint.source)
        if constraint:
            await self._checker.check(constraint)

        built = await self._build(request, body, self.max_model_len - 1, files, background)
        return Job(
            request=request,
            seed=seed,
            draws=tuple(self._draws(request, built, params, seed)),
            tools=tuple(function.name for function in functions),
            max_calls=1 if single else None,
        )

    async def tokenize(self, body: Json) -> Json:
        request = self._read(body, chat=body.get("prompt") is None or "messages" in body)
        if isinstance(request, CompletionRequest) and not isinstance(request.prompt, str):
            raise invalid("prompt must be a string.", "prompt")
        try:  # a video is sized to the context, so the real one comes first
            (built,) = await self._build(request, body, self.max_model_len - 1)
        except ApiError as error:
            if error.code != "context_length_exceeded" or self.max_model_len > MAX_COUNTED_TOKENS:
                raise
            (built,) = await self._build(request, body, MAX_COUNTED_TOKENS)
        return {
            "count": len(built.prompt.token_ids),
            "max_model_len": self.max_model_len,
            "tokens": built.prompt.token_ids,
            "images": [{key: getattr(media, key) for key in _DESCRIBED} for media in built.media],
        }

    def _read(self, body: Json, *, chat: bool) -> Request:
        request = convert(body, ChatRequest) if chat else convert(body, CompletionRequest)
        check_model(self._settings, request.model)
        schema.refuse_unsupported(body, request)
        if not -(1 << 63) <= request.seed < 1 << 64:
            raise invalid("seed must fit in 64 bits.", "seed")
        return request

    async def _build(
        self,
        request: Request,
        body: Json,
        longest: int,
        files: Files | None = None,
        background: bool = False,
    ) -> list[Built]:
        if isinstance(request, CompletionRequest):
            build, special = self._builder.text, request.add_special_tokens
            return [
                await build(prompt, max_tokens=longest, add_special_tokens=special)
                for prompt in _prompts(request)
            ]
        if request.continue_final_message and request.add_generation_prompt:
            message = "continue_final_message needs add_generation_prompt to be false or absent."
            raise invalid(message, "add_generation_prompt")
        # The client's own objects, since a template writes out every key in the order given.
        tools = body["tools"] if _callable(request) else None
        built = await self._builder.chat(
            request.messages,
            max_tokens=longest,
            max_span_tokens=self._max_span_tokens,
            tools=tools,
            add_generation_prompt=(
                request.add_generation_prompt is not False and not request.continue_final_message
            ),
            continue_final_message=request.continue_final_message,
            template_kwargs=request.chat_template_kwargs,
            processor_kwargs=request.mm_processor_kwargs,
            files=files,
            background=background,
        )
        return [built]

    def _draws(
        self, request: Request, built: Sequence[Built], params: SamplingParams, seed: int
    ) -> list[Draw]:
        echoes = [""] * len(built)
        if isinstance(request, CompletionRequest) and request.echo:
            decode = self.tokenizer.decode
            echoes = [p if isinstance(p, str) else decode(p, False) for p in _prompts(request)]
        draws = []
        for each, echo in zip(built, echoes, strict=True):
            prompt = each.prompt
            # The engine is sent a copy of the prompt for each choice.
            most = max(1, self._settings.max_queued_bytes // prompt.nbytes)
            if request.n > most:
                raise invalid(f"With a prompt of this size, n can be at most {most}.", "n")
            length = answer_length(request, len(prompt.token_ids), self.max_model_len)
            for index in range(request.n):
                own = structs.replace(params, max_tokens=length, seed=choice_seed(seed, index))
                draws.append(Draw(prompt, own, echo))
        return draws


def check_model(settings: Settings, name: object) -> None:
    served = settings.served_model_name
    if served and name and name != served:
        message = f"The model {str(name)[:200]!r} does not exist. This server has {served!r}."
        raise ApiError(404, "model_not_found", message, "model")


def _callable(request: ChatRequest) -> list[Function]:
    """The functions that the answer may call."""
    functions: dict[str, Function] = {}
    for index, tool in enumerate(request.tools):
        function, param = tool.function, f"tools[{index}].function"
        if functions.setdefault(function.name, function) is not function:
            raise invalid(f"Two tools are named {function.name}.", f"{param}.name")
        if (function.parameters or {}).get("type", "object") != "object":
            raise invalid("A function's parameters must be of type object.", f"{param}.parameters")
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        if choice.function.name not in functions:
            raise invalid(f"tools has no function named {choice.function.name}.", "tool_choice")
        return [functions[choice.function.name]]
    if choice == "required" and not functions:
        raise invalid("tool_choice is required, but there are no tools.", "tool_choice")
    return [] if choice == "none" else list(functions.values())


def _prompts(request: CompletionRequest) -> list[str | list[int]]:
    given: Any = request.prompt
    if isinstance(given, str):
        return [given]
    ids = sum(isinstance(item, int) for item in given)
    if not given or 0 < ids < len(given):
        raise invalid("prompt must be a text, a list of token ids, or a list of either.", "prompt")
    prompts: list[str | list[int]] = [given] if ids else given
    if len(prompts) * request.n > schema.MAX_CHOICES:
        raise invalid(f"Prompts times n is over {schema.MAX_CHOICES}, the limit.", "prompt")
    return prompts
