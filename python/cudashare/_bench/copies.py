"""Tensors that a reader cannot map, so that their owner makes one copy.

Between equal pids, the owner and the reader are each pid 1 of a namespace. A reader with no GPU
stands in for one that cannot see the owner's. Each time runs from the sharing call.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch

import cudashare

from . import tokens
from .results import Table, Target, UnavailableError
from .run import (
    CONTEXT,
    REDUCER,
    SHAPE,
    WARM_UP,
    Run,
    check,
    free_bytes,
    free_ram,
    need_gpu,
    serve,
)
from .tokens import COPY

COPIED, MOVED = "cudashare, equal pids", "the same after share_memory_"
TO_CPU, FIRST, PINNED = "cudashare", "cudashare, the first time", "a pinned copy"
OPEN = "cudashare, its open alone"
# What `info` must say of each value: whether it was copied, and its route.
ROUTES = {COPIED: (True, "vmm"), MOVED: (False, "vmm"), TO_CPU: (True, "host")}
METHODS = {**tokens.METHODS, **dict.fromkeys(ROUTES, tokens.METHODS[tokens.OURS])}
FRAME = 4 * math.prod(SHAPE)
SIZES = {"A frame": FRAME, "1 GB": 10**9}
# An ordinary user makes namespaces inside a user namespace of its own.
UNSHARE = ["unshare", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
UNSHARE += ["--pid", "--fork", "--kill-child", "--mount-proc"]
DEFAULT_ALLOCATOR = ["env", "-u", "PYTORCH_CUDA_ALLOC_CONF", "-u", "PYTORCH_ALLOC_CONF"]


def pattern(size: int) -> torch.Tensor:
    return torch.arange(size // 4, dtype=torch.int32)


def verify(name: str, x: torch.Tensor, turn: int) -> None:
    """Both ends hold the turn's number. The first turn of a round checks the rest too."""
    if name in ROUTES:
        info = cudashare.info(x)
        if (info.copied, info.route) != ROUTES[name]:
            sys.exit(f"The row {name!r} took another route than it names: {info}.")
    for end in x[0], x[-1]:
        check(end.item(), turn)
    if turn == 1 and not torch.equal(x.cpu()[1:-1], pattern(x.nbytes)[1:-1]):
        sys.exit(f"The row {name!r} delivered wrong bytes. Run `cudashare doctor`.")


def stamp(x: torch.Tensor, turn: int) -> None:
    for end in x[:1], x[-1:]:
        end.copy_(torch.tensor([turn], dtype=x.dtype))
    torch.cuda.synchronize()


def read(pipe: Connection) -> None:
    warnings.simplefilter("ignore", cudashare.CopyWarning)
    pipe.send("started")
    while True:
        name, turns = pipe.recv()
        for turn in turns:
            message, asked_at = pipe.recv_bytes(), time.monotonic_ns()
            x = METHODS[name][1](message)
            held_at = time.monotonic_ns()
            if x.is_cuda:
                torch.cuda.current_stream().synchronize()
            finished_at = time.monotonic_ns()
            verify(name, x, turn)
            del x
            pipe.send((held_at, finished_at, asked_at))


def send(pipe: Connection, x: torch.Tensor, name: str, count: int) -> list[list[float]]:
    """For each turn, the times until the tensor is held, is finished, and was asked for."""
    turns, times = range(1, count + 1), []
    pipe.send((name, turns))
    for turn in turns:
        stamp(x, turn)
        start = time.monotonic_ns()
        pipe.send_bytes(METHODS[name][0](x))
        times.append([(end - start) / 1000 for end in pipe.recv()])
    return times


def own(pipe: Connection, reader: Connection) -> None:
    frames = {name: pattern(FRAME).cuda() for name in (COPIED, MOVED)}
    cudashare.share_memory_(frames[MOVED])
    pipe.send(reader.recv())
    while True:
        name, count = pipe.recv()
        pipe.send(send(reader, frames[name], name, count))


@contextlib.contextmanager
def launched(prefix: list[str], work: Callable[..., None], *pipes: Connection) -> Iterator[None]:
    """A process behind that command, which takes the pipes over. `peer` has no room for one."""
    numbers = [pipe.fileno() for pipe in pipes]
    command = [*prefix, sys.executable, "-m", __name__, work.__name__, *map(str, numbers)]
    with subprocess.Popen(command, pass_fds=numbers) as process:
        try:
            for pipe in pipes:
                pipe.close()
            yield
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
        finally:
            process.kill()


