"""A 27.6 MB frame, from one rank's GPU tensor until it is finished in another's."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cudashare

from .results import Table, Target, UnavailableError
from .run import SHAPE, Run, check, need_gpu, progress

BY_HAND, BUFFER, SEND = "staged by hand", "mpi.buffer", "mpi.send"
WARM_UP = 5
# Open MPI refuses root, which a container's user usually is.
SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def methods(comm: Any, frame: torch.Tensor) -> dict[str, Callable[[], Any]]:
    """Rank 0's send, and rank 1's return the tensor."""
    host = torch.zeros(SHAPE)

    def by_hand() -> Any:
        if comm.rank == 0:
            return comm.Send(frame.cpu().numpy(), 1)
        comm.Recv(host.numpy(), 0)
        return frame.copy_(host)

    def by_buffer() -> Any:
        with cudashare.mpi.buffer(frame, "w" if comm.rank else "r") as b:
            comm.Recv(b, 0) if comm.rank else comm.Send(b, 1)
        return frame

    def by_send() -> Any:
        return cudashare.mpi.recv(0) if comm.rank else cudashare.mpi.send(frame, 1)

    return {SEND: by_send, BUFFER: by_buffer, BY_HAND: by_hand}


def be_rank(rounds: int, count: int) -> None:
    """Rank 1 prints a line for each round."""
    from mpi4py import MPI

    comm, frame = MPI.COMM_WORLD, torch.empty(SHAPE, device="cuda")
    for name, method in [*methods(comm, frame).items()] * rounds:
        times = []
        for turn in range(WARM_UP + count):
            frame.fill_(-1 if comm.rank else turn)
            torch.cuda.synchronize()
            comm.Barrier()
            start, got = time.monotonic_ns(), method()
            if comm.rank == 0:
                comm.send(start, 1, tag=1)
                continue
            torch.cuda.synchronize()
            end = time.monotonic_ns()
            times.append((end - comm.recv(source=0, tag=1)) / 1000)
            for value in got.aminmax():
                check(value.item(), turn)
        if comm.rank:
            print(json.dumps([name, times[WARM_UP:]]), flush=True)


def measure(run: Run) -> Iterator[Table]:
    need_gpu()
    mpiexec = shutil.which("mpiexec") or shutil.which(
        "mpiexec", path=os.path.dirname(sys.executable)
    )
    if not (mpiexec and importlib.util.find_spec("mpi4py")):
        raise UnavailableError("it needs mpi4py and mpiexec")
    sizes = str(run.rounds), str(max(run.frames // 5, 1))
    # `-m mpi4py` ends both ranks when one fails.
    command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", "-m", __name__, *sizes]
    samples: dict[str, list[float]] = {}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env={**SETTINGS, **os.environ}
    ) as job:
        lines = (line for line in job.stdout or () if line.startswith(b'["'))
        for _, line in zip(progress("MPI", [*range(3 * run.rounds)]), lines):
            name, times = json.loads(line)
            samples.setdefault(name, []).extend(times)
    if job.returncode:
        raise SystemExit(f"mpiexec ended with status {job.returncode}.")
    yield Table("MPI on one node", samples, [Target(SEND, BY_HAND, 20), Target(BUFFER, BY_HAND, 2)])


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), int(sys.argv[2]))
