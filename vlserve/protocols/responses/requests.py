"""From a body of Responses to a chat's."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from vlserve.protocols.blocks import Transcript, function_tool, unsupported
from vlserve.protocols.openai.schema import MAX_TOOLS, Alternatives, Effort
from vlserve.serving.body import convert
from vlserve.serving.request import Json, Length

RESPONSES = "/v1/responses"
INPUT_TOKENS = "/v1/responses/input_tokens"

Content = str | list[Json]
_ITEMS = "Items: message, reasoning, function_call, function_call_output, item_reference."
_FILE_FIELDS = ("file_data", "file_id", "filename", "pages", "dpi")
_REFUSED = {
    "background": "use the Batch API",
    "conversation": "use previous_response_id",
    "previous_input_messages": "use previous_response_id",
    "prompt": "use instructions",
}


class FunctionTool(Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionChoice(Struct):
    type: str
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = []


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None


class ResponsesRequest(Struct, kw_only=True):
    """A chat's sampling fields work too."""

    input: Annotated[Content, Meta(description=_ITEMS)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Length | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] = []
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = {}


# Those that are not in the schema cannot change an answer here.
OWN_FIELDS = {
    *ResponsesRequest.__struct_fields__,
    *_REFUSED,
    *("stream_options", "truncation", "context_management", "max_tool_calls"),
}
RENAMED = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _Text(Struct):
    text: str = ""
    refusal: str = ""


class _Reasoning(Struct):
    content: list[_Text] = []
    summary: list[_Text] = []


class _Call(Struct):
    call_id: str
    name: str
    arguments: str = ""


class _Result(Struct):
    call_id: str
    output: Content


def read_fields(body: Json) -> tuple[ResponsesRequest, Json]:
    """The body, and a chat's fields but for its messages."""
    for name in filter(body.get, _REFUSED):
        raise unsupported(name, name, _REFUSED[name])
    wire = convert(body, ResponsesRequest)
    text = wire.text or TextConfig()
    wanted: Json | None = {"type": text.format.type} if text.format else None
    if wanted and text.format and text.format.type == "json_schema":
        wanted["json_schema"] = {"name": text.format.name or "answer", "schema": text.format.schema}
    scored = bool(wire.top_logprobs) or "message.output_text.logprobs" in wire.include
    return wire, {
        "max_tokens": wire.max_output_tokens,
        "stream": wire.stream,
        "response_format": wanted,
        "verbosity": text.verbosity,
        "reasoning_effort": wire.reasoning and wire.reasoning.effort,
        "logprobs": scored or None,
        "top_logprobs": wire.top_logprobs or None,
        **_tools(wire),
    }


def add_item(item: Json, at: str, transcript: Transcript) -> None:
    kind = item.get("type") or "message"
    if kind == "message":
        message = convert(item, _Message, at)
        if message.role == "assistant":
            transcript.assistant(at, text=_plain(message.content, f"{at}.content"))
        else:
            role = "user" if message.role == "user" else "system"
            transcript.add(role, _parts(message.content, f"{at}.content"), at)
    elif kind == "reasoning":
        thought = convert(item, _Reasoning, at)
        if text := "".join(part.text for part in thought.content or thought.summary):
            transcript.assistant(at, reasoning=text)
    elif kind == "function_call":
        call = convert(item, _Call, at)
        transcript.call(at, call.call_id, call.name, call.arguments)
    elif kind == "function_call_output":
        result = convert(item, _Result, at)
        transcript.add(
            "tool", _parts(result.output, f"{at}.output"), at, tool_call_id=result.call_id
        )
    else:
        raise unsupported(f"{at}.type", f"An item of type {kind}")


def _tools(wire: ResponsesRequest) -> Json:
    for index, tool in enumerate(wire.tools):
        if tool.type != "function":
            advice = "run it yourself, as a function"
            raise unsupported(f"tools[{index}].type", f"The tool {tool.type}", advice)
    choice: Any = wire.tool_choice
    if isinstance(choice, FunctionChoice):
        if choice.type == "function":
            choice = function_tool(choice.name, None, None, None)
        elif choice.type == "allowed_tools":
            names = [function_tool(tool.name, None, None, None) for tool in choice.tools]
            choice = {"type": choice.type, choice.type: {"mode": choice.mode, "tools": names}}
        else:
            raise unsupported("tool_choice.type", f"The tool {choice.type}")
    if not wire.tools and choice in ("auto", "none"):
        return {}
    tools = [function_tool(t.name, t.description, t.parameters, t.strict) for t in wire.tools]
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": wire.parallel_tool_calls}


def _plain(content: Content, at: str) -> str:
    if isinstance(content, str):
        return content
    for index, part in enumerate(content):
        if (kind := part.get("type")) not in ("output_text", "input_text", "text", "refusal"):
            raise unsupported(f"{at}[{index}].type", f"An assistant's part of type {kind}")
    texts = (convert(part, _Text, f"{at}[{index}]") for index, part in enumerate(content))
    return "".join(part.text + part.refusal for part in texts)


def _parts(content: Content, at: str) -> str | list[tuple[str, Json]]:
    if isinstance(content, str):
        return content
    return [(f"{at}[{index}]", _part(part)) for index, part in enumerate(content)]


def _part(part: Json) -> Json:
    """A part of any other type goes on as it is, since a chat may take it."""
    kind = part.get("type")
    given = {name: value for name, value in part.items() if value is not None and name != "type"}
    if kind in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    if kind == "input_file" or (kind == "input_image" and "file_id" in given):
        file = {"file_data": given["file_url"]} if "file_url" in given else {}
        return {"type": "file", "file": file | {k: given[k] for k in _FILE_FIELDS if k in given}}
    if kind == "input_image" and not isinstance(url := given.pop("image_url", None), dict):
        return {"type": "image_url", "image_url": {"url": url, **given}}
    return part
