# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Triton kernels that take one token to a program: norms, activations and rotations.

Arithmetic is in float32. No sum crosses a token, so none depends on the batch.
"""

import triton
import triton.language as tl

from vlserve.kernels.gpu import fp8


@triton.jit
def norm(
    source, addend, summed, output, weight, bias, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    """Grid: (tokens,). RMSNorm, or LayerNorm given a bias, of `source` plus any `addend`."""
    columns = tl.arange(0, PADDED)
    live = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(source + offsets, live, 0.0)
    if addend is not None:
        # Rounded first, so that the result is the norm of the sum as it is stored.
        x = (x.to(tl.float32) + tl.load(addend + offsets, live, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(summed + offsets, x, live)
    y = x.to(tl.float32)
    if bias is not None:
        y = tl.where(live, y - tl.sum(y, 0) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 0) / WIDTH + eps)
    y *= tl.load(weight + columns, live, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, live, 0.0).to(tl.float32)
    tl.store(output + offsets, y, live)


@triton.jit
def activate(
    source, output,
    WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, column tiles). A gated row is WIDTH gates, then WIDTH values."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = columns < WIDTH
    row = source + token * (2 * WIDTH if GATED else WIDTH)
    x = tl.load(row + columns, live, 0.0).to(tl.float32)
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
    elif KIND == "quick_gelu":
        y = x * tl.sigmoid(1.702 * x)
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 z).
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(KIND == "gelu")
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    if GATED:
        y *= tl.load(row + WIDTH + columns, live, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + columns, y, live)


@triton.jit
def _angles(table, token, HALF: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(table + token * HALF + dims, dims < HALF, 0.0)


@triton.jit
def _rotate(
    source, target, cos, sin, weight, eps,
    HEADS: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Rotate one token's heads, after an RMSNorm of each if there is a `weight`."""
    heads = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, cos.shape[1])[None, :]
    offsets = heads * (2 * HALF) + dims
    mask = (heads < HEADS) & (dims < HALF)
    low = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    high = tl.load(source + offsets + HALF, mask, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(weight + dims, dims < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(weight + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    tl.store(target + offsets, fp8.stored(low * cos - high * sin, target), mask)
    tl.store(target + offsets + HALF, fp8.stored(high * cos + low * sin, target), mask)


@triton.jit(do_not_specialize=["slots"])
def rotate_and_cache(
    qkv, queries, keys, values, slots, cosines, sines, q_weight, k_weight, eps,
    HEADS: tl.constexpr, ROWS: tl.constexpr, KV_HEADS: tl.constexpr, KV_ROWS: tl.constexpr,
    HALF: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). Rotates queries and keys, and stores keys and values in their slot."""
    Q_WIDTH: tl.constexpr = HEADS * 2 * HALF
    KV_WIDTH: tl.constexpr = KV_HEADS * 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    cos = _angles(cosines, token, HALF, PADDED)
    sin = _angles(sines, token, HALF, PADDED)
    row = qkv + token * (Q_WIDTH + 2 * KV_WIDTH)
    _rotate(row, queries + token * Q_WIDTH, cos, sin, q_weight, eps, HEADS, ROWS, HALF)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        target = keys + slot * KV_WIDTH
        _rotate(row + Q_WIDTH, target, cos, sin, k_weight, eps, KV_HEADS, KV_ROWS, HALF)
        columns = tl.arange(0, KV_ROWS * 2 * PADDED)
        v = tl.load(row + Q_WIDTH + KV_WIDTH + columns, columns < KV_WIDTH)
        tl.store(values + slot * KV_WIDTH + columns, fp8.stored(v, values), columns < KV_WIDTH)


@triton.jit
def rotate_vision(
    qkv, qk, cosines, sines,
    HEADS: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). From [tokens, 3, HEADS, 2 * HALF] to rotated [tokens, 2, ...]."""
    WIDTH: tl.constexpr = HEADS * 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    cos = _angles(cosines, token, HALF, PADDED)
    sin = _angles(sines, token, HALF, PADDED)
    source, target = qkv + token * (3 * WIDTH), qk + token * (2 * WIDTH)
    _rotate(source, target, cos, sin, None, 0.0, 2 * HEADS, ROWS, HALF)
