"""Translates other libraries' objects for the core, which calls these functions."""

from __future__ import annotations

import operator
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

from ._core import Array
from .errors import BadTokenError, InvalidArgumentError


class Memory(NamedTuple):
    """A tensor in a storage of `size` bytes at `address`, or with its first element there."""

    owner: object
    address: int
    size: int | None
    device: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conjugate: bool = False
    negative: bool = False


def _is_instance(x: object, module: str, name: str) -> bool:
    """Imports nothing: there can be no instance of a class whose module is not loaded."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def describe(x: Any) -> Memory | str | None:
    """Its memory, or a phrase for what it is if it cannot be shared, or None if it has DLPack."""
    if _is_instance(x, "torch", "Tensor"):
        from . import _torch

        return _torch.describe(x)
    if _is_instance(x, "numpy.ma", "MaskedArray"):
        return "a masked array"
    if _is_instance(x, "numpy", "ndarray"):
        return _describe_numpy(x)
    if hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__"):
        return None
    if _is_instance(x, "torch.nn", "Module"):
        return "a module, as opposed to its state_dict(),"
    return f"an object of type {type(x).__qualname__!r}"


def _describe_numpy(x: Any) -> Memory | str:
    if not x.dtype.isnative or not x.itemsize:
        return f"an array of dtype {x.dtype.str}"
    if any(stride % x.itemsize for stride in x.strides):
        return "an array whose strides are not whole elements"
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return Memory(x, x.ctypes.data, None, -1, x.dtype.name, x.shape, strides)


def export_dlpack(x: Any, stream: int | None) -> object:
    try:
        return x.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        return x.__dlpack__(stream=stream)


def convert(array: Array, framework: str) -> Any:
    if framework == "dlpack":
        return array
    module = sys.modules[framework]
    if framework == "cupy":
        return module.from_dlpack(array)
    if framework == "jax":
        return module.numpy.from_dlpack(array, copy=False)
    # NumPy before 2.1 makes whatever comes through DLPack read-only.
    dtype = module.dtype(array.dtype)
    if 0 in array.shape:
        return module.empty(array.shape, dtype)
    interface = {
        "version": 3,
        "data": (array.data_ptr(), array.readonly),
        "typestr": dtype.str,
        "shape": array.shape,
        "strides": tuple(stride * dtype.itemsize for stride in array.strides),
    }
    return module.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def stream_handle(stream: Any) -> tuple[int, int | None]:
    """The driver's handle, and the GPU's ordinal where the object tells it."""
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream, stream.device.index
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1]), None
    handle = getattr(stream, "ptr", stream)
    # No stream lies in the first page, apart from the three numbers for the default streams.
    if type(handle) is int and (0 <= handle <= 2 or 4096 <= handle < 1 << 63):
        return handle, None
    raise InvalidArgumentError(
        f"stream must be a torch or CuPy stream, or a CUstream as an int, not {stream!r}"
    )


def stream_owner(stream: Any) -> tuple[int, object] | None:
    """The handle, and the object whose end destroys the stream. Torch never destroys its own."""
    handle = stream_handle(stream)[0]
    if type(stream) is int and (cupy := sys.modules.get("cupy")):
        # CuPy tells DLPack only the handle of its current stream.
        stream = cupy.cuda.get_current_stream()
    if type(stream) is int or hasattr(stream, "cuda_stream") or handle <= 2:
        return None
    return (handle, stream) if stream_handle(stream)[0] == handle else None


def record_stream(x: Any, stream: Any) -> None:
    """Tells torch's allocator, for a tensor that may be its own."""
    if _is_instance(x, "torch", "Tensor"):
        if not _is_instance(stream, "torch", "Stream"):
            stream = sys.modules["torch"].cuda.ExternalStream(stream_handle(stream)[0], x.device)
        x.record_stream(stream)


def integers(values: Any) -> list[int]:
    numbers = [operator.index(n) for n in (values if hasattr(values, "__iter__") else [values])]
    if any(abs(number) >= 1 << 63 for number in numbers):
        raise InvalidArgumentError(f"{numbers} overflows 64 bits")
    return numbers


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type):
        dtype = {float: "float64", int: "int64", complex: "complex128"}.get(dtype, dtype.__name__)
    return str(dtype).removeprefix("torch.").removesuffix("_")


def device_name(device: Any) -> str:
    return f"cuda:{device}" if isinstance(device, int) else str(device)


def handle_bytes(handle: Any) -> bytes:
    if _is_instance(handle, "torch", "Tensor"):
        return bytes(handle.cpu().flatten().view(sys.modules["torch"].uint8).tolist())
    return as_bytes(handle, "an IPC handle is 64 bytes")


def as_bytes(text: Any, rule: str = "a token or a name is a str or bytes") -> bytes:
    try:
        return memoryview(text).tobytes()
    except TypeError:
        raise BadTokenError(f"{rule}, not {type(text).__qualname__!r}") from None


def int_to_bytes(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)


def int_from_bytes(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
