"""Which key of a module each published key stands for, through wrappers and `rename`."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, Optional

from ..errors import InvalidArgumentError
from .bnb import _STATISTICS
from .modules import ATTRIBUTE, modules
from .tensors import is_tensor

Rename = Callable[[str], Optional[str]]

# The names under which wrappers keep a module. A state dict leaves the first two out.
_HIDDEN = "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
_WRAPPED = *_HIDDEN, "_orig_mod"
# That of DDP and DataParallel, which an ordinary submodule may have too.
_PARALLEL = "module"


def check_rename(rename: object) -> None:
    if rename is not None and not callable(rename):
        raise InvalidArgumentError(
            f"rename takes a function of a key, not {type(rename).__qualname__!r}. "
            "For a dict of keys, pass lambda key: keys.get(key, key)."
        )


def is_parallel(module: Any) -> bool:
    parallel = sys.modules["torch"].nn.parallel
    return isinstance(module, (parallel.DistributedDataParallel, parallel.DataParallel))


def unwrapped(module: Any) -> Any:
    for name in (_PARALLEL,) if is_parallel(module) else _WRAPPED:
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module


def _split(key: str) -> tuple[list[str], str]:
    """The names of the submodules, and the rest. An attribute's index may have dots."""
    head, mark, tail = key.partition(ATTRIBUTE)
    *path, last = head.split(".")
    return path, last + mark + tail


def _without(key: str, names: Container[str]) -> str:
    path, rest = _split(key)
    return ".".join([*(name for name in path if name not in names), rest])


def as_saved(key: str, saved: Container[str]) -> str:
    """The key under which the state dict has it, if it does."""
    if key in saved:
        return key
    return short if (short := _without(key, _HIDDEN)) in saved else key


def _plain(key: str, is_wrapper: Callable[[str], bool]) -> str:
    """Without wrappers' parts. `is_wrapper` is asked of the prefix before each "module."."""
    path, rest = _split(key)
    prefix = plain = ""
    for name in path:
        if name not in _WRAPPED:
            if name != _PARALLEL or not is_wrapper(prefix):
                plain += f"{name}."
            prefix += f"{name}."
    return plain + rest


def _plain_published(values: dict[Any, Any], ordinary: set[str]) -> dict[str, str]:
    """Keys do not tell classes. But DDP has nothing beside its module, except plain attributes.

    `ordinary` has the prefixes that are known to be no wrapper's, and gets those that show it.
    """
    keys = [key for key in values if isinstance(key, str)]
    for key in keys:
        path, rest = _split(_without(key, _WRAPPED))
        prefix = ""
        for name in path:
            if name != _PARALLEL:
                ordinary.add(prefix)
            prefix += f"{name}."
        # A number such as the step may have been put beside the weights.
        if ATTRIBUTE not in rest and is_tensor(values[key]):
            ordinary.add(prefix)
    return {key: _plain(key, lambda prefix: prefix not in ordinary) for key in keys}


def _of_wrappers(plain: dict[str, str]) -> set[str]:
    """The keys of the plain attributes that wrappers have themselves."""
    wrappers = set()
    for key in (key for key, short in plain.items() if key != short):
        path, kept = _split(key)[0], _split(plain[key])[0]
        while path:
            if kept[-1:] == [path.pop()]:
                kept.pop()
            else:
                wrappers.add(tuple(path))
    return {key for key in plain if ATTRIBUTE in key and tuple(_split(key)[0]) in wrappers}


def _is_within(short: str, key: str) -> bool:
    """Whether leaving out some of the key's submodules gives `short`."""
    names = iter(_split(key)[0])
    return all(name in names for name in _split(short)[0])


def _weight_of(key: str, values: Container[str]) -> tuple[str, str] | None:
    """For a statistic of bitsandbytes: its weight's key, and what takes the place of "weight"."""
    layer, dot, name = key.rpartition(".")
    if name in ("SCB", "weight_format"):
        return (f"{layer}{dot}weight", name) if f"{layer}{dot}weight" in values else None
    if key.endswith(_STATISTICS):
        for name in _STATISTICS:
            if (weight := key.removesuffix(f".{name}")) != key and weight in values:
                return weight, f"weight.{name}"
    return None


