"""Weights go one tensor at a time from the files to the kernels, checked on the way."""

import logging
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlserve.checkpoint.shards import Cut, Shard
from vlserve.errors import UsageError
from vlserve.kernels.interface import Linear, Norm
from vlserve.kernels.quantized import Quantized, quantize
from vlserve.kernels.reference import Kernels
from vlserve.layers.files import TensorFiles
from vlserve.layers.layouts import PACKED, StoredLayer
from vlserve.layers.linear import Axis, Codes, Floats, Matrix
from vlserve.layers.mlp import Mlp
from vlserve.layers.ranks import SINGLE, Ranks
from vlserve.spec import Activation, Quantization, Scheme

log = logging.getLogger(__name__)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PROGRESS_SECONDS = 5.0
# cuBLAS's fast 16-bit kernels need rows of a multiple of this many. Qwen2.5-VL's tower has 3,420.
ALIGNMENT = 8
# What follows from the config, and a quantised checkpoint's scales for activations and the cache.
_UNUSED = re.compile(
    r"(rotary_emb\.inv_freq|\.weight_shape"
    r"|[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point))$"
)
_DECODER_LAYER = re.compile(r"(?!.*vis(ual|ion)).*\.layers\.")
_BULK = re.compile(r"\.(layers|blocks)\.\d|^lm_head")


