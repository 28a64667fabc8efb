"""Take the files and credentials out of a request's body, and put the files back."""

import base64
import codecs
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import structs

from vlserve.journal.records import Media, Request
from vlserve.multimodal import formats

Place = tuple[str | int, ...]

MEDIA_KEYS = frozenset(
    {"image_url", "image", "images", "video_url", "video", "audio_url", "file_data", "file_url"}
)
MEDIA_KEYS |= {"source"}  # in a body of Messages that was refused before its translation
SECRET_KEYS = frozenset(
    {"api_key", "api-key", "apikey", "authorization", "headers", "extra_headers"}
)
# Where clients and proxies put their own settings. Elsewhere such a key may be part of the prompt.
SECRET_HOLDERS = frozenset({"extra_body", "extra_query", "metadata"})
# Far below the depth at which a reader would overflow its stack.
MAX_DEPTH = 100
# More values than a server accepts: decoding them would hold the interpreter for seconds.
MAX_COMMAS = 1_000_000

_DATA_URL = re.compile(r"data:([\w.+/-]{0,100});base64,")
_ADDRESS = re.compile(r"\s*(?!data:)[a-z][a-z0-9+.-]{0,20}:/", re.IGNORECASE)
_USER = re.compile(r"^([^/]*/\\?/)[^/?#]*@")
# What follows the colon is no port, so it is a password, which may hold a slash or the like.
_UNESCAPED_PASSWORD = re.compile(r"^([^/]*/\\?/)[^/?#:\[]+:(?!\d*\\?[/?#]).*?@")
_URL_IN_TEXT = re.compile(r"https?:(?:\\?/){2}[^\s\"<>]+", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(r'("(?:api[_-]?key|authorization)"\s*:\s*")[^"]*', re.IGNORECASE)


def without_credentials(url: str) -> str:
    """Signatures and tokens go by any name, so the whole query goes, with the user and password."""
    url = _USER.sub(r"\1", _UNESCAPED_PASSWORD.sub(r"\1", url))
    return re.split(r"[?#]", url, maxsplit=1)[0]


def scrub(text: str) -> str:
    """For text of unknown shape that may quote a request: an error message, or a broken body."""
    if ":/" in text or ":\\/" in text:  # a hundred times quicker than the search
        text = _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), text)
    return _SECRET_IN_TEXT.sub(r"\1", text)


def split(
    request: Request, body: bytes | dict[str, Any], fetched: Mapping[str, bytes] | None
) -> tuple[Request, dict[str, bytes]]:
    """Give `request` this body as it is stored, and return the files that it names, by digest.

    `fetched` is what a server read for each URL, and any other address makes the request
    incomplete. With `None`, as for a log, an address that needs no credentials stays in the body.
    """
    try:
        parsed = body if isinstance(body, dict) else _parse(body)
        if isinstance(parsed, dict):
            return _Splitter(fetched).split(request, parsed)
    except (ValueError, RecursionError):
        pass
    raw = msgspec.json.encode(body) if isinstance(body, dict) else body
    raw = scrub(raw.decode("latin-1")).encode("latin-1")
    digest = hashlib.sha256(raw).hexdigest()
    return structs.replace(request, body=None, raw=digest), {digest: raw}


def join(request: Request, read: Callable[[str], bytes]) -> dict[str, Any]:
    """A copy of the request's body, with each stored file in its place as a data URL."""
    body: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(request.body))
    for media in request.media:
        data = base64.b64encode(read(media.digest)).decode()
        holder(body, media.at)[media.at[-1]] = f"data:{media.media_type};base64,{data}"
    return body


def holder(body: Any, at: Place) -> Any:
    """The object or list that holds the value at this place."""
    for step in at[:-1]:
        body = body[step]
    return body


def _parse(body: bytes) -> Any:
    if body.count(b",") > MAX_COMMAS:
        return None
    return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))


class _Splitter:
    def __init__(self, fetched: Mapping[str, bytes] | None) -> None:
        self._fetched = fetched
        self._media: list[Media] = []
        self._files: dict[str, bytes] = {}
        self._missing: str | None = None

    def split(self, request: Request, body: dict[str, Any]) -> tuple[Request, dict[str, bytes]]:
        kept = self._copy(body, ())
        incomplete = request.incomplete or self._missing
        stored = structs.replace(
            request, body=kept, media=tuple(self._media), incomplete=incomplete
        )
        return stored, self._files

    def _copy(self, value: Any, at: Place) -> Any:
        if len(at) > MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            if _names_a_tool_server(value, at):  # its address may be a secret too
                return {"type": value.get("type")}
            secrets = SECRET_KEYS if SECRET_HOLDERS.issuperset(at) else ()
            return {
                k: self._copy(v, (*at, k)) for k, v in value.items() if k.lower() not in secrets
            }
        if isinstance(value, list):
            return [self._copy(item, (*at, index)) for index, item in enumerate(value)]
        if isinstance(value, str) and holds_media(at):
            return self._take(value, at)
        return value

    def _take(self, url: str, at: Place) -> str:
        inline = _DATA_URL.match(url)
        address = without_credentials(url) if _ADDRESS.match(url) else None
        data = (self._fetched or {}).get(url)
        if data is None and inline:
            try:
                data = base64.b64decode(url[inline.end() :], validate=True)
            except ValueError:
                return url  # Kept as it came, so that a replay is refused in the same way.
        if data is None:
            if address and (self._fetched is not None or address != url):
                self._missing = f"{address} is not stored"
            return address or url
        digest = hashlib.sha256(data).hexdigest()
        media_type = inline[1] if inline else formats.media_type(data)
        self._files[digest] = data
        self._media.append(Media(at=at, digest=digest, media_type=media_type, url=address))
        return f"media/{digest}"


def holds_media(at: Place) -> bool:
    """A URL in a user's text, a tool call or a schema is part of the prompt, and stays."""
    in_prompt = at[0] in ("messages", "input", "multi_modal_data")
    beside_type = "url" in at[3:5]  # as transformers' messages have it
    return in_prompt and "tool_calls" not in at and (beside_type or not MEDIA_KEYS.isdisjoint(at))


def _names_a_tool_server(value: dict[str, Any], at: Place) -> bool:
    """Messages and Responses refuse these, and a refused body is recorded as it came."""
    return at[:-1] == ("mcp_servers",) or (at[:-1] == ("tools",) and value.get("type") == "mcp")
