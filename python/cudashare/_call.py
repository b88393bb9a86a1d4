"""Calls in pickles, for `dumps` and for `multiprocessing`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Reduced = tuple[Any, ...]


class Call:
    """Loads as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self.reduced


def reduce_method(method: Any) -> Reduced:
    """Pickle finds a method by name, and one that torchao gives each of its layers has none."""
    if hasattr(method, "__name__"):
        return getattr, (method.__self__, method.__name__)
    return functools.partial, (method.__func__, method.__self__)
