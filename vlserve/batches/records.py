"""Files and batches as OpenAI's API shows them, which is also how the store keeps them."""

from typing import Literal

from msgspec import Struct, field

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
Status = Literal[
    "validating", "in_progress", "cancelling", "completed", "failed", "expired", "cancelled"
]

FINAL: frozenset[Status] = frozenset({"completed", "failed", "expired", "cancelled"})
DAY = 24 * 60 * 60
KEEP_SECONDS = 30 * DAY


class File(Struct, kw_only=True):
    id: str
    object: str = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: str = "processed"


class Problem(Struct, frozen=True):
    """Why a batch as a whole cannot run."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Problems(Struct):
    data: list[Problem]
    object: str = "list"


class Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputDetails(Struct):
    cached_tokens: int = 0


class OutputDetails(Struct):
    reasoning_tokens: int = 0


class Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    input_tokens_details: InputDetails = field(default_factory=InputDetails)
    output_tokens_details: OutputDetails = field(default_factory=OutputDetails)

    def add(self, other: "Usage") -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.total_tokens += other.total_tokens
        self.input_tokens_details.cached_tokens += other.input_tokens_details.cached_tokens
        self.output_tokens_details.reasoning_tokens += other.output_tokens_details.reasoning_tokens


class Batch(Struct, kw_only=True):
    id: str
    object: str = "batch"
    endpoint: Endpoint
    model: str
    input_file_id: str
    completion_window: str = "24h"
    status: Status = "validating"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: Problems | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: Counts = field(default_factory=Counts)
    usage: Usage = field(default_factory=Usage)
    metadata: dict[str, str] | None = None


class Job(Struct, kw_only=True):
    """A batch, with what the server needs to go on with it."""

    batch: Batch
    fingerprint: str  # of the model that it was created for
    keep_seconds: int = KEEP_SECONDS  # how long its result files last
    # What is counted of each result file. Anything past these lengths is dropped on resuming.
    output_bytes: int = 0
    error_bytes: int = 0

    @property
    def version(self) -> int:
        """The first version of the store that can hold it."""
        return 1 if self.batch.endpoint in ("/v1/chat/completions", "/v1/completions") else 2


def result_file_ids(batch_id: str) -> tuple[str, str]:
    """The output file and the error file."""
    stem = f"file-{batch_id.removeprefix('batch_')}"
    return f"{stem}-output", f"{stem}-error"
