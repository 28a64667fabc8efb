"""The Triton back end: tile sizes, buffers and launches for the kernels beside this file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vlserve.kernels.gpu import attention, experts, matmul, quantized, recurrence, rowwise, sampling
from vlserve.kernels.gpu.base import TORCH_FP8, TORCH_INT4, GpuKernels
from vlserve.kernels.interface import (
    Batch,
    DeltaRule,
    Heads,
    LayerCache,
    LayerState,
    Linear,
    Norm,
    Rotation,
    Router,
)
from vlserve.kernels.quantized import CODE_BYTES, Quantized
from vlserve.spec import Activation

MIN_SPLITS = 4  # so that one long context among many short ones does not hold up the step
MAX_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4
ACTIVATION_COLUMNS = 1024
SMALLEST_TILE = 16  # of a `tl.dot`
CONVOLVED_ROWS = 8
STATE_COLUMNS = 32  # of a state's matrix, in one program's registers
# A chunk of this many tokens or more goes through the delta rule in tiles of SCANNED_ROWS.
SHORTEST_SCAN = 8
SCANNED_ROWS = 32
VOCABULARY_TILE = 8192
FIRST_WITH_FP8 = 89  # compute capability


class TritonKernels(GpuKernels):
    """Deterministic kernels give each token the same bits in any batch and any chunk."""

    name = "triton"
    replaceable = frozenset(
        {"linear", "norm", "add_norm", "rotate_and_cache", "paged_attention", "vision_attention"}
        | {"delta_rule", "experts", "penalize", "mask", "draw"}
        | {"quantized", TORCH_FP8, TORCH_INT4}
    )

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        super().__init__(device, dtype)
        self.deterministic = deterministic
        self.keeps_codes = dtype != torch.float32
        if deterministic:
            self.replaceable = frozenset()
        self.multiprocessors, self.capability = 1, 0
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            self.multiprocessors = gpu.multi_processor_count
            self.capability = 10 * gpu.major + gpu.minor

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        kernel[grid](*args, **constants)
        # A kernel's first launch compiles it, which takes seconds.
        self.tick()

    def has_product(self, name: str) -> bool:
        """Whether one of torch's products with quantised weights can be used."""
        if self.deterministic or self.dtype != torch.bfloat16 or name in self.replaced:
            return False
        return (
            self.capability >= FIRST_WITH_FP8 if name == TORCH_FP8 else self.device.type == "cuda"
        )

    def weight_bytes(self, stored: str) -> float:
        kept = CODE_BYTES.get(stored) if self.keeps_codes else None
        return kept or super().weight_bytes(stored)

    def pack_quantized(
        self, weight: Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear:
        if not self.keeps_codes:
            return super().pack_quantized(weight, bias, gated=gated)
        codes = quantized.pack(self, weight, reads_fp8=self.capability >= FIRST_WITH_FP8)
        bias = None if bias is None else self.place(bias)
        return Linear(codes, bias, codes.inputs, codes.outputs // (1 + gated), gated)

    def linear(self, x: Tensor, linear: Linear, activation: Activation | None = None) -> Tensor:
        if "linear" in self.replaced:
            return super().linear(x, linear, activation)
        if isinstance(linear.weight, quantized.DeviceCodes):
            rows = x.contiguous().view(-1, linear.inputs)
            y = quantized.product(self, rows, linear.weight, linear.bias).view(*x.shape[:-1], -1)
        elif self.deterministic:
            y = self._product(x, linear)
        else:
            y = F.linear(x, linear.weight, linear.bias)
        if activation is None:
            return y
        width = linear.outputs
        out = y.new_empty(*y.shape[:-1], width) if linear.gated else y
        self.launch(
            rowwise.activate, (out.numel() // width, _tiles(width, ACTIVATION_COLUMNS)), y, out,
            WIDTH=width, KIND=activation, GATED=linear.gated, COLUMNS=ACTIVATION_COLUMNS,
        )  # fmt: skip
        return out

    def _product(self, x: Tensor, linear: Linear) -> Tensor:
        outputs, inputs = linear.weight.shape
        tokens = x.numel() // inputs
        tile = 128 // self.dtype.itemsize
        out = x.new_empty(*x.shape[:-1], outputs)
        self.launch(
            matmul.matmul, (_tiles(tokens, tile) * _tiles(outputs, tile),),
            x.contiguous(), linear.weight, linear.bias, out, tokens,
            INPUTS=inputs, OUTPUTS=outputs, TILE=tile, num_stages=4,
        )  # fmt: skip
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if "norm" in self.replaced:
            return super().norm(x, norm)
        return self._norm(x.contiguous(), None, None, norm)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if "add_norm" in self.replaced:
            return super().add_norm(residual, x, norm)
        summed = residual.new_empty(residual.shape)
        return summed, self._norm(residual.contiguous(), x.contiguous(), summed, norm)

    def _norm(self, x: Tensor, addend: Tensor | None, summed: Tensor | None, norm: Norm) -> Tensor:
        width = x.shape[-1]
        out = torch.empty_like(x)
        self.launch(
            rowwise.norm, (x.numel() // width,),
            x, addend, summed, out, norm.weight, norm.bias, norm.eps,
            WIDTH=width, PADDED=_padded(width), num_warps=8 if width > 2048 else 4,
        )  # fmt: skip
        return out

    def rotate_and_cache(
        self, qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch
    ) -> Tensor:
        if "rotate_and_cache" in self.replaced:
            return super().rotate_and_cache(qkv, heads, cache, batch)
        queries = qkv.new_empty(len(qkv), heads.queries, heads.dim)
        norms: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
        if heads.q_norm is not None and heads.k_norm is not None:
            norms = (heads.q_norm.weight, heads.k_norm.weight, heads.q_norm.eps)
        half = heads.dim // 2
        self.launch(
            rowwise.rotate_and_cache, (len(qkv),),
            qkv.contiguous(), queries, *_as_bytes(cache), batch.slots,
            batch.rotation.cos.contiguous(), batch.rotation.sin.contiguous(), *norms,
            HEADS=heads.queries, ROWS=_padded(heads.queries),
            KV_HEADS=heads.kv, KV_ROWS=_padded(heads.kv),
            HALF=half, PADDED=_padded(half),
        )  # fmt: skip
        return queries

    def paged_attention(self, q: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        if "paged_attention" in self.replaced:
            return super().paged_attention(q, cache, batch)
        q = q.contiguous()
        out = torch.empty_like(q)
        if self.deterministic:
            self._prefill(q, out, cache, batch, shortest=1)
            return out.flatten(1)
        if batch.max_query > 1:
            self._prefill(q, out, cache, batch, shortest=2)
        if batch.host is None or (np.diff(batch.host.query_starts) == 1).any():
            self._decode(q, out, cache, batch)
        return out.flatten(1)

    def _readable(self, cache: LayerCache) -> tuple[Tensor, Tensor]:
        return (cache.keys, cache.values) if self.capability >= FIRST_WITH_FP8 else _as_bytes(cache)

    def _prefill(
        self, q: Tensor, out: Tensor, cache: LayerCache, batch: Batch, shortest: int
    ) -> None:
        tokens, heads, dim = q.shape
        seqs, kv_heads = len(batch.lengths), cache.keys.shape[2]
        group, padded = heads // kv_heads, _padded(dim, SMALLEST_TILE)
        rows, columns = self._attention_tile(padded)
        self.launch(
            attention.paged_prefill, (tokens * group // rows + seqs, kv_heads),
            q, *self._readable(cache), out, batch.query_starts, batch.lengths,
            batch.block_tables, batch.block_tables.stride(0), seqs, shortest, _scale(dim),
            KV_HEADS=kv_heads, GROUP=group, DIM=dim, PADDED=padded, PAGE=cache.block_size,
            ROWS=rows, COLUMNS=columns,
            num_warps=8 if rows == 128 else 4, num_stages=3,
        )  # fmt: skip

    def _decode(self, q: Tensor, out: Tensor, cache: LayerCache, batch: Batch) -> None:
        _, heads, dim = q.shape
        seqs, kv_heads = len(batch.lengths), cache.keys.shape[2]
        group, padded = heads // kv_heads, _padded(dim, SMALLEST_TILE)
        _, columns = self._attention_tile(padded)
        # Never a function of the lengths: a graph keeps the grid that it was captured with.
        wanted = _tiles(PROGRAMS_PER_MULTIPROCESSOR * self.multiprocessors, seqs * kv_heads)
        splits = min(max(wanted, MIN_SPLITS), MAX_SPLITS)
        pieces = q.new_empty(seqs, heads, splits, dim, dtype=torch.float32)
        masses = q.new_empty(seqs, heads, splits, dtype=torch.float32)
        self.launch(
            attention.paged_decode, (seqs, kv_heads, splits),
            q, *self._readable(cache), pieces, masses, batch.query_starts, batch.lengths,
            batch.block_tables, batch.block_tables.stride(0), _scale(dim),
            KV_HEADS=kv_heads, GROUP=group, DIM=dim, PADDED=padded, PAGE=cache.block_size,
            ROWS=_padded(group, SMALLEST_TILE), COLUMNS=columns, num_stages=3,
        )  # fmt: skip
        self.launch(
            attention.merge_decode, (seqs, heads),
            pieces, masses, out, batch.query_starts, batch.lengths, splits,
            HEADS=heads, DIM=dim, PADDED=padded, COLUMNS=columns, MAX_SPLITS=MAX_SPLITS,
        )  # fmt: skip

    def vision_attention(
        self, qkv: Tensor, heads: Heads, starts: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        if "vision_attention" in self.replaced:
            return super().vision_attention(qkv, heads, starts, rotation)
        qkv = qkv.contiguous().view(len(qkv), 3, heads.queries, heads.dim)
        if heads.q_norm is not None and heads.k_norm is not None:
            q, k, v = qkv.unbind(1)
            qkv = torch.stack([self.norm(q, heads.q_norm), self.norm(k, heads.k_norm), v], 1)
        return self._vision(qkv, starts, rotation)

    def _vision(self, qkv: Tensor, starts: Sequence[int], rotation: Rotation | None) -> Tensor:
        tokens, _, heads, dim = qkv.shape
        qk = qkv
        if rotation is not None:
            qk = qkv.new_empty(tokens, 2, heads, dim)
            self.launch(
                rowwise.rotate_vision, (tokens,),
                qkv, qk, rotation.cos.contiguous(), rotation.sin.contiguous(),
                HEADS=heads, ROWS=_padded(2 * heads), HALF=dim // 2, PADDED=_padded(dim // 2),
            )  # fmt: skip
        main = max(SMALLEST_TILE, 1 << (dim.bit_length() - 1))
        tail = _padded(dim - main, SMALLEST_TILE) if dim > main else 0
        rows, columns = self._attention_tile(main + tail)
        runs = len(starts) - 1
        out = qkv.new_empty(tokens, heads * dim)
        self.launch(
            attention.vision, (tokens // rows + runs, heads),
            qk[:, 0], qk[:, 1], qkv[:, 2], out, self.upload(np.array(starts, np.int32)), runs,
            _scale(dim), qk.shape[1] * heads * dim, V_STRIDE=3 * heads * dim,
            HEADS=heads, DIM=dim, MAIN=main, TAIL=tail, ROWS=rows, COLUMNS=columns,
            num_warps=8 if rows == 128 else 4, num_stages=2,
        )  # fmt: skip
        return out

    def delta_rule(
        self, projected: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Tensor:
        if "delta_rule" in self.replaced:
            return super().delta_rule(projected, rule, state, batch)
        spec, projected = rule.spec, projected.contiguous()
        tokens, seqs, heads = len(projected), len(batch.lengths), spec.value_heads
        row = {"CHANNELS": spec.channels, "STRIDE": spec.projected}
        mixed = projected.new_empty(tokens, spec.channels, dtype=torch.float32)
        self.launch(
            recurrence.convolve, (tokens // CONVOLVED_ROWS + seqs, 2 * spec.key_heads + heads),
            projected, rule.taps, state.windows, mixed, batch.query_starts, batch.states, seqs,
            KEY_HEADS=spec.key_heads, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim, **row,
            PAST=spec.taps - 1, ROWS=CONVOLVED_ROWS,
            PADDED=_padded(max(spec.key_dim, spec.value_dim)),
        )  # fmt: skip
        self._advance(projected, mixed, rule, state, batch)
        out = projected.new_empty(tokens, heads * spec.value_dim)
        self.launch(
            recurrence.gated_norm, (tokens,),
            projected, mixed, rule.norm.weight, out, rule.norm.eps,
            HEADS=heads, VALUE_DIM=spec.value_dim, **row,
            ROWS=_padded(heads), PADDED=_padded(spec.value_dim), num_warps=8,
        )  # fmt: skip
        return out

    def _advance(
        self, projected: Tensor, mixed: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> None:
        spec, tokens, seqs = rule.spec, len(mixed), len(batch.lengths)
        inputs = (projected, mixed, rule.rates, rule.rate_bias)
        shape = {
            "KEY_HEADS": spec.key_heads, "KEY_DIM": spec.key_dim, "HEADS": spec.value_heads,
            "CHANNELS": spec.channels, "STRIDE": spec.projected,
            "PADDED": _padded(spec.key_dim, SMALLEST_TILE),
        }  # fmt: skip
        grid = (seqs, spec.value_heads, _tiles(spec.value_dim, STATE_COLUMNS))
        # A tile's sums depend on where it starts, so deterministic kernels use none.
        scans = batch.max_query >= SHORTEST_SCAN and not self.deterministic
        self.launch(
            recurrence.recur, grid, *inputs, state.matrices, batch.query_starts, batch.states,
            SHORTEST_SCAN - 1 if scans else batch.max_query,
            **shape, VALUE_DIM=spec.value_dim, COLUMNS=STATE_COLUMNS, num_stages=1,
        )  # fmt: skip
        if not scans:
            return
        inverses = mixed.new_empty(tokens, spec.value_heads, SCANNED_ROWS)
        precision = "tf32" if self.dtype == torch.bfloat16 else "tf32x3"
        self.launch(
            recurrence.invert, (tokens // SCANNED_ROWS + seqs, spec.value_heads),
            *inputs, inverses, batch.query_starts, seqs, SHORTEST_SCAN,
            **shape, ROWS=SCANNED_ROWS, PRECISION=precision,
        )  # fmt: skip
        self.launch(
            recurrence.scan, grid,
            *inputs, inverses, state.matrices, batch.query_starts, batch.states, SHORTEST_SCAN,
            **shape, VALUE_DIM=spec.value_dim, COLUMNS=STATE_COLUMNS,
            ROWS=SCANNED_ROWS, PRECISION=precision, num_stages=1,
        )  # fmt: skip

    def experts(self, x: Tensor, router: Router, up: Linear, down: Linear) -> Tensor:
        if "experts" in self.replaced:
            return super().experts(x, router, up, down)
        (tokens, width), total = x.shape, router.linear.outputs
        picks, tile = router.chosen + router.shared, 128 // self.dtype.itemsize
        chosen = x.new_empty(tokens * picks, dtype=torch.int32)
        weights = x.new_empty(tokens * picks, dtype=torch.float32)
        self.launch(
            experts.route, (tokens,), self.linear(x, router.linear), chosen, weights,
            TOTAL=total, CHOSEN=router.chosen, SHARED=router.shared,
            PADDED=_padded(total), PICKS=_padded(picks), num_warps=1,
        )  # fmt: skip
        ranked, order = chosen.sort()
        numbers = torch.arange(total + 1, dtype=torch.int32, device=x.device)
        starts = torch.searchsorted(ranked, numbers, out_int32=True)
        row_tiles = len(order) // tile + total
        for linear, sharers in ((up, picks), (down, 1)):
            outputs = linear.outputs // total
            source, x = x.contiguous(), x.new_empty(len(order), outputs)
            weight: tuple[Tensor, Tensor | None, Tensor | None] = (linear.weight, None, None)
            group = 0
            if isinstance(linear.weight, quantized.DeviceCodes):
                weight, group = linear.weight.tensors, linear.weight.group
            self.launch(
                experts.multiply, (row_tiles * _tiles(outputs, tile),),
                source, *weight, x, order, starts, TOTAL=total, INPUTS=linear.inputs, GROUP=group,
                OUTPUTS=outputs, SHARERS=sharers, GATED=linear.gated, TILE=tile, num_stages=3,
            )  # fmt: skip
        out = x.new_empty(tokens, width)
        self.launch(
            experts.combine, (tokens, _tiles(width, ACTIVATION_COLUMNS)), x, weights, out,
            WIDTH=width, PICKS=picks, COLUMNS=ACTIVATION_COLUMNS,
        )  # fmt: skip
        return out

    def penalize(
        self,
        logits: Tensor,
        counts: Tensor,
        token_ids: Tensor,
        rows: NDArray[np.int32],
        amounts: NDArray[np.float64],
    ) -> None:
        if "penalize" in self.replaced:
            return super().penalize(logits, counts, token_ids, rows, amounts)
        arguments = self.upload(rows), self.upload(amounts.astype(np.float32))
        self._over_vocabulary(sampling.penalize, len(rows), logits, counts, token_ids, *arguments)

    def mask(self, logits: Tensor, rows: NDArray[np.int32], masks: NDArray[np.uint8]) -> None:
        if "mask" in self.replaced:
            return super().mask(logits, rows, masks)
        self._over_vocabulary(
            sampling.mask, len(rows), logits, self.upload(rows), self.upload(masks)
        )

    def _over_vocabulary(self, kernel: Any, rows: int, logits: Tensor, *args: Tensor) -> None:
        size = logits.shape[1]
        grid = (rows, _tiles(size, VOCABULARY_TILE))
        self.launch(kernel, grid, logits, *args, size, TILE=VOCABULARY_TILE, num_warps=16)

    def draw(self, logits: Tensor, knobs: NDArray[np.float64]) -> Tensor:
        if "draw" in self.replaced:
            return super().draw(logits, knobs)
        peaks, tokens = logits.max(1)
        if knobs[:, 0].any():
            self.launch(
                sampling.draw, (len(logits),), logits, peaks, self.upload(knobs), tokens,
                logits.shape[1], TILE=VOCABULARY_TILE, num_warps=16,
            )  # fmt: skip
        return tokens

    def _attention_tile(self, dim: int) -> tuple[int, int]:
        """Rows and columns that fit the 99 KiB of shared memory of the smallest supported GPU."""
        if self.dtype == torch.float32:
            return (32, 32) if dim <= 128 else (16, 16)
        return (128, 64) if dim <= 128 else (64, 32)


def _as_bytes(cache: LayerCache) -> tuple[Tensor, Tensor]:
    """A cache of 8-bit floats as bytes, and any other as it is."""
    if cache.keys.itemsize > 1:
        return cache.keys, cache.values
    return cache.keys.view(torch.uint8), cache.values.view(torch.uint8)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _padded(size: int, least: int = 1) -> int:
    """Triton's ranges are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def _scale(head_dim: int) -> float:
    return math.log2(math.e) / math.sqrt(head_dim)
