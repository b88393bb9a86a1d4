"""One ordered stream for many processes."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any

from . import _core
from ._streaming import flush_when_worker_ends


class SharedStream:
    """Gives the `with` blocks of every process that uses this name the order of one stream.

    Within a block, the current stream of torch and of CuPy is one that runs after every earlier
    block and after this process's earlier work. Its later work follows the block. `device`
    defaults to the current GPU, or the CPU where there is none, and `timeout` is the wait to enter.
    """

    __module__ = "cudashare"

    def __init__(self, name: str, *, device: object = None, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._join(name, device)

    def _join(self, name: str, device: object) -> None:
        self._member, self._pid = _core._Member(name, device, self._timeout), os.getpid()
        # Only the thread whose turn it is has blocks, but the next may enter before it is through.
        self._blocks: dict[int, list[tuple[contextlib.ExitStack, int | None]]] = {}

    def _here(self) -> _core._Member:
        if self._pid != os.getpid():
            self._join(self.name, self._member.device)
        return self._member

    @property
    def name(self) -> str:
        return self._member.name

    @property
    def cuda_stream(self) -> int | None:
        """The `CUstream` of the block that this thread is in, for other libraries."""
        blocks = self._blocks.get(threading.get_ident())
        return blocks[-1][1] if blocks else None

    def __enter__(self) -> SharedStream:
        member, torch, cupy = self._here(), sys.modules.get("torch"), sys.modules.get("cupy")
        if member.device == "cpu" or (torch and not torch.cuda.is_available()):
            torch = None
        ordinal = member.ordinal(torch.cuda.current_device() if torch else None)
        outer = [torch.cuda.current_stream(ordinal).cuda_stream] if torch else []
        if cupy and ordinal is not None:
            outer.append(cupy.cuda.get_current_stream(ordinal).ptr)
        flush_when_worker_ends()
        with contextlib.ExitStack() as stack:
            stream = member.enter(ordinal, outer)
            stack.callback(member.leave, ordinal, outer)
            if stream and torch:
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(*stream)))
            if stream and cupy:
                stack.enter_context(cupy.cuda.Device(stream[1]))
                stack.enter_context(_cupy_stream(cupy, *stream))
            block = stack.pop_all(), stream[0] if stream else None
            self._blocks.setdefault(threading.get_ident(), []).append(block)
        return self

    def __exit__(self, *details: object) -> None:
        thread = threading.get_ident()
        if blocks := self._blocks.get(thread):
            stack, _ = blocks.pop()
            if not blocks:
                del self._blocks[thread]
            stack.close()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits until every block so far, in every process, has finished."""
        self._here().synchronize(timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.name, self._member.device, self._timeout)

    def __repr__(self) -> str:
        return f"cudashare.SharedStream({self.name!r})"


def _restore(name: str, device: object, timeout: float | None) -> SharedStream:
    return SharedStream(name, device=device, timeout=timeout)


class _Handle:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _cupy_stream(cupy: Any, handle: int, ordinal: int) -> Any:
    # CuPy 14 deprecates ExternalStream.
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Handle(handle))
    return cupy.cuda.ExternalStream(handle, ordinal)
