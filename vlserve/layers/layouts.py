"""How each kind of quantised checkpoint lays out a linear layer's tensors."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from vlserve.errors import UsageError
from vlserve.kernels.quantized import FP8, Quantized
from vlserve.spec import Quantization, Scheme

# The tensors whose 32-bit words hold several codes each.
PACKED = ("qweight", "weight_packed")
# Qwen's `weight_scale_inv` multiplies too, despite its name.
SCALES = ("weight_scale_inv", "weight_scale")
# AWQ keeps output i of each eight in this nibble.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Tensors(Protocol):
    def has(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def stored(self, name: str, *index: slice) -> Tensor: ...


@dataclass(frozen=True)
class StoredLayer:
    """A layer of `outputs` and `inputs`, of whose codes only `rows` and `columns` are read."""

    tensors: Tensors
    name: str
    quantization: Quantization
    outputs: int
    inputs: int
    rows: slice
    columns: slice

    def read(self) -> Quantized | None:
        """None if the checkpoint left this layer in floats."""
        if self._has("qweight"):
            return self._awq() if self.quantization.method == "awq" else self._gptq()
        if self._has("weight_packed"):
            return self._packed()
        scale = next(filter(self._has, SCALES), None)
        return self._bytes(self._take(scale)) if scale else None

    def _bytes(self, scales: Tensor) -> Quantized:
        self._require(self._shape("weight") == (self.outputs, self.inputs), "weight")
        codes, zeros = self._take("weight", self.rows, self.columns), self._zero_points()
        zeros = None if zeros is None or codes.dtype == FP8 else zeros.to(torch.int8)
        return self._fit(codes, 8, scales, zeros, "weight_g_idx")

    def _packed(self) -> Quantized:
        """compressed-tensors' words run along the inputs, and its zeros' along the outputs."""
        bits = self._bits("weight_packed", self._shape("weight_packed"), self.outputs, self.inputs)
        words = self._words("weight_packed", self.rows, _span(self.columns, bits))
        zeros = self._zero_points()
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpack(zeros.T, bits)[:, : self.outputs].T
        codes = _trim(_unpack(words, bits), self.columns, bits)
        return self._fit(codes, bits, self._take("weight_scale"), zeros, "weight_g_idx")

    def _awq(self) -> Quantized:
        """All is transposed, and words run along the outputs, in an order of their own."""

        def unpack(part: str, height: int, inputs: slice, outputs: slice) -> Tensor:
            self._require(self._shape(part) == (height, -(-self.outputs // 8)), part)
            nibbles = _unpack(self._words(part, inputs, _span(outputs, 4)), 4)
            ordered = torch.unflatten(nibbles, 1, (-1, 8))[:, :, _AWQ_NIBBLES]
            return _trim(ordered.flatten(1), outputs, 4).T

        scales = self._take("scales")
        codes = unpack("qweight", self.inputs, self.columns, self.rows)
        zeros = unpack("qzeros", len(scales), slice(None), slice(0, self.outputs))
        return self._fit(codes, 4, scales.T, zeros, "g_idx")

    def _gptq(self) -> Quantized:
        """All is transposed. Words run along the inputs, and its zeros' along the outputs."""
        bits = self._bits("qweight", self._shape("qweight")[::-1], self.outputs, self.inputs)
        words = self._words("qweight", _span(self.columns, bits), self.rows).T
        scales, zeros = self._take("scales"), self._words("qzeros")
        self._require(zeros.shape == (len(scales), -(-self.outputs * bits // 32)), "qzeros")
        if self.quantization.zeros_less_one:  # added to the word, so that a borrow is paid back
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        codes = _trim(_unpack(words, bits), self.columns, bits)
        return self._fit(codes, bits, scales.T, _unpack(zeros, bits)[:, : self.outputs].T, "g_idx")

    def _fit(
        self, codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, order: str
    ) -> Quantized:
        """`scales` and `zeros` are the whole layer's. `order` may name each input's group."""
        if scales.ndim < 2:
            scales = scales.reshape(-1, 1)
        if zeros is not None and zeros.numel() == scales.numel():
            zeros = zeros.reshape(scales.shape)
        unread = codes.new_empty(()).expand(self.outputs, self.inputs)
        scheme = self._scheme(codes.dtype, bits, scales, zeros)
        weight = Quantized.of(unread, scales, zeros, scheme).rows(self.rows)
        groups = self._take(order).long() if self._has(order) else None
        if groups is not None and scales.shape[1] > 1 and not (groups < 0).all():
            within = 0 <= groups.min() <= groups.max() < scales.shape[1]
            self._require(groups.shape == (self.inputs,) and bool(within), order)
            if not torch.equal(groups.cpu(), torch.arange(self.inputs) // weight.group):
                # The groups are not runs of inputs, so each input becomes a group of its own.
                own = groups[self.columns]
                return Quantized(codes, weight.scales[:, own], weight.zeros[:, own], 1, bits)
        return replace(weight.columns(self.columns.start, self.columns.stop), codes=codes)

    def _scheme(
        self, codes: torch.dtype, bits: int, scales: Tensor, zeros: Tensor | None
    ) -> Scheme:
        """The first of the config's that gives these tensors."""
        for scheme in self.quantization.schemes:
            sides = ((self.outputs, scheme.outputs), (self.inputs, scheme.inputs))
            blocks = tuple(-(-length // (side or length)) for length, side in sides)
            if (
                (codes, bits) == (FP8 if scheme.kind == "float" else torch.int8, scheme.bits)
                and scales.is_floating_point()
                and scales.shape == blocks
                and (zeros is None or (zeros.dtype, zeros.shape) == (torch.int8, blocks))
            ):
                return scheme
        raise UsageError(
            f"the layer {self.name} has {bits}-bit codes in {codes} and {scales.dtype} scales of "
            f"shape {list(scales.shape)}, which config.json's quantization_config does not describe"
        )

    def _has(self, part: str) -> bool:
        return self.tensors.has(f"{self.name}.{part}")

    def _shape(self, part: str) -> tuple[int, ...]:
        if not self._has(part):
            raise UsageError(f"the checkpoint lacks the tensor {self.name}.{part}")
        return tuple(self.tensors.shape(f"{self.name}.{part}"))

    def _take(self, part: str, *index: slice) -> Tensor:
        return self.tensors.stored(f"{self.name}.{part}", *index)

    def _zero_points(self) -> Tensor | None:
        return self._take("weight_zero_point") if self._has("weight_zero_point") else None

    def _words(self, part: str, *index: slice) -> Tensor:
        words = self._take(part, *index)
        self._require(words.dtype == torch.int32, part)
        return words

    def _bits(self, part: str, shape: tuple[int, ...], rows: int, count: int) -> int:
        """Of each code, if `count` of them lie along each row of words."""
        sizes: dict[tuple[int, ...], int] = {(rows, -(-count * n // 32)): n for n in (8, 4)}
        self._require(shape in sizes, part)
        return sizes[shape]

    def _require(self, fits: bool, part: str) -> None:
        if not fits:
            raise UsageError(
                f"the tensor {self.name}.{part} does not fit a layer of "
                f"{self.outputs} outputs and {self.inputs} inputs, which config.json implies"
            )


def _span(codes: slice, bits: int) -> slice:
    """The words that hold these codes."""
    return slice(codes.start * bits // 32, -(-codes.stop * bits // 32))


def _trim(unpacked: Tensor, codes: slice, bits: int) -> Tensor:
    """From all the codes of a span to those that were wanted."""
    first = codes.start % (32 // bits)
    return unpacked[:, first : first + codes.stop - codes.start]


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unsigned codes, the lowest first, to signed ones: half their range is taken off."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        octets = torch.stack([octets & 0xF, octets >> 4], dim=2).flatten(1)
    return (octets - (1 << bits - 1)).view(torch.int8)
