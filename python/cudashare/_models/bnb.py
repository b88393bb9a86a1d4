"""What is special to bitsandbytes, whose tensors do not say that they are quantised.

Their bytes mean something only in its layers, and with statistics that a state dict has under keys
of their own.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Container
from typing import Any

from .._frameworks.adapters import is_instance
from .._frameworks.empty import empty
from .tensors import Unusable, is_tensor

_HOME = "bitsandbytes.nn"
_SETTINGS = "quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"
_SETTINGS_STEP = 512
_STATISTICS = "absmax", "quant_map", "nested_absmax", "nested_quant_map", *_SETTINGS


def _is_4bit(x: object) -> bool:
    return is_instance(x, _HOME, "Params4bit")


def is_weight(x: object) -> bool:
    return _is_4bit(x) or is_instance(x, _HOME, "Int8Params")


def is_quantised(x: Any) -> bool:
    if _is_4bit(x):
        return bool(x.bnb_quantized or x.quant_state is not None)
    return is_weight(x) and x.dtype == sys.modules["torch"].int8


def shape(x: Any) -> Any:
    """The shape of the values that it stands for."""
    return x.quant_state.shape if _is_4bit(x) and x.quant_state is not None else x.shape


def _scales(weight: Any, layer: Any) -> Any:
    """A layer's first forward pass takes them from its weight."""
    scales = getattr(weight, "SCB", None)
    return getattr(getattr(layer, "state", None), "SCB", None) if scales is None else scales


def fields(x: Any, layer: Any) -> dict[str, Any] | None:
    """All that gives a quantised weight, or its statistics, their meaning."""
    if is_instance(x, "bitsandbytes.functional", "QuantState"):
        return dict(vars(x))
    if not is_quantised(x):
        return None
    return {"data": x.data, "statistics": x.quant_state if _is_4bit(x) else _scales(x, layer)}


