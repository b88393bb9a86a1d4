"""One process of the chaos test. It shares, forwards and checks values until it is told to rest.

Every value is filled with one byte, which its tree states, behind a kernel. Memory is reused at
once for other values, so a lease or a fence that fails shows as a wrong byte.
"""

import contextlib
import mmap
import os
import random

from harness.kit import DEVICE, MIB, busy, cudashare, driver, fill, ours, peek

TOKEN_BYTES = 56
EXPECTED = cudashare.NotFoundError, cudashare.TimeoutError, cudashare.PeerDiedError


class Legacy:
    """Lends one of a few ordinary CUDA allocations for as long as it lives."""

    free = []  # noqa: RUF012

    def __init__(self):
        self.address = self.free.pop()

    def __del__(self):
        self.free.append(self.address)


class Chaos:
    def __init__(self, directory, slot, seed):
        self.random, self.slot, self.held = random.Random(seed), slot, []
        self.stream = None
        self.tokens = os.open(f"{directory}/tokens", os.O_RDWR | os.O_NONBLOCK)
        with open(f"{directory}/board", "r+b") as board:
            # Word 0 is the order to rest, and each process counts its checks in a word of its own.
            self.board = memoryview(mmap.mmap(board.fileno(), 0)).cast("Q")
        if DEVICE == "cuda":
            driver.start()
            Legacy.free += [driver.allocate(2 * MIB) for _ in range(4)]
        self.produce()

    def send(self, tree, **options):
        options["stream"] = self.stream
        token = cudashare.share(tree, ttl=0.5, readers=self.random.choice([1, 1, 2]), **options)
        os.write(self.tokens, token.encode())

    def produce(self):
        size, value = self.random.choice([512, 4096, 2 * MIB]), self.random.randrange(1, 256)
        if Legacy.free and self.random.random() < 0.3:
            lent = Legacy()
            x = cudashare.from_pointer(lent.address, size, "uint8", owner=lent)
        else:
            x = ours(size)
        if DEVICE == "cuda":
            busy(self.random.choice([0, 0, 1, 5]))
        self.send((fill(x, value), value), copy=self.random.random() < 0.2 or None)

    def consume(self):
        tree = cudashare.open(os.read(self.tokens, TOKEN_BYTES), timeout=0)
        if self.random.random() < 0.2:
            with contextlib.suppress(cudashare.NotShareableError):
                self.send(tree)
        self.check(*tree)
        self.held.append(tree)

    def check(self, x, value):
        seen = peek(x)
        # This raises if the owner died first, and only then may the bytes be wrong.
        cudashare.wait(x, timeout=30)
        assert seen == {value}, f"read {seen} in place of {value}"
        self.board[self.slot] += 1

    def run(self):
        while not self.board[0]:
            try:
                self.consume()
            except BlockingIOError:
                self.produce()
            except EXPECTED:
                pass
            while len(self.held) > self.random.randrange(1, 8):
                self.check(*self.held.pop(self.random.randrange(len(self.held))))
        self.held.clear()
