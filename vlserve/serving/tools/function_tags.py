"""Qwen3.5's calls, in which each argument stands between tags of its own:

    <tool_call>
    <function=search>
    <parameter=query>
    a string, as it is
    </parameter>
    </function>
    </tool_call>

Any other value is JSON. Only the function's schema tells the string 12 from the number.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from vlserve.errors import invalid
from vlserve.serving.detokenize import StopStrings
from vlserve.serving.lark import json_rule, literal
from vlserve.serving.request import Json, Tools
from vlserve.serving.tools.format import ToolFormat

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_NEXT = re.compile(r"<parameter=([^>\n]*)>|</function>|(?=</tool_call>)")
# A model may forget to close a value before the next one, or the function's end.
_VALUE_ENDS = ["\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>"]
# Text that holds none of them, given the line break before it.
_TEXT = r"/(?s:.*)/ & ~/(?s:(.*<\/parameter>|(.*\n)?(<parameter=|<\/function>)).*)/"
_CLOSING = literal("\n</parameter>\n")
# The template writes these as Python does, so a model may too.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
_TYPES |= {list: "array", dict: "object"}
_CONSTRAINTS = {"pattern", "format", "minLength", "maxLength", "const", "allOf", "not", "$ref"}
_ACROSS_PARAMETERS = {"allOf", "anyOf", "oneOf", "not", "if", "patternProperties", "minProperties"}
_ACROSS_PARAMETERS |= {"maxProperties", "dependentRequired", "dependentSchemas", "$ref"}
_MOST_OPTIONS = 64


class FunctionTags(ToolFormat):
    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._schema: Json = {}  # of the open call
        self._separator = ""
        self._options: list[Json] = []  # of the open value
        self._streams = False
        self._value: list[str] = []

    @staticmethod
    def rules(rule: str, name: str, schema: Json) -> Iterator[str]:
        stated = _resolved(schema, schema)
        listed, needed = stated.get("properties", {}), stated.get("required", [])
        others = stated.get("additionalProperties", not listed)
        if not isinstance(listed, dict) or not isinstance(needed, list):
            raise invalid(f"The parameters of {name} are not a JSON schema.", "tools")
        if found := sorted(_ACROSS_PARAMETERS & stated.keys()):
            message = f"This model's calls cannot be held to the {found[0]} of {name}'s parameters."
            raise invalid(message, "tools")
        needed = dict.fromkeys(map(str, needed))
        listed = listed | {key: others or {} for key in needed if key not in listed}
        parts = [literal(f"\n<function={name}>\n")]
        for i, (key, value) in enumerate(listed.items()):
            if re.search("[>\n]", key):
                raise invalid(f"This model cannot write the parameter {key!r} of {name}.", "tools")
            parts.append(f"{rule}_{i}{'' if key in needed else '?'}")
            yield from _parameter(f"{rule}_{i}", literal(f"<parameter={key}>\n"), value, schema)
        if others is not False:
            unlisted = "".join(f" & ~{literal(key)}" for key in listed)
            yield f'{rule.upper()}_KEY: "<parameter=" (/[^>\\n]+/{unlisted}) ">\\n"'
            yield from _parameter(f"{rule}_other", f"{rule.upper()}_KEY", others, schema)
            parts.append(f"{rule}_other*")
        yield f'{rule}: {" ".join(parts)} "</function>\\n"'

    def _in_tag(self) -> bool:
        head = _FUNCTION.match(self._buffer)
        if head and head[1] in self._functions:
            self._begin_call(head[1])
            self._add_arguments("{")
            self._schema, self._separator = self._functions[head[1]].parameters or {}, ""
            self._buffer, self._state = self._buffer[head.end() :], self._in_function
            return True
        inside, close, rest = self._buffer.partition(self.CLOSE)
        if close:
            self._say(self.OPEN + inside + close)
            self._buffer, self._state = rest, self._in_text
        return bool(close)

    def _in_function(self) -> bool:
        if (tag := _NEXT.search(self._buffer)) is None:
            return False
        self._buffer = self._buffer[tag.end() :]
        if (key := tag[1]) is None:
            self._add_arguments("}")
            self._state = self._after_function
            self._end_call(whole=True)
            return True
        stated = _resolved(self._schema, self._schema)
        listed, others = stated.get("properties"), stated.get("additionalProperties")
        value = listed.get(key, others) if isinstance(listed, dict) else others
        self._options, self._value = _options(value, self._schema), []
        self._streams = _is_text(self._options)
        quote = '"' if self._streams else ""
        self._add_arguments(f"{self._separator}{literal(key)}: {quote}")
        self._separator, self._state = ", ", self._in_value
        return True

    def _in_value(self) -> bool:
        """A string streams. Anything else is converted once it is whole."""
        ends = StopStrings(_VALUE_ENDS)
        text = ends.feed(self._buffer)
        self._buffer = self._buffer[len(text) :]
        if text:
            text = text if self._value else text.removeprefix("\n")
            self._value.append(text)
        if self._streams:
            self._add_arguments(literal(text)[1:-1] + '"' * bool(ends.found))
        elif ends.found:
            self._add_arguments(_as_json("".join(self._value), self._options))
        if ends.found:
            self._state = self._in_function
        return bool(ends.found)

    def _after_function(self) -> bool:
        rest = self._buffer.lstrip()
        if len(rest) < len(self.CLOSE) and self.CLOSE.startswith(rest):
            return False
        self._buffer, self._state = rest.removeprefix(self.CLOSE), self._in_text
        return True


def _parameter(rule: str, opening: str, value: Any, root: Json) -> Iterator[str]:
    """A string with a pattern or a length is written as JSON too, whose grammar knows those."""
    options = _options(value, root)
    strings = [option for option in options if option != {"type": "null"}]
    if _is_text(options) and all("enum" in option for option in options):
        choices = " | ".join(literal(text) for option in options for text in option["enum"])
        yield f"{rule.upper()}: ({choices}) {_CLOSING}"
    elif _is_text(strings) and not any("enum" in option for option in strings):
        yield f"{rule.upper()}: ({_TEXT}) {_CLOSING}"
    else:
        # References point into the whole schema, so it comes along.
        whole = {"$defs": {"all": root}} if '"$ref":' in literal(value) else {}
        moved = literal({"allOf": [value], **whole}).replace('"$ref":"#', '"$ref":"#/$defs/all')
        yield f"{rule}_json: {json_rule(msgspec.json.decode(moved))}"
        yield f"{rule}: {opening} {rule}_json {_CLOSING}"
        return
    yield f"{rule}: {opening} {rule.upper()}"


def _resolved(schema: Any, root: Json) -> Json:
    """With a reference to one of the root's definitions replaced by that."""
    if not isinstance(schema, dict):
        return {}
    path = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref")))
    definitions = root.get(path[1]) if path else None
    if not (path and isinstance(definitions, dict) and isinstance(definitions.get(path[2]), dict)):
        return schema
    return {**definitions[path[2]], **{k: v for k, v in schema.items() if k != "$ref"}}


