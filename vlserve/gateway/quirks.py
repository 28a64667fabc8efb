"""How engines differ where the API leaves them room, by `owned_by` in their /v1/models."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Quirks:
    # What makes each chunk of a stream tell how many tokens there have been.
    fields: dict[str, Any] = field(default_factory=dict)
    stream_options: dict[str, Any] = field(default_factory=dict)
    continues: bool | None = True  # a chat's last message; None if it must be tried
    echoes: bool = False  # a continued answer may begin with the text that it was given
    loses_tail: bool = False  # a stream drops its last text if that might begin a stop string


_COUNTING = Quirks(stream_options={"continuous_usage_stats": True})
QUIRKS = {
    "vllm": _COUNTING,
    "sglang": _COUNTING,
    "vlserve": Quirks(fields={"return_token_ids": True}),
    "llamacpp": Quirks(fields={"timings_per_token": True}, echoes=True, loses_tail=True),
}
UNKNOWN = Quirks(continues=None, echoes=True)
