"""Pickles CUDA tensors as tokens, for `multiprocessing`."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import pickle
import sys
import threading
import warnings
from collections.abc import Callable
from multiprocessing import queues, reduction
from typing import Any

from . import _core
from .errors import NotFoundError, NotShareableError
from .multiprocessing import _handover

torch: Any = sys.modules.get("torch")
_copy = False


class _Putter(threading.local):
    # The stream that was current at the `put` whose item this thread is pickling.
    stream: Any = None


_putter = _Putter()


class _Setup:
    """Lies in the settings that a process hands to its children, and installs us there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (_copy, _handover.heir())


def _inherit(copy: bool, heir: str | None) -> _Setup:
    _handover.name_heir(heir)
    install(copy)
    return _Setup()


def install(copy: bool) -> None:
    global _copy
    _copy = copy
    multiprocessing.current_process()._config["cudashare"] = _Setup()  # type: ignore[attr-defined]
    _handover.prepare()
    _register()


@functools.cache
def _register() -> None:
    reduction.register(_core.Array, _reduce_array)
    if torch:
        for kind in torch.Tensor, torch.nn.Parameter:
            reduction.register(kind, _reduce_tensor)
        for queue in queues.Queue, queues.JoinableQueue:
            queue.put = _noting_the_stream(queue.put)  # type: ignore[method-assign]


class _OnStream:
    """An item that is ordered on a stream, whichever thread pickles it."""

    def __init__(self, item: object, stream: object) -> None:
        self.item, self.stream = item, stream

    def __reduce__(self) -> tuple[Any, ...]:
        _putter.stream = self.stream
        try:
            return pickle.loads, (bytes(reduction.ForkingPickler.dumps(self.item)),)
        finally:
            _putter.stream = None


def _noting_the_stream(put: Callable[..., None]) -> Callable[..., None]:
    """A queue pickles on a thread of its own, whose current stream is the default one."""

    @functools.wraps(put)
    def noting_put(self: object, obj: object, *arguments: Any, **options: Any) -> None:
        if torch.cuda.is_initialized() and torch._C._cuda_getCurrentRawStream(-1):
            obj = _OnStream(obj, torch.cuda.current_stream())
        put(self, obj, *arguments, **options)

    return noting_put


def _share(x: object, stream: object) -> str:
    """An item may lie in its queue for any time, so its token does not expire."""
    try:
        return _core.share(x, ttl=None, copy=_copy or None, stream=stream)
    except NotShareableError as refusal:
        # An error would be lost with the item on the queue's thread, and leave `get` waiting.
        token = _core.share(x, ttl=None, copy=True, stream=stream)
        message = f"sending a copy, so the two sides will not see each other's writes: {refusal}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return token


def _reduce_tensor(x: Any) -> Any:
    requires_grad = x.requires_grad
    if x.is_cuda and (not requires_grad or x.is_leaf):
        stream = _putter.stream
        stream = stream if stream is not None and stream.device == x.device else None
        # Torch has its own ways for the likes of sparse tensors, or its own error.
        with contextlib.suppress(NotShareableError):
            token = _share(x, stream)
            heir = _handover.note(token, x, stream)
            if type(x) is torch.Tensor and not requires_grad:
                return _open, (token, heir)
            return _open_leaf, (token, heir, type(x), requires_grad)
    return torch.multiprocessing.reductions.reduce_tensor(x)


def _reduce_array(x: _core.Array) -> tuple[Any, ...]:
    token = _share(x, None)
    return _open, (token, _handover.note(token, x, None), "dlpack")


def _open(token: str, heir: str | None, framework: Any = None) -> Any:
    try:
        return _core.open(token, timeout=None, framework=framework)
    except NotFoundError:
        if (value := _handover.claim(token, heir, framework)) is None:
            raise
        return value


def _open_leaf(token: str, heir: str | None, kind: type, requires_grad: bool) -> Any:
    x = _open(token, heir)
    return x.requires_grad_() if kind is torch.Tensor else kind(x, requires_grad=requires_grad)
