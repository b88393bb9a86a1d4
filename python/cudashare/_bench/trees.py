"""Four small tensors as a dataclass and as a dict, until another process holds the value."""

from __future__ import annotations

import dataclasses
import functools
import time
from multiprocessing.connection import Connection

import torch

import cudashare

from .results import Table, Target
from .run import WARM_UP, Run, Scenario, allocate, check, last, peer, prepare


@dataclasses.dataclass
class Batch:
    images: torch.Tensor
    masks: torch.Tensor
    boxes: torch.Tensor
    labels: torch.Tensor


OURS, PLAIN, SIZE = "a dataclass", "a dict", 1000
KINDS: dict[str, type] = {OURS: Batch, PLAIN: dict}


def read(pipe: Connection) -> None:
    while True:
        value = cudashare.open(pipe.recv_bytes())
        held_at = time.monotonic_ns()
        fields = value if isinstance(value, dict) else vars(value)
        answer = held_at, type(value), [last(x) for x in fields.values()]
        del value, fields
        pipe.send(answer)


def run_round(
    pipe: Connection, tensors: dict[str, torch.Tensor], count: int, name: str
) -> list[float]:
    value, times = KINDS[name](**tensors), []
    for turn in range(1, 1 + WARM_UP + count):
        for x in tensors.values():
            prepare(x, turn, Scenario())
        start = time.monotonic_ns()
        pipe.send_bytes(cudashare.share(value).encode())
        held_at, kind, ends = pipe.recv()
        times.append((held_at - start) / 1000)
        if kind is not KINDS[name] or len(ends) != len(tensors):
            raise SystemExit(f"{name.capitalize()} arrived as a {kind.__name__} of {len(ends)}.")
        for end in ends:
            check(end, turn)
    return times[WARM_UP:]


def measure(run: Run) -> Table:
    tensors = {field.name: allocate(SIZE, ours=True) for field in dataclasses.fields(Batch)}
    title = "A token for four tensors"
    with peer(read) as pipe:
        samples = run.turns(title, KINDS, functools.partial(run_round, pipe, tensors, run.frames))
    return Table(title, samples, [Target(OURS, PLAIN, 1 / 1.5)])
