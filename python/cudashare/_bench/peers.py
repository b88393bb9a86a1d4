"""1 MB frames from one writer to several readers, and from several writers to one reader.

Readers sleep, and each writer sends a frame every 2 ms. With several readers, the slowest counts.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler

import torch

import cudashare

from .results import Table, Target, UnavailableError
from .run import DEVICE, KEPT, Run, allocate, free_bytes, free_ram, peer

OURS, SIZE, PERIOD, WARM_UP = "a cudashare channel", 10**6, 0.002, 10
COUNTS = 1, 2, 4, 8, 16
# What a process with torch and a CUDA context takes, of each kind of memory.
PER_PEER = 10**9


def write(pipes: list[Connection], name: str, channel: str, count: int) -> None:
    frame = allocate(SIZE, ours=False)
    with cudashare.Writer(channel, device=DEVICE) as writer:
        for pipe in pipes:
            pipe.recv()
        for _ in range(count):
            if name == OURS:
                with writer.loan(frame.shape, dtype=frame.dtype):
                    time.sleep(PERIOD)
            else:
                time.sleep(PERIOD)
                start = time.monotonic_ns()
                for pipe in pipes:
                    pipe.send_bytes(ForkingPickler.dumps((start, frame)))


def read(pipes: list[Connection], name: str, channels: list[str], count: int) -> list[float]:
    times, kept = [], {}
    with cudashare.Reader(channels, spin=0, timeout=120) as reader:
        for pipe in pipes:
            pipe.send("ready")
        left = dict.fromkeys(pipes, count)
        for _ in range(count * len(pipes)):
            if name == OURS:
                frame = reader.recv()
                start = frame.timestamp_ns
                times.append((time.monotonic_ns() - start) / 1000)
                del frame
            else:
                ready = wait([pipe for pipe in pipes if left[pipe]])
                pipe = min((pipe for pipe in pipes if pipe in ready), key=lambda pipe: -left[pipe])
                start, kept[pipe] = pickle.loads(pipe.recv_bytes())
                times.append((time.monotonic_ns() - start) / 1000)
                left[pipe] -= 1
    return times


def follow(pipe: Connection) -> None:
    torch.zeros(1, device=DEVICE)
    pipe.send("started")
    while True:
        role, name, channel, count = pipe.recv()
        if role == "write":
            write([pipe], name, channel, count)
        else:
            pipe.send(read([pipe], name, [channel], count))


def to_readers(pipes: list[Connection], channel: str, count: int, name: str) -> list[float]:
    for pipe in pipes:
        pipe.send(("read", name, channel, WARM_UP + count))
    write(pipes, name, channel, WARM_UP + count)
    return [max(times) for times in zip(*(pipe.recv() for pipe in pipes))][WARM_UP:]


def from_writers(pipes: list[Connection], channel: str, count: int, name: str) -> list[float]:
    # A writer of the last round may not have closed yet.
    channels = [f"{channel}/{time.monotonic_ns()}/{number}" for number in range(len(pipes))]
    for pipe, own in zip(pipes, channels):
        pipe.send(("write", name, own, WARM_UP + count))
    return read(pipes, name, channels, WARM_UP + count)[WARM_UP * len(pipes) :]


def measure(run: Run) -> Iterator[Table]:
    room = min(free_ram(), free_bytes() if DEVICE == "cuda" else free_ram()) // PER_PEER
    counts = [count for count in COUNTS if count <= min(run.most_peers, max(room, 1))]
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(peer(follow)) for _ in range(counts[-1])]
        for pipe in pipes:
            pipe.recv()
            # All of them then exit at once.
            stack.callback(pipe.close)
        for count in counts:
            for title, way in [
                (f"1 writer and {count} reading", to_readers),
                (f"{count} writing and 1 reader", from_writers),
            ]:
                one = functools.partial(way, pipes[:count], run.prefix, max(run.frames // 4, 1))
                yield Table(title, run.turns(title, [OURS, KEPT], one), [Target(OURS, KEPT)])
    if any(counts[-1] < count <= run.most_peers for count in COUNTS):
        raise UnavailableError(f"there is not enough free memory for over {counts[-1]} processes")
