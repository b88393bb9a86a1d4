"""The tokens of this process's pickles, and when each ends.

For each of its storages, a pickle has three. A load takes the first that opens:

| Token | Opens | Ends |
| --- | --- | --- |
| ticket | once, whether or not the sender still has the tensor | with that open |
| spare | for later loads, behind the same work | when the ticket is spent and that work is done |
| anchor | after that, for every pickle of the storage | when the sender drops the storage |

So a tensor that is kept costs one entry, however often it has been sent. A snapshot has a ticket
alone.

The threads that pickle look for what has ended, and so does one of our own. No lock is waited for
but at exit, since a finalizer or a signal handler may pickle too.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from .. import _core
from ..errors import BadTokenError, NotShareableError

torch: Any = sys.modules.get("torch")

# A share adds two to the rota at most, so more visits keep the ended a fraction of the rest.
_VISITS_PER_SHARE = 3
_VISITS_PUT_OFF = 24
_VISITS_PER_TICK = 4096
# Seconds between ticks, and between those that come more than `_QUIET` after the last share.
_TICK, _QUIET_TICK, _QUIET = 0.05, 0.25, 2
_PROBES = 32


class _State:
    """What a forked child does not inherit."""

    def __init__(self) -> None:
        # Tickets that may be unopened or unfinished, with their frameworks and their spares.
        self.tickets: dict[bytes, Any] = {}
        self.spares: dict[bytes, bytes] = {}
        self.anchors: dict[int, _Anchor] = {}
        # Tickets and anchors, in the order of their next visits.
        self.rota: collections.deque[bytes | _Anchor] = collections.deque()
        self.last_share, self.visits_due = 0.0, 0
        # Held for the life of our thread, and for each of its ticks.
        self.running, self.ticking = threading.Lock(), threading.Lock()
        self.is_stopped = False


_state = _State()
os.register_at_fork(after_in_child=lambda: _State.__init__(_state))


def _share(x: object, readers: int | None) -> bytes:
    """An item may lie in its queue for any time, so no token expires.

    A torch tensor's spare and anchor are of its whole storage, on which a load makes any view.
    """
    whole = readers is None and not isinstance(x, _core.Array)
    return _core._share_in_place(x, readers, whole).encode()


class _Anchor:
    key: int
    token: bytes
    # A second token like it, if making the first gave one.
    twin: bytes | None = None

    def is_kept(self) -> bool:
        """Whether anything but the anchor keeps its memory in this process."""
        raise NotImplementedError


class _ArrayAnchor(_Anchor):
    def __init__(self, array: _core.Array) -> None:
        self.key, self.array, self.token = id(array), array, _share(array, None)

    def is_kept(self) -> bool:
        # One reference is ours, and one is the argument.
        return sys.getrefcount(self.array) > 2


class _StorageAnchor(_Anchor):
    def __init__(self, x: Any, storage: Any) -> None:
        self.key, self.span = storage._cdata, (storage.data_ptr(), storage.nbytes())
        # It also keeps another storage from having this key.
        self.weak = torch.multiprocessing.reductions.StorageWeakRef(storage)
        self.token, self.twin, (in_torch, in_python) = _share_and_count(x, storage)
        # Where the export does not hold the storage, we must not: a lease notes the stream of
        # the thread that drops it.
        self.storage, self.ours = storage if in_torch or in_python else None, 1 + in_torch

    def is_kept(self) -> bool:
        storage = self.storage
        if storage is None:
            storage = torch.UntypedStorage._new_with_weak_ptr(self.weak.cdata)
        elif torch._C._storage_Use_Count(self.key) <= self.ours:
            return False
        # A resize gives the storage other memory.
        return storage is not None and (storage.data_ptr(), storage.nbytes()) == self.span


def _share_and_count(x: Any, storage: Any) -> tuple[bytes, bytes, list[int]]:
    """Two unlimited tokens, and an export's references to the storage, in torch and in Python.

    Those depend on whose memory it is, and on the shim. Other threads' references come and go
    while they are counted, so two exports must agree, or else the mean of many decides.
    """
    tokens: list[bytes] = []
    before = torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)

    def mean_after(more: int) -> list[float]:
        tokens.extend(_share(x, None) for _ in range(more))
        now = torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
        return [(new - old) / len(tokens) for old, new in zip(before, now)]

    try:
        means = mean_after(1)
        if means != mean_after(1) or not set(means) <= {0, 1}:
            means = mean_after(_PROBES)
        return tokens.pop(), tokens.pop(), [max(round(mean), 0) for mean in means]
    finally:
        for token in tokens:
            _core.revoke(token)


def _spare_and_anchor(x: Any, storage: Any) -> tuple[bytes, bytes]:
    key = id(x) if storage is None else storage._cdata
    anchor, spare = _state.anchors.get(key), None
    if anchor and not anchor.is_kept():
        _end(anchor)
        anchor = None
    if anchor is None:
        made = _ArrayAnchor(x) if storage is None else _StorageAnchor(x, storage)
        # If another thread has come first, a visit ends this one.
        anchor, spare = _state.anchors.setdefault(key, made), made.twin
        _state.rota.append(made)
    return spare or _share(x, None), anchor.token


def _end(anchor: _Anchor) -> None:
    if _state.anchors.get(anchor.key) is anchor:
        _state.anchors.pop(anchor.key, None)
    _core.revoke(anchor.token)


def issue(views: dict[int, Any], storage: Any, copy: bool) -> list[bytes]:
    """The tokens for tensors of one storage or, with no storage, for an array, in their order."""
    _state.visits_due += _VISITS_PER_SHARE
    # Sending a buffer again takes no more memory, so what has ended can wait for a few sends.
    is_again = not copy and storage is not None and storage._cdata in _state.anchors
    if not is_again or _state.visits_due >= _VISITS_PUT_OFF:
        visits, _state.visits_due = _state.visits_due, 0
        _sweep(visits)
    _watch()
    try:
        tokens = _snapshot(views, True) if copy else _share_in_place(views, storage)
    except NotShareableError:
        if copy:
            raise
        # The core copies it, and warns.
        tokens = _snapshot(views, None)
    _state.tickets[tokens[0]] = "dlpack" if storage is None else None
    _state.rota.append(tokens[0])
    return tokens


def _snapshot(views: dict[int, Any], copy: bool | None) -> list[bytes]:
    return [_core.share(views, ttl=None, copy=copy).encode(), b"", b""]


def _share_in_place(views: dict[int, Any], storage: Any) -> list[bytes]:
    spare, anchor = _spare_and_anchor(views[0], storage)
    try:
        ticket = _share(views, 1)
    except BaseException:
        _core.revoke(spare)
        raise
    _state.spares[ticket] = spare
    return [ticket, spare, anchor]


def withdraw(tickets: Iterable[bytes]) -> None:
    for ticket in tickets:
        _state.tickets.pop(ticket, None)
        # A forked child may have its parent's.
        with contextlib.suppress(BadTokenError):
            _core.revoke(ticket)
        _end_spare(ticket)


def _end_spare(ticket: bytes) -> None:
    if spare := _state.spares.pop(ticket, None):
        _core.revoke(spare)


def is_done(ticket: bytes, seconds: float = 0) -> bool:
    """Whether it has been opened, and its data is finished."""
    return _core.wait_opened(ticket, timeout=max(seconds, 0))


def _sweep(visits: int) -> None:
    rota = _state.rota
    for _ in range(min(visits, len(rota))):
        try:
            entry = rota.popleft()
        except IndexError:
            return
        if isinstance(entry, bytes):
            if entry in _state.tickets and not is_done(entry):
                rota.append(entry)
            else:
                _state.tickets.pop(entry, None)
                _end_spare(entry)
        elif _state.anchors.get(entry.key) is entry and entry.is_kept():
            rota.append(entry)
        else:
            _end(entry)


def _watch() -> None:
    _state.last_share = time.monotonic()
    if not _state.is_stopped and _state.running.acquire(blocking=False):
        try:
            threading.Thread(None, _run, "cudashare-pickles", daemon=True).start()
        except RuntimeError:
            # Python is exiting, or out of threads. The next share tries again.
            _state.running.release()


def _run() -> None:
    def is_quiet() -> bool:
        return time.monotonic() - _state.last_share > _QUIET

    try:
        while _state.rota or not is_quiet():
            time.sleep(_QUIET_TICK if is_quiet() else _TICK)
            with _state.ticking:
                if _state.is_stopped:
                    return
                _sweep(_VISITS_PER_TICK)
    finally:
        _state.running.release()
    # A share may have found us running just now.
    if _state.rota or not is_quiet():
        _watch()


def stop() -> dict[bytes, Any]:
    """Keeps our thread out of torch and the core while Python exits. Returns the live tickets."""
    with _state.ticking:
        _state.is_stopped = True
    return _state.tickets.copy()


def end_all_but_tickets() -> None:
    # The anchors go first: one that opens after a spare has ended says that the data is finished.
    for anchor in _state.anchors.copy().values():
        _end(anchor)
    for ticket in _state.spares.copy():
        _end_spare(ticket)
