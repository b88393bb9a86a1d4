"""Keeps a module or a tree at the latest version of a name."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from . import _core
from ._models.holders import Bare, Bound
from ._models.keys import Rename, check_rename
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


class Follower:
    """What `follow` returns.

    `value` is the module or the tree. `version` and `meta` are those of the weights that it has.
    """

    _core: _core._Follower
    _holder: Bare | Bound
    _turn: threading.Lock
    _taken: tuple[int, Any] = 0, None

    def __init__(self) -> None:
        raise InvalidArgumentError("cudashare.follow(name, model) makes a Follower. Call that.")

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
                self._holder.check()
                is_spent = True
                self._take(version)
                if is_first:
                    self._holder.check()
            except _PASSING:
                is_spent = False
                raise
            finally:
                core.end(is_spent)
        return True

    def _take(self, version: int) -> None:
        before = self._taken
        try:
            taken = version, self._core.meta()
            self._holder.take(lambda: setattr(self, "_taken", taken))
        except BaseException as error:
            if self._core.undo():
                self._taken = before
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
        holder = Bare(core) if target is None else Bound(core, target, copy, strict, rename)
        follower = object.__new__(Follower)
        follower._core, follower._holder, follower._turn = core, holder, threading.Lock()
        follower._update(timeout, is_first=True)
    except BaseException:
        core.close()
        raise
    return follower
