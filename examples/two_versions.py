"""Shares an image with a process on another torch version, and gets it back, with no copy.

    python examples/two_versions.py [--empty] OTHER_PYTHON

--empty uses memory that also crosses between containers whose processes have the same pid.
"""

import subprocess
import sys

import torch

import cudashare

SHAPE = (1920, 1200, 3)


def mark(image: torch.Tensor, pixel: list[int]) -> None:
    image[0, 0].copy_(torch.tensor(pixel, dtype=torch.uint8))


def reader() -> None:
    image = cudashare.open(input())
    print(f"torch {torch.__version__} opened {tuple(image.shape)}", file=sys.stderr, flush=True)
    mark(image, [1, 2, 3])
    # The same memory goes back, as one colour plane of it.
    print(cudashare.share(image[:, :, 1]), flush=True)
    cudashare.wait_opened()


def owner(other_python: list[str], use_empty: bool) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        print(f"On the GPU: {torch.cuda.get_device_name()}", flush=True)
    else:
        print("No GPU here, so this uses the host route: shared CPU memory.", flush=True)
    allocate = cudashare.empty if use_empty or device == "cpu" else torch.empty
    image = allocate(SHAPE, dtype=torch.uint8, device=device)
    mark(image, [0, 0, 0])

    token = cudashare.share(image)
    print(f"torch {torch.__version__} shared {SHAPE} as {token}", flush=True)
    command = [*other_python, __file__, "--reader"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        child.stdin.write(token.encode() + b"\n")
        child.stdin.flush()
        green = cudashare.open(child.stdout.readline())

    pixel = image[0, 0].tolist()
    print(f"torch {torch.__version__} sees the pixel that the reader wrote: {pixel}")
    same = green.data_ptr() == image[:, :, 1].data_ptr()
    print(f"The plane that came back is the same memory: {same}")
    if pixel != [1, 2, 3] or not same or child.returncode:
        sys.exit("The round trip failed.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--reader"]:
        reader()
    else:
        other = [word for word in sys.argv[1:] if word != "--empty"]
        owner(other or [sys.executable], use_empty="--empty" in sys.argv)
