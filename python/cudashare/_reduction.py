"""What the pickles of `multiprocessing` name, so none of it moves or changes its arguments.

Earlier releases load today's pickles too, so those name nothing newer than these functions.
"""

from __future__ import annotations

import functools
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from .multiprocessing import _deferred, _handover, _loading, _pickling


class _Setup:
    """Lies in the settings that a process hands to its children, and installs us there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (_pickling.copy, _handover.heir())


def _inherit(copy: bool, heir: str | None) -> _Setup:
    _handover.name_heir(heir)
    install(copy)
    return _Setup()


def install(copy: bool) -> None:
    _pickling.copy = copy
    _handover.prepare()
    _hook()


@functools.cache
def _hook() -> None:
    _pickling.hook(_open)
    _deferred.hook()
    start = BaseProcess.start

    @functools.wraps(start)
    def start_with_heir(self: Any) -> None:
        # A forked child has nothing pickled for it, and finds the heir in its copy of our memory.
        _handover.heir()
        self._config["cudashare"] = _Setup()
        start(self)

    BaseProcess.start = start_with_heir  # type: ignore[method-assign]


def _open(token: str | bytes, heir: str | None, framework: Any = None) -> Any:
    """A `str` is an earlier release's token of one tensor. `bytes` are a token of `{n: view}`.

    The pickle goes on with `.get(n, details)`. In an earlier release that is the dict's own.
    """
    if isinstance(token, bytes):
        return _loading.Views(token, heir, framework)
    return _loading.load(token, heir, framework)


def _open_leaf(token: str, heir: str | None, kind: type, requires_grad: bool) -> Any:
    x = _open(token, heir)
    is_plain = kind is sys.modules["torch"].Tensor
    return x.requires_grad_() if is_plain else kind(x, requires_grad=requires_grad)
