"""Times a 27.6 MB frame from one rank's GPU tensor until it is finished in another's.

mpiexec -n 2 python mpi_transfer.py --frames 40

The methods take turns in short rounds, so that they meet the same conditions.
"""

from __future__ import annotations

import sys
import time
from typing import Callable, NamedTuple

import torch
from handover import SHAPE, Results, report, summary
from mpi4py import MPI

import cudashare

WARM_UP = 5
comm = MPI.COMM_WORLD


class Method(NamedTuple):
    send: Callable[[torch.Tensor], None]
    # It is given a GPU tensor and a CPU tensor that it may fill.
    receive: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def receive_by_hand(frame: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    comm.Recv(host.numpy(), 0)
    return frame.copy_(host)


def send_buffer(frame: torch.Tensor) -> None:
    with cudashare.mpi.buffer(frame, "r") as b:
        comm.Send(b, 1)


def receive_buffer(frame: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    with cudashare.mpi.buffer(frame, "w") as b:
        comm.Recv(b, 0)
    return frame


BY_HAND, BUFFER, SEND = "staged by hand", "mpi.buffer", "mpi.send"
METHODS = {
    BY_HAND: Method(lambda frame: comm.Send(frame.cpu().numpy(), 1), receive_by_hand),
    BUFFER: Method(send_buffer, receive_buffer),
    SEND: Method(lambda frame: cudashare.mpi.send(frame, 1), lambda *_: cudashare.mpi.recv(0)),
}


def run_round(method: Method, frame: torch.Tensor, host: torch.Tensor, count: int) -> list[float]:
    """Rank 1 gets the times."""
    times = []
    for turn in range(WARM_UP + count):
        frame.fill_(turn if comm.rank == 0 else -1)
        torch.cuda.synchronize()
        comm.Barrier()
        if comm.rank == 0:
            start = time.monotonic_ns()
            method.send(frame)
            comm.send(start, 1, tag=1)
        else:
            got = method.receive(frame, host)
            torch.cuda.synchronize()
            end = time.monotonic_ns()
            times.append((end - comm.recv(source=0, tag=1)) / 1000)
            if not bool((got == turn).all()):
                print(f"frame {turn} arrived with other values", file=sys.stderr)
                comm.Abort(1)
    return times[WARM_UP:]


def measure(rounds: int, count: int) -> Results:
    if comm.size != 2 or not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and `mpiexec -n 2` on one machine.")
    frame, host = torch.empty(SHAPE, device="cuda"), torch.zeros(SHAPE)
    times: dict[str, list[float]] = {name: [] for name in METHODS}
    for _ in range(rounds):
        for name, method in METHODS.items():
            times[name] += run_round(method, frame, host, count)
    if comm.rank == 0:
        sys.exit()
    library = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
    return {library: {name: summary(all) for name, all in times.items()}}


if __name__ == "__main__":
    report(__doc__, measure, [(BUFFER, BY_HAND, 2), (SEND, BY_HAND, 20)])
