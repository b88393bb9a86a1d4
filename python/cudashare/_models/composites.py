"""Tensors whose values are made from several parts: quantised, sparse and nested ones.

They are bound whole and copied part by part, and are never converted.
"""

from __future__ import annotations

import sys
from typing import Any

from .._types.layouts import COMPRESSED
from .._types.tensors import ATTRIBUTES, bare
from . import bnb
from .tensors import Unusable, identity, is_equal, is_fractional, is_sharded, is_tensor

_SPARSE = {
    "torch.sparse_coo": ("_indices", "_values", "is_coalesced"),
    **{f"torch.{layout}": (*indices, "values") for layout, indices in COMPRESSED.items()},
}


def _is_wrapper(x: Any) -> bool:
    return hasattr(type(x), "__tensor_flatten__") and not is_sharded(x)


def _is_narrow(x: Any) -> bool:
    return not is_fractional(x) or x.element_size() == 1


def _scales(x: Any) -> dict[str, Any]:
    """The numbers in the attributes of a subclass, without which its integers may mean nothing."""
    torch = sys.modules["torch"]
    if type(x) in (torch.Tensor, torch.nn.Parameter) or is_sharded(x) or bnb.is_weight(x):
        return {}
    numbers = {k: it for k, it in vars(x).items() if is_tensor(it) or isinstance(it, float)}
    return numbers if numbers and _is_narrow(x) and not _is_wrapper(x) else {}


def recovered(parts: Any, kind: str, why: str) -> Any:
    """For a tensor that has stayed in its parts: its values, if its data is those."""
    if is_tensor(parts):
        return parts
    if kind == ATTRIBUTES.name and is_tensor(data := parts.get("data")) and not _is_narrow(data):
        return data
    return Unusable(f"cannot be rebuilt here: {why}")


def is_composite(x: Any) -> bool:
    if not is_tensor(x):
        return False
    is_native = x.is_quantized or x.is_nested or x.layout != sys.modules["torch"].strided
    return bool(is_native or _is_wrapper(x) or bnb.is_quantised(x) or _scales(x))


def _kind(x: Any) -> str:
    if _is_wrapper(x) or bnb.is_weight(x) or is_sharded(x) or _scales(x):
        return f"of class {type(x).__name__}"
    if x.is_nested or x.is_quantized:
        return "nested" if x.is_nested else str(x.dtype)
    return str(x.layout) if is_composite(x) else f"plain {x.dtype}"


def _fields(x: Any, layer: Any) -> dict[str, Any] | None:
    if _is_wrapper(x):
        names, context = x.__tensor_flatten__()
        return {"": context, **{name: getattr(x, name) for name in names}}
    if is_tensor(x) and (names := _SPARSE.get(str(x.layout))):
        return {name: getattr(x.detach(), name)() for name in names}
    if is_tensor(x) and (scales := _scales(x)):
        return {"": bare(x), **scales}
    return bnb.fields(x, layer)


def dissect(x: Any, layer: Any = None) -> tuple[Any, list[Any]]:
    """What must be equal for bytes to mean the same in two of them, and the tensors with the bytes.

    Torch's own quantised and strided nested tensors stay in one piece.
    """
    if (fields := _fields(x, layer)) is None:
        if not is_tensor(x):
            return x, []
        return (x.dtype, None if x.is_nested else x.shape), [x]
    inner = {name: dissect(fields[name]) for name in sorted(fields)}
    outer = (x.dtype, x.shape) if is_tensor(x) else None
    form = _kind(x) if is_tensor(x) else None, outer, {k: form for k, (form, _) in inner.items()}
    return form, [piece for _, pieces in inner.values() for piece in pieces]


def fingerprint(x: Any) -> tuple[Any, ...]:
    """Equal for those that give the same memory the same meaning."""
    form, pieces = dissect(x)
    return repr(form), *(id(it) if is_composite(it) else identity(it) for it in pieces)


def is_same(a: Any, b: Any) -> bool:
    (form, ours), (other, theirs) = dissect(a), dissect(b)
    alike = (not is_composite(x) and is_equal(x, y) for x, y in zip(ours, theirs))
    return fingerprint(a) == fingerprint(b) or (form == other and all(alike))


def why_unfit(old: Any, new: Any, layer: Any, copy: bool) -> str:
    """Why `new` cannot take the place of `old` or, with `copy`, go into it."""
    torch = sys.modules["torch"]
    differs = f"is {_kind(old)} here and {_kind(new)} as published"
    is_parameter = isinstance(old, torch.nn.Parameter)
    if bnb.is_weight(old) or bnb.is_weight(new):
        if why := bnb.why_unfit(old, new):
            return why
    elif _scales(old) or _scales(new):
        if type(old) is not type(new):
            return differs
    elif (
        is_sharded(old)
        or old.is_quantized != new.is_quantized
        or old.is_nested != new.is_nested
        # A layer may count on its parameter's class.
        or (is_parameter and not is_composite(new))
        or (is_parameter and type(old) is not torch.nn.Parameter and not _is_wrapper(old))
    ):
        return differs
    elif is_fractional(old) != is_fractional(new):
        return f"is {old.dtype} here and {new.dtype} as published"
    if not old.is_nested and bnb.shape(old) != bnb.shape(new):
        return f"has shape {list(bnb.shape(old))} here and {list(bnb.shape(new))} as published"
    if not copy or old.is_meta:
        return ""
    (ours, pieces), (theirs, _) = dissect(old, layer), dissect(new)
    remedy = "so copy=True cannot write to it: leave that out, or build it on the meta device"
    if any(is_composite(piece) for piece in pieces):
        return f"is {_kind(old)}, {remedy}"
    if ours == theirs:
        return ""
    if is_composite(old) and _kind(old) == _kind(new):
        return f"has other settings or sizes of parts here than as published, {remedy}"
    return f"{differs if _kind(old) != _kind(new) else 'is not quantised here yet'}, {remedy}"


def dressed(old: Any, new: Any, copy: bool, device: str | None) -> Any:
    """`new` or, with `copy`, a private copy on `device`, fit to take the place of `old`."""
    torch = sys.modules["torch"]

    def convert(x: Any) -> Any:
        return (x.to(device) if device else x).clone() if copy else x

    if bnb.is_weight(new):
        return bnb.dressed(old, new, convert)
    if _scales(old) or _scales(new):
        x = torch.Tensor._make_subclass(type(old), convert(bare(new)))
        scales = {k: convert(it) if is_tensor(it) else it for k, it in _scales(new).items()}
        vars(x).update({**vars(old), **vars(new), **scales})
        return x
    if not isinstance(old, torch.nn.Parameter):
        return convert(new)
    # A weight that becomes quantised has no gradient.
    parameter = torch.nn.Parameter(convert(new), old.requires_grad and _kind(old) == _kind(new))
    if not _is_wrapper(old):
        vars(parameter).update({**vars(old), **vars(parameter)})
    return parameter