class Keys:
    """Gives published keys their places among `own`, the keys of the module."""

    def __init__(
        self, module: Any, own: Iterable[str], values: dict[Any, Any], rename: Rename | None
    ) -> None:
        # By the module's key, the published one. A weight's statistics get keys beside its own.
        self.published: dict[str, Any] = {}
        # By published key, what was sought in vain. What `rename` leaves out is in neither.
        self.foreign: dict[Any, Any] = {}
        self._renamed: dict[str, str | None] = {}
        self._own = dict.fromkeys(own)
        prefixes = (prefix for prefix, owner in modules(module) if is_parallel(owner))
        self._parallel = {_without(prefix, _WRAPPED) for prefix in prefixes}
        if rename is None and all(key in self._own for key in values):
            self.published = {key: key for key in values}
        else:
            self._place_all(values, rename)

    def plain(self, key: str) -> str:
        """A key of the module, without its wrappers' parts."""
        return _plain(key, self._parallel.__contains__)

    def shown(self, key: Any) -> str:
        """A published key, for a message."""
        renamed = self._renamed.get(key)
        return repr(key) if renamed is None else f"{key!r} (renamed to {renamed!r})"

    def _place_all(self, values: dict[Any, Any], rename: Rename | None) -> None:
        plain = {key: self.plain(key) for key in self._own}
        self._given = _plain_published(values, set())
        if rename is None and (ordinary := self._ordinary(set(plain.values()))):
            self._given = _plain_published(values, ordinary)
        # The module's keys and their plain forms, by what is left of them with no "module." at all.
        self._alike: dict[str, dict[str, str]] = collections.defaultdict(dict)
        outer = _of_wrappers(plain)
        for key in (key for key in plain if key not in outer):
            self._alike[_without(plain[key], [_PARALLEL])][key] = plain[key]
        self._outer = _of_wrappers(self._given)
        statistics = {key: found for key in self._given if (found := _weight_of(key, values))}
        places: dict[str, str | None] = {}
        # A statistic's key is longer than its weight's.
        for key in [*(k for k in self._given if k not in statistics), *sorted(statistics, key=len)]:
            if rename is None and key in self._own:
                places[key] = key
            elif key not in statistics:
                places[key] = self._place(key, rename)
            else:
                weight, name = statistics[key]
                places[key] = (at := places[weight]) and _beside(at, name)
        weights = {key: weight for key, (weight, _) in statistics.items()}
        held = {
            k for k in places if places[k] in self._own or places[weights.get(k, k)] in self._own
        }
        claims: dict[str, list[str]] = collections.defaultdict(list)
        for key, at in places.items():
            if at is not None and (key in held or rename is not None):
                claims[at].append(key)
        winners = {self._winner(at, keys): at for at, keys in claims.items()}
        for key in values:
            if key in winners and key in held:
                self.published[winners[key]] = key
            elif key not in places or places[key] is not None:
                self.foreign[key] = places.get(key, key)

    def _ordinary(self, plain: set[str]) -> set[str]:
        """The prefixes of each "module." with which a key matches exactly, and without it not."""
        found = set()
        for key, given in self._given.items():
            if key in self._own and given not in plain and ATTRIBUTE not in key:
                path = _split(_without(key, _WRAPPED))[0]
                found |= {"".join(f"{name}." for name in path[:n]) for n in range(len(path))}
        return found - self._parallel

    def _place(self, key: str, rename: Rename | None) -> str | None:
        """The module's key for it, or else what was sought."""
        given = self._given[key]
        sought = given if rename is None else rename(given)
        if sought is None:
            return None
        if not isinstance(sought, str):
            raise InvalidArgumentError(
                f"rename gave {type(sought).__qualname__!r} for {given!r}. Return the module's "
                "key as a str, or None to leave the value out. Nothing was changed."
            )
        if sought != given:
            self._renamed[key] = sought
        if rename is not None and sought in self._own:
            return sought
        short = _without(sought, _WRAPPED)
        alike = self._alike.get(_without(short, [_PARALLEL]), {})
        found = [at for at, plain in alike.items() if plain == short]
        if not found and sought == given:
            # What looked like DDP's part may be an ordinary submodule, which the module has too.
            found = [k for k, it in alike.items() if _is_within(given, it) and _is_within(it, key)]
        elif not found:
            found = [at for at in alike if _without(at, _WRAPPED) == short]
        if len(found) > 1:
            raise InvalidArgumentError(
                f"{self.shown(key)} may be {found[0]!r} or {found[1]!r} of the module. "
                "Nothing was changed. Pass rename, and return one of them."
            )
        return found[0] if found else sought

    def _winner(self, at: str, keys: list[str]) -> str:
        """The one of these published keys that the module's key `at` gets."""
        inner = [key for key in keys if key not in self._outer]
        if len(inner) < 2:
            return (inner or [at if at in keys else keys[0]])[0]
        if at in inner and len({self._given[key] for key in inner}) == 1:
            return at
        raise InvalidArgumentError(
            f"the published keys {inner[0]!r} and {inner[1]!r} would both become {at!r}. Nothing "
            "was changed. Publish only one, or pass a rename that keeps them apart."
        )


def _beside(weight: str, name: str) -> str:
    """The key of a statistic of that weight."""
    if name.startswith("weight."):
        return weight + name.removeprefix("weight")
    return weight.removesuffix("weight") + name
