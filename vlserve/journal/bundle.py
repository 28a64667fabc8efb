"""A crash bundle, as it is stored. docs/replay.md describes it.

Like those of `records`, these structs are a file format, and so repeat the engine's messages
rather than refer to them.
"""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from vlserve import messages, types
from vlserve.journal import files
from vlserve.journal.records import Digest, Manifest, Natural, Outcome, Request, Seconds

MANIFEST = "manifest.json"
REQUESTS = "requests.jsonl"
SEQUENCES = "sequences.jsonl"
STEPS = "steps.jsonl"
STACK = "stack.txt"
PIXELS = "pixels"

Positive = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0, lt=1 << 31)]
Run = Annotated[tuple[Index, ...], Meta(min_length=1)]


class Capacity(Struct, frozen=True, kw_only=True):
    """What the engine could hold."""

    num_blocks: Positive
    block_size: Literal[16, 32, 64, 128]
    max_model_len: Positive
    max_num_seqs: Positive
    max_num_batched_tokens: Positive
    encoder_stages: Positive
    # Version 1 has none of these.
    encoder_cache_tokens: Natural | None = None
    encoder_budget: Positive | None = None
    state_slots: Natural | None = None
    draft_rows: Natural | None = None
    lookahead: bool | None = None


class Failure(Struct, frozen=True, kw_only=True):
    kind: Literal["exception", "death", "hang", "stall", "starvation", "non_finite"]
    detail: str
    phase: Literal["intake", "step", "between"] = "step"
    steps: tuple[int, ...] = ()  # in flight
    seqs: tuple[int, ...] = ()  # under suspicion


class BundleManifest(Manifest, frozen=True, kw_only=True, tag="bundle"):
    limits: Capacity
    fault: Failure


class TrafficManifest(Manifest, frozen=True, kw_only=True, tag="traffic"):
    fault: Failure
    suspects: tuple[str, ...] = ()  # the keys of the requests that the engine had at the fault


class Span(Struct, frozen=True, kw_only=True, omit_defaults=True):
    offset: Natural
    grid: tuple[Positive, Positive, Positive]  # time, height and width, in tokens
    digest: Digest
    shape: tuple[Positive, Positive, Positive]  # frames, height and width, in pixels
    time_step: Seconds = 1.0


class NoRepeat(Struct, frozen=True, kw_only=True, omit_defaults=True):
    size: Positive
    window: Natural = 0
    whitelist: tuple[Index, ...] = ()


class RepetitionDetection(Struct, frozen=True, kw_only=True):
    min_size: Positive
    max_size: Positive
    min_count: Positive


class ThinkingBudget(Struct, frozen=True, kw_only=True, omit_defaults=True):
    tokens: Natural
    start: Run
    end: Run
    opened: bool = False


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: Natural
    seed: Natural = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[Index, float], ...] = ()
    min_tokens: Natural = 0
    stop_token_ids: tuple[Index, ...] = ()
    logprobs: Natural | None = None
    grammar: str | None = None
    prompt_logprobs: Natural | None = None
    allowed_token_ids: tuple[Index, ...] = ()
    bad_words: tuple[Run, ...] = ()
    no_repeat: NoRepeat | None = None
    repetition_detection: RepetitionDetection | None = None
    thinking_budget: ThinkingBudget | None = None
    prediction: tuple[Index, ...] = ()


class Sequence(Struct, frozen=True, kw_only=True, omit_defaults=True):
    seq: int
    request: str | None  # its key; a canary has none
    token_ids: tuple[Index, ...]
    sampling: Sampling
    spans: tuple[Span, ...] = ()
    output: tuple[Index, ...] = ()
    cached: Natural = 0  # its prefix-cache hit, if it was admitted before the first step
    cache_salt: str = ""
    text_layer: tuple[Index, ...] = ()
    background: bool = False
    isolated: bool = False
    # The last step that had been planned when the engine took it in, and when it let it go.
    joined: Natural | None = None
    left: Natural | None = None


class Encode(Struct, frozen=True, kw_only=True):
    seq: int
    digest: Digest
    start: Natural
    stop: Positive


