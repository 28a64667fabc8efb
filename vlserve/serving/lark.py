"""Strings and JSON schemas as parts of a grammar, in llguidance's dialect of Lark."""

import re
from typing import Any

import msgspec

# Between two JSON tokens: a space, or a new line and its indent. A model cannot loop on it.
_WHITESPACE = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
# The formats that JSON Schema defines. Any other, such as pydantic's `path`, is a remark.
_FORMATS = re.compile(
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?"
    r"|uri-template|uuid|(relative-)?json-pointer|regex"
)
# Keywords whose values are schemas: by name, and alone or in a list.
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_NESTED = {"additionalProperties", "additionalItems", "items", "prefixItems"}
_NESTED |= {"allOf", "anyOf", "oneOf"}


def literal(value: object) -> str:
    return msgspec.json.encode(value).decode()


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {literal({**_without_remarks(schema), 'x-guidance': _WHITESPACE})}"


def _without_remarks(schema: Any) -> Any:
    """Takes out what constrains nothing, but would make llguidance refuse the schema."""
    if isinstance(schema, list):
        return [_without_remarks(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, dict):
            kept[keyword] = {name: _without_remarks(each) for name, each in value.items()}
        elif not _is_remark(keyword, value):
            kept[keyword] = _without_remarks(value) if keyword in _NESTED else value
    return kept


def _is_remark(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return isinstance(value, str) and not _FORMATS.fullmatch(value)
    if keyword == "propertyNames":  # zod writes this for every record
        return value in ({"type": "string"}, {}, True)
    return keyword == "uniqueItems" and value is False
