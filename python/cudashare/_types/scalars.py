"""Scalars that the wire has no node for."""

from __future__ import annotations

import enum
import sys
from typing import Any

from .._frameworks.adapters import dtype_name
from .kind import Flat, Kind, derives, require

_BASES: tuple[Any, ...] = bool, int, float, str, bytes


def _plain(x: Any) -> Any:
    """A scalar's subclass as its base, whatever methods it overrides."""
    if type(x) in _BASES:
        return x
    return next((base.__getnewargs__(x)[0] for base in _BASES[1:] if isinstance(x, base)), None)


def _flatten_enum(x: Any) -> Flat:
    value = _plain(x) if isinstance(x, _BASES) else _plain(x._value_)
    return Flat(x._name_ if value is None else value, x._name_)


def _unflatten_enum(cls: Any, value: Any, name: Any) -> Any:
    member = cls._member_map_.get(name)
    if member is None and issubclass(cls, enum.Flag) and type(value) is int:
        member = cls(value)
    require(member is not None, f"it has no member {name!r} here")
    ours = _flatten_enum(member).parts
    require(ours == value or ours != ours, f"its member {name!r} has another value here")
    return member


def _flatten_numpy(x: Any) -> Flat | None:
    dtype, generic = x.dtype, sys.modules["numpy"].generic
    if dtype.kind in "SU":
        return Flat(_plain(x), (dtype.kind,), generic)
    if dtype.kind in "mM" or dtype.char in "gG":
        # No scalar of Python's holds all of these.
        return Flat(str(x), (dtype.str, x.tobytes().hex()), generic)
    return Flat(x.item(), (dtype.str,), generic) if dtype.kind in "biufc" else None


def _unflatten_numpy(_: type, value: Any, context: Any) -> Any:
    numpy, (code, *raw) = sys.modules["numpy"], context
    require(type(code) is str and code.lstrip("<>|")[:1] in "SUmMbiufc", "it has no such dtype")
    dtype = numpy.dtype(code)
    require(dtype.kind in "SUmMbiufc" and type(value) in (*_BASES, complex), "it is no scalar")
    if raw:
        return numpy.frombuffer(bytes.fromhex(*raw), dtype).reshape(1)[0]
    require(dtype.kind not in "SU" or type(value) in (str, bytes), "it is no text")
    return dtype.type(value)


def _unflatten_dtype(cls: type, name: Any, _: Any) -> Any:
    dtype = vars(sys.modules["torch"]).get(name)
    require(type(dtype) is cls, f"this torch has no dtype {name!r}")
    return dtype


ENUM = Kind("enum", _flatten_enum, _unflatten_enum)
NUMPY = Kind("numpy", _flatten_numpy, _unflatten_numpy)
COMPLEX = Kind(
    "complex", lambda x: Flat((x.real, x.imag), None, complex), lambda _, parts, __: complex(*parts)
)
_TORCH = {
    "dtype": Kind("dtype", lambda x: Flat(dtype_name(x)), _unflatten_dtype),
    "device": Kind("device", lambda x: Flat(str(x)), lambda cls, text, _: cls(text)),
    "Size": Kind("size", lambda x: Flat(tuple(x)), lambda cls, sizes, _: cls(sizes)),
}


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, enum.Enum):
        return ENUM
    if derives(cls, "numpy", "generic"):
        return NUMPY
    if issubclass(cls, complex):
        return COMPLEX
    return _TORCH.get(cls.__name__) if cls.__module__ == "torch" else None
