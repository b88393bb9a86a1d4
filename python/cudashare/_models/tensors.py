"""Questions about a module's tensors, and the part of each that this process holds."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from .._frameworks.adapters import is_instance


class Unusable(NamedTuple):
    """Stands for a published value that no module here can take."""

    why: str


def is_tensor(x: object) -> bool:
    return is_instance(x, "torch", "Tensor")


def is_fractional(x: Any) -> bool:
    return bool(x.is_floating_point() or x.is_complex())


def identity(x: Any) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    return x.data_ptr() or id(x), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def storage_of(x: Any) -> int:
    """Equal for the views of one storage, on the meta device too."""
    is_dense = is_tensor(x) and x.layout == sys.modules["torch"].strided and not x.is_nested
    has_own = is_dense and not hasattr(type(x), "__tensor_flatten__")
    return int(x.untyped_storage()._cdata) if has_own else id(x)


def is_equal(a: Any, b: Any) -> bool:
    return bool(a.dtype == b.dtype and a.shape == b.shape and a.cpu().equal(b.cpu()))


def distinct(x: Any, like: Any = None) -> Any:
    """One element along each dimension in which it is expanded, and `like` is too."""
    pairs = zip(x.stride(), (x if like is None else like).stride())
    return x[tuple(slice(None if a or b else 1) for a, b in pairs)] if 0 in x.stride() else x


def is_sharded(x: object) -> bool:
    homes = "torch.distributed.tensor", "torch.distributed._tensor"
    return any(is_instance(x, home, "DTensor") for home in homes)


class UnknownLayoutError(Exception):
    """Its text says what is wrong with a DTensor."""


def parts(x: Any, whole: Any) -> list[tuple[Any, Any]]:
    """Views of the memory that `x` has here, each with the view of `whole` that belongs in it."""
    if not is_sharded(x):
        return [(x, whole)]
    if x.device_mesh.get_coordinate() is None:
        return []
    local, held = x._local_tensor, _held_indices(x)
    shape = [len(held[dim]) if dim in held else size for dim, size in enumerate(x.shape)]
    # Some versions give an empty shard no length in any dimension.
    if 0 in shape and not local.numel():
        return []
    if shape != list(local.shape):
        raise UnknownLayoutError(
            f"has a shard of shape {list(local.shape)} here, where its placements give {shape}"
        )
    pairs = [(local.detach(), whole)]
    for dim, indices in held.items():
        pairs = [
            (ours.narrow(dim, at, length), theirs.narrow(dim, start, length))
            for at, start, length in _runs(indices)
            for ours, theirs in pairs
        ]
    return pairs


def _held_indices(x: Any) -> dict[int, Any]:
    """For each sharded dimension, the indices that this rank has. It asks no other rank."""
    torch, mesh = sys.modules["torch"], x.device_mesh
    held: dict[int, Any] = {}
    for axis, (placement, rank) in enumerate(zip(x.placements, mesh.get_coordinate())):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise UnknownLayoutError(f"is placed as {placement!r}, which is no shard or replica")
        dim, ranks = placement.dim % x.dim(), mesh.size(axis)
        indices = held[dim] if dim in held else torch.arange(x.shape[dim], device="cpu")
        # A strided shard has its share of each of several groups.
        groups = getattr(placement, "split_factor", 1)
        shares = [_chunk(_chunk(indices, groups, group), ranks, rank) for group in range(groups)]
        held[dim] = torch.cat(shares)
    return held


def _chunk(indices: Any, count: int, number: int) -> Any:
    """As `torch.chunk` cuts, with empty chunks at the end where that gives too few."""
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def _runs(indices: Any) -> list[tuple[int, int, int]]:
    """The position, first index and length of each run of consecutive indices."""
    starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
    ends = [*starts[1:], len(indices)]
    return [(at, int(indices[at]), end - at) for at, end in zip(starts, ends)]
