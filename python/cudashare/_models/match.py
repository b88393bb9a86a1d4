"""Which of a module's tensors gets which published one, and what stands in the way."""

from __future__ import annotations

import re
import sys
from typing import Any

from .. import _core
from ..errors import InvalidArgumentError
from . import prefixes
from .modules import ATTRIBUTE, modules, slots, unsaved
from .tensors import (
    UnknownLayoutError,
    distinct,
    identity,
    is_fractional,
    is_sharded,
    is_tensor,
    parts,
)

_MAX_KEYS_SHOWN = 100


def _storage(x: Any) -> int | None:
    return int(x.untyped_storage().data_ptr()) if is_tensor(x) else None


def _shapes(values: dict[Any, Any], keys: list[Any]) -> prefixes.Shapes:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    named = {k: values[k] for k in keys if isinstance(k, str)}
    return {k: x.shape if is_tensor(x) and not is_lazy(x) else None for k, x in named.items()}


def listed(keys: list[str]) -> str:
    more = len(keys) - _MAX_KEYS_SHOWN
    return ", ".join(keys[:_MAX_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


class Match:
    """Pairs a module's tensors with published ones, and changes nothing."""

    def __init__(self, module: Any, values: dict[Any, Any], copy: bool) -> None:
        # This comes first, since FSDP puts its shards back in place of gathered parameters for it.
        saved = module.state_dict(keep_vars=True)
        self.slots = list(slots(module))
        self.unsaved = unsaved(self.slots, saved)
        # For each of the module's tensors, by id: its key, itself and the published one.
        self.pairs: dict[int, tuple[str, Any, Any]] = {}
        self.conflicts: list[str] = []
        extra = {f"{prefix}_extra_state": owner for prefix, owner in modules(module)}
        # The modules that get extra state, each with its present one and the published one.
        self.extra = [(extra[k], saved[k], values[k]) for k in saved if k in extra and k in values]
        self.held = {id(slot.tensor) for slot in self.slots}
        own = {**{slot.key: slot.tensor for slot in self.slots}, **saved}
        # The plain attributes that are views of weights. Any other may be one worker's own state.
        plain = {k for k in own if ATTRIBUTE in k and is_tensor(values.get(k))}
        weights = {_storage(x) for k, x in values.items() if plain and k not in plain}
        self.views = {k for k in plain if _storage(values[k]) in weights}
        for key, old in own.items():
            if key in values and key not in extra and not self._keeps(key, old, values[key]):
                self._pair(key, old, values[key], copy)
        absent = [k for k, x in own.items() if k not in values and id(x) not in self.pairs]
        self.missing = [repr(k) for k in absent if k in saved]
        self.on_meta = [repr(k) for k in absent if k in self.unsaved and own[k].is_meta]
        # A model of transformers lists the obsolete keys that its checkpoints may have.
        spare = [ATTRIBUTE, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or [])]
        foreign = [k for k in values if k not in own]
        self.unexpected = [repr(k) for k in foreign if not any(re.search(p, str(k)) for p in spare)]
        matched = sum(k in values for k in own)
        self.is_empty = not matched and bool(values or saved)
        self.advice = prefixes.advice(_shapes(values, foreign), _shapes(own, absent), matched)

    def _keeps(self, key: str, old: Any, new: Any) -> bool:
        """Whether it is the module's own state, or a cache that has another length here."""
        if key not in self.unsaved or old.is_meta or not is_tensor(new):
            return False
        return bool(old.shape != new.shape or (ATTRIBUTE in key and key not in self.views))

    def _pair(self, key: str, old: Any, new: Any, copy: bool) -> None:
        first, _, tied = self.pairs.setdefault(id(old), (key, old, new))
        if id(old) not in self.held:
            why = "is made by a state dict hook, and is no tensor of the module"
        elif not is_tensor(new):
            why = f"is published as a {type(new).__name__}"
        elif sys.modules["torch"].nn.parameter.is_lazy(old):
            why = "is lazy: run the module once first"
        elif old.shape != new.shape:
            why = f"has shape {list(old.shape)} here and {list(new.shape)} as published"
        elif is_fractional(old) != is_fractional(new) and key not in self.unsaved:
            why = f"is {old.dtype} here and {new.dtype} as published"
        elif is_tensor(tied) and identity(tied) != identity(new) and not _equal(tied, new):
            why = f"is tied to {first!r} here, and differs from it as published"
        elif is_sharded(old) and not copy:
            why = "is a DTensor, which cannot become shared memory: copy=True copies its shard"
        else:
            why = _why_unwritable(old, new) if copy else ""
        if why:
            self.conflicts.append(f"{key!r} {why}")

    def check(self, name: object, strict: bool) -> None:
        found = {"Different": self.conflicts}
        if strict:
            found["Not published"] = self.missing
            found["Not in the module"] = self.unexpected
            found["Not in a state dict, and on the meta device"] = self.on_meta
        lines = [f"{title}: {listed(keys)}." for title, keys in found.items() if keys]
        if not lines:
            return
        lines.append("Nothing was changed. Build the module as its publisher did.")
        if self.advice:
            lines.append(self.advice)
        if strict and self.on_meta:
            lines.append("Create those tensors on a real device, or publish the module itself.")
        if not self.conflicts and not self.is_empty:
            lines.append("With strict=False, the keys that match are attached.")
        raise InvalidArgumentError("\n".join([f"the module does not match {name!r}.", *lines]))


def _equal(a: Any, b: Any) -> bool:
    return bool(a.dtype == b.dtype and a.shape == b.shape and a.cpu().equal(b.cpu()))


def _why_unwritable(old: Any, new: Any) -> str:
    try:
        pairs = parts(old, new)
    except UnknownLayoutError as why:
        return str(why)
    for target, source in [] if old.is_meta else pairs:
        if distinct(target).shape != distinct(source, target).shape:
            return "is expanded here and not as published, so copy=True cannot write to it"
        if identity(target) != identity(source) and _core._is_readonly(target.data):
            return "is attached read-only, so copy=True cannot write to it"
    return ""
