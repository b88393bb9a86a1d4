"""Which of a module's tensors gets which published one, and what stands in the way."""

from __future__ import annotations

import re
import sys
from collections.abc import Container
from typing import Any

from .. import _core
from .._types.tags import Unbuilt
from .._types.tensors import bare
from ..errors import InvalidArgumentError
from . import bnb, composites, prefixes
from .keys import Keys, Rename, as_saved, is_parallel, unwrapped
from .modules import ATTRIBUTE, modules, slots, unsaved
from .tensors import (
    UnknownLayoutError,
    Unusable,
    distinct,
    identity,
    is_equal,
    is_fractional,
    is_sharded,
    is_tensor,
    parts,
)

_MAX_KEYS_SHOWN = 100
_TIED = "is tied to {!r} here, and differs from it as published"


def _storage(x: Any) -> int | None:
    if not is_tensor(x):
        return None
    first = next(iter(composites.dissect(x)[1]), x)
    return id(x) if composites.is_composite(first) else int(first.untyped_storage().data_ptr())


def _shapes(values: dict[Any, Any]) -> prefixes.Shapes:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    named = {k: x for k, x in values.items() if isinstance(k, str)}
    shaped = {k for k, x in named.items() if is_tensor(x) and not (is_lazy(x) or x.is_nested)}
    return {k: bnb.shape(x) if k in shaped else None for k, x in named.items()}


