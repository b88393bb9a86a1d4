"""A child doubles a shared tensor of ones on a shared stream, and the parent sees twos.

    python examples/shared_stream.py [LAUNCHER...]

LAUNCHER goes before the child's command, for example to start it in a container.
"""

import subprocess
import sys

import torch

import cudashare


def child() -> None:
    data = cudashare.open("ones")
    with cudashare.SharedStream("preprocess"):
        data.mul_(2)
    print("enqueued", flush=True)


def parent(launcher: list[str]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stream = cudashare.SharedStream("preprocess")
    data = cudashare.empty((2, 2), dtype=torch.float32, device=device)
    with stream:
        data.fill_(1)
    cudashare.publish("ones", data)

    command = [*launcher, sys.executable, __file__, "--child"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        # The child has left its block, but the GPU may not have run it yet.
        process.stdout.readline()
        with stream:
            seen = data.clone()
        print(f"On {device} the parent sees {seen.tolist()}")
    sys.exit(process.returncode)


if __name__ == "__main__":
    child() if sys.argv[1:] == ["--child"] else parent(sys.argv[1:])
