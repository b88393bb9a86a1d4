"""How a framework describes a tensor to the core."""

from __future__ import annotations

from typing import NamedTuple


class Memory(NamedTuple):
    """A tensor in a storage of `size` bytes at `address`, or with its first element there."""

    owner: object
    address: int
    size: int | None
    device: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conjugate: bool = False
    negative: bool = False
    readonly: bool = False
