# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Routed experts in Triton. No grid depends on the routing, so a step can be captured.

A choice is one token's use of one expert. Sorted by expert, the choices are runs of rows, and a
tile of rows belongs to one expert. Tiles have one size, so no sum depends on the batch.
"""

import triton
import triton.language as tl

from vlserve.kernels.gpu import codes
from vlserve.kernels.gpu.attention import locate


@triton.jit
def route(
    logits, experts, weights,
    TOTAL: tl.constexpr, CHOSEN: tl.constexpr, SHARED: tl.constexpr,
    PADDED: tl.constexpr, PICKS: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). The largest logits in order, a tie going to the first, then the shared."""
    ROUTED: tl.constexpr = TOTAL - SHARED
    token = tl.program_id(0).to(tl.int64)
    index, picks = tl.arange(0, PADDED), tl.arange(0, PICKS)
    row = tl.load(logits + token * TOTAL + index, index < ROUTED, 0.0).to(tl.float32)
    # NaN must not pass for a low score, nor lead to an expert that does not exist.
    spoilt = tl.sum(row * 0.0, 0)
    left = tl.where(index < ROUTED, tl.where(spoilt == 0, row, 0.0), float("-inf"))
    chosen = picks + (ROUTED - CHOSEN)
    shared = (picks >= CHOSEN) & (chosen < TOTAL)
    scores = tl.load(logits + token * TOTAL + chosen, shared, 0.0).to(tl.float32)
    for pick in tl.static_range(CHOSEN):
        best = tl.max(left, 0)
        expert = tl.min(tl.where(left == best, index, PADDED), 0)
        chosen = tl.where(picks == pick, expert, chosen)
        scores = tl.where(picks == pick, best, scores)
        left = tl.where(index == expert, float("-inf"), left)
    routed = tl.where(picks < CHOSEN, scores, float("-inf"))
    shares = tl.exp(routed - tl.max(routed, 0))
    shares = tl.where(shared, tl.sigmoid(scores), shares / tl.sum(shares, 0)) + spoilt
    offsets = token * (CHOSEN + SHARED) + picks
    tl.store(experts + offsets, chosen, picks < CHOSEN + SHARED)
    tl.store(weights + offsets, shares, picks < CHOSEN + SHARED)


@triton.jit
def multiply(
    source, weight, scales, zeros, output, order, starts,
    TOTAL: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARERS: tl.constexpr,
    GATED: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles * column tiles,). Each choice's input times its expert's weight.

    `order` holds the choices, sorted; `starts` where each expert's begin. SHARERS choices in a row
    have the same input. A gated weight is all experts' gates, and then all their values.
    A weight with `scales` is quantised.
    """
    ACROSS: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    expert, start, stop, first = locate(starts, TOTAL, tl.program_id(0) // ACROSS, 1, TILE)
    if start + first >= stop:
        return
    rows = start + first + tl.arange(0, TILE)[:, None]
    choices = tl.load(order + rows, rows < stop, 0)
    columns = tl.program_id(0) % ACROSS * TILE + tl.arange(0, TILE)
    own, live = (expert * OUTPUTS + columns).to(tl.int64)[:, None], (columns < OUTPUTS)[:, None]
    ROWS: tl.constexpr = TOTAL * OUTPUTS * (2 if GATED else 1)
    total, up = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for offset in range(0, INPUTS, TILE):
        across = offset + tl.arange(0, TILE)[None, :]
        inputs = source + choices // SHARERS * INPUTS + across
        x = tl.load(inputs, (rows < stop) & (across < INPUTS), 0.0)
        w = _tile(weight, scales, zeros, own, live, offset, x.dtype, INPUTS, ROWS, GROUP)
        total = tl.dot(x, w, total, input_precision="ieee")
        if GATED:
            values = own + TOTAL * OUTPUTS
            w = _tile(weight, scales, zeros, values, live, offset, x.dtype, INPUTS, ROWS, GROUP)
            up = tl.dot(x, w, up, input_precision="ieee")
    if GATED:
        total = total * tl.sigmoid(total) * up
    tl.store(output + choices * OUTPUTS + columns[None, :], total, (rows < stop) & tl.trans(live))


@triton.jit
def _tile(
    weight, scales, zeros, rows, live, first, dtype: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """A square of a weight, transposed: `rows` from input `first` on."""
    if scales is None:
        across = first + tl.arange(0, rows.shape[0])[None, :]
        w = tl.trans(tl.load(weight + rows * INPUTS + across, live & (across < INPUTS), 0.0))
    else:
        w = codes.weights(weight, scales, zeros, rows, live, first, dtype, INPUTS, ROWS, GROUP)
    return w


@triton.jit
def combine(
    results, weights, output, WIDTH: tl.constexpr, PICKS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Grid: (tokens, column tiles). The weighted sum of a token's choices, in their order."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for pick in tl.static_range(PICKS):
        choice = token * PICKS + pick
        result = tl.load(results + choice * WIDTH + columns, columns < WIDTH, 0.0)
        total += result.to(tl.float32) * tl.load(weights + choice)
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
