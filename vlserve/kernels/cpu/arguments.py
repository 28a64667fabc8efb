"""Turn the kernels' arguments into C structures. The library trusts every shape checked here.

A structure holds addresses only: what it was made from must outlive it.
"""

from collections import defaultdict
from collections.abc import Sequence
from ctypes import Array
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from vlserve.kernels.cpu import library as c
from vlserve.kernels.interface import (
    Batch,
    DeltaRule,
    FusedLayer,
    Heads,
    LayerCache,
    LayerState,
    Linear,
    Norm,
    Rotation,
    Router,
)
from vlserve.spec import EXPERT_MULTIPLE, RecurrentSpec


@dataclass(frozen=True)
class Packed:
    """The `weight` of a `Linear`, bias included."""

    memory: Tensor
    native: c.Linear


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"expected contiguous {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)} "
            f"with strides {list(tensor.stride())}"
        )
    return tensor.data_ptr()


def head_words(head_dim: int, narrow: bool) -> int:
    """The 32-bit words that the cache has for one key or value: its numbers, and any scale."""
    padded = head_dim + -head_dim % 16
    return padded // 2 + 1 if narrow else padded


def norm(source: Norm | None, width: int) -> c.Norm:
    if source is None:
        return c.Norm()
    bias = None if source.bias is None else address(source.bias, width)
    return c.Norm(address(source.weight, width), bias, source.eps)


def heads(source: Heads) -> c.Heads:
    queries, kv, dim = source.queries, source.kv, source.dim
    require(0 < dim <= c.LARGEST_HEAD, f"heads of size {dim} are over {c.LARGEST_HEAD}")
    require(0 < kv <= queries and queries % kv == 0, "query heads do not divide among KV heads")
    return c.Heads(queries, kv, dim, norm(source.q_norm, dim), norm(source.k_norm, dim))


def rule(source: DeltaRule) -> c.DeltaRule:
    spec = source.spec
    sizes = (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps)
    require(min(sizes) > 0, "a recurrent layer is empty")
    require(max(sizes[2:4]) <= c.LARGEST_HEAD, f"recurrent heads are over {c.LARGEST_HEAD}")
    require(spec.taps <= c.MOST_TAPS, f"a convolution has over {c.MOST_TAPS} taps")
    require(spec.value_heads % spec.key_heads == 0, "value heads do not divide among key heads")
    return c.DeltaRule(
        address(source.taps, spec.taps, spec.channels),
        address(source.rates, spec.value_heads),
        address(source.rate_bias, spec.value_heads),
        norm(source.norm, spec.value_dim),
        *sizes,
    )


def router(source: Router, up: Linear, down: Linear) -> c.Router:
    width, total, inner = source.linear.inputs, source.linear.outputs, down.inputs
    found = (up.inputs, up.outputs, up.gated, down.outputs, down.gated)
    require(found == (width, total * inner, True, total * width, False), "experts do not chain")
    require(not (width % EXPERT_MULTIPLE or inner % EXPERT_MULTIPLE), "experts share a panel")
    require(0 < source.chosen <= total - source.shared <= total, "there are too few experts")
    return c.Router(source.linear.weight.native, source.chosen, source.shared)


def layer(source: FusedLayer) -> c.Layer:
    width, mixer = source.qkv.inputs, source.heads
    native = c.Layer(
        norm(source.mixer_norm, width),
        norm(source.mlp_norm, width),
        *(linear.weight.native for linear in (source.qkv, source.out, source.up, source.down)),
        activation=c.ACTIVATIONS[source.activation],
    )
    if source.result_norms is not None:
        native.out_norm, native.down_norm = (norm(x, width) for x in source.result_norms)
    if isinstance(mixer, Heads):
        native.heads, projected, mixed = heads(mixer), mixer.qkv_width, mixer.queries * mixer.dim
    else:
        spec = mixer.spec
        native.rule, projected = rule(mixer), spec.projected
        mixed = spec.value_heads * spec.value_dim
    shapes = [(source.qkv, width, projected), (source.out, mixed, width)]
    if source.gate is not None:
        native.gate = source.gate.weight.native
        shapes.append((source.gate, width, mixed))
    if source.router is not None:
        native.router = router(source.router, source.up, source.down)
        require(source.up.inputs == width, "a layer's experts have another width")
    else:
        shapes += [(source.up, width, source.down.inputs), (source.down, source.up.outputs, width)]
    chained = all((x.inputs, x.outputs) == (inputs, outputs) for x, inputs, outputs in shapes)
    require(chained, "a layer's weights do not chain")
    return native


