"""Checks the arguments of `send`, `recv` and `bcast`."""

import operator
from typing import Any

from ..errors import InvalidArgumentError


def communicator(mpi: Any, comm: Any) -> Any:
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Comm) or comm == mpi.COMM_NULL:
        raise InvalidArgumentError(f"comm must be a communicator of mpi4py, not {comm!r}")
    return comm


def below(limit: int, name: str, value: Any, *special: int) -> int:
    number = operator.index(value) if hasattr(value, "__index__") else None
    if number is None or not (0 <= number < limit or number in special):
        raise InvalidArgumentError(f"{name} must be an int from 0 to {limit - 1}, not {value!r}")
    return number
