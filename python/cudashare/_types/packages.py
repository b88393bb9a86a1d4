"""The classes of well-known packages that no protocol of theirs describes."""

from __future__ import annotations

import sys
from typing import Any

from . import tensors
from .containers import furnish
from .kind import Flat, Kind, UncarriableError, derives, find, name_of, no_way_back, require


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


def _flatten_batch(x: Any) -> Flat:
    """The tokenizer's own results stay behind."""
    state = {name: None if name in ("data", "_encodings") else it for name, it in vars(x).items()}
    return Flat(dict(x.data), state)


def _unflatten_batch(cls: type, data: Any, state: Any) -> Any:
    return furnish(object.__new__(cls), {**state, "data": dict(data)})


def _flatten_tensordict(x: Any) -> Flat:
    """Its context in the pytree registry holds functions."""
    # The levels of lists in each entry that is no tensor.
    depths = {key: it.ndim * hasattr(it, "tensordicts") for key, it in x.non_tensor_items()}
    parts = dict(x.items())
    for key, depth in depths.items():
        parts[key] = parts[key].tolist() if depth else parts[key].data
    names = x.names if any(x.names) else None
    return Flat(parts, [tuple(x.batch_size), names, x.device, x.is_locked, depths])


def _stacked(items: Any, depth: int) -> Any:
    package = sys.modules["tensordict"]
    if not depth:
        return package.NonTensorData(items, batch_size=[])
    return package.NonTensorStack(*(_stacked(item, depth - 1) for item in items))


def _unflatten_tensordict(cls: Any, parts: Any, context: Any) -> Any:
    size, names, device, is_locked, depths = context
    # The tensors may have landed on another device, and must not be copied to this one.
    devices = {it.device for key, it in parts.items() if key not in depths} or {device}
    device = devices.pop() if device and len(devices) == 1 else None
    x = cls({}, batch_size=size, names=names, device=device)
    for key, it in parts.items():
        if depths.get(key) == 0:
            x.set_non_tensor(key, it)
        else:
            x.set(key, _stacked(it, depths[key]) if key in depths else it)
    return x.lock_() if is_locked else x


def _unknown(_: object) -> Flat:
    raise UncarriableError("only its own __init__ could make it")


def _flatten_tensorclass(x: Any) -> Flat:
    return Flat({"_tensordict": x._tensordict, **x._non_tensordict})


def _unflatten_tensorclass(cls: Any, parts: Any, _: Any) -> Any:
    others = dict(parts)
    return cls._from_tensordict(others.pop("_tensordict"), others)


RECORD = Kind("record", _flatten_record, _unflatten_record, has_fields=True)
WEIGHT = tensors.ATTRIBUTES._replace(name="weight", flatten=_flatten_weight)
BATCH = Kind("batch", _flatten_batch, _unflatten_batch)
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
    ("transformers", ["BatchEncoding", "BatchFeature"], BATCH),
    ("tensordict", ["TensorDictBase"], Kind("unknown", _unknown, no_way_back)),
]
_TENSORDICTS = {"TensorDict": TENSORDICT, "LazyStackedTensorDict": STACK}


def kind_of(cls: type) -> Kind | None:
    if cls.__module__.partition(".")[0] == "tensordict" and cls.__name__ in _TENSORDICTS:
        return _TENSORDICTS[cls.__name__]
    if getattr(cls, "_is_tensorclass", False) is True:
        return TENSORCLASS
    return next((kind for home, names, kind in _KNOWN if derives(cls, home, *names)), None)
