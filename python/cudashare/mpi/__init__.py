"""Tensors in mpi4py programs, with any MPI build. The first call imports mpi4py."""

from ._bcast import bcast
from ._buffer import buffer, is_cuda_aware
from ._send import recv, send

__all__ = ["bcast", "buffer", "is_cuda_aware", "recv", "send"]
