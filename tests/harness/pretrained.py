"""Tiny transformers models with random weights, for a child that has the kit."""

import contextlib
import json
import logging
import warnings

import torch
import transformers

import cudashare
from harness.kit import DEVICE

transformers.logging.disable_progress_bar()

_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 32}
_TEXT = {**_SIZES, "vocab_size": 64}
_WHISPER = {"d_model": 16, "vocab_size": 64, "num_mel_bins": 4, "max_source_positions": 8}
_WHISPER |= {f"{it}_token_id": 1 for it in ("pad", "bos", "eos", "decoder_start")}
for _side in "encoder", "decoder":
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 32}
_GPT = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
_WAVE = {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
_WAVE |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
MODELS = {
    "bert": ("BertForMaskedLM", _TEXT),
    "gpt2": ("GPT2LMHeadModel", {**_GPT, "vocab_size": 64}),
    "llama": ("LlamaForCausalLM", _TEXT),
    "mixtral": ("MixtralForCausalLM", {**_TEXT, "num_key_value_heads": 2, "num_local_experts": 2}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "vocab_size": 64}),
    "vit": ("ViTForImageClassification", {**_SIZES, "image_size": 16, "patch_size": 8}),
    "resnet": ("ResNetForImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1]}),
    "whisper": ("WhisperForConditionalGeneration", {**_WHISPER, "begin_suppress_tokens": None}),
    "wav2vec2": ("Wav2Vec2ForCTC", {**_TEXT, **_WAVE}),
}
_SHAPES = {"pixel_values": (1, 3, 16, 16), "input_features": (1, 4, 16), "input_values": (1, 200)}


def built(kind):
    name, fields = MODELS[kind]
    cls = getattr(transformers, name)
    return cls(cls.config_class(**fields)).eval()


def saved(kind, folder, **options):
    """Saves a new model, and loads it the usual way."""
    net = built(kind)
    if net.can_generate():
        net.generation_config.max_new_tokens = 3
    net.save_pretrained(folder)
    return type(net).from_pretrained(folder, **options).to(DEVICE)


def ids():
    return torch.arange(2, 10, device=DEVICE)[None]


@torch.no_grad()
def output(net):
    inputs = {"decoder_input_ids": ids()} if net.config.is_encoder_decoder else {}
    if shape := _SHAPES.get(net.main_input_name):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        inputs[net.main_input_name] = values.to(DEVICE, net.dtype)
    else:
        inputs["input_ids"] = ids()
    return net(**inputs)[0].flatten().tolist()


def private(net):
    """The keys of its state dict whose memory is not that of what is published."""

    def is_shared(x):
        try:
            return cudashare.info(x).name == "net"
        except cudashare.InvalidArgumentError:
            return False

    return [key for key, x in net.state_dict().items() if not is_shared(x)]


def ties(net):
    keys = {}
    for key, x in net.named_parameters(remove_duplicate=False):
        keys.setdefault(id(x), []).append(key)
    return sorted(sorted(it) for it in keys.values() if len(it) > 1)


def devices(net):
    return {x.device.type for x in (*net.parameters(), *net.buffers())}


def load(*arguments, **options):
    """The model, and all that was warned of or logged meanwhile."""
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    with contextlib.ExitStack() as stack:
        transformers.logging.add_handler(handler)
        stack.callback(logging.getLogger("transformers").removeHandler, handler)
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", cudashare.CopyWarning)
        net = cudashare.load_pretrained("net", *arguments, **options)
    return net, said + [f"{it.category.__name__}: {it.message}" for it in caught]


def meta():
    return cudashare.info(cudashare.open("net")).meta


def publish_with(net, **fields):
    """Publishes it under a config that has these fields."""
    config = {**net.config.to_dict(), "architectures": [type(net).__name__], **fields}
    cudashare.publish("net", net, copy=True, meta={"config.json": json.dumps(config)})
