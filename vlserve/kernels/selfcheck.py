"""Compare a back end with the reference, on small inputs of a model's shapes.

A check is one function of seeded inputs. It runs twice: on the back end, and on the reference in
float32 on the CPU. Start-up and `vlserve doctor` use the same checks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlserve.kernels.interface import (
    Batch,
    DenseLayer,
    Heads,
    HostBatch,
    LayerCache,
    Linear,
    Norm,
    Rotation,
)
from vlserve.kernels.reference import Kernels
from vlserve.spec import Activation, Checkpoint

# The largest error of any row, relative to that row's length: a few roundings of each format.
# With integer products, attention and the cache are in a 16-bit float format.
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2, "int16": 2e-2, "int8": 6e-2}
# A sequence in a step: how many tokens are cached already, and how many are new.
Span = tuple[int, int]


class Mismatch(Exception):
    pass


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

    @classmethod
    def of(cls, checkpoint: Checkpoint, block_size: int) -> "Shapes":
        text, vision = checkpoint.text, checkpoint.vision
        sizes = (text.hidden_size, text.heads, text.kv_heads, text.head_dim, block_size)
        if vision is None:
            return cls(*sizes, text.qk_norm)
        activations = tuple(dict.fromkeys(("silu", "gelu", vision.activation)))
        head_dim = vision.hidden_size // vision.heads
        return cls(*sizes, text.qk_norm, vision.heads, (head_dim,), activations)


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

    def linear(self, inputs: int, rows: int, gated: bool = False) -> Linear:
        weight = self.values(rows, inputs, scale=inputs**-0.5)
        return self.kernels.pack(weight, self.values(rows, scale=0.2), gated=gated)

    def rotation(self, tokens: int, head_dim: int) -> Rotation:
        angles = self._random.uniform(-4, 4, (tokens, head_dim // 2)).astype(np.float32)
        return Rotation(self.kernels.upload(np.cos(angles)), self.kernels.upload(np.sin(angles)))

    def heads(self) -> Heads:
        shapes = self.shapes
        norms = [self.norm(shapes.head_dim) for _ in "qk"] if shapes.qk_norm else []
        return Heads(shapes.heads, shapes.kv_heads, shapes.head_dim, *norms)

    def layer(self, heads: Heads, width: int = 32) -> DenseLayer:
        """Its residual stream is narrow, so that it is quick to make."""
        qkv = self.linear(width, heads.qkv_width)
        out = self.linear(heads.queries * heads.dim, width)
        up, down = self.linear(width, 4 * width, gated=True), self.linear(2 * width, width)
        return DenseLayer(self.norm(width), qkv, heads, out, self.norm(width), up, "silu", down)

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
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        if any(cached for cached, _ in spans):
            history = self.batch([(0, cached) for cached, _ in spans], tables)
            # Where the layout is the reference's, a reader is checked without its writer.
            writer = type(kernels) if _overrides(kernels, "allocate_cache") else Kernels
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


@dataclass(frozen=True)
class Check:
    name: str
    suspects: tuple[str, ...]  # the operations that a failure may be due to, likeliest first
    run: Callable[[Inputs], Tensor]

    def compare(self, kernels: Kernels, shapes: Shapes) -> float:
        """The error, if it is within the tolerance. Otherwise `Mismatch`, or the kernel's own."""
        reference = Kernels(torch.device("cpu"), torch.float32)
        with torch.inference_mode():
            actual = self.run(Inputs(kernels, shapes, kernels.dtype))
            expected = self.run(Inputs(reference, shapes, kernels.dtype))
        return require_close(actual, expected, tolerance(kernels))


class Invariance(Check):
    """`run` gives one token's result twice: computed among other tokens, and alone."""

    def compare(self, kernels: Kernels, shapes: Shapes) -> float:
        with torch.inference_mode():
            batched, alone = self.run(Inputs(kernels, shapes, kernels.dtype))
        if not torch.equal(batched, alone):
            raise Mismatch("a token's result depends on its batch")
        return 0.0


def tolerance(kernels: Kernels) -> float:
    return TOLERANCES[kernels.describe()["dtype"]]


