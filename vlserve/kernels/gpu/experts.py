# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Routed experts in Triton. No grid depends on the routing, so a step can be captured.

A choice is one token's use of one expert. Sorted by expert, the choices are runs of rows, and a
tile of rows belongs to one expert. Tiles have one size, so no sum depends on the batch.
"""

import triton
import triton.language as tl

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
    source, weight, output, order, starts,
    TOTAL: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARERS: tl.constexpr,
    GATED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Grid: (row tiles * column tiles,). Each choice's input times its expert's weight.

    `order` holds the choices, sorted; `starts` where each expert's begin. SHARERS choices in a row
    have the same input. A gated weight is all experts' gates, and then all their values.
    """
    ACROSS: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    expert, start, stop, first = locate(starts, TOTAL, tl.program_id(0) // ACROSS, 1, TILE)
    if start + first >= stop:
        return
    rows = start + first + tl.arange(0, TILE)[:, None]
    choices = tl.load(order + rows, rows < stop, 0)
    columns = tl.program_id(0) % ACROSS * TILE + tl.arange(0, TILE)[None, :]
    own = weight + (expert * OUTPUTS + columns).to(tl.int64) * INPUTS
    values = weight + ((TOTAL + expert) * OUTPUTS + columns).to(tl.int64) * INPUTS
    total, up = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for offset in range(0, INPUTS, TILE):
        inner = offset + tl.arange(0, TILE)
        across, down = inner[None, :], inner[:, None]
        inputs = source + choices // SHARERS * INPUTS + across
        x = tl.load(inputs, (rows < stop) & (across < INPUTS), 0.0)
        live = (columns < OUTPUTS) & (down < INPUTS)
        total = tl.dot(x, tl.load(own + down, live, 0.0), total, input_precision="ieee")
        if GATED:
            up = tl.dot(x, tl.load(values + down, live, 0.0), up, input_precision="ieee")
    if GATED:
        total = total * tl.sigmoid(total) * up
    tl.store(output + choices * OUTPUTS + columns, total, (rows < stop) & (columns < OUTPUTS))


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
