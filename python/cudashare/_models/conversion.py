"""The tensors that `publish(dtype=...)` leaves as they are. The core calls these."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from . import bnb, composites
from .modules import ATTRIBUTE
from .tensors import is_tensor, storage_of


def in_module(found: tuple[Any, dict[str, Any]]) -> list[Any]:
    """Of a module and its state: all but the parameters, and attributes that are their views."""
    (module, state), parameter = found, sys.modules["torch"].nn.Parameter
    others = {key: x for key, x in state.items() if not isinstance(x, parameter)}

    @functools.cache
    def storages(kind: str) -> set[int]:
        return set(map(storage_of, getattr(module, kind)()))

    def is_exempt(key: str, x: Any) -> bool:
        if ATTRIBUTE in key:
            return storage_of(x) not in storages("parameters")
        # A state dict hook may give a parameter or a buffer as another tensor, or another key.
        path, _, name = key.rpartition(".")
        with contextlib.suppress(AttributeError):
            if name in module.get_submodule(path)._buffers:
                return True
        return name == "_extra_state" or storage_of(x) in storages("buffers")

    return [x for key, x in others.items() if is_exempt(key, x)]


def in_object(x: Any) -> list[Any]:
    """A tensor whose values are made from parts."""
    return [x] if is_tensor(x) and composites.is_composite(x) else []


def may_be_in_dicts() -> bool:
    return "bitsandbytes" in sys.modules


def in_dict(state: dict[Any, Any]) -> list[Any]:
    """What bitsandbytes has quantised, with the statistics that a state dict has beside it."""
    return [state[key] for key in bnb.quantised_keys(state)]
