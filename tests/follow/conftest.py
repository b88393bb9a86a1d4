import contextlib

import pytest

from harness import command

SETUP = "from harness.weights import *"


def _lent(process):
    process.start(SETUP, unanswered=True)
    yield process
    with contextlib.suppress(OSError, EOFError):
        process(f"{SETUP}\nwithdraw('w')")


@pytest.fixture
def trainer(owner):
    yield from _lent(owner)


@pytest.fixture
def worker(reader):
    yield from _lent(reader)


@pytest.fixture
def start(spawn):
    """A process with torch for this test alone."""
    return lambda **options: spawn(setup=f"from harness.kit import *\n{SETUP}", **options)


@pytest.fixture
def keeper(backend):
    with command.keeping(backend) as process:
        yield process