class Chunk(Struct, frozen=True, kw_only=True, omit_defaults=True):
    seq: int
    start: Natural
    count: Positive
    blocks: tuple[Index, ...]  # the whole table
    sample: bool = False
    cached: Natural = 0
    draft: tuple[Index, ...] = ()
    score: bool = False

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def reach(self) -> int:
        """Where the slots that it writes end."""
        return self.end + len(self.draft)


class Step(Struct, frozen=True, kw_only=True, omit_defaults=True):
    index: int
    time: Seconds
    duration: Seconds | None = None  # None if it never ended
    overlaps: bool = False  # it was launched before the step before it had ended
    evict: tuple[Digest, ...] = ()
    encodes: tuple[Encode, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    non_finite: tuple[int, ...] = ()  # the sequences whose rows were

    @property
    def seqs(self) -> set[int]:
        return {work.seq for work in self.encodes} | {chunk.seq for chunk in self.chunks}


@dataclass(frozen=True)
class Bundle:
    manifest: BundleManifest
    stack: str
    requests: dict[str, Request]  # by key, in order of arrival
    outcomes: dict[str, Outcome]
    sequences: dict[int, Sequence]
    steps: tuple[Step, ...]
    media: dict[str, bytes]  # files as clients sent them, by digest
    pixels: dict[str, bytes]  # as the vision tower got them, by span digest

    def prompt(self, sequence: Sequence) -> types.Prompt:
        spans = []
        for span in sequence.spans:
            grid = types.Grid(*span.grid)
            spans.append(
                types.ImageSpan(span.offset, grid.tokens, grid, span.digest, span.time_step)
            )
        pixels = {s.digest: types.Pixels(*s.shape, self.pixels[s.digest]) for s in sequence.spans}
        return types.Prompt(
            sequence.token_ids, tuple(spans), pixels, sequence.cache_salt, sequence.text_layer
        )


@dataclass(frozen=True)
class Traffic:
    """The bundle of another engine, which shows no steps: what it was sent, and what it printed."""

    manifest: TrafficManifest
    stack: str
    requests: dict[str, Request]  # by key, in the order in which they were sent
    outcomes: dict[str, Outcome]
    media: dict[str, bytes]


def stored_spans(prompt: types.Prompt) -> tuple[Span, ...]:
    return tuple(
        Span(
            offset=span.offset,
            grid=(span.grid.t, span.grid.h, span.grid.w),
            digest=span.digest,
            shape=((p := prompt.pixels[span.digest]).frames, p.height, p.width),
            time_step=span.time_step,
        )
        for span in prompt.spans
    )


def stored_limits(capacity: messages.Capacity) -> Capacity:
    return msgspec.convert(capacity, Capacity, from_attributes=True)


def write_bundle(
    bundle: Bundle | Traffic, folder: Path, extras: dict[str, bytes] | None = None
) -> None:
    """The folder appears whole, or not at all. It holds only the files that are used."""
    partial = folder.with_name(f"{folder.name}.partial")
    partial.mkdir(mode=0o700, parents=True)
    try:
        for name, data in {**_contents(bundle), **(extras or {})}.items():
            (partial / name).parent.mkdir(mode=0o700, exist_ok=True)
            with files.create(partial / name) as file:
                file.write(data)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _contents(bundle: Bundle | Traffic) -> dict[str, bytes]:
    requests = list(bundle.requests.values())
    outcomes = [bundle.outcomes[key] for key in bundle.requests if key in bundle.outcomes]
    media = {m.digest for r in requests for m in r.media} | {r.raw for r in requests if r.raw}
    contents = {
        MANIFEST: msgspec.json.format(msgspec.json.encode(bundle.manifest)) + b"\n",
        STACK: bundle.stack.encode(errors="replace"),
        REQUESTS: _lines([*requests, *outcomes]),
        **{f"{files.MEDIA}/{digest}": bundle.media[digest] for digest in media},
    }
    if isinstance(bundle, Traffic):
        return contents
    pixels = {span.digest for sequence in bundle.sequences.values() for span in sequence.spans}
    return contents | {
        SEQUENCES: _lines(bundle.sequences.values()),
        STEPS: _lines(bundle.steps),
        **{f"{PIXELS}/{digest}": bundle.pixels[digest] for digest in pixels},
    }


def _lines(records: Iterable[Any]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)
