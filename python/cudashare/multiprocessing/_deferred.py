"""Queues, pools and executors pickle later, on threads of their own. This pickles at the call.

It does so only for an item with a CUDA tensor: by then its buffer may be reused or its storage
resized, and the other thread has neither the caller's stream nor its context. Any other item goes
as it did, and is no more copied ahead of its turn than it was.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import socket
import sys
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import ProcessPoolExecutor, _CallItem
from multiprocessing import connection, pool, queues
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

from .. import _core
from ..errors import Error
from . import _pickling
from ._pickling import Pickled

torch: Any = sys.modules.get("torch")
_TENSORS = (torch.Tensor, torch.UntypedStorage) if torch else ()
# To pickle one of these would duplicate a descriptor, move memory or spend a token.
_OPAQUE = {Pickled, connection.Connection, socket.socket}
_OPAQUE |= {*_TENSORS, torch.nn.Parameter, torch.cuda.Event} if torch else set()
# Iterables whose items exist already.
_CONTAINERS = (list, tuple, set, frozenset, deque, abc.MappingView, *_TENSORS)


class _Found(Exception):
    pass


def _is_ours(x: Any) -> bool:
    return isinstance(x, _core.Array) or (isinstance(x, _TENSORS) and x.is_cuda)


class _Search(pickle.Pickler):
    """Walks an item as a pickler does, but copies no buffer and writes nothing."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=id), 5, buffer_callback=lambda _: False)
        self.dispatch_table = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, x: Any) -> Any:
        if _is_ours(x):
            raise _Found
        return (int, ()) if type(x) in _OPAQUE else NotImplemented

    def finds_tensor(self, item: object) -> bool:
        try:
            self.dump(item)
        except (_Found, RuntimeError):
            # Too deep a stack, or a dict that changes, might not stop the other thread.
            return True
        except Exception:
            # The other thread meets it too, and reports it.
            return False
        finally:
            self.clear_memo()
        return False

    def fixed(self, item: object) -> object:
        return Pickled().fill(item) if self.finds_tensor(item) else item


def _has_tensor(item: object) -> bool:
    return _is_ours(item) or _Search().finds_tensor(item)


def _has_cuda() -> bool:
    return bool(torch and torch.cuda.is_initialized())


def _streams() -> list[tuple[Any, Any]]:
    """This thread's streams on the GPUs in use, the current GPU's last, with their work so far.

    A default stream is another on a thread with another context, hence the events.
    """
    gpus = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    ordered = sorted(gpus, key=torch.cuda.current_device().__eq__)
    return [(stream, stream.record_event()) for stream in map(torch.cuda.current_stream, ordered)]


def _is_due(route: object) -> bool:
    return not isinstance(route, pool.ThreadPool) and (_pickling.copy or _has_cuda())


def _put(put: Any, self: Any, /, obj: object, *arguments: Any, **options: Any) -> None:
    # An executor's queue must see its own items, to tell a future of an error.
    if isinstance(obj, _CallItem) or not (_is_due(self) and _has_tensor(obj)):
        put(self, obj, *arguments, **options)
        return
    item, is_full = Pickled(), self.full()
    try:
        # A pickle that finds no room would leave behind the descriptors of its CPU tensors.
        if is_full:
            put(self, item, *arguments, **options)
        item.fill(obj)
    finally:
        item.abandon()
    # Such as a full GPU. The queue's thread would only print it, and leave `get` waiting.
    if isinstance(item.error, Error):
        raise item.error
    if not is_full:
        put(self, item, *arguments, **options)


def _submit(submit: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_due(self) and _has_tensor((fn, args, kwargs)):
        return submit(self, Pickled().fill(functools.partial(fn, *args, **kwargs)))
    return submit(self, fn, *args, **kwargs)


def _submit_all(submit_all: Any, self: Any, /, fn: Any, *iterables: Any, **options: Any) -> Any:
    # A chunk is drawn whole before it is submitted, perhaps from one buffer.
    if _is_due(self) and options.get("chunksize", 1) != 1:
        iterables = tuple(map(_Search().fixed, iterable) for iterable in iterables)
    return submit_all(self, fn, *iterables, **options)


def _apply(
    apply: Any,
    self: Any,
    /,
    func: Any,
    args: Any = (),
    kwds: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    kwds = {} if kwds is None else kwds
    if _is_due(self) and _has_tensor((func, args, kwds)):
        func, args, kwds = Pickled().fill(functools.partial(func, *args, **kwds)), (), {}
    return apply(self, func, args, kwds, *rest, **options)


def _map(
    is_lazy: bool, call: Any, self: Any, /, func: Any, iterable: Any, *rest: Any, **options: Any
) -> Any:
    if _is_due(self):
        search = _Search()
        if is_lazy and not isinstance(iterable, _CONTAINERS):
            iterable = _drawn(iterable, _streams() if _has_cuda() else [])
        elif type(iterable) not in (list, tuple, range) or search.finds_tensor(iterable):
            iterable = [search.fixed(item) for item in iterable]
        if search.finds_tensor(func):
            # It goes with every chunk. A copy that is loaded here has its snapshots and fences.
            func = Pickled().fill(func)
            func = func if func.error else pickle.loads(ForkingPickler.dumps(func))
    return call(self, func, iterable, *rest, **options)


def _drawn(iterable: Iterable[Any], streams: list[tuple[Any, Any]]) -> Iterator[Any]:
    """Runs on the pool's thread, which it puts on the caller's streams."""
    with contextlib.ExitStack() as stack:
        for stream, work in streams:
            stack.enter_context(torch.cuda.device(stream.device))
            stack.enter_context(torch.cuda.stream(stream))
            stream.wait_event(work)
        yield from map(_Search().fixed, iterable)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any], *first: object) -> None:
    method = getattr(kind, name)

    @functools.wraps(method)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(*first, method, *arguments, **options)

    setattr(kind, name, wrapped)


def hook() -> None:
    _wrap(queues.Queue, "put", _put)
    _wrap(queues.JoinableQueue, "put", _put)
    _wrap(ProcessPoolExecutor, "submit", _submit)
    _wrap(ProcessPoolExecutor, "map", _submit_all)
    _wrap(pool.Pool, "apply_async", _apply)
    for name in "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered":
        _wrap(pool.Pool, name, _map, name.startswith("imap"))