def state_dict(module: Any, *, to_publish: bool) -> dict[str, Any]:
    """`module.state_dict(keep_vars=True)`, with the statistics only if it is `to_publish`.

    The layers' own way to save would undo their packing for a CPU, which changes their values, and
    would make tensors that cannot be shared in place.
    """
    layers = [
        layer
        for layer in (module.modules() if _HOME in sys.modules else ())
        if type(layer)._save_to_state_dict.__module__.startswith(_HOME)
    ]
    made: dict[int, Any] = {}

    def save(layer: Any, saved: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        sys.modules["torch"].nn.Module._save_to_state_dict(layer, saved, prefix, keep_vars)
        if to_publish and is_quantised(layer.weight):
            saved.update({prefix + key: x for key, x in _statistics(layer, made).items()})

    try:
        for layer in layers:
            vars(layer)["_save_to_state_dict"] = functools.partial(save, layer)
        saved: dict[str, Any] = module.state_dict(keep_vars=True)
    finally:
        for layer in layers:
            vars(layer).pop("_save_to_state_dict", None)
    if sizes := {key: x.numel() for key, x in saved.items() if id(x) in made}:
        block = empty(sum(sizes.values()), dtype="uint8", device="cpu", framework="torch")
        for key, part in zip(sizes, block.split(list(sizes.values()))):
            saved[key] = part.view(saved[key].shape).copy_(saved[key])
    return saved


def _statistics(layer: Any, made: dict[int, Any]) -> dict[str, Any]:
    """As bitsandbytes saves them. `made` gets the bytes of settings, which no layer holds."""
    torch, weight = sys.modules["torch"], layer.weight
    if _is_4bit(weight):
        state = weight.quant_state
        # These keys cannot describe that packing. The weight's own attributes do.
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return {}
        found = {f"weight.{key}": x for key, x in state.as_dict(packed=True).items()}
        if state.nested:
            found["weight.nested_quant_map"] = state.state2.code
        key = f"weight.quant_state.bitsandbytes__{state.quant_type}"
        # It is JSON with a float in it. Spaces give every version the same length, for `follow`.
        spaces = found[key].new_full([-len(found[key]) % _SETTINGS_STEP], ord(" "))
        settings = found[key] = torch.cat([found[key], spaces])
    elif (scales := _scales(weight, layer)) is None:
        return {}
    else:
        settings = torch.zeros((), dtype=torch.uint8, device="cpu")
        found = {"SCB": scales, "weight_format": settings}
    made[id(settings)] = settings
    return found


def quantised_keys(state: dict[Any, Any]) -> list[str]:
    """The keys of a state dict's quantised weights, and of their statistics."""
    found = []
    for key in [key for key in state if isinstance(key, str) and key.endswith((*_SETTINGS, "SCB"))]:
        weight = key.rpartition(".quant_state.")[0]
        found += [weight, *(f"{weight}.{name}" for name in _STATISTICS)] if weight else [key]
    return [key for key in found if key in state]


def assembled(values: dict[Any, Any], own: Container[str]) -> dict[Any, Any]:
    """With each weight's statistics inside it, unless the module has tensors of their keys."""
    values = dict(values)
    for key in [key for key in values if isinstance(key, str) and key in own]:
        x, layer = values[key], key.removesuffix("weight")
        if any(f"{key}.{name}" in values and f"{key}.{name}" not in own for name in _SETTINGS):
            kind, names = "Linear4bit", {name: f"{key}.{name}" for name in _STATISTICS}
        elif layer != key and f"{layer}SCB" in values and f"{layer}SCB" not in own:
            kind, names = "Linear8bitLt", {name: layer + name for name in ("SCB", "weight_format")}
        elif is_weight(x):
            kind, names = "", {}
        else:
            continue
        found = {name: values.pop(at) for name, at in names.items() if at in values}
        if _HOME not in sys.modules:
            values[key] = Unusable(
                f"is quantised by bitsandbytes: import bitsandbytes, and make its layer a {kind}"
            )
        elif is_tensor(x):
            values[key] = _assembled(x, found)
    return values


def _assembled(x: Any, found: dict[str, Any]) -> Any:
    torch, layers = sys.modules["torch"], sys.modules[_HOME]
    if _is_4bit(x) and x.quant_state is not None:
        return x
    if not found:
        if not is_quantised(x):
            return x.data
        if (scales := getattr(x, "SCB", None)) is None:
            return Unusable("is quantised by bitsandbytes, and published without its statistics")
        found = {"SCB": scales}
    # A checkpoint may have been converted to another dtype, which the kernels would not notice.
    damaged = "or its statistics are not as bitsandbytes makes them: do not convert their dtype"
    if "SCB" in found:
        scales = found["SCB"]
        if int(found.get("weight_format", 0)):
            return Unusable("is not in bitsandbytes' row format")
        if (x.dtype, scales.dtype, scales.shape) != (torch.int8, torch.float32, x.shape[:1]):
            return Unusable(damaged)
        return layers.Int8Params(x.data, requires_grad=False, CB=x.data, SCB=scales)
    try:
        weight = layers.Params4bit.from_prequantized(x.data, dict(found), device=x.device)
    except (KeyError, ValueError) as error:
        return Unusable(f"is published with statistics that bitsandbytes refuses ({error!r})")
    floats = {part.dtype for part in found.values() if part.is_floating_point()}
    is_sound = floats == {torch.float32} and x.nbytes == (shape(weight).numel() + 1) // 2
    return weight if is_sound else Unusable(damaged)


def why_unfit(old: Any, new: Any) -> str:
    """Why the layer would misread `new`, where one of the two is a weight of bitsandbytes."""
    if not is_weight(new):
        return "is a weight of bitsandbytes here, and not quantised by it as published"
    if not is_weight(old) or _is_4bit(old) != _is_4bit(new):
        layer = "Linear4bit" if _is_4bit(new) else "Linear8bitLt"
        return f"is quantised by bitsandbytes as published: make its layer a {layer}"
    if getattr(old, "has_fp16_weights", False):
        return "is quantised as published: make its layer with has_fp16_weights=False"
    return ""


def dressed(old: Any, new: Any, convert: Callable[[Any], Any]) -> Any:
    """The quantised `new`, each tensor of it converted, as a weight of the layer that has `old`."""

    def converted(state: Any) -> Any:
        if (inner := fields(state, None)) is None:
            return convert(state) if is_tensor(state) else state
        state = copy.copy(state)
        vars(state).update({name: converted(x) for name, x in inner.items()})
        return state

    weight = sys.modules["torch"].Tensor._make_subclass(type(old), convert(new.data), False)
    vars(weight).update({**vars(old), **vars(new)})
    if _is_4bit(new):
        weight.module, weight.quant_state = old.module, converted(new.quant_state)
    else:
        weight.CB, weight.SCB = weight.data, convert(new.SCB)
    return weight


def caches(layer: Any, weight: Any) -> list[tuple[Any, str, Any]]:
    """What a layer keeps of its weight: each object, its attribute, and the value for this one."""
    if _is_4bit(weight):
        names = "quant_state", "quant_storage"
        return [(layer, name, getattr(weight, name)) for name in names if hasattr(layer, name)]
    if not (is_weight(weight) and is_instance(layer, _HOME, "Linear8bitLt")):
        return []
    # A forward pass reads `CB`, which a move to another device leaves apart from the weight's data.
    data, scales = (weight.data, _scales(weight, layer)) if is_quantised(weight) else (None, None)
    own = [] if getattr(weight, "CB", None) is None else [(weight, "CB", data)]
    return [(layer.state, "CB", data), (layer.state, "SCB", scales), *own]
