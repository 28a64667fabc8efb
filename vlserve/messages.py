"""Everything that passes between the front end, the scheduler and the runner."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from vlserve.config import Settings
from vlserve.spec import Checkpoint
from vlserve.types import Prompt, SamplingParams

FinishReason = Literal["stop", "length", "repetition"]
RowError = Literal["non_finite", "grammar", "grammar_busy"]
FaultKind = Literal["exception", "death", "hang", "stall", "starvation", "non_finite"]
# What the engine was doing at a fault: taking in a request, running a step, or neither.
Phase = Literal["intake", "step", "between"]


class Capacity(Struct, frozen=True, kw_only=True):
    """What a loaded runner can hold. No step within these limits runs out of memory."""

    num_blocks: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    # Image embeddings held at once, in tokens. No span may be longer.
    encoder_cache_tokens: int = 0
    # An image is encoded in this many stages, and may pause between any two.
    encoder_stages: int = 1
    # Encoding per step, in span tokens times stages. One stage is always allowed.
    encoder_budget: int = 1
    # For a model with recurrent layers: a slot for each sequence's state, and more for snapshots.
    # Such a model cannot run a position twice.
    state_slots: int = 0
    # A step with drafts draws this many tokens at most. With 0, nothing is drafted.
    draft_rows: int = 0
    # What one more row adds to a step's time, as a share of a step with one row.
    row_cost: float = 0.0
    # Whether a step may be launched before the one before it is collected.
    lookahead: bool = False
    # For the ready line and for manifests: device, back end, number format and the like.
    details: dict[str, str] = {}


class Encode(Struct, frozen=True, array_like=True):
    """Run stages [start, stop) of the vision tower on one of a sequence's images.

    Stage 0 starts afresh. After the last stage, the runner holds the embeddings until a step
    evicts them.
    """

    seq: int
    digest: str
    start: int
    stop: int


class StateSlots(Struct, frozen=True, array_like=True):
    """Where a chunk finds its sequence's recurrent state, and where it leaves the new one.

    They may be the same slot. No other chunk of the step uses `target`.
    """

    source: int  # -1 at position 0, where the state is zero
    target: int


class Chunk(Struct, frozen=True, array_like=True):
    """Run tokens [start, start + count) of a sequence through the decoder."""

    seq: int
    start: int
    count: int
    blocks: tuple[int, ...]  # the block table past its first `kept` entries
    sample: bool  # the chunk reaches the sequence's end, so a token is drawn
    cached: int = 0  # on a sequence's first chunk: the tokens found in the prefix cache
    state: StateSlots | None = None
    kept: int = 0  # the length of the table that the sequence's earlier chunks gave, if it holds
    # Guesses at the next draws. They run after the chunk's tokens, and a token is drawn after each.
    draft: tuple[int, ...] = ()
    score: bool = False  # its prompt's log-probabilities are wanted


class Step(Struct, frozen=True, tag=True):
    """One step. It runs in the order of its fields."""

    index: int
    evict: tuple[str, ...] = ()  # embeddings, whole or half made, to drop; unknown ones are fine
    encodes: tuple[Encode, ...] = ()
    chunks: tuple[Chunk, ...] = ()

    @property
    def seqs(self) -> set[int]:
        return {work.seq for work in self.encodes} | {chunk.seq for chunk in self.chunks}


class Score(NamedTuple):
    """A prompt token's log-probability, given the tokens before it."""

    token: int
    logprob: float
    rank: int  # 1 for the likeliest
    top: tuple[tuple[int, float], ...]


class PromptScores(Struct, frozen=True, array_like=True):
    """A `Score` for each prompt token but the first. Packed, they take a twentieth of the room."""

    width: int  # the token itself, then its alternatives
    ids: bytes  # int32 [tokens, width]
    logprobs: bytes  # float32 [tokens, width]
    ranks: bytes  # int32 [tokens]

    def __iter__(self) -> Iterator[Score]:
        ids, logprobs = memoryview(self.ids).cast("i"), memoryview(self.logprobs).cast("f")
        for index, rank in enumerate(memoryview(self.ranks).cast("i")):
            row = slice(index * self.width, (index + 1) * self.width)
            own, *top = zip(ids[row], logprobs[row], strict=True)
            yield Score(*own, rank, tuple(top))


