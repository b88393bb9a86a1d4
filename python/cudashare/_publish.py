"""Gives a value a name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from . import _core
from ._models.configs import with_configs
from ._models.pairs import publish_pairs
from .errors import InvalidArgumentError


def publish(
    name: str,
    x: object,
    *,
    copy: bool | None = None,
    readonly: bool = False,
    stream: object = None,
    dtype: object = None,
    meta: object = None,
    keep: bool = False,
    like: object = None,
) -> int:
    """Lets any number of processes open `x` by name, and returns its version.

    Publishing again replaces the value in one step, and holders keep the old one. `copy=True` makes
    a snapshot, which workers can `follow`. It waits until the name's last snapshot is finished.
    These make one too:

    - `dtype` converts floats, but neither a module's buffers nor the parts of a quantised tensor.
    - `keep=True` hands the snapshot to `cudashare keep`, so that the name outlives this process.
    - With `like`, a module or a dict that has their shapes and dtypes, `x` yields (key, tensor)
      pairs, and only one is held at a time.

    `meta` is a tree with no tensors, which `info`, `follow` and `cudashare ls` give. For a
    transformers model, a dict or None gets the configs that `load_pretrained` needs.
    """
    meta = with_configs(meta, x if like is None else like)
    if like is None and not isinstance(x, Iterator):
        return _core._publish(name, x, (copy, readonly, keep), stream, dtype, meta)
    if copy is False or stream is not None or not isinstance(x, Iterable):
        raise InvalidArgumentError(
            "like= goes with an iterator of (key, tensor) pairs, which is copied on torch's "
            "current stream. Pass one, and leave `copy` and `stream` out."
        )
    return publish_pairs(name, iter(x), like, dtype, (readonly, keep, meta))
