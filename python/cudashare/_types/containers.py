"""Dataclasses, named tuples, mappings, and subclasses of dict, list and tuple."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any

from .kind import Flat, Kind, UncarriableError, no_way_back, require

BUILT_IN = dict, list, tuple


def plain(x: Any) -> Any:
    """The items of a subclass of dict, list or tuple, or of another mapping."""
    if isinstance(x, list):
        return list.copy(x)
    return tuple.__getitem__(x, slice(None)) if isinstance(x, tuple) else dict(x.items())


@functools.lru_cache(1024)
def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    # What looks like a tuple's slots are its items.
    bases = () if issubclass(cls, tuple) else reversed(cls.__mro__)
    members = (item for base in bases for item in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType}


def attributes(x: object) -> dict[str, Any]:
    found = dict(getattr(x, "__dict__", ()))
    cls: type = type(x)
    for name, slot in slots_of(cls).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(x)
    return found


def furnish(x: Any, values: dict[str, Any]) -> Any:
    """Sets attributes without running the class's code."""
    require(type(values) is dict and all(type(name) is str for name in values), "it has no fields")
    cls: type = type(x)
    slots = slots_of(cls)
    if not slots and values:
        vars(x).update(values)
    for name, value in values.items() if slots else ():
        if name in slots:
            slots[name].__set__(x, value)
        else:
            vars(x)[name] = value
    return x


@functools.lru_cache(1024)
def required_of(cls: type) -> frozenset[str]:
    """A field behind a descriptor keeps its value under another name."""
    names = {field.name for field in dataclasses.fields(cls) if field.init}
    hidden = {name for name in names if hasattr(inspect.getattr_static(cls, name, None), "__set__")}
    return frozenset(names - (hidden - slots_of(cls).keys()))


def _flatten_dataclass(x: object) -> Flat:
    fields = attributes(x)
    # `typing` notes the parameters of a generic class here.
    fields.pop("__orig_class__", None)
    return Flat(fields)


def _unflatten_dataclass(cls: type, fields: Any, _: Any) -> Any:
    require(fields.keys() >= required_of(cls), "it has other fields here")
    return furnish(object.__new__(cls), fields)


def _flatten_named_tuple(x: Any) -> Flat:
    extra = getattr(x, "__dict__", None)
    return Flat(plain(x), [x._fields, extra] if extra else x._fields)


def _unflatten_named_tuple(cls: Any, items: Any, context: Any) -> Any:
    fields, extra = context if type(context) is list else (context, {})
    require(cls._fields == fields and len(items) == len(fields), "it has other fields here")
    return furnish(tuple.__new__(cls, items), extra)


def _state(x: Any, items: Any) -> list[Any] | None:
    """The attributes that are its items, and the others. None if it is its own `__dict__`."""
    if getattr(x, "__dict__", None) is x:
        return None
    found, keyed = attributes(x), items if type(items) is dict else {}
    mirrored = {name for name, it in found.items() if name in keyed and keyed[name] is it}
    return [sorted(mirrored), {name: it for name, it in found.items() if name not in mirrored}]


def _restore(x: Any, items: Any, state: Any) -> Any:
    if state is None:
        object.__setattr__(x, "__dict__", x)
        return x
    mirrored, others = state
    return furnish(x, {**{name: items[name] for name in mirrored}, **others})


def _flatten_subclass(x: Any) -> Flat:
    return Flat(items := plain(x), _state(x, items))


def _unflatten_subclass(cls: Any, items: Any, state: Any) -> Any:
    base: Any = next(base for base in (OrderedDict, *BUILT_IN) if issubclass(cls, base))
    require(issubclass(base, type(items)), "it is another kind of container here")
    if base is tuple:
        return _restore(tuple.__new__(cls, items), items, state)
    x = base.__new__(cls)
    if base is list:
        list.extend(x, items)
    for key, value in items.items() if base is not list else ():
        base.__setitem__(x, key, value)
    return _restore(x, items, state)


def pytree_node(cls: type) -> Any:
    return getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(cls)


def _values(parts: Any) -> list[Any]:
    return list(parts.values() if type(parts) is dict else parts)


def _flatten_pytree(x: Any) -> Flat:
    node = pytree_node(type(x))
    children, context = node.flatten_fn(x)
    children = list(children)
    if isinstance(x, BUILT_IN):
        # Its plain form is fixed, since earlier releases have it.
        items = plain(x)
        if [*map(id, children)] != [*map(id, _values(items))]:
            raise UncarriableError("its children in torch's pytree registry are not its items")
        return Flat(items, [context, _state(x, items)])
    with_keys = getattr(node, "flatten_with_keys_fn", None)
    keys = [key for key, _ in with_keys(x)[0]] if with_keys else []
    names = [getattr(key, "key", getattr(key, "name", None)) for key in keys]
    is_named = all(type(name) is str for name in names) and len(set(names)) == len(children)
    return Flat(dict(zip(names, children)) if is_named and names else children, context)


def _unflatten_pytree(cls: type, parts: Any, context: Any) -> Any:
    return pytree_node(cls).unflatten_fn(_values(parts), context)


def _unflatten_pytree_subclass(cls: type, items: Any, context: Any) -> Any:
    return _restore(_unflatten_pytree(cls, items, context[0]), items, context[1])


DATACLASS = Kind("dataclass", _flatten_dataclass, _unflatten_dataclass, has_fields=True)
NAMED_TUPLE = Kind("namedtuple", _flatten_named_tuple, _unflatten_named_tuple)
ORDERED = Kind("ordered", lambda x: Flat(plain(x)), lambda _, items, __: OrderedDict(items))
PYTREE = Kind("pytree", _flatten_pytree, _unflatten_pytree)
# These two are rebuilt only for a reader who passes `types=True`.
SUBCLASS = Kind("subclass", _flatten_subclass, _unflatten_subclass)
PYTREE_SUBCLASS = Kind("pytree subclass", _flatten_pytree, _unflatten_pytree_subclass)
MAPPING = Kind("mapping", lambda x: Flat(plain(x)), no_way_back, is_untagged=True)


def kind_of(cls: type, is_node: bool) -> Kind | None:
    if cls is OrderedDict:
        return ORDERED
    if issubclass(cls, tuple) and hasattr(cls, "_make") and hasattr(cls, "_fields"):
        return NAMED_TUPLE
    if issubclass(cls, BUILT_IN):
        return None if cls in BUILT_IN else PYTREE_SUBCLASS if is_node else SUBCLASS
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return None
    if is_node:
        return PYTREE
    if dataclasses.is_dataclass(cls):
        return DATACLASS
    return MAPPING if issubclass(cls, Mapping) else None
