"""A JSON schema as the rows of a table: each field, followed by those of the objects in it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from vlserve.serving.request import Json

_BOUNDS = {
    "minimum": "≥ {:,.10g}",
    "exclusiveMinimum": "> {:,.10g}",
    "maximum": "≤ {:,.10g}",
    "minItems": "at least {}",
    "maxItems": "at most {}",
    "maxProperties": "at most {}",
    "maxLength": "up to {} characters",
}


class Field(NamedTuple):
    name: str
    kinds: list[str]
    notes: list[str]


def fields(schema: Json, schemas: Json) -> list[Field]:
    """A field that several forms of an object share is one row."""
    rows: dict[str, Field] = {}
    for field in _fields(schema, schemas, ""):
        row = rows.setdefault(field.name, Field(field.name, [], []))
        row.kinds[:] = dict.fromkeys(row.kinds + field.kinds)
        row.notes[:] = dict.fromkeys(row.notes + field.notes)
    return list(rows.values())


def _fields(schema: Json, schemas: Json, prefix: str) -> Iterator[Field]:
    shapes = _shapes(schema, schemas)
    forms = [shape for shape in shapes if "properties" in shape]
    needed = Counter(name for form in forms for name in form.get("required", ()))
    properties = [item for form in forms for item in form["properties"].items()]
    for name, field in sorted(properties, key=lambda item: not needed[item[0]]):
        options, notes = _shapes(field, schemas), []
        if needed[name]:
            notes.append("required" if needed[name] == len(forms) else "required in its form")
        notes += [text.format(s[key]) for s in options for key, text in _BOUNDS.items() if key in s]
        if field.get("default") not in (None, "", [], {}):
            notes.append(f"default {_literal(field['default'])}")
        notes += [s["description"] for s in (field, *options) if "description" in s]
        yield Field(prefix + name, [kind for s in options for kind in _kinds(s)], notes)
        yield from _fields(field, schemas, f"{prefix}{name}.")
    for shape in shapes:
        if "items" in shape:
            yield from _fields(shape["items"], schemas, prefix.rstrip(".") + "[].")


def _shapes(schema: Json, schemas: Json) -> list[Json]:
    if "$ref" in schema:
        return [schemas[schema["$ref"].rpartition("/")[2]]]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return [shape for option in options for shape in _shapes(option, schemas)]
    return [] if schema.get("type") == "null" else [schema]


def _kinds(shape: Json) -> list[str]:
    if "enum" in shape:
        return list(map(_literal, shape["enum"]))
    return ["file" if shape.get("format") == "binary" else shape.get("type", "any")]


def _literal(value: object) -> str:
    return msgspec.json.encode(value).decode()
