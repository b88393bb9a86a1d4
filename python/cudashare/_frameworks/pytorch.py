"""Registers the operators, and carries torch's tensors where there is no shim."""

from __future__ import annotations

import functools
from typing import NoReturn

import torch

from .. import _core
from ..errors import UnsupportedError
from .compile import guard
from .memory import Memory

OPERATORS = (
    *("share", "open", "publish", "unpublish", "empty", "from_pointer", "open_ipc_handle"),
    *("open_writer", "open_reader", "send", "recv", "close"),
    *("share_dict", "open_dict", "send_dict", "recv_dict", "recv_copy", "is_copy", "share_memory_"),
)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def register() -> None:
    dtypes = [_name(value) for value in vars(torch).values() if type(value) is torch.dtype]
    problem = _core._use_torch(torch.Tensor, str(torch.__version__), dtypes)

    def unavailable(*args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f"{problem} Calls such as cudashare.share() work without one.")

    for operator in OPERATORS if problem else ():
        setattr(torch.ops.cudashare, operator, unavailable)
    if not problem:
        guard(OPERATORS)
    _yield_to_cuda_graphs()


def _yield_to_cuda_graphs() -> None:
    """`torch.compile` frees a graph's old outputs whoever holds them, and checks their deleters.

    One that was just sent may still be pinned, which would fail that check.
    """
    free = getattr(torch._C, "_free_And_Remove_DeleterFn", None)
    if free is None:
        return

    @functools.wraps(free)
    def waive_and_free(storage: int) -> None:
        _core._Pin.waive(storage)
        free(storage)

    is_standard = torch._C._has_Standard_Deleter

    @functools.wraps(is_standard)
    def is_standard_or_pinned(storage: int) -> bool:
        return _core._Pin.is_on(storage) or is_standard(storage)

    torch._C._free_And_Remove_DeleterFn = waive_and_free
    torch._C._has_Standard_Deleter = is_standard_or_pinned


def describe(x: torch.Tensor) -> Memory | str:
    if torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python):
        return "a tensor subclass with its own __torch_dispatch__"
    if x.is_nested or x.is_quantized or x.layout != torch.strided:
        kind = "nested" if x.is_nested else "quantized" if x.is_quantized else "sparse"
        return f"a {kind} tensor"
    if x.device.type not in ("cpu", "cuda"):
        return f"a tensor on device {x.device}"
    try:
        storage = x.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:
        address = 0
    if not address and x.numel():
        return "a tensor with no storage"
    return Memory(
        _core._Pin(storage, address, storage.nbytes(), x.is_cuda) if address else None,
        address,
        storage.nbytes() if address else 0,
        x.get_device(),
        _name(x.dtype),
        tuple(x.shape),
        x.stride(),
        x.storage_offset(),
        x.is_conj(),
        x.is_neg(),
    )


def storage(capsule: object) -> torch.UntypedStorage:
    return torch.from_dlpack(capsule).untyped_storage()


def allocate(size: int, ordinal: int) -> torch.UntypedStorage:
    device = "cpu" if ordinal < 0 else f"cuda:{ordinal}"
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def view(
    storage: torch.UntypedStorage,
    dtype: str,
    shape: list[int],
    strides: list[int],
    offset: int,
    conjugate: bool,
    negative: bool,
) -> torch.Tensor:
    x = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
    x.set_(storage, offset, shape, [max(stride, 0) for stride in strides])
    x = x.conj() if conjugate else x
    return torch._neg_view(x) if negative else x
