# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Gated DeltaNet in Triton, over states that stay in their slots.

`convolve` leaves queries, keys and values in `mixed`, [tokens, channels] in float32. The rule then
replaces the values by its results: token by token (`recur`), or for a prompt in chunks, as matrix
products (`invert` and `scan`). `gated_norm` ends the layer.

A row of `projected` is the channels, a gate for each value, and each head's strength and rate.
"""

import triton
import triton.language as tl

from vlserve.kernels.gpu.attention import locate


@triton.jit
def _inputs(projected, window, rows, count, source, live, STRIDE, CHANNELS, PAST):
    """A sequence's inputs at these rows of its chunk. Those before row 0 are in its window."""
    rows = rows[:, None]
    new = tl.load(projected + rows * STRIDE, live & (rows >= 0) & (rows < count), 0.0)
    kept = window + (source * PAST + PAST + rows) * CHANNELS
    return new + tl.load(kept, live & (rows < tl.where(source < 0, -PAST, 0)), 0.0)


@triton.jit(do_not_specialize=["query_starts", "slots", "seqs"])
def convolve(
    projected, taps, windows, mixed, query_starts, slots, seqs,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, PAST: tl.constexpr,
    ROWS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles, heads of all three kinds). Only a sequence's first tile touches its window."""
    tl.static_assert(PAST <= ROWS)
    seq, start, stop, first = locate(query_starts, seqs, tl.program_id(0), 1, ROWS)
    count, head = stop - start, tl.program_id(1)
    if first >= count:
        return
    source, target = tl.load(slots + 2 * seq).to(tl.int64), tl.load(slots + 2 * seq + 1)
    keyed = tl.minimum(head, 2 * KEY_HEADS)
    dims = tl.arange(0, PADDED)[None, :]
    channels = keyed * KEY_DIM + (head - keyed) * VALUE_DIM + dims
    live = dims < tl.where(head < 2 * KEY_HEADS, KEY_DIM, VALUE_DIM)
    x, window = projected + start.to(tl.int64) * STRIDE + channels, windows + channels
    index = tl.arange(0, ROWS).to(tl.int64)
    y = tl.zeros([ROWS, PADDED], tl.float32)
    for tap in tl.static_range(PAST + 1):
        rows = first + index + (tap - PAST)
        seen = _inputs(x, window, rows, count, source, live, STRIDE, CHANNELS, PAST)
        y += seen.to(tl.float32) * tl.load(taps + tap * CHANNELS + channels, live, 0.0)
    y *= tl.sigmoid(y)
    if head < 2 * KEY_HEADS:
        length = tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        y *= (tl.rsqrt(tl.sum(y * y, 1) + 1e-6) * length)[:, None]
    rows = first + index[:, None]
    tl.store(mixed + (start + rows) * CHANNELS + channels, y, live & (rows < count))
    if (first == 0) & (target >= 0):
        last = _inputs(x, window, count - PAST + index, count, source, live, STRIDE, CHANNELS, PAST)
        tl.debug_barrier()  # the target may be the source, which other threads are reading
        places = (target.to(tl.int64) * PAST + index[:, None]) * CHANNELS
        tl.store(window + places, last, live & (index[:, None] < PAST))


