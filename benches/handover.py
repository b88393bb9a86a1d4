"""Times a 27.6 MB frame from the sharing call until another process holds the tensor.

Each method sends its message over the same pipe to a reader that is asleep on it. The methods
take turns in short rounds, so that they meet the same conditions.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import pickle
import platform
import statistics
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable, NamedTuple

import torch
import torch.multiprocessing  # Registers torch's reducer with ForkingPickler.

import cudashare

SHAPE = (1, 1920, 1200, 3)
WARM_UP = 20


class Method(NamedTuple):
    send: Callable[[torch.Tensor], Any]
    receive: Callable[[bytes], Any]
    keeps_mapping: bool = False


OURS, FLOOR = "cudashare", "the pipe alone"
AS_IT_IS, KEPT = "torch's reducer", "torch's reducer, mapping kept open"
METHODS = {
    AS_IT_IS: Method(ForkingPickler.dumps, pickle.loads),
    KEPT: Method(ForkingPickler.dumps, pickle.loads, keeps_mapping=True),
    OURS: Method(lambda x: cudashare.share(x).encode(), cudashare.open),
    FLOOR: Method(lambda x: bytes(56), lambda message: None),
}


class Scenario(NamedTuple):
    pause: float
    busy: bool


# After a pause the processors have slept, and their caches are cold.
SCENARIOS = {
    "back to back": Scenario(pause=0, busy=False),
    "after a 1 ms pause": Scenario(pause=0.001, busy=False),
    "after a pause, behind a kernel": Scenario(pause=0.001, busy=True),
}
Results = dict[str, dict[str, dict[str, float]]]


def read(pipe: Connection) -> None:
    while (order := pipe.recv()) is not None:
        name, count = order
        method, kept = METHODS[name], []
        for turn in range(count):
            tensor = method.receive(pipe.recv_bytes())
            held_at = time.monotonic_ns()
            value = None if tensor is None else tensor[0, -1, -1, -1].item()
            if method.keeps_mapping and turn == 0:
                kept.append(tensor)
            del tensor
            pipe.send((held_at, value))


def prepare(frame: torch.Tensor, value: int, scenario: Scenario) -> None:
    torch.cuda.synchronize()
    if scenario.pause:
        time.sleep(scenario.pause)
    if scenario.busy:
        torch.cuda._sleep(1_000_000)
    frame.fill_(value)
    if not scenario.busy:
        torch.cuda.synchronize()


def summary(times: list[float]) -> dict[str, float]:
    return {"median": statistics.median(times), "p99": statistics.quantiles(times, n=100)[98]}


def run_round(
    pipe: Connection, name: str, frame: torch.Tensor, scenario: Scenario, count: int
) -> list[float]:
    pipe.send((name, WARM_UP + count))
    send, times = METHODS[name].send, []
    for turn in range(WARM_UP + count):
        prepare(frame, turn, scenario)
        start = time.monotonic_ns()
        pipe.send_bytes(send(frame))
        held_at, value = pipe.recv()
        times.append((held_at - start) / 1000)
        # Torch skips its wait for a storage that the reader still has, so only ours is checked.
        if name == OURS and value != turn:
            raise SystemExit(f"frame {turn} arrived as {value}")
    return times[WARM_UP:]


def measure(rounds: int, count: int) -> Results:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch sees none.")
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    reader = context.Process(target=read, args=(theirs,), daemon=True)
    reader.start()
    theirs.close()
    # One frame each: a mapping that another method left open would hide the cost of opening it.
    frames = {name: torch.empty(SHAPE, device="cuda") for name in METHODS}
    results = {}
    for title, scenario in SCENARIOS.items():
        times: dict[str, list[float]] = {name: [] for name in METHODS}
        for _ in range(rounds):
            for name, frame in frames.items():
                times[name] += run_round(pipe, name, frame, scenario, count)
        results[title] = {name: summary(all) for name, all in times.items()}
    pipe.send(None)
    reader.join()
    return results


def report(
    description: str,
    measure: Callable[[int, int], Results],
    targets: list[tuple[str, str, float]],
    measure_more: Callable[[], dict[str, float]] = dict,
) -> None:
    """Each target is a method, its baseline, and how many times faster it should be."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--frames", type=int, default=200, help="in each round")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rounds < 1 or options.frames < 2:
        parser.error("it takes at least 1 round of 2 frames")
    results, more = measure(options.rounds, options.frames), measure_more()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    machine = f"{gpu}, torch {torch.__version__}, Linux {platform.release()}"
    if options.json:
        print(json.dumps({"machine": machine, "microseconds": results, **more}, indent=2))
        return
    print(machine)
    for scenario, rows in results.items():
        print(f"\n{scenario:36} median µs   99th µs")
        for name, row in rows.items():
            print(f"{name:36} {row['median']:9.1f} {row['p99']:9.1f}")
        for ours, baseline, target in targets:
            if ours in rows and baseline in rows:
                ratio = rows[baseline]["median"] / rows[ours]["median"]
                print(f"  {ours}: {ratio:.2f} times as fast as {baseline} (target {target:.3g})")
    for title, figure in more.items():
        print(f"\n{title}: {figure:.3f}")


if __name__ == "__main__":
    report(__doc__, measure, [(OURS, AS_IT_IS, 4), (OURS, KEPT, 1.4)])
