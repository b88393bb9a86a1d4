"""With `pytest -p harness.memcheck`, children run under valgrind, whose findings fail the test.

Importing torch there takes minutes, so no child has it.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from . import machine
from .process import Process

READ_AFTER_FREE = "import ctypes as c; c.string_at(c.addressof(c.create_string_buffer(99)), 9)"
# Among the tests of channels, shared streams, lifetimes and deaths.
NEED_TORCH = [
    "trees_and_changing_shapes",
    "a_frame_of_a_large_batch",
    "a_frame_that_the_framework_cannot_take",
    "keeps_its_values_when_the_owner_drops",
    "every_count_falls_to_zero",
    "ordinary_cpu_memory_is_copied_once",
    "with_a_host_wait",
    "torch.ops",
]
MEASURE_MEMORY = ["do_not_grow_with_frames", "nothing_grows"]
FORK_A_HUNDRED_TIMES = ["forked_in_the_midst"]


def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.name for part in NEED_TORCH + MEASURE_MEMORY + FORK_A_HUNDRED_TIMES):
            item.add_marker(pytest.mark.skip(reason="it does not suit valgrind"))


def _wrapper(logs):
    return [
        *["env", "PYTHONMALLOC=malloc", "OPENBLAS_NUM_THREADS=1", "valgrind", "--quiet"],
        # Python 3.11 makes its zeros out of uninitialised memory, and passes them everywhere.
        "--undef-value-errors=no",
        *["--fair-sched=yes", "--vgdb=no", "--num-callers=30", "--error-markers=FINDING,END"],
        *[f"--suppressions={Path(__file__).with_suffix('.supp')}", f"--log-file={logs}/%p"],
    ]


def _take_findings(logs):
    """Empties the logs that have any. They stay, since a borrowed process goes on writing."""
    found = {log: text for log in logs.iterdir() if "FINDING" in (text := log.read_text())}
    for log in found:
        log.write_text("")
    return "".join(found.values()).replace("\0", "")


@pytest.fixture(scope="session", autouse=True)
def _logs():
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        logs, start, python = Path(directory), Process.__init__, machine.python
        subprocess.run([*_wrapper(logs), sys.executable, "-Sc", READ_AFTER_FREE], timeout=120)
        assert "Invalid read" in _take_findings(logs), "valgrind misses a read after free"

        def start_under_valgrind(self, *arguments, wrapper=(), **options):
            start(self, *arguments, wrapper=[*wrapper, *_wrapper(logs)], **options)

        patch.setattr(Process, "__init__", start_under_valgrind)
        patch.setattr(Process.result, "__defaults__", (900,))
        # Not None, which would make the fixtures `owner` and `camera` one process.
        patch.setattr(machine, "default_version", lambda: "")
        patch.setattr(machine, "python", lambda version: python(version or None))
        yield logs


@pytest.fixture(autouse=True)
def _no_findings(_logs):
    yield
    if findings := _take_findings(_logs):
        pytest.fail(findings, pytrace=False)
