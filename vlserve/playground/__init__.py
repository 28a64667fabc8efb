"""The page at `/`: static files that talk to the server's own API."""

from importlib.resources import files

from litestar import Response, get
from litestar.handlers import HTTPRouteHandler
from litestar.types import ControllerRouterHandler

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def _route(name: str, content: bytes) -> HTTPRouteHandler:
    path = "/" if name == "index.html" else f"/playground/{name}"

    @get(path, include_in_schema=False)
    async def serve() -> Response[bytes]:
        return Response(content, media_type=MEDIA_TYPES[name.rpartition(".")[2]], headers=HEADERS)

    return serve


routes: list[ControllerRouterHandler] = [
    _route(file.name, file.read_bytes())
    for file in files(__name__).iterdir()
    if file.name.rpartition(".")[2] in MEDIA_TYPES
]
