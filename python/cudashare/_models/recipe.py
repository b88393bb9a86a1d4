"""The class and the configs of a transformers model, from texts that another process wrote."""

from __future__ import annotations

import copy
import json
import sys
from typing import Any

from ..errors import InvalidArgumentError
from .configs import CONFIG, GENERATION

# Fields that name code or files to load, and those through which another field could set them.
_DROPPED = {"auto_map", "custom_pipelines", "kernel_config", "transformers_weights"}
_DROPPED |= {"attribute_map", "sub_configs", "name_or_path", "_name_or_path"}
# Others, "flash_attention_2" among them, may be fetched from the hub.
_BUILT_IN = "eager", "sdpa"
_LABELS = "id2label", "label2id"
# Options that are for `from_pretrained`, even if the config has a field of that name.
_LOADING = {"dtype", "torch_dtype", "device_map", "key_mapping", "ignore_mismatched_sizes"}
_LOADING |= {"attn_implementation", "trust_remote_code", "use_kernels", "output_loading_info"}
_OWN_CONFIG = "Pass config=, such as AutoConfig.from_pretrained(folder)."


def _is_dropped(key: str, value: object) -> bool:
    if key.lstrip("_").startswith(("attn_implementation", "experts_implementation")):
        return value not in _BUILT_IN
    return key in _DROPPED or key.startswith("__")


def _harmless(x: Any) -> Any:
    if isinstance(x, dict):
        kept = ((k, it) for k, it in x.items() if not _is_dropped(k, it))
        return {k: it if k in _LABELS else _harmless(it) for k, it in kept}
    return [_harmless(it) for it in x] if isinstance(x, list) else x


def _fetching(x: Any) -> str | None:
    """A field that cannot be left out, and for which something outside the name would be loaded."""
    if not isinstance(x, dict):
        return next(filter(None, map(_fetching, x)), None) if isinstance(x, list) else None
    # timm takes "hf-hub:owner/model", and transformers looks up a backbone that has no config.
    is_described = x.get("backbone_config") or x.get("model_type") == "timm_backbone"
    for key in "backbone", "architecture", "checkpoint_path":
        if isinstance(value := x.get(key), str) and (
            ":" in value or not (key == "architecture" or (key == "backbone" and is_described))
        ):
            return f"{key}={value!r}"
    # Quantisers get kernels from the hub. One that the caller has imported is the caller's choice.
    if isinstance(quantised := x.get("quantization_config"), dict):
        method = quantised.get("quant_method") or "bitsandbytes"
        if method != "bitsandbytes":
            return f"quant_method={method!r}"
        if method not in sys.modules:
            return f"quant_method={method!r} (not imported here)"
    return _fetching([it for key, it in x.items() if key not in _LABELS])


def _fields(name: object, meta: object, file: str) -> dict[str, Any] | None:
    if not isinstance(meta, dict) or meta.get(file) is None:
        return None
    try:
        fields = _harmless(json.loads(meta[file]))
        if not isinstance(fields, dict):
            raise TypeError("it is no JSON object")
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"the {file} of {name!r} cannot be read: {error}. Publish an intact one, or pass "
            f"{file.removesuffix('.json')}=."
        ) from None
    # It is how infinities are saved.
    decode = getattr(sys.modules["transformers"].PretrainedConfig, "_decode_special_floats", dict)
    return dict(decode(fields))


def _is_model(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, sys.modules["transformers"].PreTrainedModel)


def check_class(cls: object) -> None:
    is_auto = isinstance(cls, type) and getattr(cls, "_model_mapping", None) is not None
    if not (cls is None or is_auto or _is_model(cls)):
        shown = cls.__name__ if isinstance(cls, type) else f"a {type(cls).__name__}"
        raise InvalidArgumentError(
            f"cls takes a model class of transformers or an Auto class, not {shown}. "
            "cudashare.attach(name, module) takes any module."
        )


def _named_class(name: object, architectures: Any) -> Any:
    transformers = sys.modules["transformers"]
    if not architectures:
        return transformers.AutoModel
    for it in architectures if isinstance(architectures, (list, tuple)) else ():
        if isinstance(it, str) and _is_model(cls := getattr(transformers, it, None)):
            return cls
    raise InvalidArgumentError(
        f"{name!r} is a {architectures!r}, which transformers {transformers.__version__} does not "
        "have. Code that a config names is never loaded: import the class, and pass it as cls."
    )


