"""Binds a torch module to published tensors."""

from __future__ import annotations

import re
import sys
import warnings
import weakref
from typing import Any, TypeVar

from .. import _core
from .._frameworks.adapters import is_instance
from ..errors import InvalidArgumentError
from .modules import ATTRIBUTE, modules, slots, unsaved

Module = TypeVar("Module")
_MAX_KEYS_SHOWN = 100


def _is_tensor(x: object) -> bool:
    return is_instance(x, "torch", "Tensor")


def _identity(x: Any) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    return x.data_ptr() or id(x), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def _storage(x: Any) -> int | None:
    return int(x.untyped_storage().data_ptr()) if _is_tensor(x) else None


def _distinct(x: Any, like: Any = None) -> Any:
    """One element along each dimension in which it is expanded, and `like` is too."""
    pairs = zip(x.stride(), (x if like is None else like).stride())
    return x[tuple(slice(None if a or b else 1) for a, b in pairs)] if 0 in x.stride() else x


def _is_fractional(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _listed(keys: list[str]) -> str:
    more = len(keys) - _MAX_KEYS_SHOWN
    return ", ".join(keys[:_MAX_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


class _Match:
    """Pairs a module's tensors with published ones, and changes nothing."""

    def __init__(self, module: Any, values: dict[Any, Any], copy: bool) -> None:
        self.slots = list(slots(module))
        saved = module.state_dict(keep_vars=True)
        self.unsaved = unsaved(self.slots, saved)
        # For each of the module's tensors, by id: its key, itself and the published one.
        self.pairs: dict[int, tuple[str, Any, Any]] = {}
        self.conflicts: list[str] = []
        extra = {f"{prefix}_extra_state": owner for prefix, owner in modules(module)}
        self.extra = [(extra[k], values[k]) for k in saved if k in extra and k in values]
        self.held = {id(slot.tensor) for slot in self.slots}
        own = {**{slot.key: slot.tensor for slot in self.slots}, **saved}
        # The plain attributes that are views of weights. Any other may be one worker's own state.
        plain = {k for k in own if ATTRIBUTE in k and _is_tensor(values.get(k))}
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

    def _keeps(self, key: str, old: Any, new: Any) -> bool:
        """Whether it is the module's own state, or a cache that has another length here."""
        if key not in self.unsaved or old.is_meta or not _is_tensor(new):
            return False
        return bool(old.shape != new.shape or (ATTRIBUTE in key and key not in self.views))

    def _pair(self, key: str, old: Any, new: Any, copy: bool) -> None:
        first, _, tied = self.pairs.setdefault(id(old), (key, old, new))
        if id(old) not in self.held:
            why = "is made by a state dict hook, and is no tensor of the module"
        elif not _is_tensor(new):
            why = f"is published as a {type(new).__name__}"
        elif sys.modules["torch"].nn.parameter.is_lazy(old):
            why = "is lazy: run the module once first"
        elif old.shape != new.shape:
            why = f"has shape {list(old.shape)} here and {list(new.shape)} as published"
        elif _is_fractional(old) != _is_fractional(new) and key not in self.unsaved:
            why = f"is {old.dtype} here and {new.dtype} as published"
        elif _is_tensor(tied) and _identity(tied) != _identity(new) and not _equal(tied, new):
            why = f"is tied to {first!r} here, and differs from it as published"
        elif copy and not old.is_meta and _distinct(old).shape != _distinct(new, old).shape:
            why = "is expanded here and not as published, so copy=True cannot write to it"
        elif copy and not old.is_meta and _identity(old) != _identity(new) and _readonly(old):
            why = "is attached read-only, so copy=True cannot write to it"
        else:
            return
        self.conflicts.append(f"{key!r} {why}")

    def check(self, name: object, strict: bool) -> None:
        found = {"Different": self.conflicts}
        if strict:
            found["Not published"] = self.missing
            found["Not in the module"] = self.unexpected
            found["Not in a state dict, and on the meta device"] = self.on_meta
        lines = [f"{title}: {_listed(keys)}." for title, keys in found.items() if keys]
        if not lines:
            return
        lines.append("Nothing was changed. Build the module as its publisher did.")
        if strict and self.on_meta:
            lines.append("Create those tensors on a real device, or publish the module itself.")
        if not self.conflicts:
            lines.append("With strict=False, the keys that match are attached.")
        raise InvalidArgumentError("\n".join([f"the module does not match {name!r}.", *lines]))


def _equal(a: Any, b: Any) -> bool:
    return bool(a.dtype == b.dtype and a.shape == b.shape and a.cpu().equal(b.cpu()))


def _readonly(x: Any) -> bool:
    return _core._is_readonly(x.data)


def _dressed(old: Any, new: Any) -> Any:
    """The new memory as the kind of tensor that the old one is."""
    torch = sys.modules["torch"]
    if not isinstance(old, torch.nn.Parameter):
        return new
    parameter = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
    vars(parameter).update(vars(old))
    return parameter


def _bind(match: _Match, copy: bool) -> None:
    # Tensors that are one on either side become one.
    made: dict[tuple[Any, ...], Any] = {}
    replacements = {}
    torch = sys.modules["torch"]
    for key, old, new in match.pairs.values():
        if copy and not old.is_meta:
            if _identity(old) != _identity(new):
                # A forward pass in inference mode may have made it.
                with torch.inference_mode():
                    _distinct(old).copy_(_distinct(new, old))
            continue
        # A checkpoint may have a mask as floats where the module has bools.
        dtype = new.dtype if _is_fractional(old) == _is_fractional(new) else old.dtype
        kind = _identity(new), type(old), dtype
        if kind not in made:
            private = copy or (ATTRIBUTE in key and key not in match.views)
            made[kind] = _dressed(old, new.to(dtype, copy=private))
        replacements[id(old)] = made[kind]
    devices = {x.device for x in replacements.values() if x.dim()}
    if len(devices) == 1 and not copy:
        for key, x in match.unsaved.items():
            if id(x) not in replacements and not x.is_meta and ATTRIBUTE not in key:
                replacements[id(x)] = x.to(*devices)
    for slot in match.slots:
        if id(slot.tensor) in replacements:
            slot.set(replacements[id(slot.tensor)])
    for rnn in {slot.owner for slot in match.slots if isinstance(slot.owner, torch.nn.RNNBase)}:
        # Its next call would otherwise see new weights, and move them into a buffer of its own.
        rnn._flat_weight_refs = [x if x is None else weakref.ref(x) for x in rnn._flat_weights]
    for owner, state in match.extra:
        owner.set_extra_state(state)


def attach(
    name: str | bytes,
    module: Module,
    *,
    copy: bool = False,
    strict: bool = True,
    timeout: float | None = 10.0,
) -> Module:
    """Binds `module`, usually built on the meta device, to a published module or state dict.

    Its tensors become the shared memory, with that memory's device and dtype. `copy=True` copies
    into its present tensors, which keep their addresses. `strict=False` allows keys that only one
    side has. `timeout` is the wait for the name to appear. An error changes nothing.
    """
    torch: Any = sys.modules.get("torch")
    if not (torch and isinstance(module, torch.nn.Module)):
        raise InvalidArgumentError(
            f"attach takes a torch module, not {type(module).__qualname__!r}. "
            "cudashare.open(name) gives the tensors alone."
        )
    values = _core.open(name, timeout=timeout, framework="torch")
    if not isinstance(values, dict):
        raise InvalidArgumentError(
            f"{name!r} is published as a {type(values).__name__}. Publish a module or a state dict."
        )
    # A publisher that dies before its weights are finished must not leave a half-updated model.
    _core.wait(values)
    match = _Match(module, values, copy)
    match.check(name, strict)
    with torch.no_grad():
        _bind(match, copy)
    if left := [repr(slot.key) for slot in slots(module) if slot.tensor.is_meta]:
        warnings.warn(f"attach left these on the meta device: {_listed(left)}", stacklevel=2)
    return module
