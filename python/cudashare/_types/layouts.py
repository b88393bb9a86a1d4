"""Sparse, nested and quantised tensors, by their dense parts.

A peer's indices are checked on a copy in CPU memory. On a GPU, torch's own check of some of them is
an assertion, which ends the context.
"""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .. import _core
from ..errors import ProtocolError
from .kind import Flat, Kind, require

JAGGED_CLASS = "torch.nested._internal.nested_tensor:NestedTensor"
COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_EXTREMES = "min_seqlen", "max_seqlen"
_INTEGERS = {"quint8": "uint8", "qint8": "int8", "qint32": "int32"}


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _check(what: str, is_sound: Callable[[], object]) -> None:
    why = ""
    try:
        if is_sound():
            return
    except (RuntimeError, IndexError) as error:
        why = f" ({str(error).splitlines()[0]!r})"
    raise ProtocolError(
        f"the indices of this {what} tensor are out of order or out of range{why}. Its sender is "
        "faulty, or has changed them since it shared them."
    )


def _on_cpu(x: Any) -> Any:
    """It may have been opened on another stream than the current one, which copies it."""
    if x.is_cuda:
        _core.wait(x)
    return x.cpu()


def _flatten(x: Any) -> Flat | None:
    torch = sys.modules["torch"]
    if not (x.is_nested or x.is_quantized or _name(x.layout).startswith("sparse")):
        return None
    x, layout = x.detach(), _name(x.layout)
    if x.is_quantized:
        return _flatten_quantized(x)
    if x.is_nested:
        parts = {
            "buffer": _storage_of(x, x.dtype),
            "sizes": x._nested_tensor_size().tolist(),
            "strides": x._nested_tensor_strides().tolist(),
            "offsets": x._nested_tensor_storage_offsets().tolist(),
        }
        return Flat(parts, ["nested"], torch.Tensor)
    if layout == "sparse_coo":
        parts = {"indices": x._indices(), "values": x._values(), "size": tuple(x.shape)}
        return Flat(parts, [layout, x.is_coalesced()], torch.Tensor)
    parts = {name: getattr(x, name)() for name in (*COMPRESSED[layout], "values")}
    return Flat({**parts, "size": tuple(x.shape)}, [layout], torch.Tensor)


def _storage_of(x: Any, dtype: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device=x.device).set_(x.untyped_storage())


def _flatten_quantized(x: Any) -> Flat | None:
    torch = sys.modules["torch"]
    if _name(x.dtype) not in _INTEGERS:
        return None
    whole = _storage_of(x, getattr(torch, _INTEGERS[_name(x.dtype)]))
    parts = {"int_repr": whole.as_strided(x.shape, x.stride(), x.storage_offset())}
    if x.qscheme() == torch.per_tensor_affine:
        parts.update(scale=x.q_scale(), zero_point=x.q_zero_point())
    else:
        parts.update(scales=x.q_per_channel_scales(), zero_points=x.q_per_channel_zero_points())
        parts["axis"] = x.q_per_channel_axis()
    return Flat(parts, ["quantized"], torch.Tensor)


def _unflatten(_: type, parts: Any, context: Any) -> Any:
    layout, *more = context
    if layout == "quantized":
        return _quantized(**parts)
    return _nested(**parts) if layout == "nested" else _sparse(layout, parts, *more)


def _sparse(layout: str, parts: Any, is_coalesced: bool = False) -> Any:
    torch, values = sys.modules["torch"], parts["values"]
    names = ["indices"] if layout == "sparse_coo" else COMPRESSED[layout]

    def make(indices: list[Any], values: Any, check: bool) -> Any:
        options = {"size": parts["size"], "device": values.device, "check_invariants": check}
        if layout == "sparse_coo":
            return torch.sparse_coo_tensor(*indices, values, is_coalesced=is_coalesced, **options)
        kind = getattr(torch, layout)
        return torch.sparse_compressed_tensor(*indices, values, layout=kind, **options)

    indices = [parts[name] for name in names]
    require(all(one.device == values.device for one in indices), "its parts are on two devices")
    copies = [_on_cpu(one) for one in indices]
    if layout == "sparse_coo":
        # Nothing reads or writes its pages.
        blank = torch.empty(values.shape, dtype=torch.uint8, device="cpu")
        _check("sparse", lambda: make(copies, blank, True) is not None)
    else:
        _check("sparse", lambda: _is_compressed(layout, parts["size"], values.shape, *copies))
    return make(indices, values, False)


