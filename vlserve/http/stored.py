"""The routes of stored responses."""

from litestar import delete, get
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath, FromQuery

from vlserve.errors import ApiError, invalid
from vlserve.protocols.responses.requests import RESPONSES
from vlserve.serving.request import Json
from vlserve.serving.store import ResponseStore

_PATH = RESPONSES + "/{response_id:str}"


def routes(store: ResponseStore) -> list[HTTPRouteHandler]:
    @get(_PATH, summary="Read a stored response", tags=["Model"])
    async def read(response_id: FromPath[str], stream: FromQuery[bool] = False) -> Json:
        if stream:
            raise invalid(
                "A stored response cannot be streamed.", "stream", "unsupported_parameter"
            )
        if response := await store.get(response_id):
            return response
        raise _not_found()

    @delete(_PATH, status_code=200, summary="Delete a stored response", tags=["Model"])
    async def forget(response_id: FromPath[str]) -> Json:
        if await store.delete(response_id):
            return {"id": response_id, "object": "response", "deleted": True}
        raise _not_found()

    return [read, forget]


def _not_found() -> ApiError:
    return ApiError(404, "not_found", "No such response is stored here.", "response_id")
