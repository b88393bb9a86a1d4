"""What `share_memory_` needs from torch's Python objects."""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch


def exclude_torch(storages: list[int]) -> contextlib.ExitStack:
    """Until it is closed, torch's own sharing waits to move those CPU storages.

    A queue's thread does so without the GIL, and would read the bytes that we free.
    """
    with contextlib.ExitStack() as turns:
        for storage in storages if hasattr(torch.storage, "_share_memory_map") else ():
            turns.enter_context(_turn(storage))
        return turns.pop_all()


@contextlib.contextmanager
def _turn(storage: int) -> Iterator[None]:
    """Torch lists a held lock for each storage that it is moving, for others to wait on."""
    moving, guard = torch.storage._share_memory_map, torch.storage._share_memory_lock
    with (ours := threading.RLock()):
        try:
            with guard:
                first = moving.setdefault(storage, ours)
            with first:
                pass
            yield
        finally:
            with guard:
                if moving.get(storage) is ours:
                    del moving[storage]


def _storage_of(x: torch.Tensor) -> int | None:
    with contextlib.suppress(RuntimeError):
        return int(x.untyped_storage()._cdata)
    return None


def not_of_arrays(storages: set[int]) -> list[tuple[Any, int]]:
    """The tensors of those storages that no NumPy array holds, each with its storage.

    `numpy()` gives its array a plain tensor that is neither a view nor a base, by a reference that
    the collector cannot see.
    """
    kinds = torch.Tensor, torch.nn.Parameter
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [x for x in gc.get_objects() if type(x) in kinds and _storage_of(x) in storages]
    bases = [x._base for x in tensors if x._base is not None]
    of_bases = set(map(id, bases))
    # The last shows how many unseen references the counting itself takes.
    tensors.append(torch.empty(0, device="cpu"))
    is_wanted = set(map(id, tensors)).__contains__
    seen = collections.Counter(filter(is_wanted, map(id, gc.get_referents(*gc.get_objects()))))
    *unseen, none = [sys.getrefcount(x) - seen[id(x)] for x in tensors]

    def is_free(x: torch.Tensor, count: int) -> bool:
        is_plain = type(x) is torch.Tensor and x._base is None and id(x) not in of_bases
        return not is_plain or count <= none

    free = [x for x, count in zip(tensors, unseen) if is_free(x, count)] + bases
    return [(x, storage) for x in free if (storage := _storage_of(x)) and storage in storages]
