"""What a followed module needs beside the new mapping: all that does not lie in it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from .. import _core
from ..errors import InvalidArgumentError, UnsupportedError
from . import composites
from .keys import as_saved
from .match import Match, listed
from .modules import slots
from .tensors import distinct, identity, is_tensor


def synchronize(tensors: Iterable[Any]) -> None:
    """Waits for all work on their GPUs."""
    for device in {x.device for x in tensors if x.is_cuda}:
        sys.modules["torch"].cuda.synchronize(device)


def forget_casts() -> None:
    """Inside `torch.autocast`, torch keeps its cast of each parameter."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()


def _is_followed(x: Any) -> bool:
    return not x.numel() or _core._is_mappable(x.data_ptr(), 1)


def _start(x: Any) -> int:
    return next((int(piece.data_ptr()) for piece in composites.dissect(x)[1]), 0)


def refuse_unmappable(values: Iterable[Any]) -> None:
    """These keep numbers that they have read from their parts."""
    if any(is_tensor(x) and (x.is_nested or x.is_quantized) for x in values):
        raise UnsupportedError(
            "a nested tensor, or a quantised one of torch.ao, cannot be followed inside a module "
            "or a tree of yours. Call attach for each version, or use follow(name).value."
        )


class Refresher:
    """Made once a module is bound to followed memory."""

    def __init__(self, module: Any, match: Match, values: dict[Any, Any]) -> None:
        # The module's private copies, each with its source.
        self._private: dict[int, tuple[Any, Any]] = {}
        # Pairs that are one tensor in the module, and two as published.
        self._ties: list[tuple[str, Any, Any]] = []
        for slot in match.slots:
            if (pair := match.pairs.get(id(slot.tensor))) is None:
                continue
            x, source = slot.get(), pair[2]
            if not _is_followed(x):
                self._private[id(x)] = x, source
            other = values.get(match.published_key.get(slot.key))
            is_dense = is_tensor(other) and not composites.is_composite(other)
            if is_dense and identity(other) != identity(source):
                self._ties.append((slot.key, source, other))
        bound = [slot.get() for slot in match.slots if slot.key in match.composites]
        pieces = (piece for x in bound for piece in composites.dissect(x)[1])
        is_sparse = any(x.layout != sys.modules["torch"].strided for x in bound)
        # Where each of the module's tensors that gets the versions begins.
        paired = {slot.key for slot in match.slots if id(slot.tensor) in match.paired}
        self._starts = {
            s.key: _start(s.tensor) for s in slots(module) if as_saved(s.key, paired) in paired
        }
        # Whether it needs a new `Match` even for a version whose tree is the same.
        self.is_thorough = bool(match.extra) or is_sparse or not all(map(_is_followed, pieces))

    def check(self, module: Any) -> None:
        """Refuses a module whose tensors have moved, and so would no longer change."""
        starts = {
            slot.key: _start(slot.tensor) for slot in slots(module) if slot.key in self._starts
        }
        if moved := [repr(key) for key, start in starts.items() if start != self._starts[key]]:
            raise InvalidArgumentError(
                f"these have other memory than follow gave them: {listed(moved)}. That comes of "
                "`to`, `attach`, or an RNN's `flatten_parameters`. Follow the name again, with "
                "copy=True if the module needs memory of its own."
            )

    def run(self, match: Match | None) -> None:
        """`match` pairs the module with the version that is mapped, if that is needed."""
        for key, one, other in self._ties:
            if not one.equal(other):
                raise InvalidArgumentError(
                    f"{key!r} is tied to another tensor here, and now differs from it as "
                    "published. Tie them in the publisher too, or untie them here."
                )
        writes = list(self._private.values())
        for key, (old, new) in match.composites.items() if match else ():
            assert match
            ours, pieces = composites.dissect(old, match.held[id(old)])
            theirs, sources = composites.dissect(new)
            if ours != theirs:
                raise InvalidArgumentError(
                    f"{key!r} is published with other settings than before. Follow the name anew."
                )
            writes += [pair for pair in zip(pieces, sources) if not _is_followed(pair[0])]
        if writes:
            with sys.modules["torch"].inference_mode():
                for target, source in writes:
                    distinct(target).copy_(distinct(source, target))
            synchronize(x for pair in writes for x in pair)
        for owner, _, state in match.extra if match else ():
            owner.set_extra_state(state)
        forget_casts()
