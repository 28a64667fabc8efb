"""Turn the kernels' arguments into C structures. The library trusts every shape checked here.

A structure holds addresses only: what it was made from must outlive it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from vlserve.kernels.cpu import library as c
from vlserve.kernels.interface import Batch, DenseLayer, Heads, LayerCache, Norm, Rotation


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


def padded(head_dim: int) -> int:
    """A head's size in the cache."""
    return head_dim + -head_dim % 16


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


def layer(source: DenseLayer) -> c.Layer:
    width, inner = source.qkv.inputs, source.up.outputs
    linears = (source.qkv, source.out, source.up, source.down)
    shapes = [
        (width, source.heads.qkv_width),
        (source.heads.queries * source.heads.dim, width),
        (width, inner),
        (inner, width),
    ]
    require([(x.inputs, x.outputs) for x in linears] == shapes, "a layer's weights do not chain")
    return c.Layer(
        norm(source.mixer_norm, width),
        norm(source.mlp_norm, width),
        *(linear.weight.native for linear in linears),
        heads(source.heads),
        c.ACTIVATIONS[source.activation],
    )


def cache(source: LayerCache, of: c.Heads, dtype: torch.dtype) -> c.Cache:
    blocks = len(source.keys)
    shape = (blocks, of.kv, source.block_size * padded(of.dim))
    keys, values = (address(x, *shape, dtype=dtype) for x in (source.keys, source.values))
    return c.Cache(keys, values, blocks, source.block_size, dtype != torch.float32)


def batch(source: Batch, tokens: int, head_dim: int) -> c.Batch:
    seqs, width = source.block_tables.shape
    return c.Batch(
        address(source.query_starts, seqs + 1, dtype=torch.int32),
        address(source.lengths, seqs, dtype=torch.int32),
        address(source.block_tables, seqs, width, dtype=torch.int32),
        address(source.slots, tokens, dtype=torch.int32),
        *_angles(source.rotation, tokens, head_dim),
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