def require_close(actual: Tensor, expected: Tensor, limit: float) -> float:
    if actual.shape != expected.shape:
        raise Mismatch(f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.cpu().float(), expected.cpu().float()
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= limit:  # NaN fails too
        raise Mismatch(f"the relative error is {error:.1e}, and {limit:.0e} is allowed")
    return error


def summarize(error: Exception) -> str:
    """One line. A compiler's message is many, and names the cause last."""
    lines = str(error).strip().splitlines() or [""]
    text = lines[0] if len(lines) == 1 else f"{lines[0][:200]} ... {lines[-1][-200:]}"
    return text if isinstance(error, Mismatch) else f"{type(error).__name__}: {text}"


def checks(kernels: Kernels, shapes: Shapes, deterministic: bool = False) -> list[Check]:
    page = shapes.block_size
    mixed = [(0, 5), (page, 1), (page - 1, 3), (140, 1), (60, 21)]
    decodes = [(0, 1), (page - 1, 1), (page, 1), (270, 1)]
    attention = ("paged_attention", "rotate_and_cache")
    found = [
        Check("rms_norm", ("norm",), partial(_norm, bias=False)),
        Check("layer_norm", ("norm",), partial(_norm, bias=True)),
        Check("add_rms_norm", ("add_norm", "norm"), partial(_add_norm, bias=False)),
        Check("add_layer_norm", ("add_norm", "norm"), partial(_add_norm, bias=True)),
        Check("linear", ("linear",), partial(_linear, activation=None, gated=False)),
        Check("gated_silu", ("linear",), partial(_linear, activation="silu", gated=True)),
        *(
            Check(kind, ("linear",), partial(_linear, activation=kind, gated=False))
            for kind in shapes.activations
            if kind != "silu"
        ),
        Check("rotate_and_cache", ("rotate_and_cache",), _rotate),
        Check("paged_prefill", attention, partial(attend, spans=mixed)),
        Check("paged_decode", attention, partial(attend, spans=decodes)),
    ]
    for dim in shapes.vision_head_dims:
        run = partial(attend_runs, head_dim=dim, starts=(0, 4, 140))
        found.append(Check(f"vision_attention_{dim}", ("vision_attention",), run))
    if shapes.vision_head_dims and _overrides(kernels, "fuse_vision"):
        found.append(Check("vision_block", (), _fused_vision))
    if _overrides(kernels, "fuse_decoder"):
        found.append(Check("fused_decoder", (), partial(_fused_decoder, spans=mixed)))
    if deterministic:
        found.append(Invariance("linear_invariance", (), _linear_twice))
        found.append(Invariance("attention_invariance", (), _attend_twice))
    return found


def attend(inputs: Inputs, spans: Sequence[Span]) -> Tensor:
    kernels = inputs.kernels
    heads, cache, batch = inputs.step(spans)
    kernels.prepare(batch, heads, cache)
    q = kernels.rotate_and_cache(inputs.qkv(len(batch.slots), heads), heads, cache, batch)
    return kernels.paged_attention(q, cache, batch)


def attend_runs(inputs: Inputs, head_dim: int, starts: Sequence[int]) -> Tensor:
    """With a rotation and without, then with norms on the heads."""
    count, tokens = inputs.shapes.vision_heads, starts[-1]
    plain = Heads(count, count, head_dim)
    normed = Heads(count, count, head_dim, inputs.norm(head_dim), inputs.norm(head_dim))
    qkv, rotation = inputs.qkv(tokens, plain), inputs.rotation(tokens, head_dim)
    cases = ((plain, rotation), (plain, None), (normed, rotation))
    return torch.cat([inputs.kernels.vision_attention(qkv, h, starts, r) for h, r in cases])


def _norm(inputs: Inputs, bias: bool) -> Tensor:
    width = inputs.shapes.hidden
    return inputs.kernels.norm(inputs.values(3, width, mean=0.5), inputs.norm(width, bias))


def _add_norm(inputs: Inputs, bias: bool) -> Tensor:
    width = inputs.shapes.hidden
    residual, x = inputs.values(3, width, mean=0.5), inputs.values(3, width)
    summed, normed = inputs.kernels.add_norm(residual, x, inputs.norm(width, bias))
    return torch.cat([summed.float(), normed.float()])


def _linear(inputs: Inputs, activation: Activation | None, gated: bool) -> Tensor:
    width = inputs.shapes.hidden
    linear = inputs.linear(width, 96, gated)
    return inputs.kernels.linear(inputs.values(5, width), linear, activation)


def _rotate(inputs: Inputs) -> Tensor:
    """The queries. The keys and values are checked by attending to them."""
    heads, cache, batch = inputs.step([(0, 3)])
    return inputs.kernels.rotate_and_cache(inputs.qkv(3, heads), heads, cache, batch)


def vision_layer(
    kernels: Kernels,
    hidden: Tensor,
    layer: DenseLayer,
    starts: Sequence[int],
    rotation: Rotation | None,
) -> Tensor:
    """What `fuse_vision` must equal."""
    qkv = kernels.linear(kernels.norm(hidden, layer.mixer_norm), layer.qkv)
    x = kernels.vision_attention(qkv, layer.heads, starts, rotation)
    return _after_attention(kernels, hidden, layer, x)


def decoder_layer(
    kernels: Kernels, hidden: Tensor, layer: DenseLayer, cache: LayerCache, batch: Batch
) -> Tensor:
    """What `fuse_decoder` must equal."""
    qkv = kernels.linear(kernels.norm(hidden, layer.mixer_norm), layer.qkv)
    q = kernels.rotate_and_cache(qkv, layer.heads, cache, batch)
    return _after_attention(kernels, hidden, layer, kernels.paged_attention(q, cache, batch))


def _after_attention(kernels: Kernels, hidden: Tensor, layer: DenseLayer, x: Tensor) -> Tensor:
    hidden, x = kernels.add_norm(hidden, kernels.linear(x, layer.out), layer.mlp_norm)
    return hidden + kernels.linear(kernels.linear(x, layer.up, layer.activation), layer.down)


def _fused_vision(inputs: Inputs) -> Tensor:
    kernels, dim = inputs.kernels, inputs.shapes.vision_head_dims[0]
    layer = inputs.layer(Heads(2, 2, dim))
    hidden, runs = inputs.values(40, layer.qkv.inputs), ((0, 4, 40), inputs.rotation(40, dim))
    fused = kernels.fuse_vision(layer)
    return fused(hidden, *runs) if fused else vision_layer(kernels, hidden, layer, *runs)


def _fused_decoder(inputs: Inputs, spans: Sequence[Span]) -> Tensor:
    kernels = inputs.kernels
    heads, cache, batch = inputs.step(spans)
    layer = inputs.layer(heads)
    hidden = inputs.values(len(batch.slots), layer.qkv.inputs)
    if fused := kernels.fuse_decoder([layer], [cache]):
        return fused(hidden, batch, 0, 1)
    return decoder_layer(kernels, hidden, layer, cache, batch)


def _linear_twice(inputs: Inputs) -> Tensor:
    width = inputs.shapes.hidden
    linear, x = inputs.linear(width, 96, gated=True), inputs.values(70, width)
    return torch.stack([inputs.kernels.linear(rows, linear, "silu")[-1] for rows in (x, x[-1:])])


def _attend_twice(inputs: Inputs) -> Tensor:
    """A token amid a prefill chunk in a mixed step, then as a decode on its own."""
    kernels = inputs.kernels
    heads, cache, batch = inputs.step([(0, 3), (120, 10)])
    q = kernels.rotate_and_cache(inputs.qkv(13, heads), heads, cache, batch)
    assert batch.host is not None
    decode = inputs.batch([(125, 1)], batch.host.block_tables[1:])
    batched = kernels.paged_attention(q, cache, batch)[8]
    return torch.stack([batched, kernels.paged_attention(q[8:9], cache, decode)[0]])


def _overrides(kernels: Kernels, method: str) -> bool:
    return getattr(type(kernels), method) is not getattr(Kernels, method)
