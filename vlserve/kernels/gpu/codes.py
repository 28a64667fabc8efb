# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Products with quantised weights, which become 16-bit floats a tile at a time, in registers.

`quantized.DeviceCodes` describes the layouts. The type of `codes` says which one a kernel reads.
"""

import triton
import triton.language as tl

from vlserve.kernels.gpu import fp8

DEPTH = tl.constexpr(64)  # the inputs in a tile


@triton.jit
def weights(
    codes, scales, zeros, rows, live, first, dtype: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """[DEPTH, n]: from input `first` on, for `rows`, which are [n, 1] of the weight's ROWS."""
    TILES: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    across = tl.arange(0, DEPTH)[None, :]
    if codes.dtype.element_ty == tl.int32:
        own = codes + ((rows // 8 * TILES + first // DEPTH) * 8 + rows % 8) * 8
        words = tl.load(own + tl.arange(0, 8)[None, :], live, 0)
        nibbles = (words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15
        in_order = tl.permute(tl.reshape(nibbles, [rows.shape[0], 4, 2, 2, 4]), [0, 2, 4, 1, 3])
        values = tl.reshape(in_order, [rows.shape[0], DEPTH]).to(tl.float32) - 8
    elif codes.dtype.element_ty == tl.int8:
        values = tl.load(codes + rows * (TILES * DEPTH) + first + across, live, 0).to(tl.float32)
    else:
        values = fp8.load(codes + rows * (TILES * DEPTH) + first + across, live, tl.float32)
    group = first // GROUP * ROWS + rows
    if zeros is not None:
        values -= _of_group(zeros + group, live, across, ROWS, GROUP)
    return tl.trans((values * _of_group(scales + group, live, across, ROWS, GROUP)).to(dtype))


@triton.jit
def _of_group(pointers, live, across, ROWS: tl.constexpr, GROUP: tl.constexpr):
    """A tile lies within one group, or is two."""
    value = tl.load(pointers, live, 0).to(tl.float32)
    if GROUP < DEPTH:
        value = tl.where(across < GROUP, value, tl.load(pointers + ROWS, live, 0).to(tl.float32))
    return value


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    source, codes, scales, zeros, bias, output, tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles, column tiles, splits). Each split writes its sums over SPAN inputs."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    live, split = columns < OUTPUTS, tl.program_id(2)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(split * SPAN, tl.minimum(split * SPAN + SPAN, INPUTS), DEPTH):
        across = first + tl.arange(0, DEPTH)[None, :]
        x = tl.load(source + rows * INPUTS + across, (rows < tokens) & (across < INPUTS), 0.0)
        w = weights(
            codes, scales, zeros, columns[:, None], live[:, None], first, x.dtype,
            INPUTS, OUTPUTS, GROUP,
        )  # fmt: skip
        total = tl.dot(x, w, total)
    if bias is not None:
        biases = tl.load(bias + columns, live, 0.0).to(tl.float32)
        total += biases[None, :] * (split == 0).to(tl.float32)
    places = (split * tokens + rows) * OUTPUTS + columns[None, :]
    tl.store(output + places, total, (rows < tokens) & live[None, :])


@triton.jit
def expand(
    codes, scales, zeros, output,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of inputs, column tiles). The whole weight in floats, [OUTPUTS, INPUTS]."""
    first = tl.program_id(0) * DEPTH
    rows = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    w = weights(
        codes, scales, zeros, rows, rows < OUTPUTS, first, output.dtype.element_ty,
        INPUTS, OUTPUTS, GROUP,
    )  # fmt: skip
    across = first + tl.arange(0, DEPTH)[None, :]
    tl.store(output + rows * INPUTS + across, tl.trans(w), (rows < OUTPUTS) & (across < INPUTS))


@triton.jit
def round_rows(
    source, output, scales, INPUTS: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr
):
    """Grid: (tokens,). Each row as FP8 with a scale of its own, and zeros up to PADDED."""
    token = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros([TILE], tl.float32)
    for first in range(0, INPUTS, TILE):
        across = first + tl.arange(0, TILE)
        x = tl.load(source + token * INPUTS + across, across < INPUTS, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(x))
    scale = tl.maximum(tl.max(peaks, 0), 1e-30) / fp8.LARGEST
    tl.store(scales + token, scale)
    for first in range(0, PADDED, TILE):
        across = first + tl.arange(0, TILE)
        x = tl.load(source + token * INPUTS + across, across < INPUTS, 0.0).to(tl.float32)
        tl.store(output + token * PADDED + across, fp8.stored(x / scale, output), across < PADDED)
