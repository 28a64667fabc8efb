"""The requests that were convicted of breaking an engine, which are refused for a while."""

import logging
import time
from pathlib import Path

from cachetools import TTLCache

from vlserve.errors import ApiError
from vlserve.messages import FaultKind
from vlserve.supervisor.blame import Suspect
from vlserve.supervisor.errors import BrokeEngine
from vlserve.supervisor.reports import naming

log = logging.getLogger(__name__)

QUARANTINE_SECONDS = 600.0
MAX_QUARANTINED = 4096


class Quarantine:
    def __init__(self) -> None:
        self._entries: TTLCache[bytes, tuple[float, str]]
        self._entries = TTLCache(MAX_QUARANTINED, QUARANTINE_SECONDS)

    def add(
        self, convict: Suspect, request_id: str, kind: FaultKind, bundle: Path | None
    ) -> BrokeEngine:
        """Returns the error with which the request ends."""
        log.error("Request %s is convicted of the fault.", request_id)
        message = naming(bundle, f"This request broke the engine ({kind}).")
        self._entries[convict.fingerprint()] = (time.monotonic() + QUARANTINE_SECONDS, message)
        return BrokeEngine(message)

    def refusal(self, suspect: Suspect) -> ApiError | None:
        if not self._entries or (entry := self._entries.get(suspect.fingerprint())) is None:
            return None
        until, message = entry
        left = until - time.monotonic()
        return ApiError(500, "engine_fault", f"{message} It is refused for {left:.0f} s more.")