def _built_config(name: object, cls: Any, fields: dict[str, Any]) -> Any:
    if field := _fetching(fields):
        raise InvalidArgumentError(
            f"the config of {name!r} has {field}, for which transformers may fetch files or code. "
            f"That takes your own word. {_OWN_CONFIG}"
        )
    transformers = sys.modules["transformers"]
    model_type = fields.get("model_type", "timm_wrapper" if "pretrained_cfg" in fields else None)
    kind = getattr(cls, "config_class", None)
    if kind is None:
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            raise InvalidArgumentError(
                f"{name!r} has the model_type {model_type!r}, which transformers "
                f"{transformers.__version__} does not know. Upgrade it, or pass the class as cls."
            )
        kind = transformers.CONFIG_MAPPING[model_type]
    elif kind.model_type != model_type:
        # The class may be one part of the model, as CLIPVisionModel is.
        parts = {k: it for k, it in fields.items() if isinstance(it, dict)}
        alike = (it for it in parts.values() if it.get("model_type") == kind.model_type)
        fields = parts.get(kind.base_config_key) or next(alike, fields)
    try:
        return kind.from_dict(copy.deepcopy(fields))
    except Exception as error:
        raise InvalidArgumentError(
            f"the config of {name!r} is no valid {kind.__name__}: {error}\n{_OWN_CONFIG}"
        ) from error


def _concrete(name: object, auto: Any, config: Any) -> tuple[Any, Any]:
    """What an Auto class would choose. Its own `from_pretrained` may ask the hub first."""
    if type(config) not in auto._model_mapping:
        raise InvalidArgumentError(
            f"{auto.__name__} has no model for the {type(config).__name__} of {name!r}. "
            "Pass another cls, or none."
        )
    found = auto._model_mapping[type(config)]
    found = found if isinstance(found, (list, tuple)) else [found]
    cls = next((it for it in found if it.__name__ in (config.architectures or ())), found[0])
    if cls.config_class is config.sub_configs.get("text_config", ...):
        whole, config = config, config.get_text_config()
        if quantised := getattr(whole, "quantization_config", None):
            config.quantization_config = quantised
    return cls, config


def recipe(name: object, meta: object, cls: Any, given: dict[str, Any]) -> tuple[Any, Any]:
    """The concrete class, and the options for its `from_pretrained`, with the configs."""
    transformers, options = sys.modules["transformers"], dict(given)
    config, fields = options.pop("config", None), None
    if config is None:
        if (fields := _fields(name, meta, CONFIG)) is None:
            raise InvalidArgumentError(
                f"{name!r} has no {CONFIG} in its meta. It has one if `serve` finds that file "
                "beside the weights, or if `publish` gets a transformers model whose config is "
                f"JSON of under 4 MiB, and a dict or no meta. {_OWN_CONFIG}"
            )
        cls = cls or _named_class(name, fields.get("architectures"))
        config = _built_config(name, cls, fields)
    elif isinstance(config, transformers.PretrainedConfig):
        config = copy.deepcopy(config)
    else:
        source = getattr(cls, "config_class", None) or transformers.AutoConfig
        hub = {"cache_dir", "local_files_only", "revision", "subfolder", "token"} & set(options)
        config = source.from_pretrained(config, **{key: options[key] for key in hub})
    cls = cls or _named_class(name, config.architectures)
    if not _is_model(cls):
        cls, config = _concrete(name, cls, config)
    # `from_pretrained` does this only for a config that it has read itself.
    for key in given:
        if hasattr(config, key) and key not in _LOADING and not key.endswith("config"):
            setattr(config, key, options.pop(key))
    if cls.can_generate() and options.get("generation_config") is None:
        if (generation := _fields(name, meta, GENERATION)) is not None:
            options["generation_config"] = transformers.GenerationConfig.from_dict(generation)
        elif fields is not None:
            # Older checkpoints have these settings in config.json.
            options["generation_config"] = transformers.GenerationConfig.from_model_config(fields)
    return cls, {**options, "config": config}
