"""The configs of a transformers model, as the texts of their files in `meta`."""

from __future__ import annotations

import contextlib
import copy
import json
import sys
import weakref
from typing import Any

from .keys import unwrapped

CONFIG, GENERATION = "config.json", "generation_config.json"
_MAX_META = 4 << 20
# No value takes more than this in an encoded meta, beside its text or its bytes.
_NODE = 32

# By model: the contents of its configs when it was last published, and their texts.
_known: weakref.WeakKeyDictionary[Any, tuple[Any, dict[str, str]]] = weakref.WeakKeyDictionary()


def _contents(config: Any) -> dict[str, Any]:
    """Its attributes. The `==` of a nested config may skip some, so those become dicts too."""
    return {k: _contents(x) if hasattr(x, "to_dict") else x for k, x in vars(config).items()}


def _serialised(model: Any) -> dict[str, str]:
    texts = {}
    with contextlib.suppress(Exception):
        # FSDP2 and parametrizations give a module a class of their own making.
        kind = next(it for it in type(model).__mro__ if not it.__module__.startswith("torch."))
        fields = {**json.loads(model.config.to_json_string()), "architectures": [kind.__name__]}
        texts[CONFIG] = json.dumps(fields)
        if generation := getattr(model, "generation_config", None):
            fields = json.loads(generation.to_json_string())
            fields.pop("compile_config", None)
            texts[GENERATION] = json.dumps(fields)
    return texts


def _texts(model: Any) -> dict[str, str]:
    configs = model.config, vars(model).get("generation_config")
    contents = type(model), [_contents(it) for it in configs if it is not None]
    known = _known.get(model)
    if known is None or known[0] != contents:
        known = _known[model] = copy.deepcopy(contents), _serialised(model)
    return known[1]


def _size(x: object) -> int:
    """At least the bytes that it takes in a meta."""
    if isinstance(x, str):
        return _NODE + len(x) * (1 if x.isascii() else 4)
    if isinstance(x, dict):
        return _NODE + sum(map(_size, x)) + sum(map(_size, x.values()))
    if isinstance(x, (list, tuple)):
        return _NODE + sum(map(_size, x))
    return _NODE + sys.getsizeof(x) + (_size(vars(x)) if hasattr(x, "__dict__") else 0)


def with_configs(meta: object, x: object) -> object:
    """`meta` with the configs of `x`, if that is a transformers model and they can go there."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not isinstance(x, sys.modules["torch"].nn.Module):
        return meta
    if isinstance(model := unwrapped(x), base) and (meta is None or isinstance(meta, dict)):
        # A config may hold anything, and the weights are of use without it.
        with contextlib.suppress(Exception):
            whole = copy.copy(meta) if meta is not None else {}
            whole.update({k: text for k, text in _texts(model).items() if k not in whole})
            if whole and _size(whole) <= _MAX_META:
                return whole
    return meta
