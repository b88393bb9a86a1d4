"""Tensors in mpi4py programs, with any MPI build. The first call imports mpi4py."""

from ._mpi_bcast import bcast
from ._mpi_buffer import buffer, is_cuda_aware
from ._mpi_send import recv, send

__all__ = ["bcast", "buffer", "is_cuda_aware", "recv", "send"]
