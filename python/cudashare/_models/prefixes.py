"""Finds the prefix, such as "model.", that keeps two sets of keys from matching."""

from __future__ import annotations

import collections
from collections.abc import Iterator

# Each key, with the shape of its value.
Shapes = dict[str, object]


def _splits(key: str) -> Iterator[tuple[str, str]]:
    yield "", key
    yield from ((key[: at + 1], key[at + 1 :]) for at, c in enumerate(key) if c == ".")


def _swaps(some: Shapes, others: Shapes) -> Iterator[tuple[str, str]]:
    """For each key that a swap makes match: its prefix, and one that all the others have."""
    for common, _ in _splits(next(iter(others), "")):
        if not all(key.startswith(common) for key in others):
            return
        for key, shape in some.items():
            for prefix, rest in _splits(key):
                if common + rest in others and others[common + rest] == shape:
                    yield prefix, common


def advice(published: Shapes, own: Shapes, to_beat: int, is_renamed: bool) -> str | None:
    """What to do, if another prefix would make more than `to_beat` of these keys match."""
    counts = collections.Counter(_swaps(published, own))
    counts |= collections.Counter(swap[::-1] for swap in _swaps(own, published))
    theirs, ours = max(counts, key=lambda s: (counts[s], -len("".join(s))), default=("", ""))
    if (count := counts[theirs, ours]) <= to_beat:
        return None
    differences, result = [], "key"
    if theirs:
        keys = "renamed" if is_renamed else "published"
        differences.append(f"the prefix {theirs!r} of the {keys} keys")
        result += f".removeprefix({theirs!r})"
    if ours:
        differences.append(f"the prefix {ours!r} of the module's keys")
        result = f"{ours!r} + {result}"
    if not differences:
        return None
    remedy = "where rename returns key, return" if is_renamed else "pass rename=lambda key:"
    return f"Without {' and '.join(differences)}, {count} would match: {remedy} {result}."
