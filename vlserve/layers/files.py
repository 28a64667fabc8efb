"""The tensors of a checkpoint's safetensors files."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlserve.checkpoint.files import weight_names
from vlserve.errors import UsageError
from vlserve.layers.layouts import PACKED
from vlserve.spec import Quantization

_BYTE_CODES = {"F8_E4M3": "fp8", "I8": "int8"}


class TensorFiles(Mapping[str, Tensor]):
    """Tensors are read, not mapped: the files may change later."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}
        self._map = functools.cache(functools.partial(safe_open, framework="pt"))
        for name in weight_names(folder):
            try:
                file: Any = safe_open(folder / name, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise UsageError(f"{folder / name} is damaged or cut short: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)
            self._paths |= dict.fromkeys(file.keys(), folder / name)

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def mapped(self, name: str) -> Tensor:
        """A view of the file, of which only what is used is read. Copy what is kept."""
        file: Any = self._map(self._paths[name])
        tensor: Tensor = file.get_tensor(name)
        return tensor

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())

    def parameters(
        self, name: str, quantization: Quantization | None = None
    ) -> tuple[int, str | None]:
        """How many a tensor holds and, if they are quantised, the `Scheme.format` that is kept."""
        count = math.prod(self.shape(name))
        if quantization is None:
            return count, None
        if name.endswith(PACKED):
            bits = max((scheme.bits for scheme in quantization.schemes), default=8)
            return count * 32 // bits, "int8" if quantization.reordered else f"int{bits}"
        return count, _BYTE_CODES.get(self._files[name].get_slice(name).get_dtype())
