"""The routes."""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from litestar import Litestar, Request, Response, get, post, route
from litestar.exceptions import HTTPException, InternalServerException
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath
from litestar.types import ASGIApp, ControllerRouterHandler
from litestar.utils import normalize_path
from prometheus_client import CONTENT_TYPE_LATEST

from vlserve.errors import ApiError, invalid
from vlserve.http import docs
from vlserve.http.access import Guard
from vlserve.http.asgi import App, Receive, Scope, Send
from vlserve.http.exchange import exchange
from vlserve.protocols import error_body
from vlserve.protocols.anthropic.requests import COUNT_TOKENS, MESSAGES, MessagesRequest
from vlserve.protocols.openai import schema
from vlserve.protocols.responses.requests import INPUT_TOKENS, RESPONSES, ResponsesRequest
from vlserve.serving.body import too_large
from vlserve.serving.request import Json
from vlserve.serving.service import Service, internal_error

log = logging.getLogger(__name__)

_WRONG_BASE = ("/v1/v1/", "/chat/", "/completions", "/responses", "/models", "/files", "/batches")
_CODES = {404: "not_found", 405: "method_not_allowed"}

Fallback = Callable[[Service, Scope, Receive, Send], Awaitable[None]]


def create_app(
    service: Service,
    extra_routes: Sequence[ControllerRouterHandler] = (),
    fallback: Fallback | None = None,
) -> App:
    """`fallback` answers the routes that we lack, and /tokenize, which only an engine can."""
    routes = [
        _to_model(service, schema.CHAT, "Answer a conversation", schema.ChatRequest),
        _to_model(service, schema.COMPLETIONS, "Continue a text", schema.CompletionRequest),
        _to_model(
            service,
            schema.TOKENIZE,
            "Count the tokens and image grids of messages, or the tokens of a prompt",
            (schema.ChatRequest, schema.CompletionRequest),
        ),
        _to_model(service, RESPONSES, "Answer with OpenAI's Responses API", ResponsesRequest),
        _to_model(service, INPUT_TOKENS, "Count a response's input", ResponsesRequest),
        _to_model(service, MESSAGES, "Answer with Anthropic's Messages API", MessagesRequest),
        _to_model(service, COUNT_TOKENS, "Count a message's input", MessagesRequest),
        *_model_routes(service),
        *_operator_routes(service),
        *extra_routes,
    ]
    app = Litestar(
        [*routes, *docs.routes(routes)],
        exception_handlers={Exception: _error_response},
        logging_config=None,
        openapi_config=None,
        request_max_body_size=service.settings.max_request_bytes,
    )
    routed = cast(App, app)

    async def route_or_fall_back(scope: Scope, receive: Receive, send: Send) -> None:
        if fallback and scope["type"] == "http" and _lacks(app, scope):
            await fallback(service, scope, receive, send)
        else:
            await routed(scope, receive, send)

    inner = route_or_fall_back if fallback else routed
    return Guard(inner, service.settings, lambda: service.backend.metrics)


def _lacks(app: Litestar, scope: Scope) -> bool:
    """The playground's paths need no key, and `..` would lead out of an engine's address."""
    path = scope["path"]
    if not path.startswith("/") or path.startswith("/playground/") or ".." in path.split("/"):
        return False
    try:
        app.asgi_router.handle_routing(normalize_path(path), scope["method"])
    except HTTPException as error:
        return error.status_code == 404
    return bool(path == schema.TOKENIZE)


def _to_model(
    service: Service, path: str, summary: str, body: type | tuple[type, ...]
) -> HTTPRouteHandler:
    @post(path, status_code=200, summary=summary, tags=["Model"], opt={docs.BODY: body})
    async def answer() -> ASGIApp:
        return cast(ASGIApp, functools.partial(exchange, service, path))

    return answer


def _model_routes(service: Service) -> list[HTTPRouteHandler]:
    @get("/v1/models", summary="List the served model", tags=["Model"])
    async def models() -> Json:
        card = await service.model_card()
        names = service.settings.served_names or [card["id"]]
        return {"object": "list", "data": [card | {"id": name} for name in names]}

    @get("/v1/models/{name:path}", summary="Describe the served model", tags=["Model"])
    async def model(name: FromPath[str]) -> Json:
        # The router keeps one leading slash, whether the name has one or not.
        names = (*service.settings.served_names, service.backend.model_name)
        found = next((known for known in names if known.strip("/") == name.strip("/")), None)
        service.check_model(found or name.lstrip("/"))
        return await service.model_card() | {"id": found or names[0]}

    return [models, model]


def _operator_routes(service: Service) -> list[HTTPRouteHandler]:
    def probe(path: str, summary: str, passes: Callable[[str], bool]) -> HTTPRouteHandler:
        @route(path, http_method=["GET", "HEAD"], summary=summary, tags=["Operations"])
        async def answer() -> Response[Json]:
            health = await service.health()
            if passes(health["status"]):
                return Response(health)
            return Response(health, status_code=503, headers={"retry-after": "1"})

        return answer

    @get("/metrics", summary="Prometheus metrics", tags=["Operations"])
    async def metrics() -> Response[bytes]:
        return Response(
            await service.backend.render_metrics(), headers={"content-type": CONTENT_TYPE_LATEST}
        )

    return [
        probe("/health", "200 only while requests can be served", lambda status: status == "ok"),
        probe("/live", "200 unless the server has given up", lambda status: status != "failed"),
        metrics,
    ]


def _error_response(request: Request[Any, Any, Any], cause: Exception) -> Response[Json]:
    headers: dict[str, str] = {}
    if isinstance(cause, ApiError):
        error = cause
    elif isinstance(cause, HTTPException) and cause.status_code < 500:
        error, headers = _translate(request, cause), dict(cause.headers or {})
    else:
        if not (isinstance(cause, InternalServerException) and "disconnected" in cause.detail):
            request_id = request.scope["state"]["request_id"]
            log.error("Request %s met a bug in the server.", request_id, exc_info=cause)
        error = internal_error()
    body = error_body(request.scope["path"], error)
    return Response(body, status_code=error.status, headers=headers | error.headers())


def _translate(request: Request[Any, Any, Any], cause: HTTPException) -> ApiError:
    """Litestar's own refusals."""
    status = cause.status_code
    if status == 400 and isinstance(cause.extra, list) and cause.extra:
        problem = cause.extra[0]
        return invalid(f"Invalid {problem.get('key')}: {problem['message']}.", problem.get("key"))
    if status == 413:
        return too_large(request.route_handler.resolve_request_max_body_size() or 0)
    message = cause.detail
    if status in (404, 405):
        path = request.scope["path"][:200]
        advice = "See /docs"
        if status == 404 and path.startswith(_WRONG_BASE):
            advice = "A client's base URL must end in /v1, once"
        message = f"There is no route {request.method} {path}. {advice}."
    return ApiError(status, _CODES.get(status, "invalid_value"), message)
