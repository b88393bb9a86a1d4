"""A training loop pushes its weights to an inference worker, which never sees them half-updated.

    python examples/push_weights.py [PYTHON]

PYTHON runs the worker, and may have another torch version.
"""

import subprocess
import sys

import torch
from torch import nn

import cudashare

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 200


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1))


def train(python: str) -> None:
    model = build().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    probe = torch.ones(64, device=DEVICE)
    with subprocess.Popen([python, __file__, "--worker"], stdout=subprocess.PIPE) as worker:
        assert worker.stdout
        worker.stdout.readline()
        for step in range(1, STEPS + 1):
            x = torch.randn(256, 64, device=DEVICE)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()
            # It travels with the weights, so that the worker can check what it got.
            meta = {"step": step, "answer": model(probe).item()}
            # A snapshot in stream order: the next step changes none of it.
            cudashare.publish("policy", model, copy=True, meta=meta)
        print(worker.stdout.read().decode(), end="")
    sys.exit(worker.returncode)


def infer() -> None:
    torch.set_grad_enabled(False)
    with torch.device("meta"):
        model = build()
    probe, seen = torch.ones(64, device=DEVICE), 0
    print("ready", flush=True)
    weights = cudashare.follow("policy", model, timeout=60)
    while True:
        answer = model(probe).item()
        torch.testing.assert_close(answer, weights.meta["answer"], rtol=1e-4, atol=1e-4)
        seen += 1
        if weights.meta["step"] == STEPS:
            break
        # Between batches. It skips to the latest version, and copies nothing.
        if not weights.update(timeout=60):
            sys.exit("The trainer has stopped publishing.")
    print(f"On {DEVICE} the worker ran {seen} of {STEPS} versions, and each was whole.")


if __name__ == "__main__":
    infer() if sys.argv[1:] == ["--worker"] else train([*sys.argv[1:], sys.executable][0])
