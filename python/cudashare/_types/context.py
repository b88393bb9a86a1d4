"""What a tag says of an object beside its class, as JSON in which a list starts with what it is."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from .. import _core
from .._frameworks.adapters import dtype_name
from ..errors import Error
from .kind import UncarriableError, require

# These end a cycle, and keep what a default reader ignores from costing much.
_MAX_DEPTH, _MAX_SIZE = 24, 100_000
_MAX_ELEMENTS = 4096
_CONTAINERS: dict[Any, Any] = {"list": list, "tuple": tuple, "dict": dict}
# A context may name these, as a `defaultdict`'s does.
_FACTORIES = {cls.__name__: cls for cls in (list, tuple, dict, set, int, float, str, bool)}


class TensorInContextError(UncarriableError):
    pass


class Encoder:
    """`describe` gives an object's kind, class name, context and parts, or None."""

    def __init__(self, describe: Callable[[Any], Any], takes_tensors: bool = True) -> None:
        self.describe, self.takes_tensors, self.size = describe, takes_tensors, 0

    def encode(self, x: Any, depth: int = 0) -> Any:
        cls = type(x)
        self.size += 1 + len(x) // 16 if cls in (str, bytes) else 1
        if depth > _MAX_DEPTH or self.size > _MAX_SIZE:
            raise UncarriableError("what describes it is too large, or contains itself")
        if cls is int and x.bit_length() > 64:
            return ["int", hex(x)]
        if x is None or cls in (bool, int, float, str):
            return x
        if cls in (dict, list, tuple):
            items = (it for pair in x.items() for it in pair) if cls is dict else x
            return [cls.__name__, *(self.encode(item, depth + 1) for item in items)]
        if cls is bytes:
            return ["bytes", x.hex()]
        if cls is type and x in _FACTORIES.values():
            return ["class", x.__name__]
        if described := self.describe(x):
            kind, name, *more = described
            return ["tagged", kind, name, *(self.encode(it, depth + 1) for it in more)]
        if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
            return self._tensor(x)
        raise UncarriableError(f"what describes it holds an object of type {cls.__qualname__!r}")

    def _tensor(self, x: Any) -> Any:
        """A small one in ordinary CPU memory, which would be copied in any case, goes by value."""
        library = type(x).__module__.partition(".")[0]
        if library == "numpy" and x.dtype.kind not in "biufc":
            raise UncarriableError(f"what describes it holds an array of dtype {x.dtype}")
        is_small = library == "numpy" and x.size <= _MAX_ELEMENTS
        is_small = is_small or (library == "torch" and x.is_cpu and x.numel() <= _MAX_ELEMENTS)
        with contextlib.suppress(Error):
            is_small = is_small and not _core._info(x)
        if not (self.takes_tensors and is_small):
            raise TensorInContextError("what describes it holds a tensor")
        dtype = dtype_name(x.dtype)
        return [library, dtype, self.encode(tuple(x.shape)), self.encode(x.flatten().tolist())]


def decode(data: Any, make: Callable[[str, str, Any, Any], Any]) -> Any:
    """`make` takes a kind, a class name, a context that is still JSON, and parts."""
    if type(data) is not list:
        require(type(data) is not dict, "its tag is damaged")
        return data
    what, *rest = data
    if what == "tagged":
        kind, name, context, parts = rest
        return make(kind, name, context, decode(parts, make))
    if what in ("bytes", "class", "int"):
        (text,) = rest
        if what == "class":
            return _FACTORIES[text]
        return int(text, 16) if what == "int" else bytes.fromhex(text)
    items = [decode(item, make) for item in rest]
    if what in ("numpy", "torch"):
        library, (dtype, shape, values) = sys.modules[what], items
        require(type(dtype) is str and dtype.isalnum() and dtype[0] in "bciuf", "it has no dtype")
        if what == "numpy":
            return library.array(values, dtype).reshape(shape)
        return library.tensor(values, dtype=vars(library)[dtype], device="cpu").view(shape)
    return dict(zip(items[::2], items[1::2])) if what == "dict" else _CONTAINERS[what](items)
