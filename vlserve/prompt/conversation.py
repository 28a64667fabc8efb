"""A client's `messages`, checked and brought into one form."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vlserve.errors import invalid
from vlserve.multimodal import limits
from vlserve.multimodal.attachment import Attachment, Kind
from vlserve.multimodal.jobs import EVERY_PAGE, Ranges
from vlserve.multimodal.options import pick_options

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_FIELDS: dict[str, tuple[Kind, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image": ("image", "image"),
    "video_url": ("video", "video_url"),
    "video": ("video", "video"),
}
FILE_TYPES = ("file", "input_file")
_FILE_FIELDS = ("file_data", "file_url", "file_id")
_PAGES = re.compile(r"\s*([1-9][0-9]{0,8})\s*(-\s*([1-9][0-9]{0,8})?\s*)?")
_LONGEST_ARGUMENTS = 1 << 20  # that are parsed, which takes many times their size
FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form: JPEG frames, separated by commas


class Text(Struct, frozen=True):
    param: str
    text: str


class ToolCall(Struct, frozen=True):
    param: str
    id: str | None
    name: str
    arguments: Any  # an object, or the client's string where that is not one


class Message(Struct, frozen=True, kw_only=True):
    param: str
    role: str
    parts: tuple[Text | Attachment, ...]
    listed: bool = False  # the content came as parts: some templates tell the difference
    name: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    reasoning: str | None = None


def parse_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise invalid("messages must be a list of at least one message", "messages")
    if len(messages) > limits.MESSAGES:
        raise invalid(f"{len(messages):,} messages; the limit is {limits.MESSAGES:,}", "messages")
    lists = (m.get(k) for m in messages if isinstance(m, dict) for k in ("content", "tool_calls"))
    parts = sum(len(value) for value in lists if isinstance(value, list))
    if parts > limits.PARTS:
        raise invalid(
            f"{parts:,} content parts and tool calls; the limit is {limits.PARTS:,}", "messages"
        )
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def content_parts(message: Any) -> list[Any]:
    """Of a message that has not been checked. One part may stand in the place of a list."""
    content = message.get("content") if isinstance(message, dict) else None
    return content if isinstance(content, list) else [content] if isinstance(content, dict) else []


def attachments(messages: list[Message]) -> list[Attachment]:
    return [part for m in messages for part in m.parts if isinstance(part, Attachment)]


def parse_media(media: dict[Kind, list[Any]]) -> list[Attachment]:
    """A completion's `multi_modal_data`. An item is what a chat's part of its kind would hold."""
    return [
        replace(_attachment({kind: item}, kind, kind, param), param=param)
        for kind, items in media.items()
        for index, item in enumerate(items)
        for param in [f"multi_modal_data.{kind}[{index}]"]
    ]


def with_pages(messages: list[Message], counts: list[int]) -> list[Message]:
    """Each attachment as often as it has pages, so that a template gives each its own place."""
    remaining = iter(counts)

    def repeated(part: Text | Attachment) -> list[Text | Attachment]:
        return [part] * (next(remaining) if isinstance(part, Attachment) else 1)

    return [
        replace(m, parts=tuple(p for part in m.parts for p in repeated(part))) for m in messages
    ]


def _message(message: Any, param: str) -> Message:
    if not isinstance(message, dict):
        raise invalid(f"{param} must be an object with a role and content", param)
    role = _ROLES.get((_string(message, "role", param) or "").lower())
    if role is None:
        raise invalid(f"{param}.role must be one of {', '.join(_ROLES)}", f"{param}.role")
    for field in ("audio", "images"):
        if message.get(field):
            raise invalid(
                f"{param}.{field} is not supported; content takes text, image_url, "
                "video_url and file",
                f"{param}.{field}",
            )
    content = message.get("content")
    if content is None and role in ("user", "system"):
        raise invalid(f"{param}.content is required", f"{param}.content")
    parts = _content(content, f"{param}.content")
    if refusal := _string(message, "refusal", param):
        parts.append(Text(f"{param}.refusal", refusal))
    return Message(
        param=param,
        role=role,
        parts=tuple(parts),
        listed=isinstance(content, list | dict),
        name=_string(message, "name", param),
        calls=_calls(message, param),
        call_id=_string(message, "tool_call_id", param),
        reasoning=_string(message, "reasoning_content", param)
        or _string(message, "reasoning", param),
    )


def _content(content: Any, param: str) -> list[Text | Attachment]:
    if content is None:
        return []
    if isinstance(content, list):
        return [parse_part(part, f"{param}[{i}]") for i, part in enumerate(content)]
    if isinstance(content, str | dict):
        return [parse_part(content, param)]
    raise invalid(f"{param} must be a string or a list of parts", param)


def parse_part(part: Any, param: str) -> Text | Attachment:
    if isinstance(part, str):
        return Text(param, part)
    if not isinstance(part, dict):
        raise invalid(f"{param} must be an object with a type", param)
    present = [f for f in (*_TEXT_FIELDS, *_MEDIA_FIELDS, "file") if part.get(f) not in (None, "")]
    if len(present) > 1:
        raise invalid(f"{param} holds {' and '.join(present)}; send each as its own part", param)
    kind = _string(part, "type", param) or (present[0] if present else "text")
    if kind in FILE_TYPES:
        return _file(part, param)
    if kind in _MEDIA_FIELDS:
        return _attachment(part, *_MEDIA_FIELDS[kind], param)
    if kind not in _TEXT_FIELDS:
        raise invalid(
            f"{param} has type {kind[:40]!r}; the known types are text, image_url, video_url "
            "and file",
            f"{param}.type",
        )
    field = _TEXT_FIELDS[kind]
    text = _string(part, field, param)
    if text is None or present not in ([], [field]):
        raise invalid(f"{param}.{field} is required in a part of this type", f"{param}.{field}")
    return Text(param, text)


def _attachment(part: dict[str, Any], kind: Kind, field: str, param: str) -> Attachment:
    # transformers' messages put the address in `url`, and clients mix the spellings.
    field = next((name for name in (field, f"{kind}_url", kind, "url") if part.get(name)), field)
    param, value = f"{param}.{field}", part.get(field)
    inner = value if isinstance(value, dict) else {"url": value}
    url, options = inner.get("url"), pick_options(part, inner, param=param)
    if kind == "video" and isinstance(url, str) and url.startswith(FRAME_LIST):
        frames = url[len(FRAME_LIST) :].split(",", limits.SAMPLED_FRAMES)
        url = [f"data:image/jpeg;base64,{frame}" for frame in frames]
    if isinstance(url, str):
        return Attachment(param, kind, (url,), False, options)
    if kind == "image" or not isinstance(url, list) or not url:
        either = " or a list of frames" if kind == "video" else ""
        raise invalid(f"{param} needs a url: a string{either}", param)
    if len(url) > limits.SAMPLED_FRAMES:
        raise invalid(f"{param} lists more frames than the limit of {limits.SAMPLED_FRAMES}", param)
    if not all(isinstance(frame, str) for frame in url):
        raise invalid(f"{param}: each frame must be an image URL, as a string", param)
    return Attachment(param, kind, tuple(url), True, options)


def _file(part: dict[str, Any], param: str) -> Attachment:
    """Its fields are inside `file`, or beside `type` as in the Responses API."""
    inner = part.get("file") or {}
    param = f"{param}.file"
    if not isinstance(inner, dict):
        raise invalid(f"{param} must be an object with file_data or file_id", param)
    fields = {
        name: value
        for holder in (part, inner)
        for name, value in holder.items()
        if value is not None
    }
    given = [name for name in _FILE_FIELDS if _string(fields, name, param)]
    if len(given) != 1:
        raise invalid(f"{param} needs exactly one of file_data, file_id and file_url", param)
    if given == ["file_id"]:  # a server has put its files' data in place by now
        raise invalid(f"{param}.file_id needs a server's Files API; send file_data", param)
    dpi = fields.get("dpi", limits.DPI)
    with suppress(msgspec.ValidationError):
        dpi = msgspec.convert(dpi, float, strict=False)
    if type(dpi) is not float or not limits.DPI_RANGE[0] <= dpi <= limits.DPI_RANGE[1]:
        message = "{}.dpi must be a number from {} to {}".format(param, *limits.DPI_RANGE)
        raise invalid(message, f"{param}.dpi")
    pages = _pages(fields["pages"], f"{param}.pages") if "pages" in fields else EVERY_PAGE
    options = pick_options(part, inner, param=param)
    return Attachment(param, "image", (fields[given[0]],), False, options, True, pages, dpi)


def _pages(value: Any, param: str) -> Ranges:
    wrong = invalid(f'{param} must list pages from 1 upwards, as in "1-3,7" or "10-"', param)
    if not isinstance(value, str | int) or len(text := str(value)) > limits.PAGES_CHARACTERS:
        raise wrong
    ranges: list[tuple[int, int | None]] = []
    for piece in text.split(","):
        if not (found := _PAGES.fullmatch(piece)):
            raise wrong
        first, last = int(found[1]), found[3] if found[2] else found[1]
        if last and int(last) < first:
            raise wrong
        ranges.append((first, int(last) if last else None))
    return tuple(ranges)


def _calls(message: dict[str, Any], param: str) -> tuple[ToolCall, ...]:
    listed = message.get("tool_calls") or []
    if not isinstance(listed, list):
        raise invalid(f"{param}.tool_calls must be a list", f"{param}.tool_calls")
    calls = [_call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(listed)]
    if message.get("function_call"):
        calls.append(_call(message["function_call"], f"{param}.function_call"))
    return tuple(calls)


def _call(call: Any, param: str) -> ToolCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not (name := _string(function, "name", param)):
        raise invalid(f"{param} must be a function call with a name", param)
    arguments = function.get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str) and len(arguments) <= _LONGEST_ARGUMENTS:
        # Templates expect an object. A model may have written something else, and that is kept.
        parsed = parse_arguments(arguments)
        arguments = arguments if parsed is None else parsed
    return ToolCall(param, _string(call, "id", param), name, arguments)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """A tool call's arguments, or None if they are not a whole JSON object."""
    try:
        return msgspec.json.decode(text, type=dict)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _string(holder: dict[str, Any], field: str, param: str) -> str | None:
    value = holder.get(field)
    if value is not None and not isinstance(value, str):
        raise invalid(f"{param}.{field} must be a string", f"{param}.{field}")
    return value
