"""What the service needs of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from vlserve.errors import ApiError
from vlserve.serving.events import Event
from vlserve.serving.request import Json, Request


class Translator(ABC):
    """Serves one request: from its body to a `Request`, and from events to its reply."""

    counts = False  # the endpoint only counts the prompt's tokens

    def __init__(self, model: str) -> None:
        self.model = model
        self.streams = False  # set by `read`
        self.held = 0  # about how many bytes of the reply wait here

    @abstractmethod
    async def read(self, body: Json, may_stream: bool) -> Request:
        """Raises `ApiError` for a body that is at fault."""

    @abstractmethod
    def add(self, event: Event) -> bytes:
        """What a stream sends for it. That is nothing before the first `Delta`, so that an
        earlier error has a status."""

    @abstractmethod
    async def whole(self) -> Json:
        """The reply that is not streamed. Parts of it may be encoded, as `msgspec.Raw`."""

    @abstractmethod
    async def last(self, error: ApiError | None) -> bytes:
        """What ends a stream."""

    def counted(self, tokenized: Json) -> Json:
        return tokenized

    def error(self, error: ApiError) -> Json:
        return error.body()


Translators = Mapping[str, Callable[[str], Translator]]  # by endpoint
