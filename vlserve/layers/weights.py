"""Weights go one tensor at a time from the files to the kernels, checked on the way."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlserve.checkpoint.files import weight_names
from vlserve.errors import UsageError
from vlserve.kernels.interface import Linear, Norm
from vlserve.kernels.reference import Kernels
from vlserve.layers.linear import Floats, Matrix
from vlserve.layers.mlp import Mlp
from vlserve.spec import Activation

log = logging.getLogger(__name__)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PROGRESS_SECONDS = 5.0
# cuBLAS's fast 16-bit kernels need rows of a multiple of this many. Qwen2.5-VL's tower has 3,420.
ALIGNMENT = 8


class TensorFiles(Mapping[str, Tensor]):
    """A folder's safetensors files. Tensors are read, not mapped: the files may change later."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for name in weight_names(folder):
            try:
                file = safe_open(folder / name, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise UsageError(f"{folder / name} is damaged or cut short: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)  # type: ignore[no-untyped-call]

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self._files)


class Weights:
    """Hands a model its tensors under their names on disk."""

    def __init__(self, tensors: Mapping[str, Tensor], kernels: Kernels) -> None:
        self.kernels = kernels
        self._tensors = tensors
        # Old checkpoints hold the rotary frequencies, which follow from the config.
        self._left = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}
        self._non_finite: list[str] = []
        self._reported = time.monotonic()

    def has(self, name: str) -> bool:
        return name in self._left

    def shape(self, name: str) -> tuple[int, ...]:
        """Without reading the tensor. Empty if there is none."""
        tensors = self._tensors
        if name not in self._left:
            return ()
        return tensors.shape(name) if isinstance(tensors, TensorFiles) else tensors[name].shape

    def skip(self, prefix: str) -> None:
        """Leave out a part of the checkpoint that is not served."""
        self._left = {name for name in self._left if not name.startswith(prefix)}

    def root(self, *prefixes: str) -> str:
        """The first of a part's possible prefixes that this checkpoint uses."""
        used = (p for p in prefixes if any(name.startswith(f"{p}.") for name in self._left))
        return next(used, prefixes[-1])

    def take(self, name: str, *shape: int) -> Tensor:
        """On the kernels' device, in the stored number format."""
        if name not in self._left:
            raise UsageError(f"the checkpoint lacks the tensor {name}")
        self._left.remove(name)
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise UsageError(
                f"the tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if tensor.dtype not in FLOATS:
            raise UsageError(
                f"the tensor {name} is {tensor.dtype}; supported: 16- and 32-bit floats"
            )
        tensor = tensor.to(self.kernels.device)
        if not tensor.is_meta and not all(map(math.isfinite, (tensor.amin(), tensor.amax()))):
            self._non_finite.append(name)
        self._progress()
        return tensor

    def matrix(self, name: str, outputs: int, *inputs: int, bias: bool) -> Matrix:
        """The one place that knows a layer's storage format. A convolution has several `inputs`."""
        weight = self.take(f"{name}.weight", outputs, *inputs).flatten(1)
        return Floats(weight, self.take(f"{name}.bias", outputs) if bias else None)

    def linear(self, parts: dict[str, int], *inputs: int, bias: bool) -> Linear:
        """One product from layers that share an input. `parts` gives each one's outputs."""
        first, *rest = (self.matrix(name, n, *inputs, bias=bias) for name, n in parts.items())
        return first.join(rest).pack(self.kernels)

    def mlp(
        self, names: Sequence[str], sizes: Sequence[int], activation: Activation, *, bias: bool
    ) -> Mlp:
        """`names`: of any gate, up and down. `sizes`: inputs, inner and outputs."""
        inputs, inner, outputs = sizes
        zeros = -inner % ALIGNMENT
        first, *rest = (
            self.matrix(name, inner, inputs, bias=bias).pad("outputs", zeros) for name in names[:-1]
        )
        up = first.join(rest).pack(self.kernels, gated=bool(rest))
        down = self.matrix(names[-1], outputs, inner, bias=bias).pad("inputs", zeros)
        return Mlp(self.kernels, up, activation, down.pack(self.kernels))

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

    def _progress(self) -> None:
        self.kernels.tick()
        if time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            total = len(self._tensors)
            log.info("Loading weights: %d of %d tensors", total - len(self._left), total)


class RandomWeights(Weights):
    """Whatever is asked for, drawn on the device and scaled so that activations stay near 1."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__({}, kernels)
        self._generator = torch.Generator("cuda" if kernels.device.type == "cuda" else "cpu")
        self._generator.manual_seed(0)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device)
        if len(shape) > 1:
            return tensor.normal_(0, math.prod(shape[1:]) ** -0.5, generator=self._generator)
        return tensor.normal_(float(name.endswith("weight")), 0.1, generator=self._generator)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
