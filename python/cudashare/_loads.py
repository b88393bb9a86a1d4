"""What the pickles of `dumps` name, so none of it moves or changes its arguments.

Torch's own ways to rebuild a tensor change between its versions. These stand in for them, and use
whichever torch the reader has.
"""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any, NoReturn

from . import _core
from ._frameworks.adapters import convert
from .errors import NotFoundError, UnsupportedError


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "part"):
            return self.parts.__getitem__
        return super().find_class(module, name)


def load(named: object, token: str, framework: Any, body: bytes) -> Any:
    """`named` has the body's classes and functions, so one that is missing has spent no open."""
    unpickler = _Unpickler(io.BytesIO(body))
    try:
        unpickler.parts = _core.open(token, framework=framework)
    except NotFoundError as error:
        raise NotFoundError(
            "this pickle's tensors are gone. It loads as many times as the `readers` of "
            f"cudashare.dumps(), within its `ttl` and while its process lives. In detail: {error}"
        ) from None
    return unpickler.load()


def part(number: int) -> NoReturn:
    """In a body, that item of the share."""
    raise pickle.UnpicklingError("this is only the inner part of what cudashare.dumps() returned")


def array(x: Any, framework: str) -> Any:
    if not isinstance(x, _core.Array):
        # One open has one framework, and there was a torch tensor too.
        x = _core._open_quietly(_core.share(x), None, "dlpack", None)
    return convert(x, framework)


def tensor(data: Any, kind: Any, requires_grad: bool) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(data, torch.Tensor):
        raise UnsupportedError(
            f"torch {torch.__version__} cannot make a tensor of this pickle's, for the reason in "
            "the warning before this. Load it under its sender's torch, or send a dense tensor."
        )
    if kind is None:
        return data.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def meta(shape: list[int], strides: list[int], dtype: Any) -> Any:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device="meta")


def wrapper(kind: type, shape: list[int], layout: str, like: Any, options: dict[str, Any]) -> Any:
    """`like` is a device, or an inner tensor, since the reader may number its GPUs differently."""
    torch = sys.modules["torch"]
    place = {"layout": getattr(torch, layout), "device": getattr(like, "device", like)}
    return torch.Tensor._make_wrapper_subclass(kind, shape, **place, **options)


def storage(whole: Any, dtype: Any) -> Any:
    untyped = whole.untyped_storage()
    if dtype is None:
        return untyped
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def set_state(x: Any, state: Any) -> None:
    torch = sys.modules["torch"]
    # `Tensor.__setstate__` is for an old format of torch's files.
    if type(x).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(x, state)
    else:
        x.__setstate__(state)
