"""Rewrites what a chat template has no place for into what it has. The text is already escaped."""

import json
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlserve.multimodal.attachment import Attachment, Kind
from vlserve.prompt.conversation import Message, Text, ToolCall

# The form of call that the Qwen templates teach, so that one parser reads every model's calls.
_TOOLS = """\
You can call these functions:
<tools>
{}
</tools>
To call one, answer in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class Abilities(Struct, frozen=True, kw_only=True):
    """What a template was seen to render."""

    string: bool  # content as a string
    parts: bool  # content as a list
    media: frozenset[Kind]  # parts of these kinds
    media_first: bool  # a message's images before its text, wherever they were
    system: bool  # a system message at the start
    later_system: bool
    names: bool
    tools: bool
    calls: bool  # an assistant's tool calls
    raw_arguments: bool  # a call's arguments that are not an object
    results: bool  # messages of the tool role


def adapt(messages: list[Message], tools: list[Any] | None, can: Abilities) -> list[Message]:
    messages = [_adapt_one(message, can) for message in messages]
    if tools and not can.tools:
        described = Text("tools", _TOOLS.format("\n".join(map(_json, tools))))
        system = Message(param="tools", role="system", parts=(described,))
        if messages[0].role == "system":
            messages[0] = _joined([messages[0], system])
        else:
            messages.insert(0, system)
    if not (can.system and can.later_system):
        messages = _fold_system(messages, can.system)
    return [replace(message, listed=_as_list(message, can)) for message in messages]


def _adapt_one(message: Message, can: Abilities) -> Message:
    param = message.param
    if message.name and message.role != "tool" and not can.names:
        message = _wrapped(message, f"{message.name}: ", "")
    if message.calls and not can.calls:
        calls = [_json({"name": c.name, "arguments": c.arguments}) for c in message.calls]
        text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
        spoken = any(not isinstance(p, Text) or p.text for p in message.parts)
        message = replace(_wrapped(message, "", f"\n{text}" if spoken else text), calls=())
    if not can.raw_arguments:
        message = replace(message, calls=tuple(map(_with_object, message.calls)))
    if message.role == "tool" and not can.results:
        wrapped = _wrapped(message, "<tool_response>\n", "\n</tool_response>")
        message = Message(param=param, role="user", parts=wrapped.parts, listed=message.listed)
    return message


def _with_object(call: ToolCall) -> ToolCall:
    """A call that a model left unfinished must not end the conversation."""
    plain = isinstance(call.arguments, dict)
    return call if plain else replace(call, arguments={"arguments": call.arguments})


def _fold_system(messages: list[Message], first_stays: bool) -> list[Message]:
    """Leading system messages become one. Any that cannot stay opens the user's next turn."""
    folded: list[Message] = []
    held: list[Message] = []
    for message in [*messages, None]:
        if message is not None and message.role == "system":
            held.append(message)
            continue
        if held and first_stays and not folded:
            folded.append(_joined(held))
        elif held and message is not None and message.role == "user":
            message = _joined([*held, message])
        elif held:
            folded.append(replace(_joined(held), role="user"))
        held = []
        if message is not None:
            folded.append(message)
    return folded


def _joined(messages: list[Message]) -> Message:
    """One message in the last one's role, with a blank line between the contents."""
    parts: list[Text | Attachment] = []
    for message in messages[:-1]:
        # Parts of a string content are joined by a newline, and parts of a list by nothing.
        parts += _wrapped(message, "", "\n\n" if messages[-1].listed else "\n").parts
    return replace(messages[-1], parts=(*parts, *messages[-1].parts))


def _wrapped(message: Message, before: str, after: str) -> Message:
    parts = list(message.parts)
    if before:
        first = parts[0] if parts else None
        if isinstance(first, Text):
            parts[0] = Text(first.param, before + first.text)
        else:
            parts.insert(0, Text(message.param, before))
    if after:
        last = parts[-1] if parts else None
        if isinstance(last, Text):
            parts[-1] = Text(last.param, last.text + after)
        else:
            parts.append(Text(message.param, after))
    return replace(message, parts=tuple(parts))


def _as_list(message: Message, can: Abilities) -> bool:
    if any(isinstance(part, Attachment) for part in message.parts):
        return bool(can.media)
    return can.parts and (message.listed or not can.string)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
