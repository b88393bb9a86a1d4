"""What every kind of object has, and how a class is named and found."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Flat(NamedTuple):
    # Any value that can be shared. It is all that a reader without the class gets.
    parts: Any
    # It goes into the tag, so it holds no tensor.
    context: Any = None
    # The class to name, if not the object's own.
    named: type | None = None


class Kind(NamedTuple):
    name: str
    flatten: Callable[[Any], Flat | None]
    # Takes the class, the parts and the context. Any error but our own leaves the parts plain.
    unflatten: Callable[[Any, Any, Any], Any]
    # The keys of its parts are attributes.
    has_fields: bool = False
    # It is rebuilt only over torch's tensors, and only if all of its parts were.
    is_tensor: bool = False
    # Its parts are all that is meant to arrive.
    is_untagged: bool = False


class UncarriableError(Exception):
    """Its text says what a tag cannot hold."""


def require(condition: object, why: str) -> None:
    if not condition:
        raise ValueError(why)


def no_way_back(*_: object) -> None:
    require(False, "it is never sent as itself")


def name_of(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def find(name: str) -> type | None:
    """Looks in namespaces alone, since asking a lazy module for an attribute would import."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        try:
            is_class = issubclass(type(found), type)
            found = (vars(found) if is_class else object.__getattribute__(found, "__dict__"))[part]
        except (AttributeError, KeyError):
            return None
    return found if issubclass(type(found), type) else None


def derives(cls: type, package: str, *names: str) -> bool:
    """Whether it or a base has one of those names in that package."""
    return any(
        base.__name__ in names and base.__module__.partition(".")[0] == package
        for base in cls.__mro__
    )
