"""A change to a module that is made whole, or not at all."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from .._warn import warn
from .modules import Slot

Steps = list[Callable[[], object]]
_CONTAINERS = list, set, dict, collections.OrderedDict


def _drain(steps: Steps) -> None:
    """Runs them from the last to the first. One that is interrupted stays, and may run again."""
    while steps:
        steps[-1]()
        steps.pop()


def _insist(steps: Steps) -> list[BaseException]:
    """Drains them through any interrupt. Returns the errors of those that failed twice."""
    errors, failed_at = [], None
    while steps:
        try:
            _drain(steps)
        except BaseException as error:
            if failed_at == len(steps):
                errors.append(error)
                steps.pop()
            else:
                failed_at = len(steps)
    return errors


def _write(target: Any, source: Any) -> None:
    # A forward pass in inference mode may have made the target.
    with sys.modules["torch"].inference_mode():
        target.copy_(source)


def _cannot_fail(target: Any, source: Any) -> bool:
    """Whether the copy is one that torch always has, and that allocates nothing."""
    torch = sys.modules["torch"]
    if type(target) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if target.device != source.device:
        is_plain = all(
            x.is_contiguous() and not x.is_conj() and not x.is_neg() for x in (target, source)
        )
        return bool(is_plain and target.dtype == source.dtype)
    floats = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    return bool(target.dtype == source.dtype or {target.dtype, source.dtype} <= floats)


def _refill(contents: list[tuple[Any, Any]]) -> None:
    for container, items in contents:
        if isinstance(container, list):
            container[:] = items
        else:
            container.clear()
            container.update(items)


class Change:
    """Keeps what undoes each step. Copies that cannot fail wait for the end, and keep nothing."""

    def __init__(self, module: Any, has_extra_state: bool) -> None:
        self._module, self._has_extra_state = module, has_extra_state
        self._last: Steps = []
        self._undo_tensors: Steps = []
        self._undo_states: Steps = []

    def make(self, work: Callable[[], object], done: Callable[[], object]) -> None:
        """Undoes `work` if it raises. After it, an interrupt is raised once the change is whole.

        `done` is the last step of a whole change, and may run twice.
        """
        self._last += [done, sys.modules["torch"].clear_autocast_cache]
        restore = self._attributes()
        is_final = False
        try:
            work()
            is_final = True
            _drain(self._last)
        except BaseException:
            # Extra state goes back to modules that have their old tensors again.
            undo = [restore, *self._undo_states, restore, *self._undo_tensors]
            if errors := _insist(self._last if is_final else undo):
                warn(f"attach may have left a part changed: {errors[0]!r}")
            raise

    def _attributes(self) -> Callable[[], None]:
        """What puts back each module's attributes, and the items of those that are containers."""
        scopes = [vars(owner) for owner in self._module.modules()] if self._has_extra_state else []
        inner = [x for scope in scopes for x in scope.values() if type(x) in _CONTAINERS]
        return functools.partial(_refill, [(x, copy.copy(x)) for x in (*scopes, *inner)])

    def set(self, slot: Slot, x: Any) -> None:
        def undo() -> None:
            if slot.get() is not slot.tensor:
                slot.set(slot.tensor)

        self._undo_tensors.append(undo)
        slot.set(x)

    def write(self, target: Any, source: Any) -> None:
        # `set_extra_state` may read the new values, and may then raise.
        if not self._has_extra_state and _cannot_fail(target, source):
            self._last.append(functools.partial(_write, target, source))
            return
        # On the CPU, since the GPU may have no room for a second model.
        undo = functools.partial(_write, target, target.detach().to("cpu", copy=True))
        self._undo_tensors.append(undo)
        try:
            _write(target, source)
        except Exception:
            # A tensor that refuses the copy has not changed, and may refuse this one too.
            self._undo_tensors.pop()
            with contextlib.suppress(Exception):
                undo()
            raise

    def set_extra_state(self, owner: Any, old: Any, new: Any) -> None:
        # It may be the module's own object, which is about to change.
        with contextlib.suppress(Exception):
            old = copy.deepcopy(old)
        is_set = False

        def undo() -> None:
            try:
                owner.set_extra_state(old)
            except BaseException:
                # One that has refused the new state may well refuse every state.
                if is_set:
                    raise

        self._undo_states.append(undo)
        owner.set_extra_state(new)
        is_set = True
