"""Versions of a model, for a child with torch. They are made and read by copies alone."""

import contextlib
import random

import torch
from torch import nn

from harness.kit import DEVICE, MIB, cudashare, fill, filled, peek, read


def rows(value, count=3, size=MIB, shuffled=False):
    """Rows of that byte, each of another length."""
    keys = list(range(count))
    if shuffled:
        random.Random(value).shuffle(keys)
    return {f"row{key}": filled(value, size + key) for key in keys}


def refill(tree, value):
    for x in tree.values():
        fill(x, value)
    return tree


def seen(tree):
    """The byte values at the ends of all its rows."""
    return set().union(*map(peek, tree.values()))


def addresses(tree):
    return {key: x.data_ptr() for key, x in tree.items()}


def snapshots(size):
    """How many of that size this process has memory for."""
    return cudashare.stats()["segment_bytes"] // size


def on_device(x):
    """A copy of a CPU tensor with any strides, or a view of `x` itself."""
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(DEVICE)
    blank = torch.empty(0, dtype=x.dtype, device=DEVICE)
    return blank.set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class Net(nn.Module):
    """It has a tie, both kinds of buffer, a view of a weight, and a plain attribute."""

    def __init__(self, value=0.0, device=DEVICE, mask=torch.float32):
        super().__init__()

        def full(*shape, dtype=torch.float32):
            return torch.full(shape, value).to(dtype).to(device)

        self.weight = nn.Parameter(full(4, 3))
        self.tied = self.weight
        self.bias = nn.Parameter(full(4))
        self.register_buffer("mean", full(4))
        self.register_buffer("mask", full(4, dtype=mask), persistent=False)
        self.row = self.weight.data[1]
        self.table = full(5)


def values(net):
    """The distinct values of each of its tensors."""
    names = "weight", "tied", "bias", "mean", "mask", "row", "table"
    return {name: set(torch.tensor(read(getattr(net, name))).flatten().tolist()) for name in names}


def withdraw(*names):
    for name in names:
        with contextlib.suppress(cudashare.NotFoundError):
            cudashare.unpublish(name)
