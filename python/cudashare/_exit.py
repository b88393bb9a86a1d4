"""Tells the core when this process ends, however it does."""

import atexit
import functools
import os
import sys

from . import _core


@functools.cache
def _end_after_threads(_: object) -> None:
    """A worker of `multiprocessing` may skip `atexit`. It does wait for its threads and run its
    finalizers, in an order that depends on the Python, so this ends after the later of the two.
    """
    threading, util = vars(sys.modules["threading"]), sys.modules["multiprocessing.util"]
    join = threading["_shutdown"]

    def shutdown() -> None:
        try:
            join()
        finally:
            last = util.Finalize(None, _core._end_worker, exitpriority=-100)
            if util.is_exiting():
                last()

    threading["_shutdown"] = shutdown


def _watch_for_worker() -> None:
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_core, _end_after_threads)
        if sys.modules["multiprocessing"].parent_process():
            _end_after_threads(_core)


def register() -> None:
    atexit.register(_core._begin_exit)
    os.register_at_fork(after_in_child=_watch_for_worker)
    _watch_for_worker()
