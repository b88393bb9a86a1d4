"""A torch module as a flat dict of its tensors, and a module bound to such a dict."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from . import _core
from .errors import InvalidArgumentError

Module = TypeVar("Module")
# In the key of a tensor that is neither a parameter nor a buffer. Either side may lack it.
_ATTRIBUTE = "__dict__."
_MOST_KEYS_SHOWN = 100


class _Slot(NamedTuple):
    """An attribute of a module that holds a tensor."""

    key: str
    owner: Any
    attribute: str
    tensor: Any


def _is_tensor(x: object) -> bool:
    return isinstance(x, sys.modules["torch"].Tensor)


def _modules(module: Any) -> Iterator[tuple[str, Any]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        yield path and f"{path}.", owner


def _slots(module: Any) -> Iterator[_Slot]:
    strided = sys.modules["torch"].strided
    for prefix, owner in _modules(module):
        for attribute, x in (*owner._parameters.items(), *owner._buffers.items()):
            if x is not None:
                yield _Slot(prefix + attribute, owner, attribute, x)
        for attribute, x in vars(owner).items():
            if _is_tensor(x) and x.layout == strided:
                yield _Slot(prefix + _ATTRIBUTE + attribute, owner, attribute, x)


def _unsaved(slots: Iterable[_Slot], saved: dict[str, Any]) -> dict[str, Any]:
    """The non-persistent buffers and plain attributes. A hook may have renamed the others."""
    known = {id(x) for x in saved.values()}
    return {s.key: s.tensor for s in slots if s.key not in saved and id(s.tensor) not in known}


def state_of(module: Any) -> dict[str, Any]:
    """Its state dict, and the tensors that a state dict leaves out."""
    saved = module.state_dict(keep_vars=True)
    unsaved = _unsaved(_slots(module), saved).items()
    return {**saved, **{k: x for k, x in unsaved if not (_ATTRIBUTE in k and x.is_meta)}}


def _identity(x: Any) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    return x.data_ptr() or id(x), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def _is_fractional(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def _listed(keys: list[str]) -> str:
    more = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(keys[:_MOST_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")


class _Match:
    """Pairs a module's tensors with published ones, and changes nothing."""

    def __init__(self, module: Any, values: dict[Any, Any], copy: bool) -> None:
        self.slots = list(_slots(module))
        saved = module.state_dict(keep_vars=True)
        self.unsaved = _unsaved(self.slots, saved)
        # For each of the module's tensors, by id: its key, itself and the published one.
        self.pairs: dict[int, tuple[str, Any, Any]] = {}
        self.conflicts: list[str] = []
        extra = {f"{prefix}_extra_state": owner for prefix, owner in _modules(module)}
        self.extra = [(extra[k], values[k]) for k in saved if k in extra and k in values]
        self.held = {id(slot.tensor) for slot in self.slots}
        own = {**{slot.key: slot.tensor for slot in self.slots}, **saved}
        for key, old in own.items():
            if key in values and key not in extra:
                self._pair(key, old, values[key], copy)
        absent = [k for k, x in own.items() if k not in values and id(x) not in self.pairs]
        self.missing = [repr(k) for k in absent if k in saved]
        self.on_meta = [repr(k) for k in absent if k in self.unsaved and own[k].is_meta]
        # A model of transformers lists the obsolete keys that its checkpoints may have.
        spare = [_ATTRIBUTE, *(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or [])]
        foreign = [k for k in values if k not in own]
        self.unexpected = [repr(k) for k in foreign if not any(re.search(p, str(k)) for p in spare)]

    def _pair(self, key: str, old: Any, new: Any, copy: bool) -> None:
        first, _, tied = self.pairs.setdefault(id(old), (key, old, new))
        if id(old) not in self.held:
            why = "is made by a state dict hook, and is no tensor of the module"
        elif not _is_tensor(new):
            why = f"is published as a {type(new).__name__}"
        elif _ATTRIBUTE in key and not old.is_meta and old.shape != new.shape:
            del self.pairs[id(old)]
            return
        elif sys.modules["torch"].nn.parameter.is_lazy(old):
            why = "is lazy: run the module once first"
        elif old.shape != new.shape:
            why = f"has shape {list(old.shape)} here and {list(new.shape)} as published"
        elif _is_fractional(old) != _is_fractional(new) and key not in self.unsaved:
            why = f"is {old.dtype} here and {new.dtype} as published"
        elif _is_tensor(tied) and _identity(tied) != _identity(new) and not _equal(tied, new):
            why = f"is tied to {first!r} here, and differs from it as published"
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
    for _, old, new in match.pairs.values():
        if copy and not old.is_meta:
            if _identity(old) != _identity(new):
                old.copy_(new)
            continue
        # A checkpoint may have a mask as floats where the module has bools.
        dtype = new.dtype if _is_fractional(old) == _is_fractional(new) else old.dtype
        kind = _identity(new), type(old), dtype
        if kind not in made:
            made[kind] = _dressed(old, new.to(dtype, copy=copy))
        replacements[id(old)] = made[kind]
    devices = {x.device for x in replacements.values() if x.dim()}
    if len(devices) == 1 and not copy:
        for key, x in match.unsaved.items():
            if id(x) not in replacements and not x.is_meta and _ATTRIBUTE not in key:
                replacements[id(x)] = x.to(*devices)
    for slot in match.slots:
        if id(slot.tensor) in replacements:
            setattr(slot.owner, slot.attribute, replacements[id(slot.tensor)])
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
    if left := [repr(slot.key) for slot in _slots(module) if slot.tensor.is_meta]:
        warnings.warn(f"attach left these on the meta device: {_listed(left)}", stacklevel=2)
    return module
