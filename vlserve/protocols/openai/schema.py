"""Request bodies: OpenAI's fields and vLLM's extensions. They also make the OpenAPI document."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from vlserve.serving.request import Function, Json, Length, Sampling, ToolName

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOKENIZE = "/tokenize"

MAX_CHOICES = 256  # prompts times n
MAX_TOOLS = 128
MAX_LOGPROBS = 20

Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]

# The prompt builder checks messages itself, so their schema here only describes them.
_URL = {"type": "string", "description": "A data:, http(s): or file: URL."}
_PART = {
    "type": "object",
    "required": ["type"],
    "properties": {
        "type": {"enum": ["text", "image_url", "video_url"]},
        "text": {"type": "string"},
        "image_url": {
            "type": "object",
            "properties": {"url": _URL, "detail": {"enum": ["auto", "high", "low"]}},
        },
        "video_url": {"type": "object", "properties": {"url": _URL}},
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
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: Annotated[str, Meta(description="In llguidance's dialect of Lark.")] | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class FunctionName(Struct):
    name: ToolName


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] | None = None


class Generate(Sampling, kw_only=True):
    """What both endpoints take."""

    model: Annotated[Any, Meta(extra_json_schema={"type": "string"})] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Length | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None


class ChatRequest(Generate, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None


class CompletionRequest(Generate, kw_only=True):
    prompt: Annotated[
        str | list[str | int | list[int]],
        Meta(description="A text, a list of token ids, or a list of either."),
    ]
    logprobs: Alternatives | bool = False
    echo: bool = False
    add_special_tokens: bool = True


_USE_STRUCTURED = "use structured_outputs or response_format"
# Fields of OpenAI's API and of other servers that would change the answer: the value that would
# not, and what to do instead.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "allowed_token_ids": (None, "use logit_bias"),
    "audio": (None, ""),
    "bad_words": ([], "use logit_bias"),
    "best_of": (1, "use n"),
    "cache_salt": (None, "serve with --no-enable-prefix-caching"),
    "chat_template": (None, "serve with --chat-template"),
    "documents": ([], "put them in a message"),
    "ebnf": (None, _USE_STRUCTURED),
    "function_call": ("none", "use tool_choice"),
    "functions": ([], "use tools"),
    "grammar": ("", _USE_STRUCTURED),
    "guided_choice": (None, _USE_STRUCTURED),
    "guided_grammar": (None, _USE_STRUCTURED),
    "guided_json": (None, _USE_STRUCTURED),
    "guided_regex": (None, _USE_STRUCTURED),
    "json_schema": (None, _USE_STRUCTURED),
    "length_penalty": (1, ""),
    "logits_processors": ([], ""),
    "lora_path": (None, ""),
    "media_io_kwargs": ({}, "use mm_processor_kwargs"),
    "mirostat": (0, ""),
    "modalities": (["text"], ""),
    "moderation": (None, ""),
    "no_stop_trim": (False, "use include_stop_str_in_output"),
    "prompt_embeds": (None, ""),
    "prompt_logprobs": (None, ""),
    "reasoning_effort": ("none", "use chat_template_kwargs"),
    "regex": (None, _USE_STRUCTURED),
    "repeat_penalty": (1, "use repetition_penalty"),
    "return_tokens_as_token_ids": (False, "use return_token_ids"),
    "stop_regex": ([], "use stop"),
    "suffix": ("", ""),
    "truncate_prompt_tokens": (None, ""),
    "typical_p": (1, ""),
    "use_beam_search": (False, ""),
    "verbosity": ("medium", ""),
    "web_search_options": (None, ""),
}
_UNSUPPORTED_IN = {
    ChatRequest: {**_UNSUPPORTED, "echo": (False, ""), "add_special_tokens": (False, "")},
    CompletionRequest: {**_UNSUPPORTED, "tools": ([], f"use {CHAT}")},
}


def unsupported(body: Json, wire: ChatRequest | CompletionRequest) -> dict[str, str]:
    """The fields that ask for what our engine does not do, each with its refusal."""
    found = {}
    for name in ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
        if wire.structured_outputs and body["structured_outputs"].get(name):
            found[f"structured_outputs.{name}"] = f"structured_outputs.{name} is not supported."
    if isinstance(wire, CompletionRequest) and wire.echo and wire.logprobs is not False:
        found["echo"] = "echo with logprobs is not supported: the prompt's tokens are not scored."
    table = _UNSUPPORTED_IN[type(wire)]
    for name in sorted(table.keys() & body.keys()):
        value, (neutral, advice) = body[name], table[name]
        # Functions are refused, so "auto" has none to call.
        harmless = (name, value) in (("best_of", wire.n), ("function_call", "auto"))
        if not (value is None or harmless or _means(value, neutral)):
            found[name] = f"{name} is not supported{': ' if advice else ''}{advice}."
    return found


def _means(value: Any, neutral: Any) -> bool:
    if neutral is None:
        return value is False
    try:
        return bool(msgspec.convert(value, type(neutral), strict=False) == neutral)
    except msgspec.ValidationError:
        return False
