"""The errors of an engine fault that a sender of many requests, such as a batch, must act on."""

from typing import Any

from vlserve.errors import ApiError


class BrokeEngine(ApiError):
    """A conviction. Unlike other errors with its code, it has cost restarts."""

    def __init__(self, message: str) -> None:
        super().__init__(500, "engine_fault", message)

    def __reduce__(self) -> tuple[Any, ...]:
        return BrokeEngine, (self.message,)


class FeatureRefused(ApiError):
    """The feature is tested again within `retry_after` seconds."""

    def __init__(self, message: str, feature: str, retry_after: int) -> None:
        super().__init__(503, "feature_unavailable", message, feature)
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureRefused, (self.message, self.param, self.retry_after)

    def headers(self) -> dict[str, str]:
        return {"retry-after": str(self.retry_after)}
