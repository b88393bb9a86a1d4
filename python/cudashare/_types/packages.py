"""The classes of well-known packages that no protocol of theirs describes."""

from __future__ import annotations

import sys
from typing import Any

from . import tensors
from .containers import furnish
from .kind import Flat, Kind, derives, find, name_of, require


def _flatten_record(x: Any) -> Flat:
    """One of transformers' caches also names the class of its layers."""
    classes = {name: name_of(it) for name, it in vars(x).items() if isinstance(it, type)}
    return Flat({name: it for name, it in vars(x).items() if name not in classes}, classes)


def _unflatten_record(cls: type, parts: Any, names: Any) -> Any:
    classes = {attribute: find(name) for attribute, name in names.items()}
    require(all(it and kind_of(it) is RECORD for it in classes.values()), "it names another class")
    return furnish(object.__new__(cls), {**parts, **classes})


def _flatten_weight(x: Any) -> Flat:
    """Its layer stays behind. An `Int8Params` may have handed its scales to that layer."""
    state = {name: None if name == "module" else it for name, it in vars(x).items()}
    is_quantised = state.get("bnb_quantized") or not x.dtype.is_floating_point
    return tensors.spread(x, state) if is_quantised else Flat(tensors.bare(x), state)


def _unflatten_encoding(cls: type, data: Any, sequences: Any) -> Any:
    state = {"data": dict(data), "_encodings": None, "_n_sequences": sequences}
    return furnish(object.__new__(cls), state)


def _flatten_tensordict(x: Any) -> Flat:
    """Its context in the pytree registry holds functions."""
    others = {key: x.get(key).tolist() for key, _ in x.non_tensor_items()}
    single = {key: it.data for key, it in x.non_tensor_items() if not hasattr(it, "tensordicts")}
    parts = {key: single.get(key, others.get(key, it)) for key, it in x.items()}
    stacked = [key for key in others if key not in single]
    names = x.names if any(x.names) else None
    return Flat(parts, [tuple(x.batch_size), names, x.device, x.is_locked, list(single), stacked])


def _unflatten_tensordict(cls: Any, parts: Any, context: Any) -> Any:
    size, names, device, is_locked, single, stacked = context
    leaves = {key: it for key, it in parts.items() if key not in (*single, *stacked)}
    require(all(hasattr(it, "is_cuda") for it in leaves.values()), "its parts are not torch's")
    # The tensors may have landed on another device, and must not be copied to this one.
    devices = {it.device for it in leaves.values()} or {None}
    device = devices.pop() if device and len(devices) == 1 else None
    x = cls(leaves, batch_size=size, names=names, device=device)
    for key in single:
        x.set_non_tensor(key, parts[key])
    for key in stacked:
        x.set(key, sys.modules["tensordict"].NonTensorStack.from_list(parts[key]))
    return x.lock_() if is_locked else x


def _flatten_tensorclass(x: Any) -> Flat:
    return Flat({"_tensordict": x._tensordict, **x._non_tensordict})


def _unflatten_tensorclass(cls: Any, parts: Any, _: Any) -> Any:
    others = dict(parts)
    return cls._from_tensordict(others.pop("_tensordict"), others)


RECORD = Kind("record", _flatten_record, _unflatten_record, has_fields=True)
WEIGHT = tensors.ATTRIBUTES._replace(name="weight", flatten=_flatten_weight)
ENCODING = Kind("encoding", lambda x: Flat(dict(x.data), x.n_sequences), _unflatten_encoding)
TENSORDICT = Kind("tensordict", _flatten_tensordict, _unflatten_tensordict, is_tensor=True)
STACK = Kind(
    "stack",
    lambda x: Flat(list(x.tensordicts), [x.stack_dim, x._td_dim_name]),
    lambda cls, parts, dim: cls(*parts, stack_dim=dim[0], stack_dim_name=dim[1]),
    is_tensor=True,
)
TENSORCLASS = Kind("tensorclass", _flatten_tensorclass, _unflatten_tensorclass, True, True)
_KNOWN = [
    ("bitsandbytes", ["Params4bit", "Int8Params"], WEIGHT),
    ("bitsandbytes", ["QuantState"], RECORD),
    ("transformers", ["Cache", "CacheLayerMixin"], RECORD),
    ("transformers", ["BatchEncoding"], ENCODING),
]
_TENSORDICTS = {"TensorDict": TENSORDICT, "LazyStackedTensorDict": STACK}


def kind_of(cls: type) -> Kind | None:
    if cls.__module__.partition(".")[0] == "tensordict" and cls.__name__ in _TENSORDICTS:
        return _TENSORDICTS[cls.__name__]
    if getattr(cls, "_is_tensorclass", False) is True:
        return TENSORCLASS
    return next((kind for home, names, kind in _KNOWN if derives(cls, home, *names)), None)
