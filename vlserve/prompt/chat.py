"""Renders a conversation through a chat template, and sees that the template drops none of it."""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from vlserve.errors import ApiError, invalid
from vlserve.multimodal.attachment import Attachment, Kind
from vlserve.multimodal.options import Options
from vlserve.prompt.adapt import Abilities, adapt
from vlserve.prompt.conversation import Message, Text, ToolCall
from vlserve.prompt.template import compile_template
from vlserve.prompt.tokenizer import Tokenizer

_MARK = re.compile(r"mark([0-9]{1,6})kram", re.IGNORECASE)
_END = "\udfff"  # where a continued message stops; escaped text cannot hold it
_THINK = re.compile("(</?think>)")
_RESERVED = ("messages", "tools", "add_generation_prompt")


class ChatRenderer:
    """Its output is for `Tokenizer.encode_escaped`, with one placeholder per image or video."""

    def __init__(self, source: str, tokenizer: Tokenizer, placeholders: dict[Kind, str]) -> None:
        self._template = compile_template(source)
        self._tokenizer = tokenizer
        self._placeholders = placeholders
        self._knows_reasoning = "</think>" in source
        self.written = [source]  # and all that it wrote when it was probed
        self._as_text: set[Kind] = set()  # the template has no place for parts of these kinds
        self.abilities = self._probe()
        self._as_text = placeholders.keys() - self.abilities.media

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: dict[str, Any],
    ) -> str:
        if reserved := next((name for name in _RESERVED if name in variables), None):
            raise invalid(f"chat_template_kwargs cannot set {reserved}", "chat_template_kwargs")
        if continue_final_message and (messages[-1].role != "assistant" or messages[-1].calls):
            raise invalid(
                "continue_final_message needs a final assistant message with no tool calls",
                "continue_final_message",
            )
        try:
            tools, variables = self._escape(tools or None), self._escape(variables)
            messages = [self._escape_message(message) for message in messages]
        except RecursionError:
            raise invalid("tools or tool calls are nested too deeply", "messages") from None
        messages = adapt(messages, tools, self.abilities)
        variables |= {
            "tools": tools if self.abilities.tools else None,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        if lost := self._lost(messages, variables):
            raise invalid(f"this model's chat template has no place for {lost}", lost)
        if not continue_final_message:
            return self._run(messages, variables)
        text, end, rest = self._run(_mark_end(messages), variables).rpartition(_END)
        if not end:
            raise invalid("the chat template cannot continue this message", messages[-1].param)
        # A template that trims messages never showed the model one that ends in a space.
        return text if rest.startswith(" ") else text.rstrip()

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value

    def _escape_message(self, message: Message) -> Message:
        escape = self._escape
        # Each template has its own way with an answer's reasoning, which it finds by the tags.
        reasoned = (
            self._knows_reasoning
            and message.role == "assistant"
            and message.reasoning is None
            and any(isinstance(p, Text) and "</think>" in p.text for p in message.parts)
        )

        def escape_text(text: str) -> str:
            pieces = _THINK.split(text) if reasoned else [text]
            pieces[::2] = map(escape, pieces[::2])
            return "".join(pieces)

        return replace(
            message,
            parts=tuple(
                Text(p.param, escape_text(p.text)) if isinstance(p, Text) else p
                for p in message.parts
            ),
            calls=tuple(
                ToolCall(c.param, escape(c.id), escape(c.name), escape(c.arguments))
                for c in message.calls
            ),
            name=escape(message.name),
            call_id=escape(message.call_id),
            reasoning=escape(message.reasoning),
        )

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        context = {"tools": None, "documents": None, **self._tokenizer.named_tokens, **variables}
        try:
            return self._template.render(context, messages=[self._plain(m) for m in messages])
        except Exception as error:  # a template is a program, and may raise anything
            reason = json.dumps(self._tokenizer.unescape(str(error))[:300])
            raise invalid(f"the chat template refused the messages: {reason}", "messages") from None

    def _plain(self, message: Message) -> dict[str, Any]:
        """The message as templates expect it. They never see a URL."""
        content: str | list[dict[str, str]]
        if message.listed:
            content = [self._part(p) for p in message.parts or [Text(message.param, "")]]
        else:
            content = "\n".join(
                p.text if isinstance(p, Text) else self._placeholders[p.kind] for p in message.parts
            )
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
        fields = {
            "role": message.role,
            "content": content,
            "name": message.name,
            "tool_calls": calls or None,
            "tool_call_id": message.call_id,
            "reasoning_content": message.reasoning,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _part(self, part: Text | Attachment) -> dict[str, str]:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if part.kind in self._as_text:
            return {"type": "text", "text": self._placeholders[part.kind]}
        return {"type": part.kind}

    def _lost(self, messages: list[Message], variables: dict[str, Any]) -> str | None:
        """The first part that the template leaves out or moves, found by rendering marks.

        Images are matched to placeholders by order, so each one's placeholder must follow the mark
        that is put before it. Where images come first, their marks' order alone is known.
        """
        marked: list[Text | Attachment | ToolCall] = []

        def mark(item: Text | Attachment | ToolCall) -> str:
            marked.append(item)
            return f"mark{len(marked) - 1}kram"

        traced = [_traced(message, mark) for message in messages]
        pieces = _MARK.split(self._run(traced, variables))
        found = {int(n): (at, pieces[2 * at + 2]) for at, n in enumerate(pieces[1::2])}
        previous = -1
        for number, item in enumerate(marked):
            if number not in found:
                return item.param
            if isinstance(item, Attachment):
                at, following = found[number]
                placed = self.abilities.media_first or self._placeholders[item.kind] in following
                if at < previous or not placed:
                    return item.param
                previous = at
        return None

    def _probe(self) -> Abilities:
        def shown(*messages: Message, **variables: Any) -> str:
            try:
                text = self._run(list(messages), {"add_generation_prompt": True, **variables})
            except ApiError:
                return ""
            self.written.append(text)
            return text

        def say(role: str, text: str = "hello", **fields: Any) -> Message:
            return Message(param="", role=role, parts=(Text("", text),), **fields)

        word = "xyzzy"
        as_parts = shown(say("user", word, listed=True))
        listed = word in as_parts and f"'{word}'" not in as_parts and f'"{word}"' not in as_parts
        string = word in shown(say("user", word))
        form: dict[str, Any] = {"listed": listed and not string}
        user, reply = say("user", **form), say("assistant", **form)
        call = replace(reply, calls=(ToolCall("", "call00000", word, {}),))
        raw_call = replace(reply, calls=(ToolCall("", "call00000", "f", word),))
        result = say("tool", "plugh", call_id="call00000", **form)
        function = {"name": word, "description": "", "parameters": {"properties": {}}}
        pictures = [Attachment("", kind, (), False, Options()) for kind in self._placeholders]
        pictured = shown(replace(user, parts=(Text("", word), *pictures), listed=True))
        places = {kind: pictured.find(text) for kind, text in self._placeholders.items()}
        return Abilities(
            string=string,
            parts=listed,
            media=frozenset(kind for kind, at in places.items() if listed and at >= 0),
            media_first=any(0 <= at < pictured.find(word) for at in places.values()),
            system=word in shown(say("system", word, **form), user),
            later_system=word in shown(user, reply, say("system", word, **form), user),
            names=word in shown(replace(user, name=word)),
            tools=word in shown(user, tools=[{"type": "function", "function": function}]),
            calls=word in shown(user, call, result),
            raw_arguments=word in shown(user, raw_call, result),
            results="plugh" in shown(user, call, result),
        )


def _traced(message: Message, mark: Callable[[Text | Attachment | ToolCall], str]) -> Message:
    parts: list[Text | Attachment] = []
    for part in message.parts:
        if isinstance(part, Attachment):
            parts += [Text("", mark(part)), part]
        elif part.text:
            parts.append(Text("", mark(part)))
    calls = tuple(replace(call, name=mark(call), arguments={}) for call in message.calls)
    return replace(message, parts=tuple(parts), calls=calls)


def _mark_end(messages: list[Message]) -> list[Message]:
    parts = list(messages[-1].parts)
    last = parts.pop() if parts and isinstance(parts[-1], Text) else None
    text = last.text if isinstance(last, Text) else ""
    return [*messages[:-1], replace(messages[-1], parts=(*parts, Text("", f"{text}{_END} ")))]
