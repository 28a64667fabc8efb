"""What the supervisor tells a flight recorder."""

from pathlib import Path
from typing import Protocol

from vlserve.errors import ApiError
from vlserve.messages import Capacity, Fault, FinishReason, Step, Stepped, Submit
from vlserve.supervisor.generation import Origin


class Recorder(Protocol):
    """Called on the event loop, in the order in which things happened. No method may raise."""

    def started(self, capacity: Capacity) -> None:
        """A new engine is ready, with empty caches. Open requests are submitted to it again."""

    def submitted(self, submit: Submit, origin: Origin) -> None:
        """A sequence keeps its number across restarts. Canaries have the endpoint `canary`."""

    def taking(self, seq: int) -> None:
        """The engine has come to this sequence's `Submit`."""

    def aborted(self, seq: int) -> None:
        """The engine has come to its `Abort`."""

    def planned(self, step: Step) -> None:
        """It may name a sequence that was released a moment ago."""

    def stepped(self, result: Stepped) -> None: ...

    def released(self, seq: int, outcome: FinishReason | ApiError | None) -> None:
        """The sequence has ended. With no outcome, it was cancelled."""

    async def write_bundle(self, fault: Fault, known: Path | None = None) -> Path | None:
        """Write what is known at the moment of the call; None if bundles are off or it failed.

        A bundle that holds this fault already, `known` or another, may be returned in its place.
        """
