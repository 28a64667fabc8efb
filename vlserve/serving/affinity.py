"""Sends a conversation back to the replica that holds its images, unless that one is overloaded."""

import hashlib
from collections import Counter
from typing import Any

import msgspec
from cachetools import LRUCache

from vlserve.prompt.conversation import content_parts

REMEMBERED = 100_000
# A replica is overloaded with this many more open requests than 1.25 times the others' mean.
MARGIN = 4


def conversation_key(body: dict[str, Any]) -> bytes | None:
    """The same for every turn: the first image, or else the first user message."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        return None
    users = [m for m in messages if isinstance(m, dict) and m.get("role") == "user"]
    media = (
        part
        for message in users
        for part in content_parts(message)
        if isinstance(part, dict) and part.keys() & {"image_url", "video_url", "file"}
    )
    anchor = next(media, users[0] if users else None)
    return None if anchor is None else hashlib.sha256(msgspec.json.encode(anchor)).digest()


class Affinity:
    def __init__(self) -> None:
        self._homes: LRUCache[bytes, str] = LRUCache(REMEMBERED)

    def find(self, key: bytes | None, load: Counter[str], replicas: int) -> str | None:
        """The conversation's replica, unless it is overloaded. `load` counts open requests."""
        home = None if key is None else self._homes.get(key)
        if home is None:
            return None
        others = (load.total() - load[home]) / max(1, replicas - 1)
        return None if load[home] >= MARGIN + 1.25 * others else home

    def remember(self, key: bytes | None, replica: str) -> None:
        if key is not None:
            self._homes[key] = replica
