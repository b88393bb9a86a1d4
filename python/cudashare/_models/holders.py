"""What a follower keeps up to date: a module or a tree of the user's, or a value of its own.

`take` gives it the version that the core has next, and calls `done` once it has that. After an
error the core maps the last version again, and `mend` brings the rest back.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .. import _core
from .._types.tags import Unbuilt, noting_unbuilt
from .attach import bind, state_dict_of
from .composites import is_composite
from .keys import Rename
from .match import Match
from .modules import slots
from .refresh import Refresher, forget_casts, refuse_unmappable, synchronize
from .trees import HeldTree, every_leaf

Done = Callable[[], object]


class Bare:
    def __init__(self, core: _core._Follower) -> None:
        self._core, self._is_thorough = core, False
        self.value: Any = None

    def check(self) -> None:
        """Nothing of the user's can have left the mapping."""

    def take(self, done: Done) -> None:
        if self._core.switch() or self._is_thorough:
            self.value = self._core.value()
            self._is_thorough = any(map(is_composite, every_leaf(self.value)))
        forget_casts()
        done()

    def mend(self) -> None:
        self.value = self._core.value()


class Bound:
    def __init__(
        self, core: _core._Follower, target: Any, copy: bool, strict: bool, rename: Rename | None
    ) -> None:
        is_module = isinstance(target, sys.modules["torch"].nn.Module)
        self._tree = None if is_module else HeldTree(target, copy)
        self._module = self._tree.module if self._tree else target
        self._core, self._copy, self._strict, self._rename = core, copy, strict, rename
        self._refresher: Refresher | None = None
        self._filled: set[str] = set()
        self._storages: int | None = None
        self.value = target

    def check(self) -> None:
        """A tensor that has moved has dropped its storage, so only then is each one looked at."""
        if self._refresher and (count := self._core.storages()) != self._storages:
            if self._storages is not None:
                self._refresher.check(self._module)
            self._storages = count

    def _open(self) -> tuple[dict[Any, Any], dict[str, Any], Unbuilt]:
        """The tensors by their keys, a tree's other leaves, and what could not be rebuilt."""
        with noting_unbuilt() as unbuilt:
            value = self._core.value()
        if self._tree:
            return *self._tree.split(value, unbuilt), unbuilt
        return state_dict_of(self._core.name, value), {}, unbuilt

    def take(self, done: Done) -> None:
        if self._refresher:
            self._refresh(self._refresher, self._core.switch())
            done()
            return
        if not self._copy:
            self._core.switch()
        values, others, unbuilt = self._open()
        if self._copy:
            self._synchronize()
        else:
            refuse_unmappable(values.values())

        def finish(match: Match) -> None:
            if self._tree:
                self._tree.write_back(others)
            self._filled |= {key for key, old, _ in match.pairs.values() if old.is_meta}
            done()
            if self._copy:
                self._synchronize()

        match = bind(
            self._core.name,
            self._module,
            values,
            unbuilt,
            copy=self._copy,
            strict=self._strict,
            rename=self._rename,
            done=finish,
            filled=self._filled,
        )
        if not self._copy:
            self._refresher = Refresher(self._module, match, values)

    def _synchronize(self) -> None:
        synchronize(slot.tensor for slot in slots(self._module))

    def _refresh(self, refresher: Refresher, is_other: bool) -> None:
        if not (is_other or refresher.is_thorough):
            return refresher.run(None)
        values, others, unbuilt = self._open()
        match = Match(self._module, values, unbuilt, False, self._rename)
        match.check(self._core.name, strict=False)
        refresher.run(match)
        if self._tree:
            self._tree.write_back(others)

    def mend(self) -> None:
        if self._refresher:
            self._refresh(self._refresher, is_other=True)
