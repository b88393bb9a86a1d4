"""Keeps a module or a tree at the latest version of a name."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TYPE_CHECKING, Any

from . import _core
from ._info import info, note_attach
from ._models.attach import bind, state_dict_of
from ._models.composites import is_composite
from ._models.keys import Rename, check_rename
from ._models.match import Match
from ._models.modules import slots
from ._models.refresh import Refresher, refuse_unmappable, synchronize
from ._models.trees import HeldTree, every_leaf
from ._types.tags import Unbuilt, noting_unbuilt
from .errors import (
    CudaError,
    InvalidArgumentError,
    NotFoundError,
    PeerDiedError,
    ResourceError,
    TimeoutError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from typing_extensions import Self

# After these, the same version is offered again.
_PASSING = KeyboardInterrupt, MemoryError, CudaError, ResourceError, TimeoutError, UnsupportedError


class _Bare:
    """A value with nothing of the user's to bind."""

    def __init__(self, core: _core._Follower) -> None:
        self._core, self._is_thorough = core, False
        self.value: Any = None

    def take(self) -> None:
        if self._core.switch() or self._is_thorough:
            self.value = self._core.value()
            self._is_thorough = any(map(is_composite, every_leaf(self.value)))

    def mend(self) -> None:
        self.value = self._core.value()


class _Bound:
    """A module or a tree of the user's."""

    def __init__(
        self, core: _core._Follower, target: Any, copy: bool, strict: bool, rename: Rename | None
    ) -> None:
        is_module = isinstance(target, sys.modules["torch"].nn.Module)
        self._tree = None if is_module else HeldTree(target, copy)
        self._module = self._tree.module if self._tree else target
        self._core, self._copy, self._strict, self._rename = core, copy, strict, rename
        self._refresher: Refresher | None = None
        self.value = target

    def _open(self) -> tuple[dict[Any, Any], dict[str, Any], Unbuilt]:
        """The tensors by their keys, a tree's other leaves, and what could not be rebuilt."""
        with noting_unbuilt() as unbuilt:
            value = self._core.value()
        if self._tree:
            return *self._tree.split(value, unbuilt), unbuilt
        return state_dict_of(self._core.name, value), {}, unbuilt

    def take(self) -> None:
        if self._refresher:
            return self._refresh(self._refresher, self._core.switch())
        if not self._copy:
            self._core.switch()
        values, others, unbuilt = self._open()
        source = None
        if self._copy:
            # It may have no tensor at all.
            with contextlib.suppress(InvalidArgumentError):
                source = info(values)
            self._synchronize()
        else:
            refuse_unmappable(values.values())
        options: dict[str, Any] = {"strict": self._strict, "rename": self._rename}
        match = bind(self._core.name, self._module, values, unbuilt, copy=self._copy, **options)
        if self._copy:
            self._synchronize()
        else:
            self._refresher = Refresher(match, values)
        note_attach(self._module, source)
        if self._tree:
            self._tree.write_back(others)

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


class Follower:
    """What `follow` returns.

    `value` is the module or the tree. `version` and `meta` are those of the weights that it has.
    """

    def __init__(self, core: _core._Follower, holder: _Bare | _Bound) -> None:
        self._core, self._holder, self._turn = core, holder, threading.Lock()
        self._taken: tuple[int, Any] = 0, None

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def value(self) -> Any:
        return self._holder.value

    @property
    def version(self) -> int:
        return self._taken[0]

    @property
    def meta(self) -> Any:
        return self._taken[1]

    def update(self, timeout: float | None = 0.0) -> bool:
        """Switches to the latest finished version, and says whether there was a new one.

        It waits up to `timeout` seconds for one (None: for ever), and then for all of this
        process's GPU work. No other thread may use the weights meanwhile. After an error they are
        still those of `version`: InvalidArgumentError if the new ones do not fit, and PeerDiedError
        if their publisher died first. Each comes once for a version.
        """
        return self._update(timeout, is_first=False)

    def _update(self, timeout: float | None, is_first: bool) -> bool:
        if self._turn.locked():
            raise InvalidArgumentError("another thread is in this update. Call it from one thread.")
        core, is_spent = self._core, False
        with self._turn:
            try:
                if (version := core.next(timeout, is_first)) is None:
                    return False
                is_spent = True
                self._take(version)
            except _PASSING:
                is_spent = False
                raise
            finally:
                core.end(is_spent)
        return True

    def _take(self, version: int) -> None:
        before = self._taken
        try:
            meta = self._core.meta()
            self._holder.take()
            self._taken = version, meta
        except BaseException as error:
            self._taken = before
            if self._core.undo():
                self._holder.mend()
            if isinstance(error, NotFoundError):
                raise PeerDiedError(
                    f"the publisher of {self.name!r} exited before version {version} was copied. "
                    "Publish with keep=True, and a version outlives its publisher."
                ) from None
            raise

    def close(self) -> None:
        """Stops fetching versions. The tensors keep theirs."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cudashare.Follower of {self.name!r} at version {self.version}>"


Follower.__module__ = "cudashare"


def follow(
    name: str | bytes,
    target: Any = None,
    *,
    copy: bool = False,
    strict: bool = True,
    timeout: float | None = 10.0,
    rename: Rename | None = None,
    framework: str | None = None,
) -> Follower:
    """Binds a module or a tree to the latest snapshot of a name, and lets it switch to later ones.

        weights = cudashare.follow("policy", model)
        if weights.update():  # between batches
            print(weights.version, weights.meta)

    Each version is mapped at the same addresses, so CUDA graphs that are captured after this call
    go on with the new weights. `copy=True` copies each into the target's own tensors instead: for
    another GPU or dtype, or a name that is no snapshot. `strict`, `timeout` and `rename` are those
    of `attach`. With no target, the result's `value` is the published tree, in `framework`.
    """
    check_rename(rename)
    if target is None and (copy or rename):
        raise InvalidArgumentError("`copy` and `rename` need a module or a tree to fill. Pass one.")
    if target is not None and framework is not None:
        raise InvalidArgumentError("a module or a tree has its framework. Leave `framework` out.")
    core = _core._Follower(name, copy, framework if target is None else "torch")
    try:
        holder = _Bare(core) if target is None else _Bound(core, target, copy, strict, rename)
        follower = Follower(core, holder)
        follower._update(timeout, is_first=True)
    except BaseException:
        core.close()
        raise
    return follower
