"""One object of each kind that a pickle must carry, for a child that has the kit.

They are made on the CPU and then moved, since the simulator runs no kernel.
"""

import collections
import dataclasses
import enum
from collections.abc import Mapping

from .kit import DEVICE, facts, fill, numpy, peek, torch

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: object
    labels: object


class Mode(enum.Enum):
    TRAIN = 1


class Labelled(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


def _row(*shape):
    return torch.arange(1.0, 1 + numpy.prod(shape)).view(shape).to(DEVICE)


def _labelled(x):
    x.label = "cat"
    return x


def of_torch():
    """What every version of torch has."""
    dense = torch.arange(16.0).view(4, 4).triu()
    scales, zeros = torch.tensor([0.1, 0.2, 0.3, 0.4]).double(), torch.arange(4)
    moved = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "nested": torch.nested.nested_tensor([dense[0], dense[1, 1:]]),
    }
    scalars = numpy.float32(1.5), 2j, Mode.TRAIN, torch.float16, torch.device("cpu"), dense.shape
    return {
        **{name: x.to(DEVICE) for name, x in moved.items()},
        "per tensor": _moved(torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8))[1:],
        "per channel": _moved(torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8)),
        "containers": Batch(Pair(_row(2), 1), collections.OrderedDict(a=_row(3))),
        "scalars": [*scalars, _row(1)],
        "subclass": _labelled(_row(2, 3).t()[1:].as_subclass(Labelled)),
        "parameter": _labelled(Weight(_row(2))),
    }


def _moved(x):
    """`to` would run a kernel for a quantised tensor."""
    options = {"dtype": x.dtype, "device": DEVICE}
    if x.qscheme() == torch.per_tensor_affine:
        options.update(scale=x.q_scale(), zero_point=x.q_zero_point())
        made = torch._empty_affine_quantized([0], **options)
    else:
        options["scales"] = x.q_per_channel_scales().to(DEVICE)
        options["zero_points"] = x.q_per_channel_zero_points().to(DEVICE)
        made = torch._empty_per_channel_affine_quantized([0], axis=0, **options)
    return made.set_(x.int_repr().to(DEVICE).untyped_storage(), 0, x.shape, x.stride())


def jagged():
    from torch.nested._internal.nested_tensor import NestedTensor

    # Torch 2.3 has only the class.
    make = getattr(torch.nested, "nested_tensor_from_jagged", NestedTensor)
    return make(_row(5, 2), torch.tensor([0, 2, 5]).to(DEVICE))


def layers(maker):
    """Linear layers of 64 inputs, quantised by each package on a device that runs kernels."""
    import bitsandbytes
    from torchao import quantization

    torch.manual_seed(0)
    ao = torch.nn.Linear(64, 64, device=maker)
    quantization.quantize_(ao, quantization.Int8WeightOnlyConfig())
    four = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to(maker)
    eight = bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to(maker)
    made = {"torchao": ao, "Params4bit": four, "Int8Params": eight}
    for layer in made.values() if maker != DEVICE else ():
        layer.to(DEVICE)
    # A cycle, as there is in a layer that was quantised on its device.
    four.weight.module = four
    return made


def of_packages(maker):
    from tensordict import TensorDict
    from torchvision import tv_tensors
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    return {
        **layers(maker),
        "jagged": jagged(),
        "Image": tv_tensors.Image(_row(3, 2, 2)),
        "BoundingBoxes": tv_tensors.BoundingBoxes(_row(2, 4), format="XYWH", canvas_size=(9, 8)),
        "TensorDict": TensorDict({"a": _row(2, 3), "b": {"c": _row(2)}}, batch_size=[2]),
        "consolidated": TensorDict({"a": torch.ones(2, 3)}, [2]).consolidate().to(DEVICE),
        "ModelOutput": BaseModelOutput(last_hidden_state=_row(2), attentions=(_row(3),)),
        "BatchEncoding": BatchEncoding({"input_ids": _row(1, 4)}),
    }


def shard():
    """The DTensor of a world of one, which needs no socket."""
    from torch import distributed
    from torch.distributed import tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not distributed.is_initialized():
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = tensor.DeviceMesh(DEVICE, [0])
    return tensor.DTensor.from_local(_row(4), mesh, [tensor.Shard(0)], run_check=False)


def _inside(x):
    """The dense tensors and the settings that make up a tensor of another layout."""
    if hasattr(x, "__tensor_flatten__"):
        names, context = x.__tensor_flatten__()
        return [getattr(x, name) for name in names if "seqlen" not in name], repr(context)
    x = x.detach()
    if x.is_quantized:
        if x.qscheme() == torch.per_tensor_affine:
            quantizer = x.q_scale(), x.q_zero_point()
        else:
            quantizer = x.q_per_channel_scales(), x.q_per_channel_zero_points()
        plain = torch.empty(0, dtype=torch.uint8, device=x.device)
        return plain.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride()), quantizer
    if x.is_nested:
        return x.values(), x._nested_tensor_size().tolist()
    if x.is_sparse:
        return x._indices(), x._values(), x.shape, x.is_coalesced()
    if x.layout == torch.sparse_csr:
        return x.crow_indices(), x.col_indices(), x.values(), x.shape
    if x.layout == torch.sparse_bsc:
        return x.ccol_indices(), x.row_indices(), x.values(), x.shape
    return None


def anatomy(x, dense=None):
    """Its classes, settings and bytes, as plain values. `dense` gains its dense tensors."""
    dense, name = [] if dense is None else dense, type(x).__name__
    if isinstance(x, torch.Tensor):
        head = name, str(x.dtype), x.device.type, x.requires_grad, isinstance(x, torch.nn.Parameter)
        if (inside := _inside(x)) is not None:
            return head, anatomy(inside, dense)
        dense.append(x.detach().as_subclass(torch.Tensor))
        own = {
            key: value
            for key, value in vars(x).items()
            if not key.startswith(("module", "_dynamo"))
        }
        return head, facts(dense[-1]), anatomy(own, dense)
    if isinstance(x, torch.nn.Module):
        return name, anatomy(dict(x.named_parameters()), dense)
    if isinstance(x, Mapping) or name == "TensorDict":
        return name, {key: anatomy(value, dense) for key, value in x.items()}
    if isinstance(x, (list, tuple)):
        return name, [anatomy(item, dense) for item in x]
    if isinstance(x, Batch):
        return name, anatomy([x.images, x.labels], dense)
    return name, anatomy(vars(x), dense) if name == "QuantState" else str(x)


def storages(x):
    """The storages of its dense tensors on the device, as rows of bytes."""
    anatomy(x, dense := [])
    blank = torch.empty(0, dtype=torch.uint8, device=DEVICE)
    here = (t for t in dense if t.device.type == DEVICE)
    return [blank.new_empty(0).set_(t.untyped_storage()) for t in here]


def scribble(kinds):
    for x in kinds.values():
        for row in storages(x):
            peek(fill(row, 0x3C))


def scribbled(kinds):
    """The names of those with all of their memory in common with what `scribble` was given."""
    ends = {name: set().union(*map(peek, storages(x))) for name, x in kinds.items()}
    return {name for name, found in ends.items() if found == {0x3C}}
