# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The sampler in Triton. `vlserve.kernels.sampling` states the rules.

A draw turns a row into weights from 0 to 1, and reads their bits as integers, which order as the
weights do. So top_k and top_p each come down to a threshold, found by bisection with no sort, and
to how many of the ties at the threshold stay. Sums are of integers, and so exact in any order.
"""

import triton
import triton.language as tl

from vlserve.kernels import sampling

PER_USE = tl.constexpr(sampling.PER_USE)
# A token less likely than 2^-40 of the best has no mass, and is never drawn.
UNIT = tl.constexpr(float(1 << 40))
ONE_BITS = tl.constexpr(127 << 23)
MASSLESS_BITS = tl.constexpr(((127 - 40) << 23) - 1)


@triton.jit(do_not_specialize=["token_ids"])
def penalize(
    logits, counts, token_ids, rows, amounts, vocabulary, TILE: tl.constexpr
):  # fmt: skip
    """Grid: (rows, tiles). Only the logits of tokens that were used are touched."""
    own, knobs = rows + 4 * tl.program_id(0), amounts + 3 * tl.program_id(0)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    count = tl.load(counts + tl.load(own + 1).to(tl.int64) * vocabulary + ids, ids < vocabulary, 0)
    for place in range(tl.load(own + 2), tl.load(own + 3)):
        count += tl.where(ids == tl.load(token_ids + place), PER_USE, 0)
    target = logits + tl.load(own).to(tl.int64) * vocabulary + ids
    x, factor, uses = tl.load(target, count > 0, 0.0), tl.load(knobs), count // PER_USE
    x = tl.where(x > 0, x / factor, x * factor)
    x -= tl.where(uses > 0, tl.load(knobs + 1) + tl.load(knobs + 2) * uses, 0.0)
    tl.store(target, x, count > 0)


@triton.jit
def mask(logits, rows, masks, vocabulary, TILE: tl.constexpr):
    """Grid: (masks, tiles)."""
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    own = masks + tl.program_id(0).to(tl.int64) * tl.cdiv(vocabulary, 8)
    bits = tl.load(own + ids // 8, ids < vocabulary, 255).to(tl.int32)
    target = logits + tl.load(rows + tl.program_id(0)).to(tl.int64) * vocabulary + ids
    tl.store(target, float("-inf"), (ids < vocabulary) & ((bits >> (ids % 8)) & 1 == 0))


@triton.jit
def _bits(row, first, vocabulary, TILE: tl.constexpr):
    ids = first + tl.arange(0, TILE)
    return tl.load(row + ids, ids < vocabulary, 0.0).to(tl.int32, bitcast=True)


@triton.jit
def _mass(bits):
    return (bits.to(tl.float32, bitcast=True) * UNIT).to(tl.int64)


@triton.jit
def _threshold(row, vocabulary, low, wanted, BY_COUNT: tl.constexpr, TILE: tl.constexpr):
    """The highest weight that, with all above it, makes up `wanted`; `low` if none above it does.

    Each pass moves a bound on to a weight that the row has, so few passes are needed where few
    tokens are likely.
    """
    high = tl.full([], ONE_BITS, tl.int32)
    while low < high:
        pivot = low + (high - low + 1) // 2
        amount = tl.zeros([TILE], tl.int64)
        least, most = tl.zeros([TILE], tl.int32) + high, tl.zeros([TILE], tl.int32) + low
        for first in range(0, vocabulary, TILE):
            bits = _bits(row, first, vocabulary, TILE)
            above = bits >= pivot
            if BY_COUNT:
                amount += above.to(tl.int64)
            else:
                amount += tl.where(above, _mass(bits), 0)
            least = tl.where(above, tl.minimum(least, bits), least)
            most = tl.where(above, most, tl.maximum(most, bits))
        enough = tl.sum(amount) >= wanted
        low, high = tl.where(enough, tl.min(least), low), tl.where(enough, high, tl.max(most))
    return low


@triton.jit
def _above(row, vocabulary, threshold, TILE: tl.constexpr):
    """How many weights are over the threshold, and their mass."""
    count, mass = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int64)
    for first in range(0, vocabulary, TILE):
        bits = _bits(row, first, vocabulary, TILE)
        count += (bits > threshold).to(tl.int32)
        mass += tl.where(bits > threshold, _mass(bits), 0)
    return tl.sum(count), tl.sum(mass)


@triton.jit
def _pick(row, vocabulary, threshold, ties, target, TILE: tl.constexpr):
    """The id at which the running mass of the tokens that stay passes `target`."""
    first = tl.full([], 0, tl.int32)
    bits = _bits(row, first, vocabulary, TILE)
    found = first < 0
    while (found == 0) & (first < vocabulary):
        tied = tl.minimum(ties, tl.sum((bits == threshold).to(tl.int64)))
        mass = tl.sum(tl.where(bits > threshold, _mass(bits), 0)) + tied * _mass(threshold)
        found = mass > target
        if found == 0:
            first, ties, target = first + TILE, ties - tied, target - mass
            bits = _bits(row, first, vocabulary, TILE)
    tie = bits == threshold
    stays = (bits > threshold) | (tie & (tl.cumsum(tie.to(tl.int32), 0) <= ties))
    passed = tl.cumsum(tl.where(stays, _mass(bits), 0), 0) <= target
    return tl.minimum(first + tl.sum(passed.to(tl.int32)), vocabulary - 1)


@triton.jit
def draw(logits, peaks, knobs, tokens, vocabulary, TILE: tl.constexpr):
    """Grid: (rows,). `tokens` comes with each row's likeliest, and `logits` leaves as weights."""
    row, own = logits + tl.program_id(0).to(tl.int64) * vocabulary, knobs + 5 * tl.program_id(0)
    temperature, min_p = tl.load(own).to(tl.float32), tl.load(own + 1).to(tl.float32)
    top_k, top_p = tl.load(own + 2).to(tl.int64), tl.load(own + 3)
    peak = tl.load(peaks + tl.program_id(0))
    if ((temperature > 0) & (tl.abs(peak) < float("inf"))) == 0:
        return
    masses = tl.zeros([TILE], tl.int64)
    for first in range(0, vocabulary, TILE):
        ids = first + tl.arange(0, TILE)
        x = tl.load(row + ids, ids < vocabulary, float("-inf"))
        weight = tl.where(x == peak, 1.0, tl.minimum(tl.exp((x - peak) / temperature), 1.0))
        weight = tl.where(weight >= min_p, weight, 0.0)
        tl.store(row + ids, weight, ids < vocabulary)
        masses += (weight * UNIT).to(tl.int64)
    tl.debug_barrier()  # from here on, threads read weights that others wrote

    total = tl.sum(masses)
    threshold, ties = tl.full([], MASSLESS_BITS, tl.int32), tl.full([], 0, tl.int64)
    if (top_k > 0) & (top_k < vocabulary):
        threshold = _threshold(row, vocabulary, threshold, top_k, True, TILE)
        count, mass = _above(row, vocabulary, threshold, TILE)
        ties = top_k - count
        total = mass + ties * _mass(threshold)
    if top_p < 1:
        wanted = tl.ceil(total.to(tl.float64) * top_p).to(tl.int64)
        wanted = tl.minimum(tl.maximum(wanted, 1), total)
        threshold = _threshold(row, vocabulary, threshold, wanted, False, TILE)
        count, mass = _above(row, vocabulary, threshold, TILE)
        ties = (wanted - mass + _mass(threshold) - 1) // _mass(threshold)
        total = mass + ties * _mass(threshold)
    target = tl.minimum((total.to(tl.float64) * tl.load(own + 4)).to(tl.int64), total - 1)
    tl.store(tokens + tl.program_id(0), _pick(row, vocabulary, threshold, ties, target, TILE))
