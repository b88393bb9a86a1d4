"""Small quantised models, for a child with torch, torchao and bitsandbytes."""

import bitsandbytes as bnb
import torch
from torch import nn
from torchao import quantization as ao

from harness.kit import DEVICE, cudashare

WIDTH = 128
_OPTIONS = {"set_inductor_config": False}
TORCHAO = {
    "int8": lambda: ao.Int8WeightOnlyConfig(**_OPTIONS),
    "int8 dynamic": lambda: ao.Int8DynamicActivationInt8WeightConfig(**_OPTIONS),
    "intx": lambda: ao.IntxWeightOnlyConfig(weight_dtype=torch.int4),
    "float8": lambda: ao.Float8WeightOnlyConfig(**_OPTIONS),
    "float8 dynamic": lambda: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), **_OPTIONS
    ),
    "int4": lambda: ao.Int4WeightOnlyConfig(
        32, int4_packing_format="tile_packed_to_4d", **_OPTIONS
    ),
}
BNB = {
    "nf4": {"quant_type": "nf4", "compress_statistics": False},
    "nf4 nested": {"quant_type": "nf4", "compress_statistics": True},
    "fp4": {"quant_type": "fp4", "compress_statistics": False},
    "fp4 nested": {"quant_type": "fp4", "compress_statistics": True},
    "nf4 as floats": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
    "8bit": {"has_fp16_weights": False},
    "8bit unquantised": {"has_fp16_weights": True},
}


def _layer(kind, outputs):
    if kind not in BNB:
        return nn.Linear(WIDTH, outputs)
    make = bnb.nn.Linear8bitLt if kind.startswith("8bit") else bnb.nn.Linear4bit
    layer = make(WIDTH, outputs, **BNB[kind])
    # On some CPUs a first forward pass would repack the weight in private memory.
    layer.support_avx512bf16_for_cpu = False
    return layer.requires_grad_(False)


def unquantised(kind, device, tied=False, outputs=WIDTH):
    with torch.device(device):
        net = nn.Sequential(nn.Embedding(WIDTH, WIDTH), _layer(kind, WIDTH), _layer(kind, outputs))
    if tied:
        net[2].weight = net[1 if kind in BNB else 0].weight
    return (net if kind in BNB else net.bfloat16()).eval()


def hollow(kind, **options):
    return unquantised(kind, "meta", **options)


def quantised(kind, device=DEVICE, **options):
    """With other weights each time."""
    net = unquantised(kind, "meta" if device == "meta" else "cpu", **options).to(device)
    if kind in TORCHAO:
        ao.quantize_(net, TORCHAO[kind]())
    return net


@torch.no_grad()
def output(net):
    result = net(torch.arange(32, device=DEVICE)[None])
    values = getattr(result, "logits", result).flatten().tolist()
    assert len(set(values)) > 100
    return values


def pieces(net):
    """Every tensor that a forward pass reads."""
    for layer in net.modules():
        for x in layer.parameters(recurse=False):
            if hasattr(x, "__tensor_flatten__"):
                yield from (getattr(x, name) for name in x.__tensor_flatten__()[0])
                continue
            yield x.data
            state = getattr(x, "quant_state", None)
            while state is not None:
                yield from (state.absmax, state.code)
                state = state.state2
            if x.dtype == torch.int8:
                yield layer.state.SCB if x.SCB is None else x.SCB


def addresses(net):
    return [x.data_ptr() for x in pieces(net)]


def shared(net):
    """Whether each of its pieces lies in what was published: {True}, {False} or both."""

    def is_shared(x):
        try:
            return cudashare.info(x).name == "net"
        except cudashare.InvalidArgumentError:
            return False

    return {is_shared(x) for x in pieces(net)}


def identities(net):
    scopes = [vars(it) for layer in net for it in (layer, getattr(layer, "state", layer))]
    return [{k: id(it) for k, it in scope.items() if it is not None} for scope in scopes], [
        id(x) for x in net.parameters()
    ]


def refusal(net, **options):
    """The message of an `attach` that must fail, and leave the module as it was."""
    before = identities(net)
    try:
        cudashare.attach("net", net, **options)
    except (cudashare.InvalidArgumentError, UserWarning) as error:
        assert identities(net) == before
        return str(error)
    raise AssertionError("it was attached")


class Scaled(nn.Parameter):
    """The weight of another package: integers, with an attribute that gives them their values."""


def scaled(scale, device=DEVICE):
    net = nn.Linear(2, 2, bias=False, device=device)
    net.weight = Scaled(torch.ones(2, 2, dtype=torch.int8, device=device), requires_grad=False)
    net.weight.scale = torch.tensor(scale, device=device)
    return net
