"""What `import cudashare` adds to `import torch`, in fresh processes."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator

from .results import Table
from .run import Run, progress

CHILD = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import cudashare
print(1000 * (middle - start), 1000 * (time.perf_counter() - middle))
"""


def measure(run: Run) -> Iterator[Table]:
    command = [sys.executable, "-c", CHILD]
    runs = [
        subprocess.check_output(command).split()
        for _ in progress("Importing", [*range(run.rounds)])
    ]
    names = "torch", "then cudashare (target: under 50)"
    samples = {name: [float(times[at]) for times in runs] for at, name in enumerate(names)}
    yield Table("Importing", samples, unit="ms")
