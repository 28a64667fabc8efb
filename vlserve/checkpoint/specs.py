"""The parts of a config that families share, checked. What would run wrongly is refused."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from vlserve.checkpoint.files import Config, Finite, Size, image_processor, typed
from vlserve.errors import Unsupported, UsageError
from vlserve.spec import (
    EXPERT_MULTIPLE,
    Activation,
    ExpertSpec,
    Llama3Scaling,
    Positive,
    RecurrentSpec,
    TextSpec,
)

Colour = tuple[float, float, float]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


class Rope(Struct):
    rope_theta: Positive
    rope_type: str
    partial_rotary_factor: float = 1.0
    mrope_section: tuple[int, int, int] | None = None


class _Text(Struct):
    """A field with a default is one that some of transformers' classes do not have."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    hidden_act: str
    max_position_embeddings: Annotated[int, Meta(ge=2)]
    rms_norm_eps: Positive
    rope_parameters: Config
    head_dim: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[str] = []


class _Experts(Struct):
    hidden_size: Size
    num_hidden_layers: Size
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Annotated[int, Meta(ge=0)] = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []


class _Preprocessor(Struct):
    image_mean: Annotated[list[Finite], Meta(min_length=3, max_length=3)] | Finite | None = None
    image_std: Annotated[list[Positive], Meta(min_length=3, max_length=3)] | Positive | None = None
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255


def text_spec(
    config: Config,
    *,
    mrope: tuple[int, int, int] | None = None,
    partial_rotation: bool = False,
    recurrent: RecurrentSpec | None = None,
    **fixed: Any,
) -> TextSpec:
    """The keywords are what transformers' model code assumes, and so no config states.

    `mrope` is the section for a config that has none; `fixed` are fields of `TextSpec`.
    """
    text = typed(config.get("text_config") or config, _Text, "config.json")
    if activation(text.hidden_act) != "silu":
        raise Unsupported(f"the decoder's {text.hidden_act} is not supported; supported: silu")
    if set(text.layer_types) - {"full_attention", recurrent and "linear_attention"}:
        raise Unsupported("sliding-window attention is not supported; supported: full attention")
    heads, kv_heads = text.num_attention_heads, text.num_key_value_heads
    head_dim = text.head_dim or text.hidden_size // heads
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise UsageError(
            f"config.json: {heads} heads of size {head_dim} with {kv_heads} key-value heads "
            "is not a possible shape"
        )
    rope = typed(text.rope_parameters, Rope, "config.json's rope settings")
    if rope.partial_rotary_factor != 1 and not partial_rotation:
        raise Unsupported("a partial_rotary_factor is not supported")
    rotated = int(head_dim * rope.partial_rotary_factor)
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise UsageError(f"config.json: {rotated} of a head's {head_dim} elements cannot rotate")
    section = mrope and (rope.mrope_section or mrope)
    if section and (min(section) < 0 or sum(section) != rotated // 2):
        raise UsageError(f"config.json: mrope_section {section} must sum to {rotated // 2}")
    spec = TextSpec(
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        intermediate_size=text.intermediate_size,
        layers=text.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=text.max_position_embeddings,
        norm_eps=text.rms_norm_eps,
        rope_theta=rope.rope_theta,
        rope_scaling=_scaling(rope.rope_type, text.rope_parameters),
        mrope_section=section,
        qkv_bias=text.attention_bias,
        out_bias=text.attention_bias,
        mlp_bias=text.mlp_bias,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        rotary_dim=rotated if rotated < head_dim else None,
        recurrent=recurrent,
    )
    return structs.replace(spec, **fixed)


def expert_spec(text: Config) -> ExpertSpec:
    """Of a decoder's config. Some of transformers' classes rename `num_experts` as they read it."""
    stated = typed({"num_experts": text.get("num_local_experts")} | text, _Experts, "config.json")
    if stated.num_experts_per_tok > stated.num_experts:
        raise UsageError("config.json: num_experts_per_tok is more than num_experts")
    if stated.hidden_size % EXPERT_MULTIPLE:
        raise Unsupported(f"experts need a hidden_size that is a multiple of {EXPERT_MULTIPLE}")
    step = stated.decoder_sparse_step
    sparse = range(step - 1, stated.num_hidden_layers, step)
    return ExpertSpec(
        layers=tuple(layer for layer in sparse if layer not in stated.mlp_only_layers),
        count=stated.num_experts,
        chosen=stated.num_experts_per_tok,
        size=stated.moe_intermediate_size,
        shared_size=stated.shared_expert_intermediate_size,
    )


def _scaling(kind: str, parameters: Config) -> Llama3Scaling | None:
    if kind in ("default", "mrope"):
        return None
    if kind != "llama3":
        raise Unsupported(
            f"{kind} rope scaling is not supported; supported: default, mrope, llama3"
        )
    return typed(parameters, Llama3Scaling, "config.json's rope settings")


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        supported = ", ".join(ACTIVATIONS)
        raise Unsupported(f"the activation {name!r} is not supported; supported: {supported}")
    return ACTIVATIONS[name]


def require(holds: bool, field: str) -> None:
    if not holds:
        raise UsageError(f"config.json: {field} does not fit the vision tower's other sizes")


def normalisation(folder: Path, mean: Colour, std: Colour) -> tuple[Colour, Colour]:
    """As applied to pixels between 0 and 1, whatever the preprocessor's own rescaling."""
    settings = typed(image_processor(folder), _Preprocessor, "the preprocessor's config")
    scale = 255 * (settings.rescale_factor if settings.do_rescale else 1)

    def colour(value: list[float] | float | None, default: Colour, neutral: float) -> Colour:
        value = (list(default) if value is None else value) if settings.do_normalize else neutral
        red, green, blue = value if isinstance(value, list) else [value] * 3
        return red / scale, green / scale, blue / scale

    return colour(settings.image_mean, mean, 0), colour(settings.image_std, std, 1)
