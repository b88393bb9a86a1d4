"""Keeps what a child of `multiprocessing` has sent valid after that child is gone.

A token ends with its process, and the parent may join a child before it reads the queue. So a
child that exits has its heir, the first ancestor that called `install`, open what is unread. The
reader then claims it there.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing import connection, util
from typing import Any

from .. import _core
from ..errors import Error

# Seconds that an exiting child waits for its readers: before it turns to its heir, which may need
# a CUDA context for it, and where there is no heir to be had.
_GRACE = 0.5
_WITHOUT_HEIR = 30
_NO_ANSWER = OSError, EOFError, multiprocessing.AuthenticationError


class _State:
    """What a forked child does not inherit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # The address at which this process is an heir, and what it holds as one.
        self.address: str | None = None
        self.held: dict[str, Any] = {}
        # Tokens that may be unopened or unfinished, each with its framework.
        self.sent: dict[str, Any] = {}
        self.prune_at = 64
        self.will: util.Finalize[Any] | None = None


_state = _State()
_heir: str | None = None
os.register_at_fork(after_in_child=lambda: _State.__init__(_state))


def _key() -> bytes:
    return multiprocessing.current_process().authkey


def name_heir(address: str | None) -> None:
    global _heir
    _heir = address


def heir() -> str | None:
    """The heir of this process's children. With none so far, this process becomes it."""
    with _state.lock, contextlib.suppress(OSError):
        if _heir is None:
            listener = connection.Listener(family="AF_UNIX", backlog=128, authkey=_key())
            # Its socket would go before the children are joined. Its folder goes after that.
            listener._listener._unlink.cancel()  # type: ignore[attr-defined]
            threading.Thread(None, _serve, "cudashare-heir", [listener], daemon=True).start()
            _state.address = str(listener.address)
            name_heir(_state.address)
    return _heir


def _serve(listener: connection.Listener) -> None:
    while True:
        try:
            with listener.accept() as peer:
                request = peer.recv()
                peer.send(_inherit(request) if isinstance(request, dict) else _pass_on(request))
        except (Error, *_NO_ANSWER):
            # The peer sees the hang-up. With no descriptor left, `accept` would fail in a spin.
            time.sleep(0.01)


def _inherit(tokens: dict[str, Any]) -> bool:
    with _state.lock:
        for token, framework in tokens.items():
            # Its reader may have come first.
            with contextlib.suppress(LookupError):
                _state.held[token] = _core.open(token, timeout=None, framework=framework)
    return True


def _pass_on(token: str) -> str | None:
    value = _state.held.pop(token, None)
    # Torch's ordinary memory cannot be passed on once its owner is gone.
    return None if value is None else _core.share(value, copy=True)


def _ask(address: str | None, request: object) -> Any:
    with contextlib.suppress(*_NO_ANSWER):
        if address is not None:
            with connection.Client(address, authkey=_key()) as peer:
                peer.send(request)
                return peer.recv()


def claim(token: str, address: str | None, framework: Any) -> Any:
    """The value of a token that no longer opens, if the heir at that address has it."""
    if address == _state.address:
        with _state.lock:
            value = _state.held.pop(token, None)
        # It was opened on another thread's stream.
        _core.wait(value)
        return value
    copy = _ask(address, token)
    return copy and _core.open(copy, timeout=None, framework=framework)


def prepare(_: object = None) -> None:
    """Has `_depart` run after the queues' threads have ended, also in a forked child."""
    if _state.will is None or not _state.will.still_active():
        _state.will = util.Finalize(None, _depart, exitpriority=-50)


# A child drops the finalizers that it inherited, and then runs these.
util.register_after_fork(_state, prepare)


def _is_done(token: str, seconds: float = 0) -> bool:
    return _core.wait_opened(token, timeout=max(seconds, 0))


def note(token: str, x: Any, stream: Any) -> str | None:
    """Sees to it that a value outlives this process. Returns where it may have to be claimed."""
    if multiprocessing.parent_process() is None:
        return None
    is_array = isinstance(x, _core.Array)
    if multiprocessing.current_process().daemon:
        # Such as a pool's worker, which is killed as soon as its results are in.
        _core._Outgoing(x, stream).finish()
    with _state.lock:
        if len(_state.sent) >= _state.prune_at:
            _state.sent = {old: kind for old, kind in _state.sent.items() if not _is_done(old)}
            _state.prune_at = 2 * len(_state.sent) + 64
        _state.sent[token] = "dlpack" if is_array else None
    return _heir


def _wait_for_readers(seconds: float) -> dict[str, Any]:
    """Returns the tokens that are left."""
    end = time.monotonic() + seconds
    sent = _state.sent.copy().items()
    return {token: kind for token, kind in sent if not _is_done(token, end - time.monotonic())}


def _depart() -> None:
    data = sys.modules.get("torch.utils.data")
    # A DataLoader ends its workers only when it wants no more batches.
    if not _state.sent or (data and data.get_worker_info()):
        return
    if unread := _wait_for_readers(_GRACE):
        # Once all are opened, only this process's own GPU work is left to wait for.
        _wait_for_readers(float("inf") if _ask(_heir, unread) else _WITHOUT_HEIR)