def between_equal_pids(run: Run, owner: Connection, reader: Connection) -> Iterator[Table]:
    frame = pattern(FRAME).cuda()
    finished: dict[str, list[float]] = {name: [] for name in (COPIED, MOVED, REDUCER, COPY)}

    def one(name: str) -> list[float]:
        warm_up, count = (1, -(-run.frames // 100)) if name == COPY else (WARM_UP, run.frames)
        if name in ROUTES:
            owner.send((name, warm_up + count))
            times = owner.recv()[warm_up:]
        else:
            times = send(reader, frame, name, warm_up + count)[warm_up:]
        finished[name] += [end for _, end, _ in times]
        return [held for held, *_ in times]

    title = "A frame between equal pids"
    targets = [Target(COPIED, REDUCER, 1), Target(COPIED, COPY, 100), Target(MOVED, REDUCER)]
    yield Table(f"{title}, until it is held", run.turns(title, finished, one), targets)
    yield Table(f"{title}, until it is finished", finished, [Target(*t[:2]) for t in targets])


def to_the_cpu(run: Run, reader: Connection, what: str) -> Table:
    size = SIZES[what]
    x, pinned = pattern(size).cuda(), torch.empty(size // 4, dtype=torch.int32, pin_memory=True)
    warm_up, count = (WARM_UP, -(-run.frames // 4)) if size == FRAME else (2, 3)

    opens: list[float] = []

    def pinned_copy(turn: int) -> float:
        stamp(x, turn)
        start = time.monotonic_ns()
        pinned.copy_(x, non_blocking=True)
        torch.cuda.synchronize()
        end = time.monotonic_ns()
        verify(PINNED, pinned, turn)
        return (end - start) / 1000

    def one(name: str) -> list[float]:
        if name == PINNED:
            return [pinned_copy(turn + 1) for turn in range(warm_up + count)][warm_up:]
        times = send(reader, x, name, warm_up + count)[warm_up:]
        opens.extend(held - asked for held, _, asked in times)
        return [held for held, *_ in times]

    title, ((first, *_),) = f"{what} to a reader with no GPU", send(reader, x, TO_CPU, 1)
    samples = {**run.turns(title, [TO_CPU, PINNED], one), OPEN: opens, FIRST: [first]}
    return Table(title, samples, [Target(OPEN, PINNED, 0.8), Target(TO_CPU, PINNED, 0.8)])


def has_namespaces() -> bool:
    probe = functools.partial(subprocess.run, [*UNSHARE, "true"], capture_output=True)
    return bool(shutil.which("unshare")) and probe().returncode == 0


def measure(run: Run) -> Iterator[Table]:
    need_gpu()
    lacking = []
    with contextlib.ExitStack() as stack:
        pipes: list[Connection] = []

        def start(prefix: list[str], work: Callable[..., None], *more: Connection) -> Connection:
            ours, theirs = CONTEXT.Pipe()
            stack.enter_context(launched(prefix, work, theirs, *more))
            pipes.append(ours)
            return ours

        blind, pair = start(["env", "CUDA_VISIBLE_DEVICES="], read), None
        if has_namespaces():
            owners_end, readers_end = CONTEXT.Pipe()
            stack.enter_context(launched(UNSHARE, read, readers_end))
            pair = start([*DEFAULT_ALLOCATOR, *UNSHARE], own, owners_end), start([], read)
        else:
            lacking.append("equal pids need `unshare`, and the right to make pid namespaces")
        for pipe in pipes:
            stack.callback(pipe.close)
            pipe.recv()

        if pair:
            yield from between_equal_pids(run, *pair)
        # The two meet before the first time is taken.
        send(blind, pattern(16).cuda(), TO_CPU, 1)
        yield to_the_cpu(run, blind, "A frame")
        if SIZES["1 GB"] <= run.most_bytes:
            # The tensor, its copies and the pattern that they are checked against.
            if min(free_bytes() // 2, free_ram() // 8) >= SIZES["1 GB"]:
                yield to_the_cpu(run, blind, "1 GB")
            else:
                lacking.append("there is not enough free memory for 1 GB")
    if lacking:
        raise UnavailableError("; ".join(lacking))


if __name__ == "__main__":
    works: dict[str, Callable[..., None]] = {"read": read, "own": own}
    serve(works[sys.argv[1]], *(Connection(int(number)) for number in sys.argv[2:]))
