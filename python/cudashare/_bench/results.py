"""Times, their ratios against targets, and how both are printed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple


class Target(NamedTuple):
    """`ours` should be that many times as fast as `baseline`, by their medians."""

    ours: str
    baseline: str
    ratio: float | None = None


class Table(NamedTuple):
    title: str
    # Every sample, by method.
    samples: dict[str, list[float]]
    targets: Sequence[Target] = ()
    unit: str = "µs"
    # The most that a row's median should be, to two decimals.
    limits: Sequence[tuple[str, float]] = ()


class UnavailableError(Exception):
    """Says why a part cannot run on this machine."""


class FailedError(Exception):
    """Says which rows went wrong, in a part whose other rows still count."""


def summary(table: Table) -> dict[str, Any]:
    rows = {
        name: {
            "median": statistics.median(samples),
            # By nearest rank, so the largest of fewer than 100.
            "p99": sorted(samples)[math.ceil(0.99 * len(samples)) - 1],
            "samples": len(samples),
        }
        for name, samples in table.samples.items()
    }
    ratios = []
    for ours, baseline, target in table.targets:
        if ours in rows and baseline in rows:
            ratio = rows[baseline]["median"] / rows[ours]["median"]
            met = None if target is None else ratio >= target
            ratios.append(dict(of=ours, against=baseline, ratio=ratio, target=target, met=met))
    limits = [
        dict(of=name, most=most, met=round(rows[name]["median"], 2) <= most)
        for name, most in table.limits
        if name in rows
    ]
    return dict(title=table.title, unit=table.unit, rows=rows, ratios=ratios, limits=limits)


def render(table: dict[str, Any]) -> str:
    lines = [f"{table['title']}, in {table['unit']}", f"  {'':44}{'median':>12}{'99th':>12}"]
    for name, row in table["rows"].items():
        digits = 1 if row["median"] >= 1 else 3
        lines.append(f"  {name:44}{row['median']:12,.{digits}f}{row['p99']:12,.{digits}f}")
    for row in table["ratios"]:
        verdict = "met" if row["met"] else "MISSED"
        target = f" (target {row['target']:.3g}: {verdict})" if row["target"] else ""
        lines.append(f"  {row['of']}: {row['ratio']:.2f} times as fast as {row['against']}{target}")
    for row in table["limits"]:
        median, verdict = table["rows"][row["of"]]["median"], "met" if row["met"] else "MISSED"
        target = f"(target {row['most']:.3g} at most: {verdict})"
        lines.append(f"  {row['of']}: {median:.2f} {table['unit']} {target}")
    return "\n".join(lines)