class Sample(Struct, frozen=True, array_like=True):
    """A drawn token, or the reason why a row has none.

    Log-probabilities are of the model's own distribution, before any penalty or temperature.
    """

    seq: int
    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    error: RowError | None = None
    prompt_scores: PromptScores | None = None  # with the first token, if they were asked for
    forced: tuple[int, ...] = ()  # the tokens that its grammar demands next, as far as is known
    # Of the request's `prediction`: whether a draft of it held this token, and how many drafted
    # tokens this one refuted.
    accepted: bool = False
    rejected: int = 0


# From the front end to the engine.


class Start(Struct, frozen=True, tag=True):
    settings: Settings
    checkpoint: Checkpoint


class Submit(Struct, frozen=True, tag=True):
    seq: int
    prompt: Prompt
    params: SamplingParams
    output: tuple[int, ...] = ()  # tokens already delivered, when a request is resumed
    background: bool = False  # fills spare capacity, and yields to live requests
    isolated: bool = False  # a suspect: it shares no step

    def sharing(self, earlier: Prompt | None) -> "Submit":
        """A request's choices come in a row, and one copy of their pixels serves them all."""
        return structs.replace(self, prompt=earlier) if self.prompt == earlier else self


class Abort(Struct, frozen=True, tag=True):
    seq: int


class Rejoin(Struct, frozen=True, tag=True):
    """A sequence that was isolated may share steps again."""

    seq: int


class Ping(Struct, frozen=True, tag=True):
    """Asks an idle engine to show that it is alive."""


# From the engine to the front end. `Step` is one too: it is sent before it runs.


class Ready(Struct, frozen=True, tag=True):
    capacity: Capacity
    pid: int


class Refused(Struct, frozen=True, tag=True):
    """The engine cannot start with these settings."""

    reason: str


class Heartbeat(Struct, frozen=True, tag=True):
    """A slow step or load finished a bounded piece of work, or an idle engine was pinged."""


class Taking(Struct, frozen=True, tag=True):
    """Until `Taken`, the engine does nothing but take in this sequence."""

    seq: int


class Taken(Struct, frozen=True, tag=True):
    seq: int


class Aborted(Struct, frozen=True, tag=True):
    """The answer to every `Abort`. Until then, the sequence may still break the engine."""

    seq: int


class Load(Struct, frozen=True, array_like=True):
    """The scheduler's state, and its totals since the engine started."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    image_queries: int = 0
    image_hits: int = 0
    drafted: int = 0
    drafts_accepted: int = 0
    drafts: int = 0  # the two before count tokens


class Stepped(Struct, frozen=True, tag=True):
    """The oldest step in flight is over."""

    index: int
    samples: tuple[Sample, ...] = ()  # in order; a sequence with a draft may have several
    finished: tuple[tuple[int, FinishReason], ...] = ()
    load: Load = Load()
    out_of_memory: bool = False  # nothing was kept, and the work comes again in smaller steps


class Idle(Struct, frozen=True, tag=True):
    """The engine has no sequence left."""

    load: Load


class Crashed(Struct, frozen=True, tag=True):
    """The engine's last words."""

    error: str  # the exception's type and message, or what became of another rank
    stack: str
    kind: FaultKind = "exception"
    outside: bool = False  # a kill or a freeze, which something other than a request can do


ToEngine = Start | Submit | Abort | Rejoin | Ping
FromEngine = (
    Ready | Refused | Heartbeat | Taking | Taken | Aborted | Step | Stepped | Idle | Crashed
)


class Fault(Struct, frozen=True, kw_only=True):
    """An engine failure, as the supervisor saw it."""

    kind: FaultKind
    detail: str  # one line: the exception, the signal or the time without progress
    stack: str = ""
    phase: Phase = "step"
    steps: tuple[int, ...] = ()  # the steps in flight
    seqs: tuple[int, ...] = ()  # those under suspicion; for `non_finite`, the rows at fault
