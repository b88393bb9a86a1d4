"""A 27.6 MB frame, from the sharing call until another process holds the tensor.

Each method sends its message over the same pipe, to a reader that is asleep on it.
"""

from __future__ import annotations

import functools
import pickle
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

import cudashare

from . import trees
from .results import Table, Target
from .run import (
    DEVICE,
    KEPT,
    REDUCER,
    SCENARIOS,
    SHAPE,
    WARM_UP,
    Run,
    Scenario,
    check,
    last,
    need_gpu,
    peer,
    prepare,
)

OURS, FLOOR, COPY = "cudashare", "the pipe alone", "a copy through the CPU"
# What makes the message, and what makes a tensor of it.
METHODS: dict[str, tuple[Callable[[Any], Any], Callable[[bytes], Any]]] = {
    OURS: (lambda x: cudashare.share(x).encode(), cudashare.open),
    REDUCER: (ForkingPickler.dumps, pickle.loads),
    KEPT: (ForkingPickler.dumps, pickle.loads),
    FLOOR: (lambda x: bytes(56), lambda message: None),
    COPY: (lambda x: pickle.dumps(x.cpu()), lambda message: pickle.loads(message).to(DEVICE)),
}


def read(pipe: Connection) -> None:
    while True:
        name, count = pipe.recv()
        receive, kept = METHODS[name][1], []
        for turn in range(count):
            tensor = receive(pipe.recv_bytes())
            held_at = time.monotonic_ns()
            value = None if tensor is None else last(tensor)
            if name == KEPT and turn == 0:
                kept.append(tensor)
            del tensor
            pipe.send((held_at, value))


def run_round(
    pipe: Connection,
    frames: dict[str, torch.Tensor],
    scenario: Scenario,
    warm_up: int,
    count: int,
    name: str,
) -> list[float]:
    pipe.send((name, warm_up + count))
    send, frame, times = METHODS[name][0], frames[name], []
    for turn in range(warm_up + count):
        prepare(frame, turn + 1, scenario)
        start = time.monotonic_ns()
        pipe.send_bytes(send(frame))
        held_at, value = pipe.recv()
        times.append((held_at - start) / 1000)
        # Torch skips its wait for a storage that the reader still has, so only ours is checked.
        if name == OURS:
            check(value, turn + 1)
    return times[warm_up:]


def measure(run: Run) -> Iterator[Table]:
    yield trees.measure(run)
    need_gpu()
    # One frame each: a mapping that another method left open would hide the cost of opening it.
    frames = {name: torch.empty(SHAPE, device="cuda") for name in (OURS, REDUCER, KEPT, FLOOR)}
    with peer(read) as pipe:
        for how, scenario in SCENARIOS.items():
            one = functools.partial(run_round, pipe, frames, scenario, WARM_UP, run.frames)
            title = f"A token, {how}"
            targets = [Target(OURS, REDUCER, 4), Target(OURS, KEPT, 1.4)]
            yield Table(title, run.turns(title, frames, one), targets)
