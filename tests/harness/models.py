"""Small modules for a child with torch."""

import torch
from torch import nn

from harness.kit import DEVICE, cudashare


class Net(nn.Module):
    """It has a tie, a buffer of each kind, and a tensor that is a plain attribute."""

    def __init__(self, width=4, tied=True):
        super().__init__()
        self.embed, self.norm = nn.Embedding(6, width), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 6)
        if tied:
            self.head.weight = self.embed.weight
        self.norm.weight.requires_grad_(False)
        self.register_buffer("scale", torch.rand(width), persistent=False)
        self.shift = torch.rand(width)

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids) * self.scale + self.shift))


def real(**options):
    net = Net(**options).eval().to(DEVICE)
    net.shift = net.shift.to(DEVICE)
    return net


def hollow(**options):
    with torch.device("meta"):
        return Net(**options).eval()


def tensors(net):
    parameters = net.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(net.named_buffers()), "shift": net.shift}


def contents(net):
    return {key: (x.device.type, x.detach().cpu().tolist()) for key, x in tensors(net).items()}


def addresses(net):
    return [x.data_ptr() for x in tensors(net).values()]


def output(net):
    return net(torch.arange(6, device=DEVICE)).tolist()


def withdraw():
    for name in "net", "other":
        try:
            cudashare.unpublish(name)
        except cudashare.NotFoundError:
            continue
