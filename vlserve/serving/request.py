"""What a client asks for, whichever protocol it speaks and whichever backend answers."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from vlserve.types import NoRepeat

MAX_N = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_TOKEN_LIST = 1024
MAX_BAD_WORDS = 128
MAX_PATTERN = 1024

Json = dict[str, Any]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Length = Annotated[int, Meta(ge=1)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
TokenIds = Annotated[list[int], Meta(max_length=MAX_TOKEN_LIST)]
Word = Annotated[str, Meta(pattern=r"\S", max_length=MAX_STOP_LENGTH)]
PatternSize = Annotated[int, Meta(ge=0, le=MAX_PATTERN)]
ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]+\Z", max_length=128)]


class Repetition(Struct):
    """The answer ends once it closes with `min_count` copies of one block of tokens."""

    max_pattern_size: PatternSize = 0  # 0 is off
    min_pattern_size: PatternSize = 0
    min_count: Annotated[int, Meta(ge=0, le=1 << 20)] = 0


class Sampling(Struct, kw_only=True):
    """How tokens are drawn, and when to stop. None is the checkpoint's default."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_tokens: Length | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    seed: Annotated[int, Meta(description="64 bits. -1 means none.")] = -1
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, description="0 and -1 keep all tokens.")] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_TOKEN_LIST)
    ] = {}
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Word], Meta(max_length=MAX_BAD_WORDS)] = []
    repetition_detection: Repetition | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class Chat(Struct, kw_only=True):
    """A conversation, in the form that chat templates take. The prompt builder checks it."""

    messages: list[Json]
    tools: list[Json] | None = None  # as the client wrote them: templates show keys in order
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Json | None = None
    processor_kwargs: Json | None = None


class Prompts(Struct, kw_only=True):
    """Texts or token ids to continue as they are. Each gets `n` choices in turn."""

    prompts: list[str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False  # the answer starts with its prompt
    only_echo: bool = False
    # For a single text, which holds the model's own placeholder for each item.
    media: dict[Literal["image", "video"], list[Any]] = {}
    processor_kwargs: Json | None = None


class Format(Struct):
    """What the answer must look like."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # for `json`, a schema or its text
    param: str  # the field to blame for it


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tools(Struct, kw_only=True):
    """The functions that the answer may call."""

    functions: list[Function]
    required: bool = False
    parallel: bool = True


class Reasoning(Struct, kw_only=True):
    wanted: bool | None = None  # None leaves it to the chat template
    budget: int | None = None  # in tokens
    separate: bool | None = None  # from the text; None leaves it to --reasoning-parser
    include: bool = True  # in the reply, once it is separate


class Request(Struct, kw_only=True):
    input: Chat | Prompts
    sampling: Sampling
    format: Format | None = None
    tools: Tools | None = None
    logprobs: int | None = None  # how many alternatives to score; None scores nothing
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    reasoning: Reasoning = field(default_factory=Reasoning)
    no_repeat: NoRepeat | None = None
    prediction: str = ""  # the answer that the client expects
    stream: bool = False  # events reach the client as they come, and cannot be taken back
    unsupported: dict[str, str] = {}  # fields that another engine may apply, and why ours cannot

    # The same request in the form that is stored and forwarded: a body of OpenAI's chat or
    # completions, with the fields that we do not know. It is never changed.
    endpoint: str
    body: Json

    id: str = ""
    background: bool = False  # a batch line, which yields to live requests
    arrival: float = field(default_factory=time.monotonic)
    nbytes: int = 0  # of the body as it came, and of any stored turns that it continues
    files: dict[str, bytes] = {}  # by URL: the backend adds each image or video as it reads it
