"""A short way for an ordinary dataclass, once the long one has shown it to be that."""

from __future__ import annotations

import sys
from typing import Any

from . import containers, tags

_MAX_CLASSES = 1024

_tags: dict[type, str] = {}
# By tag: the class, where it was found, and the fields that it needs.
_classes: dict[str, tuple[type, str, str, frozenset[str]]] = {}
tags.CACHES.extend([_tags.clear, _classes.clear])


def _is_ordinary(cls: type) -> bool:
    is_dataclass = tags.kind_of(cls) is containers.DATACLASS and cls.__dictoffset__ != 0
    return is_dataclass and not containers.slots_of(cls) and "." not in cls.__qualname__


def flatten(x: Any) -> tuple[str | None, Any, bool] | None:
    cls = type(x)
    tag = _tags.get(cls)
    if tag and "__orig_class__" not in x.__dict__ and not containers.pytree_node(cls):
        return tag, x.__dict__, True
    flat = tags.flatten(x)
    if flat and flat[0] and len(_tags) < _MAX_CLASSES and _is_ordinary(cls):
        _tags[cls] = flat[0]
    return flat


def rebuild(tag: str, parts: Any, is_intact: bool, is_torch: bool, types: bool) -> tuple[Any, bool]:
    if known := _classes.get(tag):
        cls, module, name, required = known
        is_there = (
            sys.modules.get(module) is not None and vars(sys.modules[module]).get(name) is cls
        )
        if is_there and type(parts) is dict and parts.keys() >= required:
            x: Any = object.__new__(cls)
            x.__dict__.update(parts)
            return x, True
    x, is_whole = tags.rebuild(tag, parts, is_intact, is_torch, types)
    made: type = type(x)
    is_new = is_whole and tag.startswith('["dataclass"') and len(_classes) < _MAX_CLASSES
    if is_new and len(tag) < 1024 and _is_ordinary(made):
        _classes[tag] = made, made.__module__, made.__name__, containers.required_of(made)
    return x, is_whole
