"""Fits channels into asyncio, for the core, which calls `next_frame`."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import _core
from .errors import ClosedError, TimeoutError

# A frame that waits for GPU work keeps the descriptor readable, so it is polled.
_MIN_POLL, _MAX_POLL = 0.0001, 0.002


async def next_frame(reader: _core.Reader) -> _core.Frame:
    asyncio = sys.modules.get("asyncio")
    if asyncio is None:
        raise RuntimeError("`async for` over a Reader needs asyncio. Elsewhere, use its fileno().")
    # Other tasks get their turn even while frames never run out.
    await asyncio.sleep(0)
    pause = 0.0
    while True:
        try:
            descriptor = reader.fileno()
            return reader.recv(0)
        except ClosedError:
            raise StopAsyncIteration from None
        except TimeoutError:
            pass
        await _readable(asyncio.get_running_loop(), descriptor)
        if pause:
            await asyncio.sleep(pause)
        pause = min(max(2 * pause, _MIN_POLL), _MAX_POLL)


async def _readable(loop: Any, descriptor: int) -> None:
    # A copy, since a loop has one callback for each descriptor, and the reader may be closed.
    copy, ready = os.dup(descriptor), loop.create_future()
    try:
        loop.add_reader(copy, lambda: ready.done() or ready.set_result(None))
        await ready
    finally:
        loop.remove_reader(copy)
        os.close(copy)
