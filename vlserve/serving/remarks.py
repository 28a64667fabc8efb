"""Takes out of a JSON schema what constrains nothing, but would make llguidance refuse it."""

import re
from typing import Any

# The formats that JSON Schema defines. Any other, such as pydantic's `path`, is a remark.
_FORMATS = re.compile(
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?"
    r"|uri-template|uuid|(relative-)?json-pointer|regex"
)
# Keywords whose values are schemas: by name, and alone or in a list.
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_NESTED = {"additionalProperties", "additionalItems", "items", "prefixItems"}
_NESTED |= {"allOf", "anyOf", "oneOf"}


def without_remarks(schema: Any) -> Any:
    if isinstance(schema, list):
        return [without_remarks(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, dict):
            kept[keyword] = {name: without_remarks(each) for name, each in value.items()}
        elif not _is_remark(keyword, value):
            kept[keyword] = without_remarks(value) if keyword in _NESTED else value
    return kept


def _is_remark(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return isinstance(value, str) and not _FORMATS.fullmatch(value)
    if keyword == "propertyNames":  # zod writes this for every record
        return value in ({"type": "string"}, {}, True)
    return keyword == "uniqueItems" and value is False
