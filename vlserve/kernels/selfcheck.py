"""Compare a back end with the reference, on small inputs of a model's shapes.

A check is one function of seeded inputs. It runs twice: on the back end, and on the reference in
float32 on the CPU. Start-up and `vlserve doctor` use the same checks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlserve.kernels.gpu.base import TORCH_FP8, TORCH_INT4
from vlserve.kernels.interface import (
    Batch,
    DeltaRule,
    FusedLayer,
    Heads,
    LayerCache,
    LayerState,
    Linear,
    Rotation,
    Router,
)
from vlserve.kernels.quantized import BYTES, FP8
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Advance, Inputs, Shapes, Span, overrides
from vlserve.spec import Activation, Scheme

# The largest error of any row, relative to that row's length: a few roundings of each format.
# With integer products, attention and the cache are in 16-bit integers.
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2, "int16": 2e-2, "int8": 6e-2}
# Of attention over 8-bit floats. A key that is rounded once more may land on the next of them.
FP8_CACHE_TOLERANCE = 6e-2
SAMPLED_VOCABULARY = 9008


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Check:
    name: str
    suspects: tuple[str, ...]  # the operations that a failure may be due to, likeliest first
    run: Callable[[Inputs], Tensor]

    def compare(self, kernels: Kernels, shapes: Shapes) -> float:
        """The error, if it is within the tolerance. Otherwise `Mismatch`, or the kernel's own."""
        reference, limit = Kernels(torch.device("cpu"), torch.float32), tolerance(kernels)
        if kernels.cache_dtype == FP8 and "paged_attention" in self.suspects:
            reference.cache_dtype, limit = FP8, FP8_CACHE_TOLERANCE
        if "quantized" in self.suspects and kernels.name == "cpu":
            # It multiplies quantised weights in 16-bit integers, whatever its dtype is.
            limit = max(limit, TOLERANCES["int16"])
        with torch.inference_mode():
            actual = self.run(Inputs(kernels, shapes, kernels.dtype))
            expected = self.run(Inputs(reference, shapes, kernels.dtype))
        return require_close(actual, expected, limit)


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
    if shapes.vision_head_dims and overrides(kernels, "fuse_vision"):
        found.append(Check("vision_block", (), _fused_vision))
    if overrides(kernels, "fuse_decoder"):
        found.append(Check("fused_decoder", (), partial(_fused_decoder, spans=mixed)))
    found += _hybrid_checks(shapes, deterministic)
    if kernels.keeps_codes and shapes.schemes:
        for scheme in dict.fromkeys((*shapes.schemes, BYTES)):
            found += _quantized_checks(shapes, scheme, deterministic)
    for name, sample in {"penalize": _penalize, "mask": _mask, "draw": _draw}.items():
        if overrides(kernels, name):
            found.append(Check(name, (name,), sample))
    if deterministic:
        found.append(Invariance("linear_invariance", (), _linear_twice))
        found.append(Invariance("attention_invariance", (), _attend_twice))
    return found


def _hybrid_checks(shapes: Shapes, deterministic: bool) -> Iterator[Check]:
    if shapes.recurrent:
        gate = partial(_linear, activation="sigmoid", gated=False)
        yield Check("attention_gate", ("linear",), gate)
        # From nothing; in place, and twice from one snapshot; then each state once more.
        steps = [[(2, -1, 0), (9, -1, 3)], [(1, 0, 0), (35, 3, 1), (2, 3, 2)]]
        steps.append([(1, slot, slot) for slot in range(3)])
        yield Check("delta_rule", ("delta_rule",), partial(recur, steps=steps))
        if deterministic:
            yield Invariance("delta_rule_invariance", (), _recur_twice)
    if shapes.experts:
        yield Check("experts", ("experts", "linear"), partial(route, tokens=7))
        if deterministic:
            yield Invariance("experts_invariance", (), _route_twice)


def _quantized_checks(shapes: Shapes, scheme: Scheme, deterministic: bool) -> Iterator[Check]:
    name = f"{scheme.format}_by_{scheme.inputs or 'row'}"
    torch_own = {"fp8": (TORCH_FP8,), "int4": (TORCH_INT4,)}.get(scheme.format, ())
    # A GPU has a product for each of these numbers of rows.
    run = partial(multiply_codes, scheme=scheme, counts=(3, 17, 129))
    yield Check(name, (*torch_own, "quantized"), run)
    if shapes.experts:
        yield Check(f"{name}_experts", ("quantized",), partial(route, tokens=2, scheme=scheme))
    if deterministic:
        yield Invariance(f"{name}_invariance", (), partial(_linear_twice, scheme=scheme, width=128))


def multiply_codes(
    inputs: Inputs, scheme: Scheme, counts: Sequence[int], width: int = 256, outputs: int = 48
) -> Tensor:
    linear = inputs.linear(width, outputs, scheme=scheme)
    return torch.cat([inputs.kernels.linear(inputs.fp8_values(n, width), linear) for n in counts])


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


def recur(inputs: Inputs, steps: Sequence[Sequence[Advance]]) -> Tensor:
    rule, state = inputs.delta_rule(1 + max(target for step in steps for _, _, target in step))
    results = []
    for batch in map(inputs.advancing, steps):
        projected = inputs.values(len(batch.slots), rule.spec.projected)
        results.append(inputs.kernels.delta_rule(projected, rule, state, batch))
    return torch.cat(results)


