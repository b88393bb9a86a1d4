"""Keeps GPU work unfinished for exactly as long as a test says.

A child calls `kit.hold()`, which makes a stream wait for a word in a page that it shares with the
test. The test opens the gate by a plain store, so a child that is blocked, stopped or exiting
needs to do nothing.

Some driver calls wait for all of their process's work, and so for the gate: a kernel's first
launch, and what the reaper does to an idle `ipc` mapping, host segment or dead peer. While the
gate is closed, a test therefore launches no new kernel and keeps a view of what it has mapped.
`kit.calm` rids a borrowed process of what earlier tests left.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
import threading
import time

# How long something must stay unfinished to count as held up. A sound product passes with any
# value: this is only the time that a faulty one gets to run ahead.
GRACE = 0.2
# A gate that stays closed so long has hung its test. It then opens, and the test fails.
FAIL_SAFE = 30


class Words(ctypes.Structure):
    _fields_ = [
        # How often it has been opened. Streams wait for this word.
        ("opened", ctypes.c_uint64),
        # The most that a stream waits for.
        ("awaited", ctypes.c_uint64),
        # Whether the running test has the `gate` fixture.
        ("is_in_use", ctypes.c_bool),
    ]


@functools.cache
def page():
    """The child's side: the page's descriptor and its words. A socket reaches containers too."""
    with socket.socket(socket.AF_UNIX) as door:
        door.connect(os.environ["KIT_GATE"])
        (fd,) = socket.recv_fds(door, 1, 1)[1]
    return fd, Words.from_buffer(mmap.mmap(fd, mmap.PAGESIZE))


class Gate:
    """The test's side. Children find it at `path`, which they get in KIT_GATE."""

    def __init__(self, path):
        self._fd = os.memfd_create("gate")
        os.ftruncate(self._fd, mmap.PAGESIZE)
        self._words = Words.from_buffer(mmap.mmap(self._fd, mmap.PAGESIZE))
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(path)
        self._door.listen()
        self._door.settimeout(1)
        self.has_hung = False
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        opened, since = 0, time.monotonic()
        while True:
            with contextlib.suppress(OSError), self._door.accept()[0] as child:
                socket.send_fds(child, [b"."], [self._fd])
            if not self._is_closed() or self._words.opened != opened:
                opened, since = self._words.opened, time.monotonic()
            elif time.monotonic() - since > FAIL_SAFE:
                self.has_hung = True
                self._words.opened = self._words.awaited

    def _is_closed(self):
        return self._words.awaited > self._words.opened

    def begin(self):
        self.has_hung, self._words.is_in_use = False, True

    def end(self):
        """Releases every stream, also one whose wait a child is queueing just now."""
        self._words.is_in_use = False
        self._words.opened += 1000

    def open(self):
        """Lets through the work behind `hold()`. That behind `hold(openings=2)` needs one more."""
        assert self._is_closed() and not self.has_hung, "the gate is not closed"
        self._words.opened += 1

    def open_after_grace(self, has_ended, seconds=90):
        """Opens, once it is closed and something that must wait for it has been seen to."""
        deadline = time.monotonic() + seconds
        while not self._is_closed() and not has_ended() and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(GRACE)
        assert not has_ended(), "it ended while the gate was closed"
        self.open()

    def blocks(self, process, code, *, openings=1, **names):
        """Runs code that must not return until the gate has opened, and returns its value."""
        process("")
        process.start(code, **names)
        for _ in range(openings):
            self.open_after_grace(lambda: process.channel.poll(0) and [process.result()])
        return process.result()

    def peek(self, process, row, *, waits=True, **names):
        """Queues a read on the current stream, opens the gate, and returns what `kit.peek` would.

        The read must be pending until then. A control's, with `waits=False`, must finish before.
        """
        process(f"queued = Peek({row})", **names)
        if waits:
            assert process("pending()"), "the read finished while the gate was closed"
            self.open()
        values = process("globals().pop('queued').result()")
        if not waits:
            self.open()
        return values
