"""Turns the tokens of a pickle into tensors. `_tokens` says what each is for."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from .. import _core
from ..errors import NotFoundError, PeerDiedError, TimeoutError
from . import _handover

torch: Any = sys.modules.get("torch")
if torch:
    from .._frameworks.pytorch import view

    # Weak references to the storages that this process has loaded, by their anchors.
    _storages = torch.multiprocessing.reductions.SharedCache()
    os.register_at_fork(after_in_child=_storages.clear)

# Seconds that a load gives a fence with no real work before it, to reuse a storage.
_MOMENT = 0.001


def load(token: str | bytes, heir: str | None, framework: Any) -> Any:
    try:
        value = _core.open(token, timeout=None, framework=framework)
    except NotFoundError:
        if (value := _handover.claim(token, heir, framework)) is None:
            raise
    return value


def _is_finished(value: object) -> bool:
    with contextlib.suppress(TimeoutError, PeerDiedError):
        _core.wait(value, timeout=_MOMENT)
        return True
    return False


class Views:
    """The views of one storage in one pickle."""

    def __init__(self, ticket: bytes, heir: str | None, framework: Any) -> None:
        self.ticket, self.heir, self.framework = ticket, heir, framework
        # The views as they were opened, and the storage to make them on if those will not do.
        self.views: dict[int, Any] = {}
        self.storage: Any = None

    def get(self, number: int, details: tuple[bytes, bytes, tuple[Any, ...]]) -> Any:
        spare, anchor, layout = details
        if is_first := not self.views:
            self._load(spare.strip(), anchor.strip())
        if self.storage is None:
            return self.views[number]
        x = view(self.storage, *layout)
        if is_first and x.is_cuda:
            # The storage may have been opened on another stream.
            _core.record_stream(x, torch.cuda.current_stream(x.get_device()))
        return x

    def _load(self, spare: bytes, anchor: bytes) -> None:
        is_torch = torch and self.framework is None
        try:
            self.views = self._open(self.ticket)
        except NotFoundError as error:
            # Without torch, no views can be made on what the other two give.
            if not (anchor and (is_torch or self.framework) and self._open_any(spare, anchor)):
                self._claim(error)
                return
            self.storage = self.views[0].untyped_storage() if is_torch else None
        if anchor and is_torch:
            self._unite(anchor)

    def _open(self, token: bytes) -> Any:
        return _core.open(token, timeout=None, framework=self.framework)

    def _open_any(self, *tokens: bytes) -> bool:
        for token in tokens:
            with contextlib.suppress(NotFoundError):
                self.views = {0: self._open(token)}
                return True
        return False

    def _claim(self, error: NotFoundError) -> None:
        self.views = _handover.claim(self.ticket, self.heir, self.framework)
        if not self.views:
            raise NotFoundError(
                "this pickled tensor is gone: its sender has ended, or the pickle was loaded "
                "before and is a snapshot or of a tensor that its sender has dropped. Have the "
                f"sender keep the tensor, or pickle it once for each load. In detail: {error}"
            ) from None

    def _unite(self, anchor: bytes) -> None:
        """Moves to the storage that an earlier pickle gave, if this process still has it."""
        weak = _storages.get(anchor)
        known = weak and torch.UntypedStorage._new_with_weak_ptr(weak.cdata)
        own = self.views[0].untyped_storage()
        # The sender may have resized it while another thread pickled it.
        if known is None or (known.data_ptr(), known.nbytes()) != (own.data_ptr(), own.nbytes()):
            _storages[anchor] = torch.multiprocessing.reductions.StorageWeakRef(own)
        # Only the new storage knows this pickle's fence, which `wait` and `share` must find.
        elif _is_finished(self.views[0]):
            self.storage = known
