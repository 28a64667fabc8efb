"""/openapi.json, and /docs: a page made of it on the server, which loads and runs nothing."""

import functools
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2
import msgspec
from litestar import Litestar, Response, get
from litestar.openapi import OpenAPIConfig
from litestar.routes import HTTPRoute
from litestar.types import ControllerRouterHandler

from vlserve import __version__
from vlserve.serving.request import Json

# The key in a handler's `opt` for the type of a body that Litestar does not parse itself.
BODY = "body_type"

_CONFIG = OpenAPIConfig(
    title="vlserve",
    version=__version__,
    description="An OpenAI-compatible server for vision-language models.",
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_BOUNDS = {
    "minimum": "≥ {}",
    "maximum": "≤ {}",
    "minItems": "at least {}",
    "maxItems": "at most {}",
    "maxProperties": "at most {}",
    "maxLength": "up to {} characters",
}


class Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class Error(msgspec.Struct):
    error: Problem


class Field(NamedTuple):
    name: str
    kind: str
    notes: str


def _document(handlers: Sequence[ControllerRouterHandler]) -> Json:
    """Litestar's description of the routes, with our bodies and our errors."""
    # An app of its own, so that Litestar's pages, which load scripts from afar, are not served.
    app = Litestar(handlers, openapi_config=_CONFIG, logging_config=None)
    described: Json = app.openapi_schema.to_schema()
    bodies = {
        route.path_format: handler.opt[BODY]
        for route in app.routes
        if isinstance(route, HTTPRoute)
        for handler in route.route_handlers
        if BODY in handler.opt
    }
    (error, *refs), schemas = msgspec.json.schema_components(
        [Error, *bodies.values()], ref_template="#/components/schemas/{name}"
    )
    for path, ref in zip(bodies, refs, strict=True):
        operation = described["paths"][path]["post"]
        operation["requestBody"] = {"required": True, **_json_of(ref)}
        operation["responses"]["200"] = {
            "description": "The reply.",
            **_json_of({"type": "object"}),
        }
    for operations in described["paths"].values():
        operations.pop("head", None)
        for operation in operations.values():
            operation["responses"].pop("400", None)
            operation["responses"]["default"] = {"description": "An error.", **_json_of(error)}
    components = described.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return {**described, "security": [{}, {"key": []}]}


def _json_of(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _fields(schema: Json, schemas: Json, prefix: str = "") -> Iterator[Field]:
    """An object's fields as rows of a table, each followed by those of the objects in it."""
    for shape in _shapes(schema, schemas):
        if "items" in shape:
            yield from _fields(shape["items"], schemas, prefix.rstrip(".") + "[].")
        required, properties = shape.get("required", ()), shape.get("properties", {})
        for name in sorted(properties, key=lambda name: name not in required):
            field = properties[name]
            shapes = _shapes(field, schemas)
            notes = ["required"] if name in required else []
            notes += [
                text.format(s[key]) for s in shapes for key, text in _BOUNDS.items() if key in s
            ]
            if field.get("default") not in (None, "", [], {}):
                notes.append(f"default {_literal(field['default'])}")
            notes += dict.fromkeys(s["description"] for s in (field, *shapes) if "description" in s)
            yield Field(prefix + name, " | ".join(map(_kind, shapes)), "; ".join(notes))
            yield from _fields(field, schemas, f"{prefix}{name}.")


def _shapes(schema: Json, schemas: Json) -> list[Json]:
    if "$ref" in schema:
        return [schemas[schema["$ref"].rpartition("/")[2]]]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return [shape for option in options for shape in _shapes(option, schemas)]
    return [] if schema.get("type") == "null" else [schema]


def _kind(shape: Json) -> str:
    return " | ".join(map(_literal, shape["enum"])) if "enum" in shape else shape.get("type", "any")


def _literal(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _page(document: Json) -> str:
    schemas = document["components"]["schemas"]

    def fields(operation: Json) -> list[Field]:
        given = {each["name"]: each["schema"] for each in operation.get("parameters", ())}
        bodies = operation.get("requestBody", {}).get("content", {}).values()
        parts = [{"properties": given}, *(body["schema"] for body in bodies)]
        return [field for part in parts for field in _fields(part, schemas)]

    source = files(__package__).joinpath("docs.html").read_text("utf-8")
    html: str = jinja2.Template(source, autoescape=True).render(document=document, fields=fields)
    return html


def routes(described: Sequence[ControllerRouterHandler]) -> list[ControllerRouterHandler]:
    document = functools.cache(lambda: _document(described))

    @get("/openapi.json", sync_to_thread=True)
    def openapi() -> Json:
        return document()

    @get("/docs", sync_to_thread=True, media_type="text/html")
    def page() -> Response[str]:
        return Response(_page(document()), headers={"content-security-policy": _POLICY})

    return [openapi, page]