def _options(schema: Any, root: Json) -> list[Json]:
    """The schemas of which a value must fit one, each with one type at most."""
    options: list[Json] = []
    pending = [schema]
    for _ in range(_MOST_OPTIONS):  # references may lead in a circle
        if not pending:
            return options
        stated = _resolved(pending.pop(), root)
        union, kind, listed = stated.get("anyOf"), stated.get("type"), stated.get("enum")
        if isinstance(union, list) and not (kind or _CONSTRAINTS & stated.keys()):
            pending += union
        elif isinstance(kind, list):
            pending += [stated | {"type": each} for each in kind]
        elif kind == "null":
            options.append({"type": "null"})
        elif isinstance(listed, list) and listed and all(isinstance(x, str) for x in listed):
            options.append(stated | {"type": "string"})
        else:
            options.append(stated)
    return [{}]


def _is_text(options: list[Json]) -> bool:
    """Whether the value is a string that stands as it is."""
    return bool(options) and all(
        option.get("type") == "string"
        and not (_CONSTRAINTS | {"anyOf", "oneOf"}) & option.keys()
        and isinstance(listed := option.get("enum", [""]), list)
        and all(isinstance(text, str) for text in listed)
        for option in options
    )


def _as_json(text: str, options: list[Json]) -> str:
    """JSON stays as it was written, unless the schema wants a string and not that type."""
    written = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = _TYPES[type(msgspec.json.decode(written))]
    except (msgspec.DecodeError, RecursionError):
        return literal(text)
    wanted = [option.get("type", kind) for option in options]
    fits = kind in wanted or (kind == "number" and "integer" in wanted)
    return literal(text) if "string" in wanted and not fits else written
