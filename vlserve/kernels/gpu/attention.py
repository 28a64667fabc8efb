# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Attention in Triton: over the paged cache, and over the runs of a vision tower.

A tile's rows are (token, query head) pairs that share one key head, so any group size works.
Scores are scaled by log2(e) / sqrt(head size), for `exp2`. Keys and values past the end are never
loaded: they may hold NaN, which a weight of zero would not cancel.
"""

import triton
import triton.language as tl

from vlserve.kernels.gpu import fp8

# A decode is not split into pieces shorter than this.
MIN_SPAN = tl.constexpr(128)
# A tile looks for its run among this many at a time.
SEARCHED = tl.constexpr(256)


@triton.jit
def locate(starts, count, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A tile's run, the run's bounds, and the tile's first row within it.

    Run i owns the tiles from starts[i] * GROUP // ROWS + i on. That is enough for any lengths, and
    needs no table from the host. A tile that is left over gets a first row past the run's end.
    """
    run = -1
    for first in range(0, count, SEARCHED):
        index = first + tl.arange(0, SEARCHED)
        owned = tl.load(starts + index, index < count, 0) * GROUP // ROWS + index
        run += tl.sum(((index < count) & (owned <= tile)).to(tl.int32))
    start = tl.load(starts + run)
    stop = tl.load(starts + run + 1)
    return run, start, stop, (tile - start * GROUP // ROWS - run) * ROWS


@triton.jit
def _softmax_step(scores, peak, total, scale):
    """One tile of a running softmax. A row that is wholly masked keeps its state bit for bit."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.where(new_peak == peak, 1.0, tl.exp2(peak - new_peak))
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _attend_pages(
    q, positions, keys, values, table, start, stop, scale,
    STRIDE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attend to the slots [start, stop) of one key head. Every row must see slot `start`."""
    dims = tl.arange(0, q.shape[1])
    peak = tl.full([q.shape[0]], float("-inf"), tl.float32)
    total = tl.zeros([q.shape[0]], tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for first in range(start, stop, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        live = columns < stop
        blocks = tl.load(table + columns // PAGE, live, 0).to(tl.int64)
        offsets = (blocks * PAGE + columns % PAGE)[:, None] * STRIDE + dims[None, :]
        mask = live[:, None] & (dims < DIM)[None, :]
        k = fp8.load(keys + offsets, mask, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(columns[None, :] <= positions[:, None], scores, float("-inf"))
        weights, decay, peak, total = _softmax_step(scores, peak, total, scale)
        v = fp8.load(values + offsets, mask, q.dtype)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
    return out / total[:, None], peak + tl.log2(total)


@triton.jit(
    do_not_specialize=["query_starts", "lengths", "tables", "table_stride", "seqs", "shortest"]
)
def paged_prefill(
    queries, keys, values, output, query_starts, lengths, tables, table_stride, seqs, shortest,
    scale, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles, key heads). Serves the sequences that have at least `shortest` queries.

    Key tiles start at multiples of COLUMNS, so a token's sums do not depend on its chunk.
    """
    # Later tiles see more keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    seq, start, stop, first = locate(query_starts, seqs, tile, GROUP, ROWS)
    count = stop - start
    if (first >= count * GROUP) | (count < shortest):
        return
    rows = first + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)
    heads = ((start + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    offsets = heads[:, None] * DIM + dims[None, :]
    mask = (rows < count * GROUP)[:, None] & (dims < DIM)[None, :]
    earlier = tl.load(lengths + seq) - count
    visible = earlier + tl.minimum(count, (first + ROWS - 1) // GROUP + 1)
    out, _ = _attend_pages(
        tl.load(queries + offsets, mask, 0.0), earlier + rows // GROUP,
        keys + kv_head * DIM, values + kv_head * DIM, tables + seq.to(tl.int64) * table_stride,
        0, visible, scale, KV_HEADS * DIM, DIM, PAGE, COLUMNS,
    )  # fmt: skip
    tl.store(output + offsets, out, mask)


@triton.jit
def _span(length, splits, COLUMNS: tl.constexpr):
    """The slots in each piece of a split context: whole tiles, so that pieces never overlap."""
    return tl.cdiv(tl.maximum(tl.cdiv(length, splits), MIN_SPAN), COLUMNS) * COLUMNS


@triton.jit(do_not_specialize=["query_starts", "lengths", "tables", "table_stride"])
def paged_decode(
    queries, keys, values, pieces, masses, query_starts, lengths, tables, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (sequences, key heads, splits). Serves the sequences that have one query.

    Each piece of the context leaves its own result in `pieces` [seqs, heads, splits, DIM] and the
    log2 of its softmax mass in `masses`. The grid does not depend on lengths, which suits graphs.
    """
    seq, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    token = tl.load(query_starts + seq)
    length = tl.load(lengths + seq)
    span = _span(length, splits, COLUMNS)
    if (tl.load(query_starts + seq + 1) - token != 1) | (split * span >= length):
        return
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)
    mask = (rows < GROUP)[:, None] & (dims < DIM)[None, :]
    heads = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows
    out, mass = _attend_pages(
        tl.load(queries + heads[:, None] * DIM + dims[None, :], mask, 0.0),
        tl.zeros([ROWS], tl.int32) + length - 1,
        keys + kv_head * DIM, values + kv_head * DIM, tables + seq * table_stride,
        split * span, tl.minimum(length, (split + 1) * span), scale,
        KV_HEADS * DIM, DIM, PAGE, COLUMNS,
    )  # fmt: skip
    index = ((seq * KV_HEADS + kv_head) * GROUP + rows) * splits + split
    tl.store(pieces + index[:, None] * DIM + dims[None, :], out, mask)
    tl.store(masses + index, mass, rows < GROUP)


@triton.jit(do_not_specialize=["query_starts", "lengths", "splits"])
def merge_decode(
    pieces, masses, output, query_starts, lengths, splits,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Grid: (sequences, heads). Joins the pieces that `paged_decode` wrote, and no others."""
    seq, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(query_starts + seq)
    if tl.load(query_starts + seq + 1) - token != 1:
        return
    length = tl.load(lengths + seq)
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED)
    written = split < tl.cdiv(length, _span(length, splits, COLUMNS))
    index = (seq * HEADS + head) * splits + split
    mass = tl.load(masses + index, written, float("-inf"))
    weights = tl.exp2(mass - tl.max(mass, 0))
    mask = written[:, None] & (dims < DIM)[None, :]
    piece = tl.load(pieces + index[:, None] * DIM + dims[None, :], mask, 0.0)
    out = tl.sum(piece * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (token.to(tl.int64) * HEADS + head) * DIM + dims, out, dims < DIM)


@triton.jit
def _load_part(base, rows, live, stride, dims, DIM: tl.constexpr):
    offsets = rows.to(tl.int64)[:, None] * stride + dims[None, :]
    return tl.load(base + offsets, live[:, None] & (dims < DIM)[None, :], 0.0)


@triton.jit(do_not_specialize=["starts", "runs"])
def vision(
    queries, keys, values, output, starts, runs, scale, qk_stride,
    V_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles, heads). Full attention within each run.

    A head is cut in two powers of two, MAIN and TAIL: 80 costs 64 + 16, where padding costs 128.
    """
    _, start, stop, first = locate(starts, runs, tl.program_id(0), 1, ROWS)
    if start + first >= stop:
        return
    head = tl.program_id(1) * DIM
    rows = start + first + tl.arange(0, ROWS)
    main = tl.arange(0, MAIN)
    q = _load_part(queries + head, rows, rows < stop, qk_stride, main, DIM)
    out = tl.zeros([ROWS, MAIN], tl.float32)
    if TAIL:
        tail = MAIN + tl.arange(0, TAIL)
        q_tail = _load_part(queries + head, rows, rows < stop, qk_stride, tail, DIM)
        out_tail = tl.zeros([ROWS, TAIL], tl.float32)
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for column in range(start, stop, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        live = columns < stop
        k = _load_part(keys + head, columns, live, qk_stride, main, DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL:
            k_tail = _load_part(keys + head, columns, live, qk_stride, tail, DIM)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        scores = tl.where(live[None, :], scores, float("-inf"))
        weights, decay, peak, total = _softmax_step(scores, peak, total, scale)
        narrow = weights.to(q.dtype)
        v = _load_part(values + head, columns, live, V_STRIDE, main, DIM)
        out = tl.dot(narrow, v, out * decay[:, None], input_precision="ieee")
        if TAIL:
            v_tail = _load_part(values + head, columns, live, V_STRIDE, tail, DIM)
            out_tail = tl.dot(narrow, v_tail, out_tail * decay[:, None], input_precision="ieee")
    target = output + head + rows.to(tl.int64)[:, None] * (HEADS * DIM)
    stored = (rows < stop)[:, None]
    tl.store(target + main[None, :], out / total[:, None], stored & (main < DIM)[None, :])
    if TAIL:
        tl.store(target + tail[None, :], out_tail / total[:, None], stored & (tail < DIM)[None, :])
