"""A child Python that runs the code a test sends it."""

import os
import signal
import socket
import subprocess
import textwrap
from multiprocessing.connection import Connection
from pathlib import Path

from . import machine

WORKER = Path(__file__).with_name("worker.py")


class RemoteError(Exception):
    """An exception in the child. `kinds` names its class and that class's bases."""

    def __init__(self, kinds, message, trace):
        super().__init__(trace)
        self.kinds, self.message = kinds, message


class Process:
    """`process("a + 1", a=2)` runs statements there and returns the last expression's value."""

    def __init__(self, backend, version=None, *, env=None, container=False, wrapper=()):
        command = [*machine.prefix(backend, container), *wrapper, machine.python(version)]
        self.backend, self.version, self.unanswered = backend, version, 0
        ours, theirs = socket.socketpair()
        with theirs:
            self.child = subprocess.Popen(
                [*command, str(WORKER), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": self._path(), **(env or {})},
            )
        self.channel = Connection(ours.detach())

    @staticmethod
    def _path():
        return os.pathsep.join(filter(None, [str(WORKER.parents[1]), os.getenv("PYTHONPATH")]))

    def start(self, code, *, unanswered=False, **names):
        """Sends code. Its `result` must be taken, unless it is `unanswered`."""
        self.channel.send((textwrap.dedent(code), names))
        self.unanswered += unanswered

    def result(self, timeout=90):
        while self.unanswered:
            self.unanswered -= 1
            self._next(timeout)
        return self._next(timeout)

    def raise_if_failed(self):
        """For a child that should still be at work on what it was sent."""
        while self.channel.poll(0):
            value = self._next(0)
            assert self.unanswered, f"the child stopped early, with {value!r}"
            self.unanswered -= 1

    def _next(self, timeout):
        if not self.channel.poll(timeout):
            self.kill()
            raise TimeoutError(f"the child gave no answer in {timeout} s")
        ok, value = self.channel.recv()
        if not ok:
            raise RemoteError(*value)
        return value

    def __call__(self, code, **names):
        self.start(code, **names)
        return self.result()

    def error(self, code, **names):
        """The exception that the code must raise."""
        try:
            value = self(code, **names)
        except RemoteError as error:
            return error
        raise AssertionError(f"expected an error, got {value!r}")

    def refuses(self, code, kind, *phrases, **names):
        """Asserts that the code raises that class of ours, with every phrase in its message."""
        error = self.error(code, **names)
        assert error.kinds[:2] == [kind, "Error"], error
        assert all(phrase in error.message for phrase in phrases), error

    def in_flight(self):
        """The descriptors that wait in its sockets."""
        infos = Path(f"/proc/{self.child.pid}/fdinfo").iterdir()
        lines = (line for info in infos for line in info.read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("scm_fds:"))

    def signal(self, number):
        self.child.send_signal(number)

    def stop(self):
        """Returns once every thread has stopped, which is later than the signal is sent."""
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.child.pid, os.WSTOPPED)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.child.wait()
        self.channel.close()

    def exit(self, timeout=30):
        """Lets the interpreter end normally, and returns its status."""
        self.channel.close()
        return self.child.wait(timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
