"""A file of 4 GB that `cudashare serve` loads, for the weights part.

Both loaders read from the page cache, and neither counts the start of CUDA.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import re
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import cudashare

from .results import FailedError, Table, Target, UnavailableError
from .run import DEVICE, Run, free_bytes, free_ram, last, synchronize

BYTES, COUNT = 4_000_000_000, 1000
SERVE, LOAD_FILE, PINNED = "serve", "load_file", "a pinned upload"
TARGETS = [Target(SERVE, LOAD_FILE, 1), Target(SERVE, PINNED, 0.85)]


def save(rows: torch.Tensor, path: str) -> None:
    """As a safetensors file, with a tensor for each row."""
    length, step = rows.shape[1], rows[0].nbytes
    entries = {
        f"layer.{n}.weight": dict(
            dtype="F32", shape=[length], data_offsets=[n * step, (n + 1) * step]
        )
        for n in range(len(rows))
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for row in rows:
            file.write((ctypes.c_char * step).from_address(row.data_ptr()))


def serve(name: str, path: str) -> float:
    start = "import sys, _cudashare_command as c; sys.exit(c.main())"
    command = [sys.executable, "-c", start, "serve", name, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            line = (
                server.stdout.readline() if select.select([server.stdout], [], [], 60)[0] else b""
            )
            if not (said := re.search(rb"loaded in ([\d.]+) s", line)):
                raise FailedError("`cudashare serve` did not load the file")
            tensors = cudashare.open(name)
            for n in 0, COUNT // 2, COUNT - 1:
                if (value := last(tensors[f"layer.{n}.weight"])) != n + 1:
                    raise FailedError(f"`cudashare serve` gave {value} in place of {n + 1}")
            del tensors
            server.terminate()
            server.wait(20)
        finally:
            server.kill()
    cudashare.empty_cache()
    # It says whole milliseconds.
    return max(1000 * float(said[1]), 1)


def timed(work: Callable[[], object]) -> float:
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    elapsed = time.perf_counter() - start
    del result
    return 1000 * elapsed


def load_file(path: str) -> float:
    from safetensors.torch import load_file

    torch.cuda.empty_cache()
    return timed(lambda: load_file(path, device="cuda"))


def measure(run: Run) -> Iterator[Table]:
    if DEVICE != "cuda":
        raise UnavailableError("loading a file needs a GPU, and torch sees none")
    disk = shutil.disk_usage(tempfile.gettempdir()).free
    size = min(BYTES, run.most_bytes, free_bytes() // 5, free_ram() // 4, disk // 2)
    title = f"Loading {COUNT:,} tensors"
    if size < BYTES:
        title += f" of {size / 10**6:,.0f} MB (scaled down from 4 GB)"
    pinned = torch.empty(COUNT, max(size // 4 // COUNT, 1), pin_memory=True)
    pinned.copy_(torch.arange(1.0, COUNT + 1).unsqueeze(1))
    uploaded = pinned.cuda()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.safetensors"))
        save(pinned, path)
        ways = {
            SERVE: lambda: serve(run.prefix, path),
            PINNED: lambda: timed(lambda: uploaded.copy_(pinned, non_blocking=True)),
        }
        if importlib.util.find_spec("safetensors"):
            ways[LOAD_FILE] = lambda: load_file(path)
        samples = run.turns(title, ways, lambda name: [ways[name]()])
    yield Table(title, samples, TARGETS, "ms")
    if LOAD_FILE not in ways:
        raise UnavailableError("the row of load_file needs the safetensors package")
