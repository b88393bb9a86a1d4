"""Where a torch module keeps its tensors, and the flat dict that it is shared as."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import bnb

# In the key of a tensor that is neither a parameter nor a buffer. Either side may lack it.
ATTRIBUTE = "__dict__."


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
    torch = sys.modules["torch"]
    for prefix, owner in modules(module):
        for attribute, x in (*owner._parameters.items(), *owner._buffers.items()):
            if x is not None:
                yield Slot(prefix + attribute, owner, attribute, x)
        for attribute, value in vars(owner).items():
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                yield Slot(prefix + ATTRIBUTE + attribute, owner, attribute, value)
            elif type(value) in (list, tuple, dict) and attribute not in (
                "_parameters",
                "_buffers",
            ):
                for at, x in value.items() if type(value) is dict else enumerate(value):
                    if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                        key = f"{prefix}{ATTRIBUTE}{attribute}[{at!r}]"
                        yield Slot(key, owner, attribute, x, (at,))


def unsaved(all: Iterable[Slot], saved: dict[str, Any]) -> dict[str, Any]:
    """The non-persistent buffers and plain attributes. A hook may have renamed the others."""
    known = {id(x) for x in saved.values()}
    return {s.key: s.tensor for s in all if s.key not in saved and id(s.tensor) not in known}


def state_of(module: Any) -> dict[str, Any]:
    """Its state dict, and the tensors that a state dict leaves out. The core calls this."""
    saved = bnb.state_dict(module, to_publish=True)
    others = unsaved(slots(module), saved).items()
    return {**saved, **{k: x for k, x in others if not (ATTRIBUTE in k and x.is_meta)}}
