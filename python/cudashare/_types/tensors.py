"""Subclasses of torch's tensor: those that wrap others, and those that add attributes."""

from __future__ import annotations

import inspect
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from ..errors import NotShareableError
from .containers import attributes, furnish
from .context import Encoder, TensorInContextError
from .kind import Flat, Kind, UncarriableError, derives, name_of, no_way_back, require
from .layouts import JAGGED, JAGGED_CLASS, LAYOUT

_CONTEXT = "__context__"
# Signs that a subclass's elements are not its values.
_HINT, _FRACTION = re.compile("scale|quant|zero_?p", re.IGNORECASE), re.compile(r"\d[.e][-\d]")


def bare(x: Any) -> Any:
    """The same memory as a plain tensor."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        return x.detach().as_subclass(torch.Tensor) if x.layout == torch.strided else x.detach()


def spread(x: Any, state: dict[str, Any]) -> Flat:
    """A dict, which no reader takes for a tensor of values."""
    if "data" in state:
        raise NotShareableError(
            "a tensor with an attribute named data cannot be shared. Rename it."
        )
    return Flat({"data": bare(x), **state})


def divide(x: Any, flat: Flat, describe: Callable[[Any], Any]) -> Flat:
    """Leaves the attributes in the tag, where earlier releases see the tensor alone, if it can."""
    state, is_narrow = flat.context, x.dtype.itemsize == 1 and x.dtype.is_signed
    is_coded = is_narrow or not (x.dtype.is_floating_point or x.dtype.is_complex)
    texts, has_tensor, fault = [type(x).__name__, *state], False, None
    for value in state.values():
        try:
            texts.append(json.dumps(Encoder(describe, takes_tensors=False).encode(value)))
        except TensorInContextError:
            has_tensor = True
        except UncarriableError as error:
            fault = error
    has_hint = any(map(_HINT.search, texts))
    has_fraction = is_narrow and any(map(_FRACTION.search, texts))
    # It goes whole or not at all.
    if (is_coded and (has_tensor or has_hint or has_fraction)) or (has_tensor and has_hint):
        return spread(x, state)
    if fault:
        raise fault
    try:
        Encoder(describe).encode(state)
    except TensorInContextError:
        return spread(x, state)
    return flat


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


ATTRIBUTES = Kind(
    "attributes",
    lambda x: Flat(bare(x), attributes(x)),
    _unflatten_attributes,
    True,
    is_tensor=True,
)
WRAPPER = Kind("wrapper", _flatten_wrapper, _unflatten_wrapper, True, is_tensor=True)
SHARD = Kind("shard", _refuse_shard, no_way_back)
# The result of a collective, which its memory may not have yet.
AWAITED = Kind("awaited", lambda x: Flat(x.trigger_wait()), no_way_back, is_untagged=True)


def kind_of(cls: Any) -> Kind | None:
    """The class is a tensor's."""
    torch = sys.modules["torch"]
    if cls in (torch.Tensor, torch.nn.Parameter):
        return LAYOUT
    if derives(cls, "torch", "DTensor"):
        return SHARD
    if derives(cls, "torch", "AsyncCollectiveTensor"):
        return AWAITED
    # Its attributes name a file, which is not the reader's memory.
    if derives(cls, "tensordict", "MemoryMappedTensor"):
        return None
    if name_of(cls) == JAGGED_CLASS:
        return JAGGED
    if hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__"):
        return WRAPPER
    return ATTRIBUTES if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else None
