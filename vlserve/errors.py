"""The two kinds of error that people see: one over HTTP, one at the terminal."""

from typing import Any


class UsageError(Exception):
    """A command cannot run. Shown as one line, with exit status 2."""


class Unsupported(UsageError):
    """A checkpoint may be sound, but this engine cannot run it."""


class ApiError(Exception):
    """A request ends with this status and an error object in OpenAI's shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, self.code, self.message, self.param)

    def with_param(self, param: str) -> "ApiError":
        """The same error, with another name for the part at fault."""
        if not self.param:
            return self
        return ApiError(self.status, self.code, self.message.replace(self.param, param, 1), param)

    def body(self) -> dict[str, Any]:
        if self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"retry-after": "1"}
        if self.code == "engine_fault":
            return {"x-should-retry": "false"}
        return {}


def invalid(message: str, param: str | None = None, code: str = "invalid_value") -> ApiError:
    """The request is at fault."""
    return ApiError(400, code, message, param)


def unavailable(message: str) -> ApiError:
    """The server cannot answer now, and the same request may succeed later."""
    return ApiError(503, "unavailable", message)


def queue_full(limit: str) -> ApiError:
    return ApiError(429, "overloaded", f"The queue is full: its limit is {limit}. Try again soon.")
