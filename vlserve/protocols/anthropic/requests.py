"""From a body of Messages to a chat's."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from vlserve.errors import invalid
from vlserve.protocols.blocks import Transcript, function_tool, unsupported
from vlserve.protocols.openai.schema import MAX_TOOLS, Effort, Natural
from vlserve.serving.body import convert
from vlserve.serving.request import Json, Length

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

Content = str | list[Json]
Part = tuple[str, Json]  # a chat's content part, after its place in the client's body


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Content, Meta(description="Blocks: text, image, document, thinking, tool_use, tool_result.")
    ]


class ToolDefinition(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolUse(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: str
    budget_tokens: Natural | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(Struct, kw_only=True):
    """A chat's sampling fields work too."""

    messages: Annotated[list[Turn], Meta(min_length=1)]
    max_tokens: Length | None = None
    stream: bool = False
    system: Content = ""
    stop_sequences: list[str] | None = None
    tools: Annotated[list[ToolDefinition], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolUse | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its name in the beta
    mcp_servers: list[Any] = []


# Those that are not in the schema cannot change an answer here.
OWN_FIELDS = {
    *MessagesRequest.__struct_fields__,
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("container", "context_management"),
}
RENAMED = {"stop": "stop_sequences", "response_format": "output_config.format"}


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str


class _Call(Struct):
    id: str
    name: str
    input: Json = {}


class _Result(Struct):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class _Source(Struct):
    type: Literal["base64", "url", "file", "text", "content"]
    media_type: str | None = None
    data: str = ""
    url: str = ""
    file_id: str = ""
    content: Content = ""


class _Attachment(Struct):
    source: _Source
    title: str = ""
    context: str = ""
    citations: Json = {}


def as_chat(body: Json, transcript: Transcript) -> Json:
    """The chat's fields. Its messages are added to `transcript`."""
    wire = convert(body, MessagesRequest)
    if wire.mcp_servers:
        raise unsupported("mcp_servers", "mcp_servers", "call them yourself, as tools")
    if wire.system:
        transcript.add("system", _plain(wire.system, "system"), "system")
    for index, turn in enumerate(wire.messages):
        at = f"messages[{index}]"
        if turn.role == "assistant":
            _add_assistant(turn.content, at, transcript)
        elif turn.role == "system":
            transcript.add("system", _plain(turn.content, f"{at}.content"), at)
        else:
            _add_user(turn.content, at, transcript)
    config, thinking = wire.output_config or OutputConfig(), wire.thinking
    wanted = config.format or wire.output_format
    schema = wanted and {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": wanted.schema},
    }
    chat: Json = {
        "max_tokens": wire.max_tokens,
        "stream": wire.stream,
        "stop": wire.stop_sequences,
        "response_format": schema,
        "reasoning_effort": config.effort,
        **_tools(wire),
    }
    if thinking:
        variables = body.get("chat_template_kwargs") or {}
        if isinstance(variables, dict):
            chat["chat_template_kwargs"] = {
                "enable_thinking": thinking.type != "disabled"
            } | variables
        chat["thinking_token_budget"] = thinking.budget_tokens
        chat["include_reasoning"] = thinking.display != "omitted"
    if wire.messages[-1].role == "assistant":  # it is the start of the answer
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat


def _tools(wire: MessagesRequest) -> Json:
    for index, tool in enumerate(wire.tools):
        if tool.type not in (None, "custom"):
            advice = "describe your own tool, with an input_schema"
            raise unsupported(f"tools[{index}].type", f"The tool {tool.type}", advice)
    tools = [function_tool(t.name, t.description, t.input_schema, t.strict) for t in wire.tools]
    fields: Json = {"tools": tools or None}
    if use := wire.tool_choice:
        named = {"type": "function", "function": {"name": use.name}}
        fields["tool_choice"] = {"any": "required", "tool": named}.get(use.type, use.type)
        fields["parallel_tool_calls"] = not use.disable_parallel_tool_use
    return fields


def _blocks(content: Content, at: str) -> Iterator[tuple[str, Any, Json]]:
    """Each with its place and its type."""
    if isinstance(content, str):
        yield at, "text", {"text": content}
    else:
        yield from ((f"{at}[{i}]", block.get("type"), block) for i, block in enumerate(content))


def _plain(content: Content, at: str) -> str:
    return "\n\n".join(convert(block, _Text, here).text for here, _, block in _blocks(content, at))


def _add_assistant(content: Content, at: str, transcript: Transcript) -> None:
    transcript.assistant(at)
    for here, kind, block in _blocks(content, f"{at}.content"):
        if kind == "text":
            transcript.assistant(at, text=convert(block, _Text, here).text)
        elif kind == "thinking":
            transcript.assistant(at, reasoning=convert(block, _Thinking, here).thinking)
        elif kind == "tool_use":
            call = convert(block, _Call, here)
            transcript.call(at, call.id, call.name, msgspec.json.encode(call.input).decode())
        elif kind != "redacted_thinking":  # which only its author can read
            raise unsupported(f"{here}.type", f"An assistant's block of type {kind}")


def _add_user(content: Content, at: str, transcript: Transcript) -> None:
    """Results are messages of their own in a chat, and come before what the user adds."""
    if isinstance(content, str):
        return transcript.add("user", content, at)
    if not content:
        raise invalid(f"{at}.content is empty.", f"{at}.content")
    said: list[Part] = []
    for here, kind, block in _blocks(content, f"{at}.content"):
        if kind != "tool_result":
            said += _parts(here, kind, block)
            continue
        result = convert(block, _Result, here)
        parts = [_text(here, "Error: ")] if result.is_error else []
        parts += (p for each in _blocks(result.content, f"{here}.content") for p in _parts(*each))
        texts = [part["text"] for _, part in parts if part["type"] == "text"]
        shown = "".join(texts) if len(texts) == len(parts) else parts
        transcript.add("tool", shown, here, tool_call_id=result.tool_use_id)
    if said:
        transcript.add("user", said, at)


def _parts(at: str, kind: Any, block: Json) -> list[Part]:
    if kind == "text":
        return [_text(at, convert(block, _Text, at).text)]
    if kind not in ("image", "document"):
        raise unsupported(f"{at}.type", f"A block of type {kind}", "use text, image or document")
    given = convert(block, _Attachment, at)
    if given.citations.get("enabled"):
        raise unsupported(f"{at}.citations", "citations")
    source, at = given.source, f"{at}.source"
    parts = [_text(at, f"{line}\n") for line in (given.title, given.context) if line]
    if source.type == "text":
        return [*parts, _text(at, source.data)]
    if source.type == "content":
        return parts + [
            p for each in _blocks(source.content, f"{at}.content") for p in _parts(*each)
        ]
    if source.type == "file":
        return [*parts, (at, {"type": "file", "file": {"file_id": source.file_id}})]
    url = source.url or f"data:{source.media_type or ''};base64,{source.data}"
    if kind == "image":
        return [(at, {"type": "image_url", "image_url": {"url": url}})]
    options = {name: block[name] for name in ("pages", "dpi") if name in block}
    return [*parts, (at, {"type": "file", "file": {"file_data": url, **options}})]


def _text(at: str, text: str) -> Part:
    return at, {"type": "text", "text": text}
