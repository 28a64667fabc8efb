"""The lines of a capture, as they are stored. docs/captures.md describes them.

These structs are a file format: a field may be added with a default, and any other change takes a
new `VERSION`. None of them refers to a struct of the engine.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

VERSION = 2

# A digest is the only thing read from a file that becomes part of a path.
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Natural = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
# The path is appended to the URL that the user gave, so it must not be able to leave it.
Endpoint = Annotated[str, Meta(pattern=r"^(/[A-Za-z0-9_-]+)+\Z")]
# `left`: the client went away. `hung`: a replay's deadline passed. `cut`: no more is known.
End = Literal["answered", "error", "left", "hung", "cut"]


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    pass


class Manifest(Record, frozen=True, kw_only=True, tag="manifest"):
    """Who wrote the lines that follow. It opens every segment."""

    version: int
    created: Seconds
    source: str  # `serve`, `gateway`, `run`, `import` or `minimize`
    model: str | None = None
    revision: str | None = None
    settings: dict[str, Any] = {}
    versions: dict[str, str] = {}
    hardware: dict[str, str] = {}
    engine: dict[str, str] = {}  # the device, back end and number format in use


class Media(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A file that was taken out of a body."""

    at: tuple[str | int, ...]  # the keys and indices that lead to its place
    digest: Digest
    media_type: str
    url: str | None = None  # where it was fetched from, without credentials


class Request(Record, frozen=True, kw_only=True, tag="request"):
    key: str  # unique in a capture, unlike the id, which clients choose
    id: str
    endpoint: Endpoint
    time: Seconds | None = None  # of arrival, since the Unix epoch
    body: dict[str, Any] | None = None
    raw: Digest | None = None  # the file that holds a body which is not a JSON object
    media: tuple[Media, ...] = ()
    seed: int | None = None
    incomplete: str | None = None  # what is missing; such a request is never sent again


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str


class Choice(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One answer. `None` is unknown, which is not the same as empty."""

    text: str | None = None
    token_ids: tuple[int, ...] | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    decoded: str | None = None  # the tokens, for reading, where what the client got is unknown


class Outcome(Record, frozen=True, kw_only=True, tag="outcome"):
    """How a request ended. Times count from its arrival."""

    key: str
    end: End
    status: int | None = None  # of the error, if the server gave one
    code: str | None = None
    message: str | None = None
    choices: tuple[Choice, ...] = ()
    prompt_tokens: Natural | None = None
    cached_tokens: Natural | None = None
    completion_tokens: Natural | None = None
    first_token: Seconds | None = None
    duration: Seconds | None = None


class Incident(Record, frozen=True, kw_only=True, tag="fault"):
    """A fault of the engine, among a capture's requests."""

    kind: str
    detail: str = ""
    time: Seconds | None = None
    suspects: tuple[str, ...] = ()  # keys of requests, where the log or dump says no more of them
    bundle: str | None = None  # its name
