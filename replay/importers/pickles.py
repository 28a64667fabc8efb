"""Reads a pickle as plain data. Nothing that it names is imported, looked up or called."""

import io
import pickle
import pickletools
from typing import Any

from replay.importers.reprs import MAX_DEPTH, Word

MAGIC = tuple(bytes((0x80, protocol)) for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1))
# A pickle can refer to one value many times over. Real ones do so a few times.
MAX_GROWTH = 20


class _Object(dict[Any, Any]):
    """Stands for every class and function, and for what calling one gives: only its fields."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    __call__ = append = extend = add = __init__

    def __setstate__(self, state: Any) -> None:
        for fields in state if isinstance(state, tuple) else (state,):  # a pair, with slots
            if isinstance(fields, dict):
                self.update(fields)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Object


class Pickle:
    def __init__(self, data: bytes) -> None:
        """Raises `ValueError` for one that is cut short or damaged."""
        self._budget = MAX_GROWTH * len(data)
        try:
            # The unpickler allocates by the lengths and indices that it is told.
            for opcode, argument, _ in pickletools.genops(data):
                if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                    raise ValueError("an index is out of range")
                if opcode.name == "FRAME" and int(argument or 0) > len(data):
                    raise ValueError("a frame is longer than the file")
            self.value = _Unpickler(io.BytesIO(data)).load()
        except Exception as error:  # on a damaged file, the unpickler raises almost anything
            raise ValueError(str(error)) from None

    def plain(self, value: Any, depth: int = 0) -> Any:
        """A part of `value` as dicts, lists and scalars. An object with no fields is a `Word`."""
        self._budget -= len(value) if isinstance(value, str | bytes) else 1
        if self._budget < 0 or depth > MAX_DEPTH:
            raise ValueError("it refers to itself, or to one value too often")
        if isinstance(value, dict) and (value or not isinstance(value, _Object)):
            fields = ((k, v) for k, v in value.items() if isinstance(k, str | int))
            return {str(key): self.plain(item, depth + 1) for key, item in fields}
        if isinstance(value, list | tuple | set | frozenset):
            return [self.plain(item, depth + 1) for item in value]
        return value if isinstance(value, str | bytes | int | float | None) else Word("object")
