"""Times handing a model's tensors to another process, and loading them with `cudashare serve`.

The reader is new to the memory in every round, but has met the owner and has started CUDA.
It needs a GPU with 13 GB free, safetensors, and 4 GB in the temporary directory.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Callable

import torch
import torch.multiprocessing  # Registers torch's reducer with ForkingPickler.
from safetensors.torch import load_file, save_file

import cudashare

BYTES = 4_000_000_000
TORCH, IN_PLACE, PACKED = "torch", "in place", "packed"
METHODS: dict[str, tuple[Callable[[Any], Any], Callable[[bytes], Any]]] = {
    TORCH: (ForkingPickler.dumps, pickle.loads),
    IN_PLACE: (cudashare.share, cudashare.open),
    PACKED: (lambda tree: cudashare.share(tree, copy=True), cudashare.open),
}


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(*arguments)
    torch.cuda.synchronize()
    return result, 1000 * (time.perf_counter() - start)


def settle() -> None:
    """Waits until nothing is cached from the last round."""
    while cudashare.stats()["mappings"] or cudashare.stats()["segments"]:
        time.sleep(0.02)


def read(pipe: Connection) -> None:
    torch.ones(1, device="cuda")
    while (order := pipe.recv()) is not None:
        name, message = order
        tree, elapsed = timed(METHODS[name][1], message)
        last = list(tree.values())[-1][-1].item()
        del tree
        settle()
        pipe.send((elapsed, last))


def make(count: int, size: int = BYTES) -> dict[str, torch.Tensor]:
    shape = [size // 4 // count]
    return {f"layer.{n}.weight": torch.full(shape, n + 1.0, device="cuda") for n in range(count)}


def hand_over(pipe: Connection, name: str, tree: dict[str, torch.Tensor]) -> tuple[float, float]:
    torch.cuda.synchronize()
    message, exporting = timed(METHODS[name][0], tree)
    pipe.send((name, message if isinstance(message, str) else bytes(message)))
    importing, last = pipe.recv()
    if last != len(tree):
        sys.exit(f"the last tensor arrived as {last}")
    settle()
    return exporting, importing


def measure_trees(rounds: int) -> Iterator[tuple[str, float]]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    reader = context.Process(target=read, args=(theirs,), daemon=True)
    reader.start()
    theirs.close()
    for name in METHODS:
        hand_over(pipe, name, make(10, 4000))
    for count in 1000, 10_000:
        tree = make(count)
        for _ in range(rounds):
            for name in METHODS:
                exporting, importing = hand_over(pipe, name, tree)
                yield f"{count} tensors, {name}: export", exporting
                yield f"{count} tensors, {name}: import", importing
                yield f"{count} tensors, {name}: both", exporting + importing
    pipe.send(None)
    reader.join()


def measure_loading(rounds: int) -> Iterator[tuple[str, float]]:
    """Both read from the page cache, and neither counts the start of CUDA."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        save_file(make(1000), path)
        for _ in range(rounds):
            torch.cuda.empty_cache()
            yield "load_file", timed(lambda: len(load_file(path, device="cuda")))[1]
            command = [sys.executable, "-m", "cudashare", "serve", "bench/weights", path]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
                assert server.stdout
                said = re.search(r"loaded in ([\d.]+) s", server.stdout.readline())
                last = said and cudashare.open("bench/weights")["layer.999.weight"][-1].item()
                server.terminate()
            if not said or last != 1000:
                sys.exit("the server did not load the file")
            yield "serve", 1000 * float(said[1])


# Each is ours, its baseline, a factor for the baseline, and how many times as fast it should be.
TARGETS = [
    ("1000 tensors, packed: import", "1000 tensors, torch: import", 1, 4),
    ("1000 tensors, in place: both", "1000 tensors, torch: both", 1, 1),
    ("10000 tensors, packed: import", "1000 tensors, packed: import", 10, 1),
    ("10000 tensors, in place: both", "1000 tensors, in place: both", 10, 1),
    ("serve", "load_file", 1, 1),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("it takes at least 1 round")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch sees none.")
    times: dict[str, list[float]] = {}
    for title, elapsed in *measure_trees(options.rounds), *measure_loading(options.rounds):
        times.setdefault(title, []).append(elapsed)
    medians = {title: statistics.median(all) for title, all in times.items()}
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    if options.json:
        return print(json.dumps({"machine": machine, "milliseconds": medians}, indent=2))
    print(f"{machine:36} median ms")
    for title, median in medians.items():
        print(f"{title:36} {median:9.1f}")
    for ours, baseline, factor, target in TARGETS:
        ratio, unit = factor * medians[baseline] / medians[ours], ", per tensor" * (factor > 1)
        print(f"  {ours}: {ratio:.2f} times as fast as {baseline}{unit} (target {target})")


if __name__ == "__main__":
    main()
