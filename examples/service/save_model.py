"""Saves the model for service.cpp: `save_model.py MODEL`. It loads in this torch and later ones."""

import sys

import torch

import cudashare  # noqa: F401


class Doubler(torch.nn.Module):
    """Answers each request x with 2x + 1."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.linear.load_state_dict({"weight": 2 * torch.eye(4), "bias": torch.ones(4)})

    def forward(self) -> None:
        x = torch.ops.cudashare.recv("requests")
        # Neither `to` copies where the client and the model are on one device.
        y = self.linear(x.to(self.linear.weight.device))
        torch.ops.cudashare.send("answers", y.to(x.device))


if __name__ == "__main__":
    torch.jit.script(Doubler().eval()).save(sys.argv[1])
