"""What the engine is asked to do: an immutable prompt, and how to sample its continuation."""

import hashlib

from msgspec import Struct


class Grid(Struct, frozen=True, array_like=True):
    """A span's shape in tokens, after patches are merged: time, height, width."""

    t: int
    h: int
    w: int

    @property
    def tokens(self) -> int:
        return self.t * self.h * self.w


class Pixels(Struct, frozen=True):
    """One input of the vision tower, resized but not normalised.

    `data` is uint8 RGB, [frames, height, width, 3]. A still image has one frame.
    """

    frames: int
    height: int
    width: int
    data: bytes

    def __post_init__(self) -> None:
        if min(self.frames, self.height, self.width) < 1:
            raise ValueError("pixels have an empty side")
        if len(self.data) != self.frames * self.height * self.width * 3:
            raise ValueError("pixel data does not match its shape")

    def __repr__(self) -> str:
        return f"Pixels({self.frames}x{self.height}x{self.width})"

    def digest(self, grid: Grid) -> str:
        """Names everything that the span's embeddings depend on."""
        shape = (self.frames, self.height, self.width, grid.t, grid.h, grid.w)
        digest = hashlib.sha256(repr(shape).encode())
        digest.update(self.data)
        return digest.hexdigest()


class ImageSpan(Struct, frozen=True):
    """A run of prompt tokens that one pass of the vision tower fills.

    That is a whole image for Qwen, one tile for SmolVLM, a whole video for Qwen2-VL and
    Qwen2.5-VL, and one pair of frames for Qwen3-VL. Slice `i` of the time axis sits at position
    `floor(i * time_step)` from the span's start.
    """

    offset: int
    length: int
    grid: Grid
    digest: str
    time_step: float = 1.0

    @property
    def end(self) -> int:
        return self.offset + self.length


class Prompt(Struct, frozen=True):
    """Token ids and image spans, checked against each other once, here.

    Positions, embedding slots and cache keys derive from the spans. Nothing looks for vision
    tokens in `token_ids`: users type them and models emit them.
    """

    token_ids: tuple[int, ...]
    spans: tuple[ImageSpan, ...] = ()
    pixels: dict[str, Pixels] = {}  # by digest
    cache_salt: str = ""  # it shares the prefix cache only with prompts of the same salt
    # The text that the pictured pages hold. It is a source of drafts, never the model's input.
    text_layer: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.token_ids:
            raise ValueError("a prompt needs at least one token")
        end = 0
        for span in self.spans:
            grid = span.grid
            if min(grid.t, grid.h, grid.w) < 1 or span.length != grid.tokens:
                raise ValueError(f"the span at {span.offset} does not match its grid")
            if span.offset < end or span.end > len(self.token_ids):
                raise ValueError(f"the span at {span.offset} overlaps another or the prompt's end")
            if span.digest not in self.pixels:
                raise ValueError(f"the span at {span.offset} has no pixels")
            end = span.end

    @property
    def nbytes(self) -> int:
        """About how much memory holding this prompt takes."""
        tokens = len(self.token_ids) + len(self.text_layer)
        return 40 * tokens + sum(len(p.data) for p in self.pixels.values())


class RepetitionDetection(Struct, frozen=True):
    """The output ends once it closes with `min_count` copies of one block of tokens."""

    min_size: int
    max_size: int
    min_count: int


class NoRepeat(Struct, frozen=True):
    """A token is banned if it would complete a run of `size` tokens that the output has."""

    size: int
    window: int = 0  # only runs within this many latest tokens count; 0 is all of the output
    whitelist: tuple[int, ...] = ()  # never banned


class ThinkingBudget(Struct, frozen=True):
    """After `tokens` tokens of reasoning, the tokens of `end` are forced."""

    tokens: int
    start: tuple[int, ...]
    end: tuple[int, ...]
    opened: bool = False  # the prompt ends within the reasoning


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Random draws are keyed on (seed, index of the token in the output), never on call order."""

    max_tokens: int  # prompt and output together never pass the context
    seed: int = 0  # unsigned, 64 bits
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # stop tokens are masked until then
    stop_token_ids: tuple[int, ...] = ()  # the checkpoint's too, unless `ignore_eos`
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    grammar: str | None = None  # llguidance's serialised form, already validated
    prompt_logprobs: int | None = None  # as `logprobs`, for each prompt token but the first
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the output never holds
    no_repeat: NoRepeat | None = None
    repetition_detection: RepetitionDetection | None = None
    thinking_budget: ThinkingBudget | None = None
    prediction: tuple[int, ...] = ()  # the answer that the client expects: a source of drafts
