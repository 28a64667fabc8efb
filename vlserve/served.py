"""The model that a server answers for."""

from msgspec import Struct

from vlserve.spec import Checkpoint


class RemoteModel(Struct, frozen=True):
    """Another engine's, which is known only by its name."""

    name: str
    vision: None = None


Served = Checkpoint | RemoteModel