def decoder(
    layers: Sequence[FusedLayer], kept: Sequence[LayerCache | LayerState], narrow: bool
) -> tuple[Array[c.Layer], Array[c.Kept]]:
    """The library plans each kind of work once, for the first layer that has it."""
    native, memory = (c.Layer * len(layers))(*map(layer, layers)), (c.Kept * len(layers))()
    shapes: defaultdict[str, set[object]] = defaultdict(set)
    for i, (source, own) in enumerate(zip(layers, kept, strict=True)):
        shapes["width"].add(source.qkv.inputs)
        if isinstance(source.heads, Heads) and isinstance(own, LayerCache):
            memory[i].cache = cache(own, native[i].heads, narrow)
            shapes["attention"].add((source.heads.queries, source.heads.dim, own.keys.shape))
        elif isinstance(source.heads, DeltaRule) and isinstance(own, LayerState):
            memory[i].state = state(own, source.heads.spec)
            shapes["recurrence"].add((source.heads.spec, len(own.windows)))
        else:
            raise ValueError("a layer was given another kind's memory")
        if (routing := source.router) is not None:
            formats = (native[i].router.linear.format, native[i].up.format, native[i].down.format)
            sizes = (routing.linear.outputs, routing.chosen, routing.shared, source.down.inputs)
            shapes["experts"].add((formats, sizes))
    require(all(len(found) == 1 for found in shapes.values()), "the layers differ in shape")
    return native, memory


def state_shapes(spec: RecurrentSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one slot's window, and of its matrices."""
    columns = spec.value_dim + -spec.value_dim % c.STATE_MULTIPLE
    return (spec.taps - 1, spec.channels), (spec.value_heads, spec.key_dim * columns)


def state(source: LayerState, spec: RecurrentSpec) -> c.State:
    slots, (window, matrices) = len(source.windows), state_shapes(spec)
    return c.State(
        address(source.windows, slots, *window), address(source.matrices, slots, *matrices), slots
    )


def cache(source: LayerCache, of: c.Heads, narrow: bool) -> c.Cache:
    """The memory of `source` must go on to the end of a shelf, as `allocate_cache` has it."""
    blocks = len(source.keys)
    shape = (blocks, of.kv, source.block_size * head_words(of.dim, narrow))
    keys, values = (address(x, *shape) for x in (source.keys, source.values))
    return c.Cache(keys, values, blocks, source.block_size, narrow)


def batch(source: Batch, tokens: int, head_dim: int | None) -> c.Batch:
    """Without a `head_dim`, nothing rotates."""
    seqs, width = source.block_tables.shape
    return c.Batch(
        address(source.query_starts, seqs + 1, dtype=torch.int32),
        address(source.lengths, seqs, dtype=torch.int32),
        address(source.block_tables, seqs, width, dtype=torch.int32),
        address(source.slots, tokens, dtype=torch.int32),
        None if source.states is None else address(source.states, seqs, 2, dtype=torch.int32),
        *((None, None) if head_dim is None else _angles(source.rotation, tokens, head_dim)),
        seqs,
        tokens,
        width,
    )


def run_starts(starts: Sequence[int], tokens: int) -> Tensor:
    ordered = all(a <= b for a, b in pairwise(starts))
    require(ordered and (starts[0], starts[-1]) == (0, tokens), "runs do not cover the tokens")
    return torch.tensor(starts, dtype=torch.int32)


def runs(starts: Tensor, rotation: Rotation | None, tokens: int, head_dim: int) -> c.Batch:
    cos, sin = (None, None) if rotation is None else _angles(rotation, tokens, head_dim)
    return c.Batch(starts.data_ptr(), cos=cos, sin=sin, seqs=len(starts) - 1, tokens=tokens)


def _angles(rotation: Rotation, tokens: int, head_dim: int) -> tuple[int, int]:
    require(head_dim % 2 == 0, "a rotated head has an odd size")
    shape = (tokens, head_dim // 2)
    return address(rotation.cos, *shape), address(rotation.sin, *shape)
