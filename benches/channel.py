"""Times a loaned frame from its commit until another process holds the tensor.

With a GPU it compares a 27.6 MB frame with torch's own sharing, and two kernels with the same two
unfenced. On any machine it compares 1 KB with 100 MB on the CPU, and measures an idle reader.
The methods take turns in short rounds, so that they meet the same conditions.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import pickle
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable, NamedTuple

import torch
from handover import KEPT, SCENARIOS, SHAPE, WARM_UP, Results, Scenario, prepare, report, summary

import cudashare

SPINNING, SLEEPING = "cudashare, spinning reader", "cudashare, sleeping reader"
QUEUE, UNFENCED = "torch.multiprocessing.Queue", "the two kernels with no fence"
SMALL, LARGE = "1 KB", "100 MB"
KERNELS, SIZES = "kernel to kernel, and back to idle", "on the CPU, spinning reader"
IDLE_SECONDS = 10


class Ends(NamedTuple):
    """What the two processes have in common. The pipe also carries orders and answers."""

    pipe: Connection
    queue: Any
    flag: Any


def read(ends: Ends) -> None:
    while (order := ends.pipe.recv()) is not None:
        name, count, kernels, token = order
        with contextlib.ExitStack() as stack:
            receive = receiver(ends, name, token, stack)
            result = torch.empty(SHAPE, device="cuda") if kernels else None
            ends.pipe.send("ready")
            kept = []
            for turn in range(count):
                tensor = receive()
                if kernels:
                    torch.add(tensor, 0, out=result)
                    torch.cuda.synchronize()
                held_at = time.monotonic_ns()
                value = (tensor if result is None else result).view(-1)[-1].item()
                if name == KEPT and turn == 0:
                    kept.append(tensor)
                del tensor
                ends.pipe.send((held_at, value))


def receiver(ends: Ends, name: str, token: str, stack: contextlib.ExitStack) -> Callable[[], Any]:
    if name == KEPT:
        return lambda: pickle.loads(ends.pipe.recv_bytes())
    if name == QUEUE:
        return lambda: ends.queue.get()
    if name == UNFENCED:
        tensor, flag = cudashare.open(token), memoryview(ends.flag).cast("B")

        def spin() -> Any:
            while not flag[0]:
                pass
            flag[0] = 0
            return tensor

        return spin
    reader = cudashare.Reader("bench", spin=0 if name == SLEEPING else math.inf)
    stack.enter_context(reader)
    return lambda: reader.recv().data


def send(ends: Ends, name: str, frame: torch.Tensor) -> None:
    if name == KEPT:
        ends.pipe.send_bytes(ForkingPickler.dumps(frame))
    elif name == QUEUE:
        ends.queue.put(frame)
    else:
        memoryview(ends.flag).cast("B")[0] = 1


def run_round(
    ends: Ends, name: str, frame: torch.Tensor, scenario: Scenario | None, count: int
) -> Iterator[float]:
    """With no scenario, the time runs from the writer's kernel to the end of both kernels."""

    def fill(tensor: torch.Tensor, turn: int) -> int:
        if not tensor.is_cuda:
            tensor[-1] = turn
        elif scenario:
            prepare(tensor, turn, scenario)
        start = time.monotonic_ns()
        if not scenario:
            tensor.fill_(turn)
        return start

    with cudashare.Writer("bench", device=frame.device) as writer:
        token = cudashare.share(frame) if name == UNFENCED else ""
        ends.pipe.send((name, WARM_UP + count, scenario is None, token))
        ends.pipe.recv()
        ours = name not in (KEPT, QUEUE, UNFENCED)
        for turn in range(WARM_UP + count):
            if ours:
                with writer.loan(frame.shape, dtype=frame.dtype) as slot:
                    start = fill(slot, turn)
            else:
                start = fill(frame, turn)
                send(ends, name, frame)
            if not scenario:
                torch.cuda.synchronize()
            idle_at = 0 if scenario else time.monotonic_ns()
            held_at, value = ends.pipe.recv()
            if ours and value != turn:
                raise SystemExit(f"frame {turn} arrived as {value}")
            if turn >= WARM_UP:
                yield (max(held_at, idle_at) - start) / 1000


def idle(pipe: Connection) -> None:
    """Answers with the share of a core that this whole process uses while it waits."""
    reader = cudashare.Reader("bench/*")
    pipe.send(reader.recv().seq)
    start = time.process_time()
    with contextlib.suppress(cudashare.TimeoutError):
        reader.recv(IDLE_SECONDS)
    pipe.send((time.process_time() - start) / IDLE_SECONDS)


def measure(rounds: int, count: int) -> Results:
    context = multiprocessing.get_context("spawn")
    (pipe, theirs), queue, flag = context.Pipe(), context.Queue(), context.RawArray("B", 1)
    ends = Ends(pipe, queue, flag)
    reader = context.Process(target=read, args=(Ends(theirs, queue, flag),), daemon=True)
    reader.start()
    theirs.close()
    sizes = {SMALL: torch.empty(1000 // 4), LARGE: torch.empty(100_000_000 // 4)}
    plan: dict[str, tuple[Scenario | None, dict[str, torch.Tensor]]] = {}
    if torch.cuda.is_available():
        # One frame each: a mapping that another method left open would hide the cost of opening it.
        names = SPINNING, SLEEPING, KEPT, QUEUE
        frames = {name: torch.empty(SHAPE, device="cuda") for name in names}
        plan.update({title: (scenario, frames) for title, scenario in SCENARIOS.items()})
        plan[KERNELS] = None, {SPINNING: frames[SPINNING], UNFENCED: frames[SLEEPING]}
    plan[SIZES] = Scenario(pause=0, busy=False), sizes
    results = {}
    for title, (scenario, frames) in plan.items():
        times: dict[str, list[float]] = {name: [] for name in frames}
        for _ in range(rounds):
            for name, frame in frames.items():
                times[name] += run_round(ends, name, frame, scenario, count)
        results[title] = {name: summary(all) for name, all in times.items()}
    pipe.send(None)
    reader.join()
    return results


def measure_idle() -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with cudashare.Writer("bench/idle") as writer:
        writer.send(torch.zeros(1))
        context.Process(target=idle, args=(theirs,), daemon=True).start()
        theirs.close()
        pipe.recv()
        return {"percent of a core that an idle reader uses (target 0.1)": 100 * pipe.recv()}


if __name__ == "__main__":
    targets = [
        (SPINNING, KEPT, 10),
        (SPINNING, QUEUE, 30),
        (SLEEPING, KEPT, 2),
        (SPINNING, UNFENCED, 1 / 1.05),
        (LARGE, SMALL, 1),
    ]
    report(__doc__, measure, targets, measure_idle)
