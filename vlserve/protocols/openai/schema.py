"""Request bodies: OpenAI's fields and vLLM's extensions. They also make the OpenAPI document."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from vlserve.serving.request import Function, Json, Length, Sampling, TokenIds, ToolName

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOKENIZE = "/tokenize"

MAX_CHOICES = 256  # prompts times n
MAX_TOOLS = 128
MAX_LOGPROBS = 20

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Natural = Annotated[int, Meta(ge=0, le=1 << 31)]
Choices = Annotated[list[str], Meta(min_length=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]

# The prompt builder checks messages itself, so their schema here only describes them.
_URL = {"type": "string", "description": "A data:, http(s): or file: URL."}
_PART = {
    "type": "object",
    "required": ["type"],
    "properties": {
        "type": {"enum": ["text", "image_url", "video_url", "file"]},
        "text": {"type": "string"},
        "image_url": {
            "type": "object",
            "properties": {"url": _URL, "detail": {"enum": ["auto", "high", "low"]}},
        },
        "video_url": {"type": "object", "properties": {"url": _URL}},
        "file": {
            "type": "object",
            "description": "A PDF, a TIFF or an image. Each page is an image, in order.",
            "properties": {
                "file_data": _URL,
                "file_id": {"type": "string", "description": "From POST /v1/files."},
                "pages": {"type": "string", "description": 'As in "1-3,7". Default: all.'},
                "dpi": {"type": "number", "description": "For a PDF. Default: 144."},
            },
        },
        "min_pixels": {"type": "integer"},
        "max_pixels": {"type": "integer"},
    },
}
_MESSAGE = {
    "required": ["role"],
    "properties": {
        "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
        "content": {"anyOf": [{"type": "string"}, {"type": "array", "items": _PART}]},
        "tool_calls": {"type": "array", "items": {"type": "object"}},
        "tool_call_id": {"type": "string"},
    },
}
Message = Annotated[Json, Meta(extra_json_schema=_MESSAGE)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Json | None = None  # where llama.cpp's clients put it


class StructuredOutputs(Struct):
    """Exactly one of these."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: Annotated[str, Meta(description="In llguidance's dialect of Lark.")] | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class FunctionName(Struct):
    name: ToolName


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] | None = None


class AllowedTools(Struct):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    """One function by name, or several."""

    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class TextPart(Struct):
    text: str


class Prediction(Struct):
    """The answer that is expected. It speeds up decoding, and changes no token."""

    content: str | list[TextPart]
    type: Literal["content"] = "content"


class Xargs(Struct):
    """No run of this many tokens comes twice: in all of the answer, or within a window."""

    no_repeat_ngram_size: Natural | None = None
    ngram_size: Natural | None = None
    window_size: Natural | None = None
    whitelist_token_ids: TokenIds | None = None


class Thinking(Struct):
    """As Anthropic, DeepSeek and SGLang spell it."""

    type: str = "enabled"
    budget_tokens: Natural | None = None


class ReasoningOptions(Struct):
    """As OpenRouter and SGLang spell it."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Natural | None = None
    exclude: bool | None = None


class Generate(Sampling, kw_only=True):
    """What both endpoints take."""

    model: Annotated[Any, Meta(extra_json_schema={"type": "string"})] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Length | None = None
    return_token_ids: bool = False
    prompt_logprobs: Alternatives | bool = False
    prediction: Prediction | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=1 << 31)] = -1
    mm_processor_kwargs: Json | None = None
    vllm_xargs: Xargs | None = None
    no_repeat_ngram_size: Natural = 0
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Other spellings of `structured_outputs`.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    regex: str | None = None


class ChatRequest(Generate, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    separate_reasoning: bool | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: ReasoningOptions | None = None


class CompletionRequest(Generate, kw_only=True):
    prompt: Annotated[
        str | list[str | int | list[int]],
        Meta(description="A text, a list of token ids, or a list of either."),
    ]
    logprobs: Alternatives | bool = False
    echo: bool = False
    add_special_tokens: bool = True
    multi_modal_data: Annotated[
        dict[Literal["image", "video"], list[Any]],
        Meta(description="Lists of URLs under image and video: one for each placeholder."),
    ] = {}
