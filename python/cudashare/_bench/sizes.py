"""Tokens for tensors from 1 KB to 1 GB: warm, and cold, when the reader has to map the memory."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

from .results import Table, Target, UnavailableError
from .run import KEPT, REDUCER, WARM_UP, Run, Scenario, allocate, free_bytes, peer, progress
from .tokens import COPY, OURS, read, run_round

SIZES = {"1 KB": 10**3, "32 KB": 32_000, "1 MB": 10**6, "32 MB": 32_000_000, "1 GB": 10**9}
COLD = "cudashare, cold"
# Seconds after which a reader has closed an idle mapping.
IDLE = 1.3


def measure(run: Run) -> Iterator[Table]:
    # Three tensors, and the copies on their way through the CPU.
    most = min(run.most_bytes, free_bytes() // 8)
    sizes = {title: size for title, size in SIZES.items() if size <= most}
    frames = {
        title: {name: allocate(size, name == OURS) for name in (OURS, KEPT, REDUCER)}
        for title, size in sizes.items()
    }
    cold: dict[str, list[float]] = {title: [] for title in sizes}
    with peer(read) as pipe:
        for turn in progress("Sizes, cold", [*range(1 + 2 * run.rounds)]):
            time.sleep(IDLE * bool(turn))
            for title in sizes:
                # The first turn starts CUDA in the reader, and has the two meet.
                cold[title] += run_round(pipe, frames[title], Scenario(), 0, 1, OURS) * bool(turn)
        for title, own in frames.items():
            one = functools.partial(
                run_round, pipe, own, Scenario(), WARM_UP, max(run.frames // 2, 1)
            )
            samples = {**run.turns(f"Sizes, {title}", own, one), COLD: cold[title]}
            copies = min(max(10**8 // sizes[title], 1), run.frames)
            samples[COPY] = run_round(pipe, {COPY: own[KEPT]}, Scenario(), 0, copies, COPY)
            targets = [Target(OURS, KEPT), Target(COLD, REDUCER), Target(OURS, COPY)]
            yield Table(f"A token for {title}", samples, targets)
    if left := [title for title, size in SIZES.items() if most < size <= run.most_bytes]:
        raise UnavailableError(f"there is not enough free memory for {' and '.join(left)}")
