"""/openapi.json, and /docs: a page made of it on the server, which loads nothing from afar."""

import functools
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from litestar import Litestar, Request, Response, get
from litestar.openapi import OpenAPIConfig
from litestar.routes import HTTPRoute
from litestar.types import ControllerRouterHandler

from vlserve import __version__
from vlserve.http.fields import Field, fields
from vlserve.serving.request import Json

# Keys in a handler's `opt`, for a body that Litestar does not parse itself.
BODY = "body_type"  # its type, or a tuple of the types that it may have
FORM = "form_schema"  # the JSON schema of a multipart form

_CONFIG = OpenAPIConfig(
    title="vlserve",
    version=__version__,
    description="An OpenAI-compatible server for vision-language models.",
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LOCKED_POLICY = (
    f"{_POLICY}; script-src 'self'; connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
)


class Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class Error(msgspec.Struct):
    error: Problem


def _document(handlers: Sequence[ControllerRouterHandler]) -> Json:
    """Litestar's description of the routes, with our bodies and our errors."""
    # An app of its own, so that Litestar's pages, which load scripts from afar, are not served.
    app = Litestar(handlers, openapi_config=_CONFIG, logging_config=None)
    described: Json = app.openapi_schema.to_schema()
    options = [
        (route.path_format, handler.opt)
        for route in app.routes
        if isinstance(route, HTTPRoute)
        for handler in route.route_handlers
    ]
    bodies = {
        path: opt[BODY] if isinstance(opt[BODY], tuple) else (opt[BODY],)
        for path, opt in options
        if BODY in opt
    }
    types = [Error, *(kind for kinds in bodies.values() for kind in kinds)]
    refs, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    ref = dict(zip(types, refs, strict=True))
    for path, kinds in bodies.items():
        operation = described["paths"][path]["post"]
        body = {"anyOf": [ref[kind] for kind in kinds]} if len(kinds) > 1 else ref[kinds[0]]
        operation["requestBody"] = {"required": True, **_json_of(body)}
        operation["responses"]["200"] = {
            "description": "The reply.",
            **_json_of({"type": "object"}),
        }
    for path, opt in options:
        if FORM in opt:
            content = {"multipart/form-data": {"schema": opt[FORM]}}
            described["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    for operations in described["paths"].values():
        operations.pop("head", None)
        for operation in operations.values():
            operation["responses"].pop("400", None)
            operation["responses"]["default"] = {"description": "An error.", **_json_of(ref[Error])}
    components = described.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return {**described, "security": [{}, {"key": []}]}


def _json_of(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _rows(operation: Json, schemas: Json) -> list[Field]:
    parameters = operation.get("parameters", ())
    given = {
        "properties": {each["name"]: each["schema"] for each in parameters},
        "required": [each["name"] for each in parameters if each.get("required")],
    }
    bodies = operation.get("requestBody", {}).get("content", {}).values()
    parts = [given, *(body["schema"] for body in bodies)]
    return [field for part in parts for field in fields(part, schemas)]


def _page(document: Json | None, root: str) -> str:
    """With no document, the page asks for the key. `root` leads from it to the server's own."""
    groups: dict[str, list[tuple[str, str, Json, list[Field]]]] = {}
    if document is not None:
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                rows = _rows(operation, document["components"]["schemas"])
                tag = operation.get("tags", ["Other"])[0]
                groups.setdefault(tag, []).append((method, path, operation, rows))
    source = files(__package__).joinpath("docs.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True)
    html: str = template.render(document=document, groups=groups, root=root)
    return html


def routes(described: Sequence[ControllerRouterHandler]) -> list[ControllerRouterHandler]:
    document = functools.cache(lambda: _document(described))

    @get("/openapi.json", sync_to_thread=True)
    def openapi() -> Json:
        return document()

    @get("/docs", sync_to_thread=True, media_type="text/html")
    def page(request: Request[Any, Any, Any]) -> Response[str]:
        # Links are relative, so that they work behind a proxy's prefix.
        root = "../" if request.scope["raw_path"].endswith(b"/") else "./"
        if request.scope["state"].get("locked"):
            headers = {"content-security-policy": _LOCKED_POLICY, "www-authenticate": "Bearer"}
            return Response(_page(None, root), status_code=401, headers=headers)
        return Response(_page(document(), root), headers={"content-security-policy": _POLICY})

    return [openapi, page]
