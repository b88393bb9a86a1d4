"""Small modules for a child with torch."""

import warnings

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


def warned(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(one.message) for one in caught]


class Stateful(nn.Linear):
    """It takes its extra state in several ways, and only then may it raise."""

    def __init__(self, number, error=None):
        super().__init__(2, 2)
        self.state, self.log, self.error = {"nested": {"number": number}}, [], error

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state["nested"].update(state["nested"])
        self.log.append("set")
        self.seen = self.weight.detach().cpu().tolist()
        if self.error:
            raise self.error


def stateful(number, error=None):
    return nn.Sequential(real(), Stateful(number), Stateful(number, error)).to(DEVICE)


def everything(net):
    """All that a failed `attach` must leave as it was."""
    held = [*net.parameters(), *net.buffers()]
    states = [(x.state, x.log) for x in net.modules() if isinstance(x, Stateful)]
    return (
        [(id(x), x.is_meta or (x.data_ptr(), x.detach().cpu().tolist())) for x in held],
        [{key: id(value) for key, value in vars(x).items()} for x in net.modules()],
        repr(states),
    )


def withdraw():
    for name in "net", "other":
        try:
            cudashare.unpublish(name)
        except cudashare.NotFoundError:
            continue
