"""One process of the soak test: a paced thread for each way of sharing, one with an event loop.

Each value is a row of one byte, which its tree or its `meta` states. Sizes vary and memory is
reused at once, so a lease or a fence that fails shows as a wrong byte.
"""

import asyncio
import collections
import contextlib
import ctypes
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from harness.kit import DEVICE, MIB, busy, cudashare, driver, fill, gc, ours, peek, send, usage

TOKEN_BYTES, HALF = 56, 2048
SIZES = 512, 4096, 40_000, MIB
PAUSE = 0.02
# What the end of a peer, or a full ring, may cost one step.
EXPECTED = cudashare.NotFoundError, cudashare.TimeoutError, cudashare.PeerDiedError
KINDS = "tokens", "names", "frames", "async frames", "blocks"


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int * count)
        for name, count in [("a", 4), ("mapped", 1), ("b", 2), ("used", 1), ("c", 2)]
    ]


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _Mallinfo


def resources():
    """What malloc and Python have given out shows a leak long before the resident size does."""
    gc.collect()
    heap = _mallinfo()
    return {
        **usage(),
        "heap_kib": (heap.mapped[0] + heap.used[0]) >> 10,
        "objects": sys.getallocatedblocks(),
        "threads": len(os.listdir("/proc/self/task")),
    }


def _use_the_gpu():
    if DEVICE == "cuda":
        driver.start()


def _choose():
    """A byte, a size, and the milliseconds of GPU work before it is written."""
    ms = random.choice([0, 0, 0, 1]) if DEVICE == "cuda" else 0
    return random.randrange(1, 256), random.choice(SIZES), ms


def _row():
    value, size, ms = _choose()
    x = ours(size)
    if ms:
        busy(ms)
    return fill(x, value), value


def _check(x, value):
    seen = peek(x)
    # This raises if the owner died first, and only then may the bytes be wrong.
    cudashare.wait(x, timeout=60)
    assert seen == {value}, f"read {seen} in place of {value}"


class Soak:
    """Process `number` of `count`. Number 0 owns the row that blocks write, and must not end."""

    def __init__(self, pipe, number, count):
        self.number, self.count, self.pipe = number, count, os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self.checked, self.resting = dict.fromkeys(KINDS, 0), threading.Event()
        self.stream = cudashare.SharedStream("soak", timeout=1)
        _use_the_gpu()

    def start(self):
        # It may find the row as an earlier death left it.
        self.told_of_death = True
        self.resting.clear()
        if self.number == 0:
            cudashare.publish("row", fill(ours(2 * HALF), 0))
        self.pool = ThreadPoolExecutor(6, initializer=_use_the_gpu)
        self.jobs = [
            *(self.pool.submit(self.repeat, step) for step in [self.token, self.name, self.block]),
            *(self.pool.submit(job) for job in [self.write, self.read]),
            self.pool.submit(asyncio.run, self.read_in_a_loop()),
        ]

    def progress(self):
        """How many values of each kind it has checked. Raises what a thread has raised."""
        for job in self.jobs:
            job.done() and job.result()
        return self.checked

    def rest(self):
        self.resting.set()
        self.pool.shutdown()
        for name in [f"value/{self.number}", "row"]:
            with contextlib.suppress(cudashare.NotFoundError):
                cudashare.unpublish(name)
        return self.progress()

    def repeat(self, step, times=sys.maxsize):
        held = collections.deque()
        for _ in range(times):
            if self.resting.wait(PAUSE):
                break
            with contextlib.suppress(*EXPECTED):
                step(held)

    def receive(self, kind, held, x, value):
        """Checks a value when it comes, and again when it is let go."""
        with contextlib.suppress(cudashare.PeerDiedError):
            _check(x, value)
            self.checked[kind] += 1
            held.append((x, value))
        if len(held) > 2:
            _check(*held.popleft())

    def token(self, held):
        token = cudashare.share(_row(), ttl=0.5, copy=random.choice([None, True]))
        os.write(self.pipe, token.encode())
        # The pipe is everyone's, and a pause lets another process take this token.
        time.sleep(random.uniform(0, PAUSE))
        with contextlib.suppress(BlockingIOError):
            while True:
                self.receive("tokens", held, *cudashare.open(os.read(self.pipe, TOKEN_BYTES)))

    def name(self, held):
        cudashare.publish(f"value/{self.number}", _row())
        name = f"value/{random.randrange(self.count)}"
        self.receive("names", held, *cudashare.open(name, timeout=0))

    def write(self):
        def step(writer):
            if random.random() < 0.5:
                value, size, ms = _choose()
                send(writer, value, size, ms, meta=value, timeout=0.1)
            else:
                x, value = _row()
                writer.send(x, meta=value, timeout=0.1)

        # One writer lasts, as does the reader in the event loop, so what they gather shows.
        with cudashare.Writer(f"soak/{self.number}") as lasting:
            while not self.resting.is_set():
                with cudashare.Writer(f"soak/{self.number}/brief") as brief:
                    self.repeat(lambda _: [step(lasting), step(brief)], random.randrange(1, 50))

    def read(self):
        def step(held):
            for frame in reader.gather(0.1, window=0).values():
                writer, before = (frame.source, frame.epoch), frame.seq - frame.dropped - 1
                assert seqs.get(writer, before) == before, "a frame is lost or repeated"
                assert mode != "all" or not frame.dropped, 'mode "all" dropped a frame'
                seqs[writer] = frame.seq
                self.receive("frames", held, frame.data, frame.meta)

        while not self.resting.is_set():
            mode, wait = (
                random.choice(c) for c in [["all", "queue", "latest"], ["stream", "host"]]
            )
            with cudashare.Reader("soak/*", mode=mode, wait=wait) as reader:
                seqs = {}
                self.repeat(step, random.randrange(1, 50))

    async def read_in_a_loop(self):
        async def follow():
            async for frame in reader:
                self.receive("async frames", held, frame.data, frame.meta)

        held = collections.deque()
        with cudashare.Reader(f"soak/{(self.number + 1) % self.count}*", mode="latest") as reader:
            while not self.resting.is_set():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(follow(), random.uniform(0, 0.1))

    def block(self, _):
        """Each block fills two halves, a while apart, so only a death leaves them different."""
        row, seen, value = cudashare.open("row", timeout=0), ours(2 * HALF), random.randrange(256)
        try:
            with self.stream:
                if DEVICE == "cuda":
                    driver.call(
                        "cuMemcpyDtoDAsync_v2", seen.data_ptr(), row.data_ptr(), 2 * HALF, 0
                    )
                else:
                    ctypes.memmove(seen.data_ptr(), row.data_ptr(), 2 * HALF)
                for address in row.data_ptr(), row.data_ptr() + HALF:
                    fill(SimpleNamespace(data_ptr=address.__int__, shape=[HALF]), value)
                    busy(1) if DEVICE == "cuda" else time.sleep(0.001)
            self.stream.synchronize(10)
        except cudashare.PeerDiedError:
            self.told_of_death = True
            raise
        assert self.told_of_death or len(peek(seen)) == 1, f"a block saw the halves {peek(seen)}"
        self.told_of_death = False
        self.checked["blocks"] += 1
