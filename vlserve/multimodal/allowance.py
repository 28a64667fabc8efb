"""Bounds the bytes that requests hold before they reach the engine's queue.

A short request can name large files, and a small file can decode to many pixels.
"""

from dataclasses import dataclass

from vlserve.errors import ApiError


class TooLarge(Exception):
    """A request's files together pass their limit."""


def files_too_large(limit: int, param: str) -> ApiError:
    message = f"the request's files pass the limit of {limit:,} bytes"
    return ApiError(413, "request_too_large", message, param)


@dataclass
class Total:
    """Shared by all requests."""

    limit: int
    held: int = 0


@dataclass
class Allowance:
    """One request's part."""

    left: int  # the bytes that its files may still take
    total: Total
    background: bool = False
    held: int = 0

    def take(self, nbytes: int) -> None:
        """For bytes of a file."""
        self.left -= nbytes
        if self.left < 0:
            raise TooLarge
        self.hold(nbytes)

    def hold(self, nbytes: int) -> None:
        """A request that is alone always has room."""
        self.held += nbytes
        self.total.held += nbytes
        if self.total.held > max(self.total.limit, self.held):
            message = f"images being prepared hold over {self.total.limit:,} bytes, the limit"
            raise ApiError(429, "overloaded", message)
