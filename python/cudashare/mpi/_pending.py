"""Finishes the small sends that have returned before their receivers came.

MPI may move a message only while its sender is inside an MPI call. The program may make no other
for a long time, so a thread makes them.
"""

from __future__ import annotations

import atexit
import collections
import functools
import threading
import time
from typing import Any

from ._buffer import library
from ._wire import poll

# Seconds that a send waits for its receiver: before it returns, and when MPI ends.
_BRIEFLY = 0.005
_AT_THE_END = 30

_lock = threading.Lock()
_requests: collections.deque[Any] = collections.deque()
_abandoned: list[Any] = []
_is_driven = False


def send(comm: Any, data: bytes, dest: int, tag: int, to_itself: bool) -> None:
    """Where MPI allows no second thread, this waits as MPI's own send does."""
    mpi = library()
    has_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
    request = comm.Isend(data, dest, tag)
    try:
        poll(request.Test, 0 if to_itself else _BRIEFLY if has_threads else float("inf"))
    finally:
        if request:
            _keep(request, has_threads)


def _keep(request: Any, has_threads: bool) -> None:
    global _is_driven
    _finish_with_mpi()
    with _lock:
        _any_left()
        _requests.append(request)
        if has_threads and not _is_driven:
            threading.Thread(None, _drive, "cudashare-mpi", daemon=True).start()
            _is_driven = True


def _any_left() -> bool:
    """Testing one request moves them all. The caller has the lock."""
    while _requests and _requests[0].Test():
        _requests.popleft()
    return bool(_requests)


def _drive() -> None:
    global _is_driven
    while True:
        time.sleep(0.001)
        with _lock:
            if not _any_left():
                _is_driven = False
                return


def _finish(*_: object) -> None:
    """After this the thread makes no MPI call."""
    with _lock:
        poll(lambda: not _any_left(), _AT_THE_END)
        # MPI may still read the bytes of those that nobody came for.
        _abandoned.extend(_requests)
        _requests.clear()


@functools.cache
def _finish_with_mpi() -> None:
    """MPI.Finalize() deletes COMM_SELF's attributes first. At exit it comes too late for Python."""
    mpi = library()
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_finish), True)
    atexit.register(_finish)
