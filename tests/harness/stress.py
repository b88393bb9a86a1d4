"""A fast writer of frames that are filled with their own numbers, and readers that check them."""

import ctypes
import random
import time

from harness.kit import DEVICE, busy, driver, numpy, ours

WORDS = 1024
RECORDS = 256


def _stamp(x, number):
    if DEVICE == "cuda":
        driver.call("cuMemsetD32Async", x.data_ptr(), number, x.shape[0] // 4, 0)
    else:
        words = (ctypes.c_uint32 * (x.shape[0] // 4)).from_address(x.data_ptr())
        numpy.frombuffer(words, "uint32").fill(number)


def write(writer, count):
    source = ours(4 * WORDS)
    if DEVICE == "cuda":
        driver.start()
    for number in range(count):
        if DEVICE == "cuda" and number % 500 == 0:
            busy(2)
        if number % 3:
            with writer.loan(4 * WORDS * (1 + number % 2), dtype="uint8", device=DEVICE) as slot:
                _stamp(slot, number)
        else:
            _stamp(source, number)
            writer.send(source)


class Records:
    """Copies of frames, made in stream order, so that the GPU reads a frame after its release."""

    def __init__(self):
        self.memory, self.expected = ours(4 * WORDS * RECORDS), []

    def add(self, address, number):
        to = self.memory.data_ptr() + 4 * WORDS * len(self.expected)
        if DEVICE == "cuda":
            driver.call("cuMemcpyDtoDAsync_v2", to, address, 4 * WORDS, 0)
        else:
            ctypes.memmove(to, address, 4 * WORDS)
        self.expected.append(number)
        if len(self.expected) == RECORDS:
            self.check()

    def check(self):
        read = driver.read if DEVICE == "cuda" else ctypes.string_at
        seen = read(self.memory.data_ptr(), 4 * WORDS * RECORDS)
        seen = numpy.frombuffer(seen, "uint32").reshape(RECORDS, WORDS)[: len(self.expected)]
        for row in numpy.flatnonzero((self.expected != seen.T).any(axis=0)):
            raise AssertionError(f"read {set(seen[row])} in place of {self.expected[row]}")
        self.expected.clear()


def read(reader, slow, careless):
    """Checks each frame when it comes and when it is let go. Returns received and dropped."""
    if DEVICE == "cuda":
        driver.start()
    records, held, chance, received, dropped = Records(), [], random.Random(1), 0, 0
    for frame in reader:
        received, dropped = received + 1, dropped + frame.dropped
        address = frame.data.data_ptr()
        records.add(address, frame.seq)
        held.append((address, frame.seq, None if careless else frame))
        if chance.random() < (0.2 if slow else 0.001):
            busy(1) if DEVICE == "cuda" and chance.random() < 0.2 else time.sleep(0.001)
        while len(held) > chance.randrange(7):
            # The frame is let go only once its copy is enqueued.
            records.add(*held[index := chance.randrange(len(held))][:2])
            del held[index]
    records.check()
    return received, dropped