@triton.jit
def _gates(projected, rates, rate_bias, tokens, live, head, HEADS, STRIDE):
    """How strongly each token writes, and the logarithm of how much of the state it keeps."""
    raw = projected + tokens * STRIDE + (STRIDE - 2 * HEADS) + head
    strength = tl.sigmoid(tl.load(raw, live, 0.0).to(tl.float32))
    rate = tl.load(raw + HEADS, live, 0.0).to(tl.float32) + tl.load(rate_bias + head)
    small = tl.exp(-tl.abs(rate))
    # The series keeps what 1 + small would round away.
    softplus = tl.maximum(rate, 0.0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    return tl.where(live, strength, 0.0), tl.where(live, -tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _matrix(matrices, slot, head, dims, columns, HEADS, KEY_DIM, VALUE_DIM):
    """The addresses of some columns of a state, and which exist. A negative slot has none."""
    rows = (slot.to(tl.int64) * HEADS + head) * KEY_DIM + dims[:, None]
    live = (dims < tl.where(slot < 0, 0, KEY_DIM))[:, None] & (columns < VALUE_DIM)[None, :]
    return matrices + rows * VALUE_DIM + columns[None, :], live


@triton.jit(do_not_specialize=["query_starts", "slots", "longest"])
def recur(
    projected, mixed, rates, rate_bias, matrices, query_starts, slots, longest,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (sequences, value heads, column tiles). Serves chunks of at most `longest` tokens.

    Every token meets the same instructions, so its bits do not depend on its chunk.
    """
    seq, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(query_starts + seq), tl.load(query_starts + seq + 1)
    if stop - start > longest:
        return
    dims, columns = tl.arange(0, PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    source, target = tl.load(slots + 2 * seq), tl.load(slots + 2 * seq + 1)
    old, exists = _matrix(matrices, source, head, dims, columns, HEADS, KEY_DIM, VALUE_DIM)
    state = tl.load(old, exists, 0.0)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    for offset in range(stop - start):
        token = start.to(tl.int64) + offset
        query = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
        value = mixed + token * CHANNELS + 2 * KEYS + head * VALUE_DIM + columns
        q, k = tl.load(query, dims < KEY_DIM, 0.0), tl.load(query + KEYS, dims < KEY_DIM, 0.0)
        v = tl.load(value, columns < VALUE_DIM, 0.0)
        strength, log_kept = _gates(
            projected, rates, rate_bias, token, token < stop, head, HEADS, STRIDE
        )
        state *= tl.exp(log_kept)
        written = (v - tl.sum(state * k[:, None], 0)) * strength
        state += k[:, None] * written[None, :]
        tl.store(value, tl.sum(state * q[:, None], 0), columns < VALUE_DIM)
    new, exists = _matrix(matrices, target, head, dims, columns, HEADS, KEY_DIM, VALUE_DIM)
    tl.store(new, state, exists)


@triton.jit
def _decays(log_kept, ROWS: tl.constexpr):
    """The running sum, and at [i, j] how much of what token j wrote is left at token i >= j."""
    total, index = tl.cumsum(log_kept, 0), tl.arange(0, ROWS)
    earlier = index[:, None] >= index[None, :]
    return total, tl.exp(tl.where(earlier, total[:, None] - total[None, :], float("-inf")))


@triton.jit(do_not_specialize=["query_starts", "seqs", "shortest"])
def invert(
    projected, mixed, rates, rate_bias, inverses, query_starts, seqs, shortest,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles, value heads). Serves chunks of at least `shortest` tokens.

    What a tile's tokens write depends on what the earlier ones wrote: a triangular system. Its
    inverse, [tokens, HEADS, ROWS], needs no state, so all tiles find theirs at once.
    """
    _, start, stop, first = locate(query_starts, seqs, tl.program_id(0), 1, ROWS)
    if (start + first >= stop) | (stop - start < shortest):
        return
    head, index, dims = tl.program_id(1), tl.arange(0, ROWS), tl.arange(0, PADDED)
    tokens = (start + first + index).to(tl.int64)
    live = tokens < stop
    key = (KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + dims[None, :]
    k = tl.load(mixed + tokens[:, None] * CHANNELS + key, live[:, None] & (dims < KEY_DIM), 0.0)
    strength, log_kept = _gates(projected, rates, rate_bias, tokens, live, head, HEADS, STRIDE)
    _, decays = _decays(log_kept, ROWS)
    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * decays * strength[:, None]
    # Forward substitution in place, on the inverse less the identity.
    below = tl.where(index[:, None] > index[None, :], -overlaps, 0.0)
    for row in range(2, ROWS):
        own = tl.sum(tl.where(index[:, None] == row, below, 0.0), 0)
        own += tl.sum(own[:, None] * below, 0)
        below = tl.where(index[:, None] == row, own[None, :], below)
    inverse = tl.where(index[:, None] == index[None, :], 1.0, below)
    tl.store(inverses + (tokens[:, None] * HEADS + head) * ROWS + index, inverse, live[:, None])


@triton.jit(do_not_specialize=["query_starts", "slots", "shortest"])
def scan(
    projected, mixed, rates, rate_bias, inverses, matrices, query_starts, slots, shortest,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (sequences, value heads, column tiles). Carries the state through `invert`'s tiles."""
    seq, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(query_starts + seq), tl.load(query_starts + seq + 1)
    if stop - start < shortest:
        return
    dims, columns = tl.arange(0, PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    source, target = tl.load(slots + 2 * seq), tl.load(slots + 2 * seq + 1)
    old, exists = _matrix(matrices, source, head, dims, columns, HEADS, KEY_DIM, VALUE_DIM)
    state, index = tl.load(old, exists, 0.0), tl.arange(0, ROWS)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    for first in range(start, stop, ROWS):
        tokens = (first + index).to(tl.int64)
        live, rows = tokens < stop, mixed + tokens[:, None] * CHANNELS
        query = rows + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
        value = rows + 2 * KEYS + head * VALUE_DIM + columns
        keyed, valued = live[:, None] & (dims < KEY_DIM), live[:, None] & (columns < VALUE_DIM)
        q, k = tl.load(query, keyed, 0.0), tl.load(query + KEYS, keyed, 0.0)
        own = inverses + (tokens[:, None] * HEADS + head) * ROWS + index
        strength, log_kept = _gates(projected, rates, rate_bias, tokens, live, head, HEADS, STRIDE)
        total, decays = _decays(log_kept, ROWS)
        kept, whole = tl.exp(total)[:, None], tl.sum(tl.where(index == ROWS - 1, total, 0.0), 0)
        missing = tl.load(value, valued, 0.0) - kept * tl.dot(k, state, input_precision=PRECISION)
        inverse = tl.load(own, live[:, None], 0.0)
        written = tl.dot(inverse, missing * strength[:, None], input_precision=PRECISION)
        out = kept * tl.dot(q, state, input_precision=PRECISION)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * decays
        tl.store(value, tl.dot(scores, written, out, input_precision=PRECISION), valued)
        left = written * tl.exp(whole - total)[:, None]
        state = tl.dot(tl.trans(k), left, state * tl.exp(whole), input_precision=PRECISION)
    new, exists = _matrix(matrices, target, head, dims, columns, HEADS, KEY_DIM, VALUE_DIM)
    tl.store(new, state, exists)


@triton.jit
def gated_norm(
    projected, mixed, weight, output, eps,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). An RMSNorm of each head's result, times the SiLU of its gates."""
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    offsets, live = heads * VALUE_DIM + dims, (heads < HEADS) & (dims < VALUE_DIM)
    x = tl.load(mixed + (token + 1) * CHANNELS - HEADS * VALUE_DIM + offsets, live, 0.0)
    gate = tl.load(projected + token * STRIDE + CHANNELS + offsets, live, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_DIM + eps)[:, None]
    x *= tl.load(weight + dims, dims < VALUE_DIM, 0.0).to(tl.float32)
    tl.store(output + token * (HEADS * VALUE_DIM) + offsets, x * gate * tl.sigmoid(gate), live)