class Weights:
    """Hands a model its tensors under their names on disk.

    One rank of several asks for a tensor by the shape of its own part, and only that is read.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        kernels: Kernels,
        quantization: Quantization | None = None,
        convert: Scheme | None = None,
        ranks: Ranks = SINGLE,
    ) -> None:
        """With `convert`, the decoder's layers are quantised as they load."""
        self.kernels, self.ranks = kernels, ranks
        self.shard = Shard(ranks.rank, ranks.size)
        self._tensors = tensors
        self._quantization = quantization
        self._convert = convert
        self._names = {name for name in tensors if not _UNUSED.search(name)}
        self._left = set(self._names)
        self._unstacked: dict[str, Tensor] = {}
        self._non_finite: list[str] = []
        self._reported = time.monotonic()

    def has(self, name: str) -> bool:
        return name in self._names

    def has_matrix(self, name: str) -> bool:
        return any(self.has(f"{name}.{part}") for part in ("weight", *PACKED))

    def shape(self, name: str) -> tuple[int, ...]:
        """Without reading the tensor. Empty if there is none."""
        if name not in self._names:
            return ()
        if isinstance(self._tensors, TensorFiles) and name not in self._unstacked:
            return self._tensors.shape(name)
        return self._view(name).shape

    def skip(self, prefix: str) -> None:
        """Leave out a part of the checkpoint that is not served."""
        self._names = {name for name in self._names if not name.startswith(prefix)}
        self._left &= self._names

    def root(self, *prefixes: str) -> str:
        """The first of a part's possible prefixes that this checkpoint uses."""
        used = (p for p in prefixes if any(name.startswith(f"{p}.") for name in self._left))
        return next(used, prefixes[-1])

    def unstack(self, name: str, count: int, *, swapped: bool) -> None:
        """Make stacks of experts' tensors look as if each expert had its own.

        `NAME.down_proj` becomes `NAME.0.down_proj.weight` and so on, `NAME.down_proj_scale` becomes
        `NAME.0.down_proj.weight_scale`, and `NAME.down_proj.PART` becomes `NAME.0.down_proj.PART`.
        """
        pattern = re.compile(rf"{re.escape(name)}\.([a-z_]+?_proj)(.*)")
        for found in [match for each in self._left if (match := pattern.fullmatch(each))]:
            stack, (layer, part) = self._view(found[0]), found.groups()
            if stack.shape[:1] != (count,):
                raise UsageError(f"the tensor {found[0]} does not hold {count} experts")
            part = part if part.startswith(".") else f".weight{part}"
            experts = stack.mT if swapped and stack.ndim == 3 else stack
            views = {f"{name}.{i}.{layer}{part}": view for i, view in enumerate(experts)}
            self._unstacked |= views
            self._names.update(views)
            self._left.update(views)
            self._left.remove(found[0])

    def stored(self, name: str, *index: slice) -> Tensor:
        """A tensor, or this much of it, on the kernels' device and in its own number format."""
        if name not in self._names:
            raise UsageError(f"the checkpoint lacks the tensor {name}")
        self._left.discard(name)
        sides = zip(index, self.shape(name), strict=False)
        if name in self._unstacked or any(cut.indices(n) != (0, n, 1) for cut, n in sides):
            tensor = self._view(name)[index].to(self.kernels.device, copy=True)
        else:
            tensor = self._tensors[name].to(self.kernels.device)
        checked = tensor.dtype in FLOATS and tensor.numel() and not tensor.is_meta
        if checked and not all(map(math.isfinite, (tensor.amin(), tensor.amax()))):
            self._non_finite.append(name)
        self._progress()
        return tensor

    def take(self, name: str, *shape: int, part: tuple[int, slice] | None = None) -> Tensor:
        """Floats of this shape. With `part`, only a slice along one dimension is read."""
        if part is None and (own := self.shard.cut(name)):
            whole, runs = own.locate(shape[0])
            first, *rest = (self.take(name, whole, *shape[1:], part=(0, run)) for run in runs)
            return torch.cat([first, *rest]) if rest else first
        if self.has(name) and self.shape(name) != shape:
            raise UsageError(
                f"the tensor {name} has shape {list(self.shape(name))}, "
                f"but config.json implies {list(shape)}"
            )
        tensor = self.stored(name, *_index(part))
        if tensor.dtype not in FLOATS:
            raise UsageError(
                f"the tensor {name} is {tensor.dtype}, but it is not the weight of a linear layer "
                "that has scales and that config.json's quantization_config describes"
            )
        return tensor

    def matrix(
        self,
        name: str,
        outputs: int,
        *inputs: int,
        bias: bool,
        part: tuple[Axis, slice] | None = None,
    ) -> Matrix:
        """A linear layer in any format. A convolution has several `inputs`.

        With `part`, only a run of outputs or inputs is read. A run of inputs has the whole bias.
        """
        if part is None and (own := self.shard.cut(name)):
            return self._own_matrix(name, own, outputs, math.prod(inputs), bias)
        if self._convert is not None and in_decoder_layer(name):
            # Read whole, so that a part has the scales that it has in the whole.
            weight = self.take(f"{name}.weight", outputs, *inputs).flatten(1)
            whole = Codes(quantize(weight, self._convert), self._bias(name, outputs, bias, None))
            return whole.select(*part) if part else whole
        cut = (int(part[0] == "inputs"), part[1]) if part else None
        biases = self._bias(name, outputs, bias, None if cut and cut[0] else cut)
        if (codes := self._codes(name, outputs, math.prod(inputs), cut)) is not None:
            return Codes(codes, biases)
        return Floats(self.take(f"{name}.weight", outputs, *inputs, part=cut).flatten(1), biases)

    def floats(self, name: str, outputs: int, inputs: int) -> Tensor:
        """The weight of a layer without a bias, which is too small and too touchy to quantise."""
        codes = self._codes(name, outputs, inputs, None)
        if codes is None:
            return self.take(f"{name}.weight", outputs, inputs)
        return codes.dequantize()

    def linear(self, parts: dict[str, int], *inputs: int, bias: bool) -> Linear:
        """One product from layers that share an input. `parts` gives each one's outputs."""
        first, *rest = (self.matrix(name, n, *inputs, bias=bias) for name, n in parts.items())
        return first.join(rest).pack(self.packer(next(iter(parts))))

    def mlp(
        self, names: Sequence[str], sizes: Sequence[int], activation: Activation, *, bias: bool
    ) -> Mlp:
        """`names`: of any gate, up and down. `sizes`: inputs, inner and outputs."""
        inputs, inner, outputs = sizes
        zeros = -inner % ALIGNMENT
        first, *rest = (
            self.matrix(name, inner, inputs, bias=bias).pad("outputs", zeros) for name in names[:-1]
        )
        packer = self.packer(names[0])
        up = first.join(rest).pack(packer, gated=bool(rest))
        down = self.matrix(names[-1], outputs, inner, bias=bias).pad("inputs", zeros)
        return Mlp(self.kernels, up, activation, down.pack(packer))

    def packer(self, name: str) -> Kernels:
        """A tower's first and last products are little of its work, and most of its error."""
        return self.kernels if _BULK.search(name) else self.kernels.finer

    def norm(self, name: str, size: int, eps: float, *, bias: bool = False) -> Norm:
        place = self.kernels.place
        weight = place(self.take(f"{name}.weight", size))
        return Norm(weight, place(self.take(f"{name}.bias", size)) if bias else None, eps)

    def finish(self) -> None:
        if self._left:
            raise UsageError(f"the model has no use for the tensor {_some(sorted(self._left))}")
        if self._non_finite:
            log.warning(
                "The tensor %s holds NaN or infinity: requests that reach those values will fail",
                _some(self._non_finite),
            )

    def _own_matrix(self, name: str, cut: Cut, outputs: int, inputs: int, bias: bool) -> Matrix:
        if cut.axis == "outputs":
            whole, runs = cut.locate(outputs)
            parts = [self.matrix(name, whole, inputs, bias=bias, part=(cut.axis, r)) for r in runs]
            return parts[0].join(parts[1:])
        whole, (run,) = cut.locate(inputs)
        own = self.matrix(name, outputs, whole, bias=bias, part=(cut.axis, run))
        assert isinstance(own, Floats | Codes)
        # The ranks' results are added up, so only one may add the bias.
        return replace(own, bias=None) if self.ranks.rank else own

    def _view(self, name: str) -> Tensor:
        if name in self._unstacked:
            return self._unstacked[name]
        tensors = self._tensors
        return tensors.mapped(name) if isinstance(tensors, TensorFiles) else tensors[name]

    def _codes(
        self, name: str, outputs: int, inputs: int, part: tuple[int, slice] | None
    ) -> Quantized | None:
        if self._quantization is None:
            return None
        rows, columns = (
            slice(*(part[1] if part and part[0] == axis else slice(None)).indices(size))
            for axis, size in enumerate((outputs, inputs))
        )
        return StoredLayer(self, name, self._quantization, outputs, inputs, rows, columns).read()

    def _bias(
        self, layer: str, outputs: int, wanted: bool, part: tuple[int, slice] | None
    ) -> Tensor | None:
        name = f"{layer}.bias"
        if wanted:
            return self.take(name, outputs, part=part)
        # GPTQ's tools give every layer a bias, of zeros where the model has none.
        if self.has(f"{layer}.qweight") and self.has(name) and self.stored(name).any():
            raise UsageError(f"the tensor {name} is not zero, but this layer has no bias")
        return None

    def _progress(self) -> None:
        self.kernels.tick()
        if time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            total = len(self._names)
            log.info("Loading weights: %d of %d tensors", total - len(self._left), total)


class RandomWeights(Weights):
    """Whatever is asked for, drawn on the device and scaled so that activations stay near 1."""

    def __init__(
        self, kernels: Kernels, convert: Scheme | None = None, ranks: Ranks = SINGLE
    ) -> None:
        super().__init__({}, kernels, convert=convert, ranks=ranks)
        self._generator = torch.Generator("cuda" if kernels.device.type == "cuda" else "cpu")
        self._generator.manual_seed(0)

    def take(self, name: str, *shape: int, part: tuple[int, slice] | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device)
        if len(shape) > 1:
            tensor.normal_(0, math.prod(shape[1:]) ** -0.5, generator=self._generator)
        else:
            tensor.normal_(float(name.endswith("weight")), 0.1, generator=self._generator)
        return tensor[_index(part)].clone() if part else tensor


def in_decoder_layer(name: str) -> bool:
    """Published checkpoints quantise these, and leave the tower, embeddings and head in floats."""
    return _DECODER_LAYER.match(name) is not None


def _index(part: tuple[int, slice] | None) -> tuple[slice, ...]:
    return (*[slice(None)] * part[0], part[1]) if part else ()


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
