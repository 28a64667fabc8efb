"""A checkpoint's architecture in one normal form, whichever way its config was written."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0, le=1e30)]  # the bound keeps out NaN and infinity
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"]


class Llama3Scaling(Struct, frozen=True, kw_only=True):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive


class RecurrentSpec(Struct, frozen=True, kw_only=True):
    """Gated DeltaNet layers. Each key head serves a run of value heads."""

    layers: tuple[int, ...] = ()  # which are; the others attend
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Those that are convolved: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def projected(self) -> int:
        """The channels, a gate for each value, and each value head's strength and then its rate."""
        return self.channels + self.value_heads * (self.value_dim + 2)


# An expert's widths are multiples of this, so that each starts a panel of the CPU kernels.
EXPERT_MULTIPLE = 32


class ExpertSpec(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...] = ()  # which have experts; the others have a dense MLP
    count: int
    chosen: int  # for each token
    size: int  # one expert's inner width
    shared_size: int = 0  # that of the expert that every token uses


class TextSpec(Struct, frozen=True, kw_only=True):
    vocab_size: int  # rows of logits, which may outnumber the tokenizer's tokens
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    rotary_dim: int | None = None  # how much of a head rotates, if not all of it
    rotates_neighbours: bool = False  # a pair is two adjacent elements, not one from each half
    recurrent: RecurrentSpec | None = None
    experts: ExpertSpec | None = None


class VisionSpec(Struct, frozen=True, kw_only=True):
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    activation: Activation
    norm_eps: float
    patch_size: int
    merge_size: int  # patches per token, along one side
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    temporal_patch_size: int = 1
    tile_size: int | None = None  # every input is a square of this side
    rope_theta: float = 10000.0
    full_attention_layers: tuple[int, ...] = ()  # if the others attend within windows
    deepstack_layers: tuple[int, ...] = ()  # their outputs are added to the decoder's first layers
    position_embeddings: int | None = None


class Scheme(Struct, frozen=True, kw_only=True):
    """A quantised matrix's codes, and the block that shares a scale (0: a whole side)."""

    kind: Literal["int", "float"]
    bits: int
    outputs: int = 1
    inputs: int = 0

    @property
    def format(self) -> str:
        return f"{'int' if self.kind == 'int' else 'fp'}{self.bits}"


class Quantization(Struct, frozen=True, kw_only=True):
    method: Literal["fp8", "compressed-tensors", "awq", "gptq"]
    schemes: tuple[Scheme, ...]  # each quantised module has one of these
    zeros_less_one: bool = False  # as GPTQ's first layout stores them
    reordered: bool = False  # a group's inputs may lie anywhere in its row


class Checkpoint(Struct, frozen=True, kw_only=True):
    """A model on the local disk."""

    name: str  # the hub id or folder, as given
    revision: str | None  # the commit, for a hub model
    folder: str
    family: str  # the model type
    config: dict[str, Any]  # config.json with transformers' defaults, for a family's own settings
    dtype: str  # of the stored weights
    text: TextSpec
    vision: VisionSpec | None
    stop_token_ids: tuple[int, ...]  # of the config, generation config and tokenizer together
    sampling_defaults: dict[str, float]  # temperature, top_p, top_k, min_p, repetition_penalty
    quantization: Quantization | None = None
