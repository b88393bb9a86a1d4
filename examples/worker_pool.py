"""A pool whose CUDA results stay valid after it has ended: python worker_pool.py"""

import multiprocessing

import torch

import cudashare


def load(number: int) -> torch.Tensor:
    image = torch.full((1200, 1920, 3), float(number))
    return image.cuda() if torch.cuda.is_available() else image


if __name__ == "__main__":
    cudashare.multiprocessing.install()  # The one new line. The workers inherit it.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        images = pool.map(load, range(3))
    corners = [image[0, 0, 0].item() for image in images]
    print(f"On {images[0].device.type}, after the worker has exited: {corners}")
