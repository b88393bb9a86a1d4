"""A tensor as an argument of any mpi4py call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from .. import _core
from ..errors import InvalidArgumentError, UnsupportedError

# Whether MPI reads, and whether it writes.
_MODES = {"r": (True, False), "w": (False, True), "rw": (True, True)}


def library() -> Any:
    """`mpi4py.MPI`. Importing it starts MPI, so `import cudashare` must not."""
    try:
        mpi = sys.modules.get("mpi4py.MPI") or importlib.import_module("mpi4py.MPI")
    except ImportError as error:
        raise UnsupportedError(f"cudashare.mpi needs mpi4py: {error}. Install it.") from error
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise UnsupportedError("cudashare.mpi works only between MPI.Init() and MPI.Finalize()")
    return mpi


@functools.cache
def _reports_cuda_support() -> bool:
    """Whether MPI takes a device pointer in any call, since `buffer` cannot know which follows."""
    scopes = [ctypes.CDLL(scope) for scope in (library().__file__, None)]
    # Open MPI, under any vendor's name, does not. Its query may say yes with the support switched
    # off, or absent from its transport, and its non-blocking reductions crash with it switched on.
    if any(hasattr(scope, "ompi_mpi_comm_world") for scope in scopes):
        return False
    # MPICH's query tells what is switched on. It aborts before MPI_Init, which `library` rules out.
    queries = (getattr(scope, "MPIX_Query_cuda_support", None) for scope in reversed(scopes))
    return next((bool(query() == 1) for query in queries if query), False)


def is_cuda_aware() -> bool:
    """Whether `buffer` gives MPI device pointers: only where every call is known to take them.

    That rules out Open MPI. CUDASHARE_MPI_CUDA=0 or 1 overrules the answer.
    """
    setting = os.environ.get("CUDASHARE_MPI_CUDA", "")
    if setting not in ("", "0", "1"):
        raise InvalidArgumentError(f"CUDASHARE_MPI_CUDA must be 0 or 1, not {setting!r}")
    return setting == "1" if setting else _reports_cuda_support()


def _format(mpi: Any, loan: _core._Buffer) -> str:
    """The format from which mpi4py takes the datatype.

    A dtype that MPI lacks gets an opaque datatype of its size. As integers, a sum of such
    elements would be wrong without a word; this way MPI refuses it.
    """
    if mpi._typedict.get(loan.format, mpi.DATATYPE_NULL) != mpi.DATATYPE_NULL:
        return str(loan.format)
    opaque = f"T{{{loan.itemsize}B:{loan.dtype}:}}"
    if opaque not in mpi._typedict:
        datatype = mpi.BYTE.Create_contiguous(loan.itemsize).Commit()
        datatype.Set_name(loan.dtype)
        mpi._typedict.setdefault(opaque, datatype)
    return opaque


@contextlib.contextmanager
def buffer(x: object, mode: str = "rw", *, stream: object = None) -> Iterator[memoryview]:
    """Within the block, a buffer that stands for the tensor in any mpi4py call.

    It has the elements in row-major order, after the work so far on `stream`. What MPI writes is
    in the tensor when the block ends, so complete non-blocking requests inside it. With "r" MPI
    only reads, and with "w" it must write every element; each saves a copy.
    """
    if not isinstance(mode, str) or mode not in _MODES:
        raise InvalidArgumentError(f'mode must be "r", "w" or "rw", not {mode!r}')
    mpi = library()
    loan = _core._Buffer(x, *_MODES[mode], is_cuda_aware(), stream)
    view, keep = loan.view(_format(mpi, loan)), False
    try:
        yield view
        keep = True
    finally:
        try:
            view.release()
            in_use = False
        except BufferError:
            # The user keeps the bytes, so no later block gets them.
            in_use = True
        loan.end(keep)
    if in_use and loan.writes_later:
        warnings.warn(
            "an MPI request still uses this buffer, and what it receives from now on will not "
            "reach the tensor. Wait for it, or free it, inside the block.",
            RuntimeWarning,
            stacklevel=3,
        )