def listed(keys: list[str]) -> str:
    more = len(keys) - _MAX_KEYS_SHOWN
    return ", ".join(keys[:_MAX_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


class Match:
    """Pairs a module's tensors with published ones, and changes nothing."""

    def __init__(
        self,
        module: Any,
        values: dict[Any, Any],
        unbuilt: Unbuilt,
        copy: bool,
        rename: Rename | None = None,
        filled: Container[str] = (),
    ) -> None:
        """`filled` has the keys that an earlier version gave a value, and so this one too."""
        self._filled = filled
        # This comes first, since FSDP puts its shards back in place of gathered parameters for it.
        saved = bnb.state_dict(module, to_publish=False)
        self.slots = [
            slot if slot.key in saved else slot._replace(key=as_saved(slot.key, saved))
            for slot in slots(module)
        ]
        # DDP has lists of its module's tensors. They get what those get, and need no keys.
        inner = {id(slot.tensor) for slot in self.slots if not is_parallel(slot.owner)}
        self._named = [
            s for s in self.slots if not (is_parallel(s.owner) and id(s.tensor) in inner)
        ]
        self.unsaved = unsaved(self._named, saved)
        # For each of the module's tensors, by id: its key, itself and the published one.
        self.pairs: dict[int, tuple[str, Any, Any]] = {}
        # By key, where either is composite. Quantising may have ended a tie that the module has.
        self.composites: dict[str, tuple[Any, Any]] = {}
        self.conflicts: list[str] = []
        own = {**{slot.key: slot.tensor for slot in self._named}, **saved}
        keys = Keys(module, own, values, rename)
        # For each of the module's keys that is matched, the key in the published dict.
        self.published_key: dict[str, Any] = {k: p for k, p in keys.published.items() if k in own}
        whole = {
            k: composites.recovered(*unbuilt[id(x)]) if id(x) in unbuilt else x
            for k, x in values.items()
        }
        values = {k: values[p] for k, p in keys.published.items()}
        # A wrapper comes before its module, which has the state if the two have one key.
        extra = {as_saved(f"{at}_extra_state", saved): owner for at, owner in modules(module)}
        # The modules that get extra state, each with its present one and the published one.
        self.extra = [(extra[k], saved[k], values[k]) for k in saved if k in extra and k in values]
        # The module that has each tensor, by its id.
        self.held = {id(slot.tensor): slot.owner for slot in self._named}
        values = bnb.assembled({k: whole[p] for k, p in keys.published.items()}, own)
        # The plain attributes that are views of weights. Any other may be one worker's own state.
        plain = {k for k in own if ATTRIBUTE in k and is_tensor(values.get(k))}
        attributes = {keys.published[k] for k in plain}
        weights = {_storage(x) for p, x in whole.items() if plain and p not in attributes}
        self.views = {k for k in plain if _storage(values[k]) in weights}
        for key, old in own.items():
            if key in values and key not in extra and not self._keeps(key, old, values[key]):
                self._pair(key, old, values[key], copy)
        self._check_ties(values, copy)
        self.paired = {*self.pairs, *(id(old) for old, _ in self.composites.values())}
        absent = [k for k, x in own.items() if k not in values and id(x) not in self.paired]
        self.missing = [repr(k) for k in absent if k in saved]
        self.on_meta = [repr(k) for k in absent if k in self.unsaved and own[k].is_meta]
        # A model of transformers lists the obsolete keys that its checkpoints may have.
        obsolete = getattr(unwrapped(module), "_keys_to_ignore_on_load_unexpected", None)
        spare = [ATTRIBUTE, *(obsolete or [])]
        foreign = {**keys.foreign, **{keys.published[k]: k for k in values if k not in own}}
        self.unexpected = [
            keys.shown(p)
            for p, k in foreign.items()
            if not any(re.search(it, str(k)) or re.search(it, str(p)) for it in spare)
        ]
        matched = len(self.published_key)
        self.is_empty = not matched and bool(values or foreign or saved)
        theirs = _shapes({k: whole[p] for p, k in foreign.items()})
        ours = _shapes({keys.plain(k): own[k] for k in absent} if theirs else {})
        self.advice = prefixes.advice(theirs, ours, matched, rename is not None)

    def _conflict(self, key: str, why: str) -> None:
        published = self.published_key[key]
        source = "" if published == key else f" (from {published!r})"
        self.conflicts.append(f"{key!r}{source} {why}")

    def _keeps(self, key: str, old: Any, new: Any) -> bool:
        """Whether it is the module's own state, or a cache that has another length here."""
        if key not in self.unsaved or key in self._filled or old.is_meta or not is_tensor(new):
            return False
        is_other = not (old.is_nested or new.is_nested) and old.shape != new.shape
        return bool(is_other or (ATTRIBUTE in key and key not in self.views))

    def _pair(self, key: str, old: Any, new: Any, copy: bool) -> None:
        if is_composite := composites.is_composite(old) or composites.is_composite(new):
            self.composites[key] = old, new
        else:
            # The module's own tensor decides the class.
            if is_tensor(new) and type(new) is not sys.modules["torch"].Tensor:
                new = bare(new)
            first, _, tied = self.pairs.setdefault(id(old), (key, old, new))
        if id(old) not in self.held:
            why = "is made by a state dict hook, and is no tensor of the module"
            if key.endswith("_packed_params") or getattr(old, "is_quantized", False):
                why = "is packed by torch.ao in memory that cannot be shared: quantise with torchao"
        elif isinstance(new, Unusable):
            why = new.why
        elif not is_tensor(new):
            why = f"is published as a {type(new).__name__}"
        elif sys.modules["torch"].nn.parameter.is_lazy(old):
            why = "is lazy: run the module once first"
        elif is_composite:
            why = composites.why_unfit(old, new, self.held[id(old)], copy)
            why = why or (_why_unwritable(old, self.writes(old, new)) if copy else "")
        elif old.shape != new.shape:
            why = f"has shape {list(old.shape)} here and {list(new.shape)} as published"
        elif is_fractional(old) != is_fractional(new) and key not in self.unsaved:
            why = f"is {old.dtype} here and {new.dtype} as published"
        elif is_tensor(tied) and identity(tied) != identity(new) and not is_equal(tied, new):
            why = _TIED.format(first)
        elif is_sharded(old) and not copy:
            why = "is a DTensor, which cannot become shared memory: copy=True copies its shard"
        else:
            try:
                why = _why_unwritable(old, parts(old, new)) if copy else ""
            except UnknownLayoutError as error:
                why = str(error)
        if why:
            self._conflict(key, why)

    def _check_ties(self, values: dict[Any, Any], copy: bool) -> None:
        """A tie can end only where each of its places is given a new tensor by name."""
        firsts = {at: (key, new) for at, (key, _, new) in self.pairs.items()}
        unnamed = {id(slot.tensor) for slot in self._named if slot.key not in values}
        for key, (old, new) in self.composites.items() if not self.conflicts else ():
            first, tied = firsts.setdefault(id(old), (key, new))
            stays = id(old) in unnamed or (copy and not old.is_meta)
            if stays and tied is not new and not composites.is_same(tied, new):
                self._conflict(key, _TIED.format(first))
            elif id(old) in unnamed and bnb.is_weight(new) and len(self._layers(old)) > 1:
                self._conflict(key, "is quantised, and tied to another kind of layer")

    def _layers(self, x: Any) -> set[type]:
        return {type(slot.owner) for slot in self._named if slot.tensor is x}

    def writes(self, old: Any, new: Any) -> list[tuple[Any, Any]]:
        """The views of the module's memory that `copy=True` writes to, each with its source."""
        if old.is_meta:
            return []
        if not composites.is_composite(old):
            return parts(old, new)
        return list(zip(composites.dissect(old, self.held[id(old)])[1], composites.dissect(new)[1]))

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


def _why_unwritable(old: Any, pairs: list[tuple[Any, Any]]) -> str:
    for target, source in [] if old.is_meta else pairs:
        if distinct(target).shape != distinct(source, target).shape:
            return "is expanded here and not as published, so copy=True cannot write to it"
        if identity(target) != identity(source) and _core._is_readonly(target.data):
            return "is attached read-only, so copy=True cannot write to it"
    return ""
