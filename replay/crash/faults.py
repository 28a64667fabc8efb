"""What a run ended in, and whether that is the fault which was recorded."""

import re
from dataclasses import dataclass

from vlserve.journal.stacks import innermost
from vlserve.messages import FaultKind


@dataclass(frozen=True)
class Observed:
    kind: FaultKind
    detail: str
    stack: str = ""
    step: int | None = None  # the recorded step that was running, or being prepared for
    rebuilding: bool = False

    def __str__(self) -> str:
        return f"{self.kind} ({self.detail})"

    def is_like(self, other: "Observed") -> bool:
        """Line numbers, paths and sizes change from one version or input to the next."""
        if self.kind != other.kind:
            return False
        if self.kind == "death":
            return self.detail == other.detail
        if self.kind != "exception":
            return True
        if self.detail.partition(":")[0] != other.detail.partition(":")[0]:
            return False
        ours, theirs = (re.sub(r"\d+", "0", fault.detail) for fault in (self, other))
        where = place(self.stack)
        return ours == theirs or (where is not None and where == place(other.stack))


def place(stack: str) -> tuple[str, str] | None:
    """The innermost file and function."""
    frame = innermost(stack)
    return (frame.file, frame.function) if frame else None
