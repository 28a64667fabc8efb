"""The kernels' interface over the native library.

Activations are float32 throughout. A product converts its input to the weight's format itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlserve.kernels.cpu import arguments, memory
from vlserve.kernels.cpu import library as c
from vlserve.kernels.cpu.arguments import Packed, address, head_words, require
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
from vlserve.kernels.quantized import CODE_BYTES, Quantized
from vlserve.kernels.reference import Kernels
from vlserve.spec import Activation, RecurrentSpec

# For each `--dtype` or `--quantization`: its products, and the name that they go by.
FORMATS = {
    "auto": (c.Format.INT16, "int16"),
    "int8": (c.Format.INT8, "int8"),
    "bfloat16": (c.Format.BFLOAT16, "bfloat16"),
    "float32": (c.Format.FLOAT32, "float32"),
    "float16": (c.Format.FLOAT32, "float32"),
}
WEIGHT_BYTES = {
    c.Format.FLOAT32: 4,
    c.Format.FLOAT32_FROM_BFLOAT16: 2,
    c.Format.BFLOAT16: 2,
    c.Format.INT16: 1.5,
    c.Format.INT8: 1,
}
# Below this many multiply-adds, waking a second thread costs more than it saves.
SMALL_WORK = 200_000
TICK_SECONDS = 0.1


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, instruction_set: str, precision: str) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.instruction_set = instruction_set
        self._library = c.load(instruction_set)
        self._format, self._format_name = FORMATS[precision]
        self._narrow = self._format != c.Format.FLOAT32
        self.keeps_codes = precision != "float32"
        self._arena = memory.Arena()
        self._native_tick = c.Tick(self._tick)
        self._tick_error: BaseException | None = None
        if precision == "int8":
            self.finer = CpuKernels(instruction_set, "auto")

    def describe(self) -> dict[str, str]:
        own = {"dtype": self._format_name, "instruction_set": self.instruction_set}
        return super().describe() | own

    def weight_bytes(self, stored: str) -> float:
        if self.keeps_codes and stored in CODE_BYTES:
            return CODE_BYTES[stored]
        return WEIGHT_BYTES[_storage(self._format, stored == "bfloat16")]

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        exact: bool = False,
    ) -> Linear:
        products = c.Format.FLOAT32 if exact else self._format
        bfloat16 = weight.dtype == torch.bfloat16 or products == c.Format.BFLOAT16
        weight = weight.bfloat16().contiguous() if bfloat16 else self.place(weight)
        source = c.Source(weight.data_ptr(), bfloat16)
        return self._pack(source, weight.shape, bias, gated, _storage(products, bfloat16))

    def pack_quantized(
        self, weight: Quantized, bias: Tensor | None = None, *, gated: bool = False
    ) -> Linear:
        if not self.keeps_codes:
            return super().pack_quantized(weight, bias, gated=gated)
        if weight.codes.is_floating_point() or weight.group % c.LEAST_GROUP:
            weight = weight.as_bytes()
        weight = weight.regroup(math.gcd(weight.group, c.MOST_GROUP))
        codes, scales, zeros = (x.contiguous() for x in (weight.codes, weight.scales, weight.zeros))
        groups = (len(codes), -(-codes.shape[1] // weight.group))
        source = c.Source(
            address(codes, *codes.shape, dtype=torch.int8),
            scales=address(scales, *groups),
            zeros=address(zeros, *groups, dtype=torch.int8),
        )
        storage = c.Format.CODES_4 if weight.bits == 4 else c.Format.CODES_8
        return self._pack(source, codes.shape, bias, gated, storage, weight.group)

    def _pack(
        self,
        source: c.Source,
        shape: Sequence[int],
        bias: Tensor | None,
        gated: bool,
        storage: c.Format,
        group: int = 0,
    ) -> Linear:
        rows, inputs = shape
        require(rows > 0 and inputs > 0, "a weight is empty")
        require(inputs <= c.MOST_INPUTS, f"a weight with {inputs} inputs is over {c.MOST_INPUTS}")
        require(not (gated and rows % 2), "a gated weight has an odd number of rows")
        outputs = rows // 2 if gated else rows
        if bias is not None:
            bias = self.place(bias)
            source.bias = address(bias, rows)
        native = c.Linear(None, inputs, outputs, gated, storage, group)
        assert self._library is not None
        packed = Packed(self._arena.take(self._library.vl_packed_bytes(native)), native)
        native.data = packed.memory.data_ptr()
        self._call("vl_pack", rows * inputs, source, native)
        return Linear(packed, bias, inputs, outputs, gated)

    def linear(self, x: Tensor, linear: Linear, activation: Activation | None = None) -> Tensor:
        require(activation is not None or not linear.gated, "a gated weight needs an activation")
        x = self.place(x)
        out = x.new_empty(*x.shape[:-1], linear.outputs)
        self._call(
            "vl_linear",
            x.numel() * linear.outputs,
            address(x, *x.shape[:-1], linear.inputs),
            x.numel() // linear.inputs,
            linear.weight.native,
            c.ACTIVATIONS[activation],
            out.data_ptr(),
        )
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        x = self.place(x)
        out, width = torch.empty_like(x), x.shape[-1]
        rows, native = x.numel() // width, arguments.norm(norm, width)
        self._call("vl_norm", x.numel(), x.data_ptr(), rows, width, native, out.data_ptr())
        return out

    def row_sums(self, x: Tensor) -> Tensor:
        return self._reduce_rows("vl_row_sums", x, torch.float32)

    def draw(self, logits: Tensor, knobs: NDArray[np.float64]) -> Tensor:
        if knobs[:, 0].any():
            return super().draw(logits, knobs)
        return self._reduce_rows("vl_argmax", logits, torch.int64)

    def _reduce_rows(self, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows, width = x.shape
        out = torch.empty(rows, dtype=dtype)
        self._call(name, 0, address(x, rows, width), rows, width, out.data_ptr())
        return out

    def mask(self, logits: Tensor, rows: NDArray[np.int32], masks: NDArray[np.uint8]) -> None:
        height, width = logits.shape
        require(all(0 <= row < height for row in rows.tolist()), "a mask has no row of logits")
        places, bits = self.upload(rows), self.upload(masks)
        self._call(
            "vl_mask",
            0,
            address(logits, height, width),
            width,
            address(places, len(rows), dtype=torch.int32),
            len(rows),
            address(bits, len(rows), -(-width // 8), dtype=torch.uint8),
        )

    def cache_bytes(self, kv_heads: int, head_dim: int) -> int:
        return 2 * kv_heads * 4 * head_words(head_dim, self._narrow)

    def allocate_cache(
        self, blocks: int, block_size: int, kv_heads: int, head_dim: int
    ) -> LayerCache:
        require(block_size % 16 == 0, "the block size is not a multiple of 16")
        # The library has a layout of its own, which fills whole shelves.
        room = blocks + -blocks % c.SHELF
        both = memory.allocate(room * block_size * self.cache_bytes(kv_heads, head_dim))
        keys, values = both.view(torch.float32).view(2, room, kv_heads, -1)[:, :blocks]
        return LayerCache(keys, values, block_size)

    def rotate_and_cache(
        self, qkv: Tensor, heads: Heads, cache: LayerCache, batch: Batch
    ) -> Tensor:
        native = arguments.heads(heads)
        q = qkv.new_empty(len(qkv), heads.queries, heads.dim)
        self._call(
            "vl_rotate_and_cache",
            qkv.numel(),
            address(qkv, len(qkv), heads.qkv_width),
            native,
            arguments.cache(cache, native, self._narrow),
            arguments.batch(batch, len(qkv), heads.dim),
            q.data_ptr(),
        )
        return q

    def paged_attention(self, q: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        tokens, count, head_dim = q.shape
        heads = arguments.heads(Heads(count, cache.keys.shape[1], head_dim))
        out = q.new_empty(tokens, count * head_dim)
        self._call(
            "vl_paged_attention",
            2 * q.numel() * batch.max_length,
            address(q, *q.shape),
            heads,
            arguments.cache(cache, heads, self._narrow),
            arguments.batch(batch, tokens, head_dim),
            out.data_ptr(),
        )
        return out

    def vision_attention(
        self, qkv: Tensor, heads: Heads, starts: Sequence[int], rotation: Rotation | None
    ) -> Tensor:
        tokens = len(qkv)
        runs = arguments.run_starts(starts, tokens)
        out = qkv.new_empty(tokens, heads.queries * heads.dim)
        self._call(
            "vl_vision_attention",
            2 * out.numel() * tokens,
            address(qkv, tokens, heads.qkv_width),
            arguments.heads(heads),
            arguments.runs(runs, rotation, tokens, heads.dim),
            self._narrow,
            out.data_ptr(),
        )
        self.tick()
        return out

    def state_bytes(self, spec: RecurrentSpec) -> int:
        return 4 * sum(map(math.prod, arguments.state_shapes(spec)))

    def allocate_state(self, slots: int, spec: RecurrentSpec) -> LayerState:
        windows, matrices = (
            memory.allocate(4 * slots * math.prod(shape)).view(torch.float32).view(slots, *shape)
            for shape in arguments.state_shapes(spec)
        )
        return LayerState(windows, matrices)

    def delta_rule(
        self, projected: Tensor, rule: DeltaRule, state: LayerState, batch: Batch
    ) -> Tensor:
        tokens, spec = len(projected), rule.spec
        out = projected.new_empty(tokens, spec.value_heads * spec.value_dim)
        self._call(
            "vl_delta_rule",
            4 * out.numel() * spec.key_dim,
            address(projected, tokens, spec.projected),
            arguments.rule(rule),
            arguments.state(state, spec),
            arguments.batch(batch, tokens, None),
            out.data_ptr(),
        )
        return out

    def experts(self, x: Tensor, router: Router, up: Linear, down: Linear) -> Tensor:
        x = self.place(x)
        out = torch.empty_like(x)
        self._call(
            "vl_experts",
            3 * x.numel() * down.inputs * router.chosen,
            address(x, len(x), up.inputs),
            len(x),
            arguments.router(router, up, down),
            up.weight.native,
            down.weight.native,
            out.data_ptr(),
        )
        return out

    def fuse_vision(self, layer: FusedLayer) -> FusedVision:
        native, heads = arguments.layer(layer), layer.heads
        assert isinstance(heads, Heads)

        def run(hidden: Tensor, starts: Sequence[int], rotation: Rotation | None) -> Tensor:
            hidden, tokens = self.place(hidden), len(hidden)
            runs = arguments.run_starts(starts, tokens)
            self._call(
                "vl_vision_block",
                _work(layer, tokens, tokens),
                address(hidden, tokens, layer.qkv.inputs),
                native,
                arguments.runs(runs, rotation, tokens, heads.dim),
                self._narrow,
            )
            self.tick()
            return hidden

        return run

    def fuse_decoder(
        self, layers: Sequence[FusedLayer], kept: Sequence[LayerCache | LayerState]
    ) -> FusedDecoder:
        layers, kept = tuple(layers), tuple(kept)
        native = arguments.decoder(layers, kept, self._narrow)
        head_dim = next((x.heads.dim for x in layers if isinstance(x.heads, Heads)), None)

        def decode(hidden: Tensor, batch: Batch, start: int, stop: int) -> Tensor:
            # Naming `layers` and `kept` here keeps the memory behind the structures alive.
            require(0 <= start <= stop <= len(kept), "there are no such layers")
            hidden, tokens = self.place(hidden), len(hidden)
            step = arguments.batch(batch, tokens, head_dim)
            step.first_wanted = batch.first_wanted if stop == len(layers) else 0
            self._call(
                "vl_decoder",
                _work(layers[0], tokens, batch.max_length),
                address(hidden, tokens, layers[0].qkv.inputs),
                *native,
                start,
                stop,
                step,
            )
            return hidden

        return decode

    def _call(self, name: str, work: int, *values: Any) -> None:
        threads = torch.get_num_threads() if work > SMALL_WORK else 1
        context = c.Context(threads, self._native_tick, TICK_SECONDS)
        status = getattr(self._library, name)(context, *values)
        if self._tick_error is not None:
            error, self._tick_error = self._tick_error, None
            raise error
        if status == c.Status.NO_MEMORY:
            raise MemoryError("the CPU kernels could not allocate their working memory")
        require(status != c.Status.BAD_BATCH, "a batch points outside its cache or its tokens")

    def _tick(self) -> None:
        try:
            self.tick()
        except BaseException as error:  # It cannot pass through C, so it waits for the call's end.
            self._tick_error = error


def _storage(products: c.Format, bfloat16: bool) -> c.Format:
    """In float32, weights that are bfloat16 stay so: the same results from half the bytes."""
    return c.Format.FLOAT32_FROM_BFLOAT16 if bfloat16 and products == c.Format.FLOAT32 else products


def _work(layer: FusedLayer, tokens: int, keys: int) -> int:
    """Roughly, the multiply-adds of one layer."""
    return tokens * layer.qkv.inputs * (layer.qkv.outputs + 2 * layer.up.outputs + 2 * keys)