def _is_compressed(layout: str, size: Any, values: Any, *indices: Any) -> bool:
    """Torch's own check also wants each row sorted, which its own products are not."""
    (ends, plain), torch = indices, sys.modules["torch"]
    at, count = ends.dim() - 1, plain.shape[-1]
    block = values[at + 1 : at + 3] if layout.startswith("sparse_b") else ()
    steps = list(zip(size[at : at + 2], block or (1, 1)))
    if len(steps) != 2 or not all(step > 0 and length % step == 0 for length, step in steps):
        return False
    lines, width = [length // step for length, step in steps][:: 1 if layout[-1] == "r" else -1]
    shapes = [(*size[:at], lines + 1), (*size[:at], count)]
    return bool(
        [ends.shape, plain.shape, values] == [*shapes, (*shapes[1], *block, *size[at + 2 :])]
        and ends.dtype == plain.dtype in (torch.int32, torch.int64)
        and ((ends[..., 0] == 0) & (ends[..., -1] == count)).all()
        and (ends[..., 1:] >= ends[..., :-1]).all()
        and ((plain >= 0) & (plain < width)).all()
    )


def _nested(buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Any:
    torch = sys.modules["torch"]

    def fits(size: list[int], stride: list[int], offset: int) -> bool:
        last = offset + sum((count - 1) * step for count, step in zip(size, stride))
        is_plain = len(size) == len(stride) and min(offset, *size, *stride, 0) == 0
        return is_plain and (0 in size or last < len(buffer))

    require(type(sizes) is list and buffer.stride() == (1,), "it has no components")
    is_even = len(sizes) == len(strides) == len(offsets)
    _check("nested", lambda: is_even and all(map(fits, sizes, strides, offsets)))
    tables = (torch.tensor(it, dtype=torch.int64, device="cpu") for it in (sizes, strides, offsets))
    # Torch 2.1 has it only as an operator.
    return torch.ops.aten._nested_view_from_buffer(buffer, *tables)


def _quantized(int_repr: Any, **quantizer: Any) -> Any:
    torch = sys.modules["torch"]
    name = {plain: name for name, plain in _INTEGERS.items()}[_name(int_repr.dtype)]
    options = {"dtype": getattr(torch, name), "device": int_repr.device}
    if "axis" in quantizer:
        axis, tables = quantizer["axis"], (quantizer["scales"], quantizer["zero_points"])
        is_axis = 0 <= axis < int_repr.dim()
        _check(
            "quantized", lambda: is_axis and {t.shape for t in tables} == {(int_repr.shape[axis],)}
        )
        x = torch._empty_per_channel_affine_quantized([0], **quantizer, **options)
    else:
        x = torch._empty_affine_quantized([0], **quantizer, **options)
    place = int_repr.storage_offset(), int_repr.shape, int_repr.stride()
    return x.set_(int_repr.untyped_storage(), *place)


def _flatten_jagged(x: Any) -> Flat:
    parts = {"values": x._values, "offsets": x._offsets, "lengths": x._lengths}
    # Torch pads to the longest row only if it knows that. Later versions keep each in a shape.
    known: list[Any] = [getattr(x, "_metadata_cache", {}).get(name) for name in _EXTREMES]
    return Flat(parts, [x._ragged_idx, *(len(n) if hasattr(n, "shape") else n for n in known)])


# Torch takes two jagged tensors to have one shape only if they have one object for their offsets.
_tables: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _same_table(x: Any) -> Any:
    key = x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype
    return _tables.setdefault(key, x)


def _unflatten_jagged(cls: Any, parts: Any, context: Any) -> Any:
    ragged, shortest, longest = context
    values, offsets, lengths = parts["values"], parts["offsets"], parts["lengths"]

    def is_sound() -> bool:
        ends, limit = _on_cpu(offsets).long(), values.shape[ragged - 1]
        counts = ends.diff() if lengths is None else _on_cpu(lengths).long()
        is_row = ragged > 0 and ends.dim() == 1 and counts.shape == (len(ends) - 1,)
        is_inside = (ends[:-1] >= 0) & (counts >= 0) & (ends[:-1] <= limit - counts)
        is_inside &= (counts >= (shortest or 0)) & (longest is None or counts <= longest)
        return bool(is_row and is_inside.all() and 0 <= ends[-1] <= limit)

    _check("jagged", is_sound)
    inner = {"_values": values, "_offsets": _same_table(offsets)}
    if lengths is not None:
        inner["_lengths"] = _same_table(lengths)
    known = {name: n for name, n in zip(_EXTREMES, (shortest, longest)) if n is not None}
    for name, length in known.items() if hasattr(cls, "_max_seqlen_tensor") else ():
        inner[f"_{name}_tensor"] = sys.modules["torch"].empty(length, 0, device="cpu")
    meta = {"requires_grad": False, "ragged_idx": ragged, "metadata_cache": known}
    return cls.__tensor_unflatten__(inner, meta, None, None)


def load_jagged() -> None:
    """Torch loads its own class only when it makes its first jagged tensor."""
    if sys.modules.get("torch"):
        importlib.import_module(JAGGED_CLASS.partition(":")[0])


LAYOUT = Kind("layout", _flatten, _unflatten, is_tensor=True)
JAGGED = Kind("jagged", _flatten_jagged, _unflatten_jagged, is_tensor=True)
