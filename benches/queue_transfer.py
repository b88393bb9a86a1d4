"""Times a 27.6 MB frame from `Queue.put` until another process holds the tensor.

`install()` cannot be undone, so each method has its own two processes. They take turns in short
rounds, so that they meet the same conditions.
"""

from __future__ import annotations

import multiprocessing
import sys
import time
from typing import Any

import torch
from handover import SHAPE, WARM_UP, Results, report, summary

import cudashare

TORCH, OURS, FLOOR = "torch's reducer", "after install()", "the queue alone"
# After a pause the processors have slept, and their caches are cold.
PAUSES = {"back to back": 0, "after a 1 ms pause": 0.001}
context = multiprocessing.get_context("spawn")


def read(queue: Any, answers: Any) -> None:
    while (item := queue.get()) is not None:
        held_at = time.monotonic_ns()
        value = item if isinstance(item, int) else item[0, -1, -1, -1].item()
        del item
        answers.send((held_at, value))


def write(name: str, orders: Any) -> None:
    if name == OURS:
        cudashare.multiprocessing.install()
    queue, (answers, theirs) = context.Queue(), context.Pipe()
    reader = context.Process(target=read, args=(queue, theirs))
    reader.start()
    theirs.close()
    frame = torch.empty(SHAPE, device="cuda")
    for pause, count in iter(orders.recv, None):
        times = []
        for turn in range(WARM_UP + count):
            frame.fill_(turn)
            torch.cuda.synchronize()
            if pause:
                time.sleep(pause)
            start = time.monotonic_ns()
            queue.put(turn if name == FLOOR else frame)
            held_at, value = answers.recv()
            times.append((held_at - start) / 1000)
            if value != turn:
                reader.kill()
                raise SystemExit(f"frame {turn} arrived as {value}")
        orders.send(times[WARM_UP:])
    queue.put(None)
    reader.join()


def measure(rounds: int, count: int) -> Results:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch sees none.")
    pipes, results = {}, {}
    for name in TORCH, OURS, FLOOR:
        pipes[name], theirs = context.Pipe()
        context.Process(target=write, args=(name, theirs)).start()
        theirs.close()
    for title, pause in PAUSES.items():
        times: dict[str, list[float]] = {name: [] for name in pipes}
        for _ in range(rounds):
            for name, pipe in pipes.items():
                pipe.send((pause, count))
                times[name] += pipe.recv()
        results[title] = {name: summary(all) for name, all in times.items()}
    for pipe in pipes.values():
        pipe.send(None)
    return results


if __name__ == "__main__":
    report(__doc__, measure, [(OURS, TORCH, 2)])
