"""Keeps what a child of `multiprocessing` has sent valid after that child is gone.

A token ends with its process, and the parent may join a child before it reads the queue. So a
child that exits has its heir, the first ancestor that called `install`, open what is unread. The
reader then claims it there.

A connection carries one request: `{token: framework}` to hand over, or a token to claim. The heir
gives each a thread and holds no lock meanwhile, so a stopped child holds up no other.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import socket
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import connection, util
from typing import Any

from .. import _core
from ..errors import CopyWarning, Error, TimeoutError
from . import _tokens

# Seconds that an exiting child waits for its readers before it turns to its heir, which may need
# a CUDA context for it, and that anyone waits for a heir that is missing or does not answer.
_GRACE = 0.5
_WITHOUT_HEIR = 30
_NO_ANSWER = OSError, EOFError, multiprocessing.AuthenticationError


class _State:
    """What a forked child does not inherit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Where this process is a heir, and what it holds or is opening as one.
        self.listener: socket.socket | None = None
        self.address: str | None = None
        self.held: dict[str | bytes, Future[Any]] = {}
        self.will: util.Finalize[Any] | None = None

    def forget(self) -> None:
        if self.listener:
            self.listener.close()
        _State.__init__(self)


_state = _State()
_heir: str | None = None
os.register_at_fork(after_in_child=_state.forget)


def _key() -> bytes:
    return multiprocessing.current_process().authkey


def name_heir(address: str | None) -> None:
    global _heir
    _heir = address


def own_heir() -> str | None:
    """Where what this process sends may have to be claimed."""
    return _heir if multiprocessing.parent_process() and _heir != _state.address else None


def heir() -> str | None:
    """The heir of this process's children. With none so far, this process becomes it."""
    with _state.lock, contextlib.suppress(OSError, RuntimeError):
        if _heir is None:
            _listen()
    return _heir


def _listen() -> None:
    """A `Listener` would remove its socket before the children are joined."""
    with contextlib.ExitStack() as undo:
        folder = tempfile.mkdtemp(prefix="cudashare-")
        undo.callback(util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100))
        listener, address = undo.enter_context(socket.socket(socket.AF_UNIX)), f"{folder}/heir"
        listener.setblocking(True)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        threading.Thread(None, _accept, "cudashare-heir", [listener], daemon=True).start()
        undo.pop_all()
    _state.listener, _state.address = listener, address
    name_heir(address)


def _patient(link: socket.socket) -> socket.socket:
    """Bounds the wait for a full backlog, or for a peer that stops in mid-exchange."""
    link.setblocking(True)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _WITHOUT_HEIR, 0))
    return link


def _connection(link: socket.socket) -> connection.Connection[Any, Any]:
    return connection.Connection(link.detach())


def _accept(listener: socket.socket) -> None:
    while True:
        try:
            link = _patient(listener.accept()[0])
            threading.Thread(None, _serve, "cudashare-heir", [link], daemon=True).start()
        except RuntimeError:
            # Python 3.12 starts no thread once it exits, and only then joins its children.
            _serve(link)
        except OSError:
            # With no descriptor left, `accept` would fail in a spin.
            time.sleep(0.01)


def _serve(link: socket.socket) -> None:
    # After an error, the peer sees the hang-up.
    with contextlib.suppress(Error, *_NO_ANSWER), _connection(link) as peer:
        connection.deliver_challenge(peer, _key())
        connection.answer_challenge(peer, _key())
        request = peer.recv()
        peer.send(_inherit(request) if isinstance(request, dict) else _pass_on(request))


def _inherit(tokens: dict[str | bytes, Any]) -> bool:
    for token, framework in tokens.items():
        # A reader that finds the token spent must find it here.
        opening = _state.held[token] = Future[Any]()
        value = None
        try:
            # Its reader may have come first.
            with contextlib.suppress(LookupError):
                # A copy might land on another device than its reader expects.
                value = _core._open_quietly(token, _WITHOUT_HEIR, framework, False)
        finally:
            opening.set_result(value)
            if value is None:
                _state.held.pop(token, None)
    return True


def _take(token: str | bytes) -> Any:
    opening = _state.held.pop(token, None)
    return opening and opening.result()


def _pass_on(token: str | bytes) -> str | None:
    value = _take(token)
    try:
        return None if value is None else _core.share(value)
    except CopyWarning:
        # A filter has made it an error, which would lose the item.
        return _core.share(value, copy=True)


def _ask(address: str | None, request: object, is_moot: Callable[[], bool] = bool) -> Any:
    """The heir's answer, or None if it has none, or is gone, or the answer is no longer needed."""
    end = time.monotonic() + _WITHOUT_HEIR

    def has_spoken(peer: connection.Connection[Any, Any]) -> bool:
        while not peer.poll(0.05):
            if is_moot() or time.monotonic() > end:
                return False
        return True

    if address is None:
        return None
    with contextlib.suppress(*_NO_ANSWER), socket.socket(socket.AF_UNIX) as link:
        _patient(link).connect(address)
        with _connection(link) as peer:
            if has_spoken(peer):
                connection.answer_challenge(peer, _key())
                connection.deliver_challenge(peer, _key())
                peer.send(request)
                if has_spoken(peer):
                    return peer.recv()
    if time.monotonic() > end:
        raise TimeoutError(
            "this item may lie with the ancestor of its sender that called install(), which has "
            f"not answered for {_WITHOUT_HEIR} s. See whether that process is stopped or hung."
        )
    return None


def claim(token: str | bytes, address: str | None, framework: Any) -> Any:
    """The value of a token that no longer opens, if the heir at that address has it."""
    if address == _state.address:
        value = _take(token)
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


def _unread(tickets: dict[bytes, Any], end: float) -> dict[bytes, Any]:
    """Waits for their readers until then."""
    left = tickets.items()
    return {one: kind for one, kind in left if not _tokens.is_done(one, end - time.monotonic())}


def _depart() -> None:
    tickets, data = _tokens.stop(), sys.modules.get("torch.utils.data")
    # A DataLoader ends its workers only when it wants no more batches.
    if not multiprocessing.parent_process() or (data and data.get_worker_info()):
        return
    if not (unread := _unread(tickets, time.monotonic() + _GRACE)):
        return
    # A reader that got past a spent ticket by these would leave the heir's hold unclaimed.
    _tokens.end_all_but_tickets()
    end = time.monotonic() + _WITHOUT_HEIR
    with contextlib.suppress(TimeoutError):
        if not _ask(own_heir(), unread, lambda: all(map(_tokens.is_done, unread))):
            _unread(unread, end)
    _tokens.withdraw(unread)
    # None can be opened any more, so this waits only for the GPU work on those that were.
    _unread(unread, float("inf"))
