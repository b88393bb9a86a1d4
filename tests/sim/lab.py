"""Child processes with a CUDA context and no torch, for the driver-level tests."""

import os
import socket
import tempfile
import time

from harness.process import Process, RemoteError

PATIENCE = 15

PRELUDE = """
import ctypes, os, socket, sys, threading, time
from sim.driver import *

parent = socket.socket(fileno=os.dup(int(sys.argv[1])))

def in_thread(function):
    def body():
        call("cuCtxSetCurrent", context)
        function()
    thread = threading.Thread(target=body, daemon=True)
    thread.start()
    return thread
"""

# Few streams, since on a real GPU many would share hardware queues and hold each other up.
START = """
context = start()
stream, other, blocking = (get("cuStreamCreate", flags) for flags in (1, 1, 0))
"""

SETTLE = """
for word in Word.every:
    word.release()
call("cuCtxSetCurrent", context)
call("cuCtxSynchronize")
"""


class Child(Process):
    """Has all of `sim.driver` in scope, and is killed if it does not answer soon."""

    def result(self, timeout=PATIENCE):
        return super().result(timeout)

    def _socket(self):
        return socket.socket(fileno=os.dup(self.channel.fileno()))

    def take_fd(self, expression):
        """A copy, in this process, of the fd that the expression gives there."""
        self(f"outgoing = {expression}")
        self.start("socket.send_fds(parent, [b'.'], [outgoing]); os.close(outgoing)")
        assert self.channel.poll(PATIENCE)
        with self._socket() as ours:
            [fd] = socket.recv_fds(ours, 1, 1)[1]
        self.result()
        return fd

    def give_fd(self, fd):
        """Moves an fd of this process to the child, and returns its number there."""
        self.start("socket.recv_fds(parent, 1, 1)[1][0]")
        with self._socket() as ours:
            socket.send_fds(ours, [b"."], [fd])
        os.close(fd)
        return self.result()


class Lab:
    """Starts children on one back end. A context is slow to make, so some are kept for reuse."""

    def __init__(self, backend):
        self.backend = backend
        self.kept, self.passing = {}, []
        # Simulated GPUs of its own, so that other runs do not change the count of free memory.
        self.directory = tempfile.TemporaryDirectory(prefix="cudasim-")
        os.chmod(self.directory.name, 0o777)

    def spawn(self, *, cuda=True, env=None, **options):
        """A child that lasts until the end of the test."""
        env = {"CUDASIM_DIR": self.directory.name, **(env or {})}
        child = Child(self.backend, env=env, **options)
        self.passing.append(child)
        child.start(PRELUDE)
        child.result(timeout=120)  # The simulator may have to be built first.
        if cuda:
            child(START)
        return child

    def keep(self, name, **options):
        """The child of that name, which later tests use too."""
        if name not in self.kept:
            self.spawn(**options)
            self.kept[name] = self.passing.pop()
        return self.kept[name]

    def tidy(self):
        """Ends the test's children, and any kept one that it left stuck or broken."""
        for name, child in list(self.kept.items()):
            try:
                child(SETTLE)
            except (RemoteError, OSError, EOFError):
                self.passing.append(self.kept.pop(name))
        while self.passing:
            self.passing.pop().kill()

    def close(self):
        for child in [*self.passing, *self.kept.values()]:
            child.kill()
        self.directory.cleanup()


def eventually(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
