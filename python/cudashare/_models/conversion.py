"""The tensors that `publish(dtype=...)` leaves as they are. The core calls these."""

from __future__ import annotations

import sys
from typing import Any

from . import bnb, composites
from .modules import ATTRIBUTE
from .tensors import is_tensor, storage_of


def in_module(state: dict[str, Any]) -> list[Any]:
    """All but the parameters, and the plain attributes that are views of those."""
    parameter = sys.modules["torch"].nn.Parameter
    others = {key: x for key, x in state.items() if not isinstance(x, parameter)}
    if not any(ATTRIBUTE in key for key in others):
        return list(others.values())
    weights = {storage_of(x) for key, x in state.items() if key not in others}
    return [x for key, x in others.items() if not (ATTRIBUTE in key and storage_of(x) in weights)]


def in_object(x: Any) -> list[Any]:
    """A tensor whose values are made from parts."""
    return [x] if is_tensor(x) and composites.is_composite(x) else []


def may_be_in_dicts() -> bool:
    return "bitsandbytes" in sys.modules


def in_dict(state: dict[Any, Any]) -> list[Any]:
    """What bitsandbytes has quantised, with the statistics that a state dict has beside it."""
    return [state[key] for key in bnb.quantised_keys(state)]
