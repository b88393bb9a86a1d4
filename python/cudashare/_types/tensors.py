"""Subclasses of torch's tensor: those that wrap others, and those that add attributes."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ..errors import NotShareableError
from .containers import furnish
from .kind import Flat, Kind, derives, name_of, require
from .layouts import JAGGED, JAGGED_CLASS, LAYOUT

_CONTEXT = "__context__"


def bare(x: Any) -> Any:
    """The same memory as a plain tensor."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        return x.detach().as_subclass(torch.Tensor) if x.layout == torch.strided else x.detach()


def spread(x: Any, state: dict[str, Any]) -> Flat:
    """A dict, which no reader takes for a tensor of values."""
    return Flat({"data": bare(x), **state})


def _flatten_attributes(x: Any) -> Flat:
    """`tags` spreads it if an attribute holds a tensor."""
    state = dict(vars(x))
    is_whole = not x.dtype.is_complex and not (x.dtype.is_floating_point and x.dtype.itemsize > 1)
    has_scale = any(isinstance(value, float) for value in state.values())
    return spread(x, state) if is_whole and has_scale else Flat(bare(x), state)


def _unflatten_attributes(cls: type, parts: Any, state: Any) -> Any:
    torch = sys.modules["torch"]
    if type(parts) is dict:
        state = dict(parts)
        parts = state.pop("data")
    require(type(parts) is torch.Tensor, "its data is no tensor")
    return furnish(torch.Tensor._make_subclass(cls, parts), state)


def _flatten_wrapper(x: Any) -> Flat:
    names, context = x.__tensor_flatten__()
    parts = {name: getattr(x, name) for name in names}
    if context is not None:
        parts[_CONTEXT] = context
    return Flat(parts, [tuple(x.shape), x.stride()])


def _unflatten_wrapper(cls: Any, parts: Any, outer: Any) -> Any:
    torch, inner, (shape, strides) = sys.modules["torch"], dict(parts), outer
    context = inner.pop(_CONTEXT, None)
    # Before torch 2.2 it takes no shape.
    is_old = len(inspect.signature(cls.__tensor_unflatten__).parameters) == 2
    x = cls.__tensor_unflatten__(inner, context, *(() if is_old else (torch.Size(shape), strides)))
    require(x.shape == shape, f"it has shape {list(x.shape)} here, and had {list(shape)}")
    return x.detach() if x.requires_grad else x


def _refuse_shard(_: object) -> Flat:
    raise NotShareableError(
        "a DTensor cannot be shared, since this process has only one rank's shard of it. Share "
        "x.to_local() for that shard, or x.full_tensor(), which every rank must call, for all."
    )


def _no_way_back(*_: object) -> None:
    require(False, "it is never sent as itself")


ATTRIBUTES = Kind("attributes", _flatten_attributes, _unflatten_attributes, True, is_tensor=True)
WRAPPER = Kind("wrapper", _flatten_wrapper, _unflatten_wrapper, True, is_tensor=True)
SHARD = Kind("shard", _refuse_shard, _no_way_back)
# The result of a collective, which its memory may not have yet.
AWAITED = Kind("awaited", lambda x: Flat(x.trigger_wait()), _no_way_back)


def kind_of(cls: Any) -> Kind | None:
    """The class is a tensor's."""
    torch = sys.modules["torch"]
    if cls in (torch.Tensor, torch.nn.Parameter):
        return LAYOUT
    if derives(cls, "torch", "DTensor"):
        return SHARD
    if derives(cls, "torch", "AsyncCollectiveTensor"):
        return AWAITED
    if name_of(cls) == JAGGED_CLASS:
        return JAGGED
    if hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__"):
        return WRAPPER
    return ATTRIBUTES if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else None
