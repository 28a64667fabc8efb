"""The kernels in plain torch, on any device: the reference, and every back end's fallback."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vlserve.kernels import sampling
from vlserve.kernels.interface import (
    Batch,
    DeltaRule,
    FusedDecoder,
    FusedLayer,
    FusedVision,
    Heads,
    LayerCache,
    LayerState,
    Linear,
    Norm,
    Rotation,
    Router,
)
from vlserve.kernels.quantized import FP8, LARGEST_FP8, Quantized
from vlserve.spec import Activation, RecurrentSpec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
}


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x: [tokens, heads, head_dim]."""
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


class Kernels:
    """Activations are contiguous [tokens, features] tensors of `dtype`.

    What a method returns as the input of a product (attention, an activated product) is
    only ever passed on to `linear`, so a back end may keep it in a narrower type.
    """

    name = "torch"
    keeps_codes = False  # or else `pack_quantized` dequantises

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._on_host = device, device.type == "cpu"
        self.dtype = dtype
        self.cache_dtype = dtype  # or `FP8`, which holds keys and values with no scale
        # Called after each bounded piece of a long operation, for the watchdog.
        self.tick: Callable[[], None] = lambda: None
        # Long work takes this many rows at a time, to bound its memory and to keep ticking.
        self.slab_rows = 1024 if device.type == "cpu" else 8192
        # These pack the few weights that are worth more bits than the rest. Either can run them.
        self.finer = self

    def slabs(self, start: int, stop: int) -> Iterator[slice]:
        for row in range(start, stop, self.slab_rows):
            yield slice(row, min(row + self.slab_rows, stop))
            self.tick()

    def describe(self) -> dict[str, str]:
        dtype = str(self.dtype).removeprefix("torch.")
        cache = {"kv_cache_dtype": "fp8"} if self.cache_dtype == FP8 else {}
        return {"device": str(self.device), "backend": self.name, "dtype": dtype, **cache}

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype).contiguous()

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Every copy to the device within a step. On a CPU the result shares the array's memory."""
        # torch takes only writable memory.
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        return tensor if self._on_host else tensor.to(self.device)

    def weight_bytes(self, stored: str) -> float:
        """What `pack` keeps for one parameter that is stored in this number format."""
        return self.dtype.itemsize

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        exact: bool = False,
    ) -> Linear:
        """weight: [outputs, inputs], of any float type. Gated: the gate's rows, then the rest.

        An `exact` weight is kept out of integer formats: a small error in it changes a choice.
        """
        rows, inputs = weight.shape
        bias = None if bias is None else self.place(bias)
        return Linear(self.place(weight), bias, inputs, rows // 2 if gated else rows, gated)

    def pack_quantized(
        self, weight: Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear:
        """A back end with products for the format keeps it small. This one dequantises it."""
        floats = weight.codes.new_empty(weight.codes.shape, dtype=self.dtype)
        row = 0
        for part in weight.slabs():
            floats[row : (row := row + len(part.codes))] = part.dequantize()
        return self.pack(floats, bias, gated=gated)

    def linear(self, x: Tensor, linear: Linear, activation: Activation | None = None) -> Tensor:
        """A gated weight gives activation(gate) * up."""
        y = F.linear(x, linear.weight, linear.bias)
        if activation is None:
            return y
        return self.gate(y, activation) if linear.gated else ACTIVATIONS[activation](y)

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gate) * up

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        """Always float32."""
        return self.linear(x, head).float()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.bias is not None:
            return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        normed = F.rms_norm(x.float(), x.shape[-1:], None, norm.eps)
        return (normed.to(norm.weight.dtype) * norm.weight).to(x.dtype)

    def add_norm(self, residual: Tensor, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum, which may reuse `residual`, and its norm."""
        residual = residual + x
        return residual, self.norm(residual, norm)

    def cache_bytes(self, kv_heads: int, head_dim: int) -> int:
        """For one token in one layer."""
        return 2 * kv_heads * head_dim * self.cache_dtype.itemsize

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int
    ) -> LayerCache:
        shape, dtype = (blocks, block_size, kv_heads, head_dim), self.cache_dtype
        keys, values = (torch.empty(shape, dtype=dtype, device=self.device) for _ in "kv")
        return LayerCache(keys, values, block_size)

    def prepare(self, batch: Batch, heads: Heads, cache: LayerCache) -> None:
        """Called once for each step, before any layer, with the first heads and cache."""

    def rotate_and_cache(
        self, qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """Store this step's keys and values. Returns the queries, [tokens, heads, head_dim]."""
        q, k, v = self._split(qkv, heads)
        written = batch.slots >= 0
        slots = batch.slots[written].long()
        for kept, new in ((cache.keys, rotate(k, batch.rotation)), (cache.values, v)):
            new = new.clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8) if kept.dtype == FP8 else new
            kept.flatten(0, 1)[slots] = new[written]
        return rotate(q, batch.rotation)

    def paged_attention(self, q: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """Causal attention over each sequence's cached context: [tokens, heads * head_dim]."""
        out = torch.zeros_like(q)
        spans = pairwise(batch.query_starts.tolist())
        for (start, stop), length, table in zip(
            spans, batch.lengths.tolist(), batch.block_tables, strict=True
        ):
            blocks = table[: -(-length // cache.block_size)].long()
            k, v = (
                x[blocks].flatten(0, 1)[:length].to(q.dtype) for x in (cache.keys, cache.values)
            )
            for rows in self.slabs(start, stop):
                count, seen = rows.stop - rows.start, length - (stop - rows.stop)
                visible = torch.ones(count, seen, dtype=torch.bool, device=q.device)
                out[rows] = _attend(q[rows], k[:seen], v[:seen], visible.tril_(seen - count))
        return out.flatten(1)

    def vision_attention(
        self, qkv: Tensor, heads: Heads, starts: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        """Full attention within each run [starts[i], starts[i + 1]): [tokens, heads * head_dim]."""
        q, k, v = self._split(qkv, heads)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        out = q.new_empty(q.shape)
        for start, stop in pairwise(starts):
            for rows in self.slabs(start, stop):
                out[rows] = _attend(q[rows], k[start:stop], v[start:stop], None)
        return out.flatten(1)

    def state_bytes(self, spec: RecurrentSpec) -> int:
        """For one sequence in one layer."""
        window = (spec.taps - 1) * spec.channels * self.dtype.itemsize
        return window + 4 * spec.value_heads * spec.key_dim * spec.value_dim

    def allocate_state(self, slots: int, spec: RecurrentSpec) -> LayerState:
        matrices = (slots, spec.value_heads, spec.key_dim, spec.value_dim)
        return LayerState(
            torch.empty(slots, spec.taps - 1, spec.channels, dtype=self.dtype, device=self.device),
            torch.empty(matrices, dtype=torch.float32, device=self.device),
        )

    def delta_rule(
        self, projected: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Tensor:
        """From [tokens, spec.projected] to [tokens, values], advancing each sequence's state."""
        assert batch.states is not None
        spec = rule.spec
        out = projected.new_empty(len(projected), spec.value_heads * spec.value_dim)
        spans = pairwise(batch.query_starts.tolist())
        for (start, stop), (source, target) in zip(spans, batch.states.tolist(), strict=True):
            window, matrices = (
                x[source].float() if source >= 0 else torch.zeros_like(x[0], dtype=torch.float32)
                for x in (state.windows, state.matrices)
            )
            for rows in self.slabs(start, stop):
                out[rows], window, matrices = _recur(
                    projected[rows].float(), rule, window, matrices
                )
            if target >= 0:
                state.windows[target], state.matrices[target] = window, matrices
        return out

    def experts(self, x: Tensor, router: Router, up: Linear, down: Linear) -> Tensor:
        """Reads only the experts that some token takes, once each."""
        total = router.linear.outputs
        routed, shared = (
            self.linear(x, router.linear)
            .float()
            .split_with_sizes([total - router.shared, router.shared], dim=1)
        )
        best, chosen = routed.topk(router.chosen)
        weights = torch.cat([best.softmax(1), shared.sigmoid()], dim=1)
        always = torch.arange(total - router.shared, total, device=x.device)
        chosen = torch.cat([chosen, always.expand(len(x), -1)], dim=1)
        gates, ups = up.weight.view(2, total, -1, up.inputs)
        downs = down.weight.view(total, -1, down.inputs)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, picks = (chosen == expert).nonzero(as_tuple=True)
            inner = F.silu(F.linear(x[tokens], gates[expert])) * F.linear(x[tokens], ups[expert])
            out[tokens] += F.linear(inner, downs[expert]) * weights[tokens, picks, None]
        return out.to(x.dtype)

    def row_sums(self, x: Tensor) -> Tensor:
        """In float32. A sum that is finite shows that its whole row is."""
        return x.sum(1, dtype=torch.float32)

    def penalize(
        self,
        logits: Tensor,
        counts: Tensor,
        token_ids: Tensor,
        rows: NDArray[np.int32],
        amounts: NDArray[np.float64],
    ) -> None:
        """In place. Each of `rows` is a row of logits, its row of `counts`, and the start and stop
        of the `token_ids` that count as well. `amounts`: repetition, presence and frequency.
        """
        sampling.penalize(logits, counts, token_ids, rows, amounts, self.upload)

    def mask(self, logits: Tensor, rows: NDArray[np.int32], masks: NDArray[np.uint8]) -> None:
        """In place, minus infinity wherever a row's bit is clear. The lowest bit comes first."""
        sampling.mask(logits, rows, masks, self.upload)

    def draw(self, logits: Tensor, knobs: NDArray[np.float64]) -> Tensor:
        """A token for each row, valid even if the row is not finite. It may overwrite `logits`.

        A row's knobs are temperature (0 is greedy), min_p, top_k, top_p and a uniform number.
        """
        return sampling.draw(logits, knobs, self.upload)

    def fuse_decoder(
        self, layers: Sequence[FusedLayer], kept: Sequence[LayerCache | LayerState]
    ) -> FusedDecoder | None:
        """A back end that runs whole decoder layers in one call offers that here."""
        return None

    def fuse_vision(self, layer: FusedLayer) -> FusedVision | None:
        return None

    def _split(self, qkv: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys, after any norms, and values: [tokens, heads, head_dim]."""
        counts = [heads.queries, heads.kv, heads.kv]
        q, k, v = qkv.view(len(qkv), -1, heads.dim).split_with_sizes(counts, dim=1)
        if heads.q_norm is not None and heads.k_norm is not None:
            q, k = Kernels.norm(self, q, heads.q_norm), Kernels.norm(self, k, heads.k_norm)
        return q, k, v


def _recur(
    projected: Tensor, rule: DeltaRule, window: Tensor, matrices: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence, in float32: its results, and its new window and matrices."""
    spec, tokens = rule.spec, len(projected)
    heads, keys = spec.value_heads, spec.key_heads * spec.key_dim
    sizes = [spec.channels, heads * spec.value_dim, heads, heads]
    inputs, gates, strengths, rates = projected.split_with_sizes(sizes, dim=1)
    inputs = torch.cat([window, inputs])
    mixed = F.silu((inputs.unfold(0, spec.taps, 1) * rule.taps.T).sum(2))
    qk = torch.unflatten(mixed[:, : 2 * keys], 1, (2, spec.key_heads, spec.key_dim))
    qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // spec.key_heads, dim=2)[:, :, :, None].unbind(1)
    v = torch.unflatten(mixed[:, 2 * keys :], 1, (heads, 1, spec.value_dim))
    kept = (-rule.rates * F.softplus(rates + rule.rate_bias)).exp()[:, :, None, None]
    strengths, results = strengths.sigmoid()[:, :, None, None], []
    for t in range(tokens):
        matrices = matrices * kept[t]
        matrices += k[t].mT * ((v[t] - k[t] @ matrices) * strengths[t])
        results.append(q[t] @ matrices * spec.key_dim**-0.5)
    normed = F.rms_norm(torch.stack(results), [spec.value_dim], None, rule.norm.eps)
    return (normed * rule.norm.weight).flatten(1) * F.silu(gates), inputs[tokens:], matrices


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """All are [tokens, heads, head_dim]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    if group > 1 and not q.is_cpu:
        # With a mask and shared heads, CUDA falls back on a kernel that holds every score.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=group > 1)[0].transpose(0, 1)
