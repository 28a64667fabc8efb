"""What the routes need of whatever answers them: one `Service`, or a pool of replicas."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from vlserve.config import Settings
from vlserve.protocols.openai.schema import Json
from vlserve.serving.body import Body

# Takes whole events. It is first called once there is a token, so an earlier error has a status.
Emit = Callable[[bytes], Awaitable[None]]


class Backend(Protocol):
    settings: Settings
    model_name: str

    async def health(self) -> Json: ...

    async def model_card(self) -> Json: ...

    async def render_metrics(self) -> bytes: ...

    async def respond(self, endpoint: str, body: Body, request_id: str, emit: Emit) -> Json | None:
        """The whole reply, or None if the body asked for a stream and `emit` has had it."""
