"""Subclasses of `Parameter`, which torch pickles as plain ones.

The packed bytes of a quantised weight would then pass for its values.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from operator import methodcaller
from typing import Any

torch: Any = sys.modules.get("torch")


def subclasses(kind: Any) -> Iterator[type]:
    """Those that have no way of their own to be pickled."""
    for child in kind.__subclasses__():
        if child.__reduce_ex__ is kind.__reduce_ex__:
            yield child
            yield from subclasses(child)


def _has_name(kind: type) -> bool:
    module: Any = sys.modules.get(kind.__module__)
    path = kind.__qualname__.split(".")
    return functools.reduce(lambda at, name: getattr(at, name, None), path, module) is kind


def reduce(x: Any) -> Any:
    kind = type(x)
    with torch._C.DisableTorchFunctionSubclass():
        data = x.data
    # A class that pickle cannot name goes as it did.
    if type(data) is not torch.Tensor or not _has_name(kind):
        return x.__reduce_ex__(2)
    make = methodcaller("_make_subclass", kind, data, x.requires_grad)
    # The state comes after the tensor, since it may refer to the tensor's module.
    has_setter = kind.__setstate__ is not torch.Tensor.__setstate__
    setter = None if has_setter else torch._utils._set_obj_state
    return make, (torch.Tensor,), torch._utils._get_obj_state(x) or None, None, None, setter
