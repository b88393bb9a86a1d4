"""Where a torch module keeps its tensors, and the flat dict that it is shared as."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import bnb

# In the key of a tensor that is neither a parameter nor a buffer. Either side may lack it.
ATTRIBUTE = "__dict__."
_SCALARS = frozenset([bool, int, float, str, type(None)])
# The methods that make a state dict, and that find the slots.
_SAVERS = "state_dict", "_save_to_state_dict", "get_extra_state", "named_modules"


class Slot(NamedTuple):
    """An attribute of a module that holds a tensor, itself or at the index in `within`."""

    key: str
    owner: Any
    attribute: str
    tensor: Any
    within: tuple[Any, ...] = ()

    def get(self) -> Any:
        value = (
            self.owner._buffers[self.attribute]
            if self._is_leaf()
            else getattr(self.owner, self.attribute)
        )
        return value[self.within[0]] if self.within else value

    def _is_leaf(self) -> bool:
        """Whether it is a buffer of a bare module. One that stands for a tree has any names."""
        is_bare = type(self.owner) is sys.modules["torch"].nn.Module
        return is_bare and self.attribute in self.owner._buffers

    def set(self, x: Any) -> None:
        if self._is_leaf():
            self.owner._buffers[self.attribute] = x
        elif not self.within:
            setattr(self.owner, self.attribute, x)
        else:
            items, (at,) = getattr(self.owner, self.attribute), self.within
            if type(items) is tuple:
                setattr(self.owner, self.attribute, (*items[:at], x, *items[at + 1 :]))
            else:
                items[at] = x
        if isinstance(rnn := self.owner, sys.modules["torch"].nn.RNNBase):
            # Its next call would otherwise see new weights, and move them into a buffer of its own.
            rnn._flat_weight_refs = [w if w is None else weakref.ref(w) for w in rnn._flat_weights]


def modules(module: Any) -> Iterator[tuple[str, Any]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        yield path and f"{path}.", owner


def slots(module: Any) -> Iterator[Slot]:
    for prefix, owner in modules(module):
        for attribute, x in (*owner._parameters.items(), *owner._buffers.items()):
            if x is not None:
                yield Slot(prefix + attribute, owner, attribute, x)
        yield from _attributes(prefix, owner)


@functools.cache
def _own_attributes() -> frozenset[str]:
    """Those that every module has. None holds a plain tensor."""
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _attributes(prefix: str, owner: Any) -> list[Slot]:
    torch, found, scope, usual = sys.modules["torch"], [], vars(owner), _own_attributes()
    for attribute in [name for name in scope if name not in usual]:
        value = scope[attribute]
        if (kind := type(value)) in _SCALARS:
            continue
        if kind in (list, tuple, dict):
            for at, x in value.items() if kind is dict else enumerate(value):
                if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                    key = f"{prefix}{ATTRIBUTE}{attribute}[{at!r}]"
                    found.append(Slot(key, owner, attribute, x, (at,)))
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            found.append(Slot(prefix + ATTRIBUTE + attribute, owner, attribute, value))
    return found


def unsaved(all: Iterable[Slot], saved: dict[str, Any]) -> dict[str, Any]:
    """The non-persistent buffers and plain attributes. A hook may have renamed the others."""
    known = {id(x) for x in saved.values()}
    return {s.key: s.tensor for s in all if s.key not in saved and id(s.tensor) not in known}


def _saves_as_usual(cls: Any) -> bool:
    base = sys.modules["torch"].nn.Module
    return all(getattr(cls, name) is getattr(base, name) for name in _SAVERS)


def _gather(
    prefix: str, owner: Any, saved: dict[str, Any], others: list[Slot], usual: set[type]
) -> bool:
    """Adds its state dict and its other slots. False if a hook or a method has a say in that."""
    scope = vars(owner)
    if type(owner) not in usual and not _saves_as_usual(type(owner)):
        return False
    usual.add(type(owner))
    has_hooks = scope["_state_dict_hooks"] or scope.get("_state_dict_pre_hooks")
    if has_hooks or not scope.keys().isdisjoint(_SAVERS):
        return False
    for name, x in scope["_parameters"].items():
        if x is not None:
            saved[prefix + name] = x
    for name, x in scope["_buffers"].items():
        if x is not None and name in scope["_non_persistent_buffers_set"]:
            others.append(Slot(prefix + name, owner, name, x))
        elif x is not None:
            saved[prefix + name] = x
    others += _attributes(prefix, owner)
    for name, child in scope["_modules"].items():
        if child is not None and not _gather(f"{prefix}{name}.", child, saved, others, usual):
            return False
    return True


def state_of(module: Any) -> dict[str, Any]:
    """Its state dict, and the tensors that a state dict leaves out. The core calls this.

    A trainer's push waits for it, so an ordinary module is walked once, and not by `state_dict`.
    """
    saved: dict[str, Any] = {}
    found: list[Slot] = []
    if not _gather("", module, saved, found, set()):
        saved, found = bnb.state_dict(module, to_publish=True), list(slots(module))
    others = unsaved(found, saved).items() if found else ()
    return {**saved, **{k: x for k, x in others if not (ATTRIBUTE in k and x.is_meta)}}
