"""Readers that get copies are stopped and killed at random, while the owner reuses its memory."""

import os
import random
import signal
import time

import pytest

from harness.apart import SETUP
from harness.machine import on_cuda

ROUNDS = int(os.environ.get("COPY_CHAOS_ROUNDS", "12"))
OWNER = """
    import itertools
    rows, tokens = [legacy(0, MIB) for _ in range(8)], {}
    pipe, wiper = os.open(fifo, os.O_RDWR | os.O_NONBLOCK), driver.get('cuStreamCreate', 1)
    for turn in itertools.count():
        if os.path.exists(stop):
            break
        at, value = turn % 8, turn % 255 + 1
        if at in tokens and not (is_careless or cudashare.wait_released(tokens[at], timeout=0.002)):
            continue
        # No fence covers this stream, so a copy that runs too early or too late has zeros.
        peek(fill(rows[at], 0, wiper), wiper)
        busy(turn % 3)
        tokens[at] = cudashare.share([fill(rows[at], value), value], ttl=0.3)
        with contextlib.suppress(BlockingIOError):
            os.write(pipe, tokens[at].encode())
"""
READER = """
    import select
    pipe, checked = os.open(fifo, os.O_RDWR | os.O_NONBLOCK), 0
    while not os.path.exists(stop):
        select.select([pipe], [], [], 0.05)
        with contextlib.suppress(BlockingIOError, cudashare.NotFoundError, cudashare.TimeoutError):
            x, value = cudashare.open(os.read(pipe, 56), timeout=0, copy=checked % 2 == 0 or None)
            assert values(x) == {value}, 'wrong bytes'
            checked += 1
            open(f'{stop}-progress', 'w').close()
            del x
    checked
"""


def storm(spawn, folder, rounds, is_careless=False):
    os.mkfifo(fifo := folder / "tokens")
    names, chance = {"fifo": str(fifo), "stop": str(folder / "stop")}, random.Random(15)

    def start(is_blind):
        options = {"env": {"CUDA_VISIBLE_DEVICES": ""}} if is_blind else {"container": True}
        reader = spawn(None, setup=SETUP, **options)
        reader("None")
        reader.start(READER, **names)
        return reader

    readers = [start(is_blind) for is_blind in (True, True, False)]
    owner = spawn(None, setup=SETUP, container=True)
    owner("None")
    owner.start(OWNER, is_careless=is_careless, **names)

    def await_a_checked_copy():
        (progress := folder / "stop-progress").unlink(missing_ok=True)
        deadline = time.monotonic() + 60
        while not progress.exists():
            assert time.monotonic() < deadline, "no reader gets a copy"
            time.sleep(0.02)
            for process in owner, *readers:
                process.raise_if_failed()

    for _ in range(rounds):
        await_a_checked_copy()
        time.sleep(chance.uniform(0, 0.1))
        if (at := chance.randrange(4)) == 3:
            readers[0].stop()
            time.sleep(chance.uniform(0, 0.5))
            readers[0].signal(signal.SIGCONT)
        else:
            readers[at].kill()
            readers[at] = start(at < 2)
    await_a_checked_copy()
    (folder / "stop").touch()
    owner.result()
    return owner, [reader.result() for reader in readers]


@on_cuda
def test_no_copy_has_a_wrong_byte_and_nothing_is_left(spawn, tmp_path):
    owner, counts = storm(spawn, tmp_path, ROUNDS)
    assert sum(counts) > 0
    assert owner("rows.clear(); settled(10)")


@on_cuda
def test_control_an_owner_that_does_not_wait_for_its_readers_is_caught(spawn, tmp_path):
    with pytest.raises(Exception, match="wrong bytes"):
        storm(spawn, tmp_path, 100, is_careless=True)
