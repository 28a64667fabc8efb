"""Small seeded inputs in a model's shapes, the same for every back end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vlserve.kernels.interface import (
    Batch,
    DeltaRule,
    FusedLayer,
    Heads,
    HostBatch,
    LayerCache,
    LayerState,
    Linear,
    Norm,
    Rotation,
    Router,
)
from vlserve.kernels.quantized import FP8, LARGEST_FP8, quantize
from vlserve.kernels.reference import Kernels
from vlserve.spec import Activation, Checkpoint, ExpertSpec, RecurrentSpec, Scheme

# A sequence in a step: how many tokens are cached already, and how many are new.
Span = tuple[int, int]
# The same for a recurrent layer: its tokens, the slot that it reads, and the one that it writes.
Advance = tuple[int, int, int]


@dataclass(frozen=True)
class Shapes:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int = 16
    qk_norm: bool = False
    vision_heads: int = 0
    vision_head_dims: tuple[int, ...] = ()
    activations: tuple[Activation, ...] = ("silu",)
    recurrent: RecurrentSpec | None = None
    experts: ExpertSpec | None = None
    schemes: tuple[Scheme, ...] = ()  # of quantised weights

    @classmethod
    def of(cls, checkpoint: Checkpoint, block_size: int) -> "Shapes":
        text, vision = checkpoint.text, checkpoint.vision
        sizes = (text.hidden_size, text.heads, text.kv_heads, text.head_dim, block_size)
        shapes = cls(*sizes, text.qk_norm, recurrent=text.recurrent, experts=text.experts)
        if checkpoint.quantization is not None:
            shapes = replace(shapes, schemes=checkpoint.quantization.schemes)
        if vision is None:
            return shapes
        activations = tuple(dict.fromkeys(("silu", "gelu", vision.activation)))
        dims = (vision.hidden_size // vision.heads,)
        return replace(
            shapes, vision_heads=vision.heads, vision_head_dims=dims, activations=activations
        )


class Inputs:
    """Seeded inputs for a back end. Rounding them to `dtype` gives both sides the same numbers."""

    def __init__(self, kernels: Kernels, shapes: Shapes, dtype: torch.dtype) -> None:
        self.kernels = kernels
        self.shapes = shapes
        self.dtype = dtype
        self._random = np.random.default_rng(0)

    def values(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
        drawn = self._random.standard_normal(shape, np.float32) * np.float32(scale) + mean
        return self.kernels.place(torch.from_numpy(drawn).to(self.dtype))

    def norm(self, width: int, bias: bool = False) -> Norm:
        weight = self.values(width, scale=0.2, mean=1.0)
        return Norm(weight, self.values(width, scale=0.2) if bias else None, 1e-6)

    def linear(
        self, inputs: int, rows: int, gated: bool = False, scheme: Scheme | None = None
    ) -> Linear:
        weight = self.values(rows, inputs, scale=inputs**-0.5)
        return self._pack(weight, self.values(rows, scale=0.2), gated, scheme)

    def _pack(
        self, weight: Tensor, bias: Tensor | None, gated: bool, scheme: Scheme | None
    ) -> Linear:
        if scheme is None:
            return self.kernels.pack(weight, bias, gated=gated)
        own = quantize(weight.cpu(), scheme)  # on one device, so that both sides round alike
        zeros = self._random.integers(-1, 2, own.zeros.shape, np.int8) * (scheme.kind == "int")
        codes, scales = (x.to(weight.device) for x in (own.codes, own.scales))
        own = replace(own, codes=codes, scales=scales, zeros=self.kernels.upload(zeros))
        return self.kernels.pack_quantized(own, bias, gated=gated)

    def fp8_values(self, tokens: int, width: int) -> Tensor:
        """Rows that lose nothing when they are scaled to the range of FP8 and rounded to it."""
        x = self.values(tokens, width).cpu().to(FP8).float()
        x[:, 0] = LARGEST_FP8 / 64
        return self.kernels.place(x)

    def rotation(self, tokens: int, head_dim: int) -> Rotation:
        angles = self._random.uniform(-4, 4, (tokens, head_dim // 2)).astype(np.float32)
        return Rotation(self.kernels.upload(np.cos(angles)), self.kernels.upload(np.sin(angles)))

    def heads(self) -> Heads:
        shapes = self.shapes
        norms = [self.norm(shapes.head_dim) for _ in "qk"] if shapes.qk_norm else []
        return Heads(shapes.heads, shapes.kv_heads, shapes.head_dim, *norms)

    def layer(self, heads: Heads, width: int = 32) -> FusedLayer:
        """Its residual stream is narrow, so that it is quick to make."""
        qkv = self.linear(width, heads.qkv_width)
        out = self.linear(heads.queries * heads.dim, width)
        up, down = self.linear(width, 4 * width, gated=True), self.linear(2 * width, width)
        return FusedLayer(self.norm(width), qkv, heads, out, self.norm(width), up, "silu", down)

    def delta_rule(self, slots: int) -> tuple[DeltaRule, LayerState]:
        """Some heads forget within a token, and some hardly at all. Every slot holds NaN."""
        spec = self.shapes.recurrent
        assert spec is not None
        taps = self.values(spec.taps, spec.channels, scale=0.5).float()
        rates, bias = (self.values(spec.value_heads, scale=2.0, mean=-2.0).float() for _ in "rb")
        state = self.kernels.allocate_state(slots, spec)
        state.windows.fill_(torch.nan)
        state.matrices.fill_(torch.nan)
        return DeltaRule(spec, taps, rates.exp(), bias, self.norm(spec.value_dim)), state

    def advancing(self, chunks: Sequence[Advance]) -> Batch:
        """A step for recurrent layers alone."""
        tables = np.zeros((len(chunks), max(chunks)[0]), np.int32)
        batch = self.batch([(0, tokens) for tokens, _, _ in chunks], tables)
        return replace(batch, states=self.kernels.upload(np.array(chunks, np.int32)[:, 1:].copy()))

    def experts(
        self, width: int, inner: int = 32, scheme: Scheme | None = None
    ) -> tuple[Router, Linear, Linear]:
        """An expert's logit is the input of its own number."""
        spec = self.shapes.experts
        assert spec is not None
        shared = -(-spec.shared_size // spec.size)
        total = spec.count + shared
        router = self.kernels.pack(torch.eye(total, width), exact=True)
        up = self._pack(
            self.values(2 * total * inner, width, scale=width**-0.5), None, True, scheme
        )
        down = self._pack(self.values(total * width, inner, scale=inner**-0.5), None, False, scheme)
        return Router(router, spec.chosen, shared), up, down

    def routed(self, tokens: int, router: Router) -> Tensor:
        """Inputs whose logits are so far apart that no rounding changes a choice."""
        x, total = self.values(tokens, router.linear.inputs), router.linear.outputs
        ranks = self._random.permuted(np.tile(np.arange(total), (tokens, 1)), axis=1)
        x[:, :total] = self.kernels.place(torch.from_numpy(1 - ranks / 8).clamp(min=-2))
        return x

    def qkv(self, tokens: int, heads: Heads) -> Tensor:
        return self.values(tokens, heads.qkv_width)

    def step(self, spans: Sequence[Span]) -> tuple[Heads, LayerCache, Batch]:
        """A step whose history is cached in scattered blocks. Every other slot holds NaN."""
        kernels, shapes = self.kernels, self.shapes
        heads = self.heads()
        counts = [-(-(cached + new) // shapes.block_size) for cached, new in spans]
        # Block 0 pads the tables, so it stays NaN.
        order = self._random.permutation(sum(counts)) + 1
        tables = np.zeros((len(spans), max(counts)), np.int32)
        tables[np.arange(max(counts)) < np.array(counts)[:, None]] = order
        cache = kernels.allocate_cache(
            sum(counts) + 1, shapes.block_size, shapes.kv_heads, shapes.head_dim
        )
        for part in (cache.keys, cache.values):  # A back end's layout may reach past these views.
            part.new_empty(0).set_(part.untyped_storage()).fill_(torch.nan)
        if any(cached for cached, _ in spans):
            history = self.batch([(0, cached) for cached, _ in spans], tables)
            # Where the layout is the reference's, a reader is checked without its writer.
            writer = type(kernels) if overrides(kernels, "allocate_cache") else Kernels
            qkv = self.qkv(len(history.slots), heads)
            writer.rotate_and_cache(kernels, qkv, heads, cache, history)
        return heads, cache, self.batch(spans, tables)

    def batch(self, spans: Sequence[Span], tables: np.ndarray) -> Batch:
        size = self.shapes.block_size
        cached, new = np.array(spans, np.int32).T
        indices = [np.arange(start, start + count) for start, count in spans]
        slots = [
            table[i // size] * size + i % size for table, i in zip(tables, indices, strict=True)
        ]
        host = HostBatch(np.cumsum([0, *new], dtype=np.int32), cached + new, tables)
        upload = self.kernels.upload
        return Batch(
            upload(host.query_starts),
            upload(host.lengths),
            upload(tables),
            upload(np.concatenate(slots).astype(np.int32)),
            self.rotation(int(new.sum()), self.shapes.head_dim),
            max_query=int(new.max()),
            max_length=int(host.lengths.max()),
            host=host,
        )


def overrides(kernels: Kernels, method: str) -> bool:
    return getattr(type(kernels), method) is not getattr(Kernels, method)