def route(inputs: Inputs, tokens: int, scheme: Scheme | None = None) -> Tensor:
    return inputs.kernels.experts(*_routing(inputs, tokens, scheme))


def _routing(
    inputs: Inputs, tokens: int, scheme: Scheme | None = None
) -> tuple[Tensor, Router, Linear, Linear]:
    """With the model's number of experts, which are narrow, so that they are quick to make."""
    spec = inputs.shapes.experts
    assert spec is not None
    router, up, down = inputs.experts(
        width=(spec.count + spec.shared_size // spec.size + 32) // 32 * 32, scheme=scheme
    )
    return inputs.routed(tokens, router), router, up, down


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
    layer: FusedLayer,
    starts: Sequence[int],
    rotation: Rotation | None,
) -> Tensor:
    """What `fuse_vision` must equal."""
    assert isinstance(layer.heads, Heads)
    qkv = kernels.linear(kernels.norm(hidden, layer.mixer_norm), layer.qkv)
    x = kernels.vision_attention(qkv, layer.heads, starts, rotation)
    return _after_attention(kernels, hidden, layer, x)


def decoder_layer(
    kernels: Kernels, hidden: Tensor, layer: FusedLayer, kept: LayerCache | LayerState, batch: Batch
) -> Tensor:
    """What `fuse_decoder` must equal."""
    normed = kernels.norm(hidden, layer.mixer_norm)
    x = kernels.linear(normed, layer.qkv)
    if isinstance(layer.heads, DeltaRule):
        assert isinstance(kept, LayerState)
        x = kernels.delta_rule(x, layer.heads, kept, batch)
    else:
        assert isinstance(kept, LayerCache)
        x = kernels.paged_attention(
            kernels.rotate_and_cache(x, layer.heads, kept, batch), kept, batch
        )
    if layer.gate is not None:
        x = x * kernels.linear(normed, layer.gate, "sigmoid")
    return _after_attention(kernels, hidden, layer, x)


def _after_attention(kernels: Kernels, hidden: Tensor, layer: FusedLayer, x: Tensor) -> Tensor:
    hidden, x = kernels.add_norm(hidden, kernels.linear(x, layer.out), layer.mlp_norm)
    if layer.router is not None:
        return hidden + kernels.experts(x, layer.router, layer.up, layer.down)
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


def _logits(inputs: Inputs, rows: int) -> Tensor:
    """Longer than a tile, and in steps of a quarter, so that there are ties."""
    values = np.random.default_rng(0).normal(0, 10, (rows, SAMPLED_VOCABULARY)).round() / 4
    return inputs.kernels.upload(values.astype(np.float32))


def _penalize(inputs: Inputs) -> Tensor:
    kernels, logits = inputs.kernels, _logits(inputs, 3)
    counts = kernels.upload(np.arange(2 * logits.shape[1], dtype=np.int32).reshape(2, -1) % 7)
    latest = np.array([0, 0, logits.shape[1] - 1])
    rows = np.array([(0, 1, 0, 0), (2, 0, 0, 3)], np.int32)
    kernels.penalize(logits, counts, kernels.upload(latest), rows, np.array([[2, 0.5, 1.5]] * 2))
    return torch.cat([logits, logits[:, [0, -1]] * 100], dim=1)


def _mask(inputs: Inputs) -> Tensor:
    logits = _logits(inputs, 3)
    masks = np.random.default_rng(0).integers(256, size=(2, logits.shape[1] // 8), dtype=np.uint8)
    inputs.kernels.mask(logits, np.array([2, 0], np.int32), masks)
    return logits.clamp(min=-50)


def _draw(inputs: Inputs) -> Tensor:
    knobs = [(0, 0, 0, 1, 0), (1, 0, 0, 1, 0.97), (1, 0, 0, 0.6, 0.5), (2, 0.1, 9, 0.8, 0.7)]
    tokens = inputs.kernels.draw(_logits(inputs, len(knobs)), np.array(knobs))
    return torch.nn.functional.one_hot(tokens, SAMPLED_VOCABULARY)


def _linear_twice(inputs: Inputs, scheme: Scheme | None = None, width: int = 0) -> Tensor:
    width = width or inputs.shapes.hidden
    linear, x = inputs.linear(width, 96, True, scheme), inputs.values(70, width)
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


def _recur_twice(inputs: Inputs) -> Tensor:
    """A token at the end of a chunk, then as a decode after a shorter chunk."""
    rule, state = inputs.delta_rule(2)
    x = inputs.values(10, rule.spec.projected)
    steps = ((x, (10, -1, 0)), (x[:9], (9, -1, 1)), (x[9:].clone(), (1, 1, 1)))
    whole, _, alone = (
        inputs.kernels.delta_rule(rows, rule, state, inputs.advancing([chunk]))[-1]
        for rows, chunk in steps
    )
    return torch.stack([whole, alone])


def _route_twice(inputs: Inputs) -> Tensor:
    x, router, up, down = _routing(inputs, 7)
    return torch.stack(
        [inputs.kernels.experts(rows, router, up, down)[-1] for rows in (x, x[-1:].clone())]
    )
