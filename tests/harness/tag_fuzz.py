"""Gives the reader's half of `cudashare._types` tags and parts that a faulty peer might send."""

import json
import random
import sys
import warnings

import cudashare
from cudashare import _types

from . import objects

NAMES = [
    *("os:system", "subprocess:Popen", "builtins:type", "builtins:eval", "torch:Tensor", ":", ""),
    *("harness.objects:Handle", "harness.objects:Batch.__init__", "antigravity:geohash"),
    *("torch:_dynamo", "numpy:testing.TestCase", "torch.nn.modules.linear:Linear", "\x1b[0m:\0"),
]
ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**63,
    0.5,
    "",
    "O",
    "<U0",
    "|b1",
    "nested",
    [],
    [[]],
    {},
    ["class", "eval"],
]


def _collect(x, found):
    """Each tag within, with its parts as the reader has them by then."""
    if flat := _types.flatten(x):
        found += [flat[:2]] if flat[0] else []
        x = flat[1]
    if type(x) in (dict, list, tuple):
        for item in x.values() if type(x) is dict else x:
            _collect(item, found)


def _mutate(chance, value, others):
    if type(value) not in (dict, list, tuple) or not value or chance.random() < 0.15:
        return chance.choice(others if chance.random() < 0.5 else ODD)
    copy = dict(value) if type(value) is dict else list(value)
    at = chance.choice(list(copy) if type(copy) is dict else range(len(copy)))
    if chance.random() < 0.1:
        del copy[at]
    else:
        copy[at] = _mutate(chance, copy[at], others)
    return type(value)(copy)


def run(samples, rounds):
    """Returns how many were rebuilt, left plain and refused."""
    chance, found, counts = random.Random(16), [], [0, 0, 0]
    _collect(samples, found)
    words = [*NAMES, *(word for tag, _ in found for word in json.loads(tag))]
    values = [item for _, parts in found if type(parts) is dict for item in parts.values()]
    values += [parts for _, parts in found]
    for tag, parts in found:
        _types.rebuild(tag, parts, True, True, True)
    modules = set(sys.modules)
    objects.calls.clear()
    for _ in range(rounds):
        tag, parts = chance.choice(found)
        if chance.random() < 0.5:
            tag = json.dumps(_mutate(chance, json.loads(tag), words))[
                : chance.choice([9, *[None] * 30])
            ]
        else:
            parts = _mutate(chance, parts, values)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            try:
                made, is_whole = _types.rebuild(tag, parts, True, True, True)
                assert is_whole or made is parts
                counts[not is_whole] += 1
            except cudashare.ProtocolError:
                counts[2] += 1
        assert all(
            str(one.message).isprintable() for one in heard if one.category is RuntimeWarning
        )
    # Torch loads some of these when it first dispatches an operator to a subclass.
    new = [name for name in set(sys.modules) - modules if not name.startswith("torch._subclasses.")]
    assert not new + objects.calls, new + objects.calls
    return counts
