"""Objects as plain parts and a tag, and back. The core calls `flatten` and `rebuild`.

A tag is JSON: the kind, the class's name, and what else its kind needs. Both sides sort a class
into a kind by the same rules, so a tag makes a reader run only what that kind runs.
"""

from .. import _core
from .shortcuts import flatten, rebuild
from .tags import register

__all__ = ["flatten", "rebuild", "register"]

_core._use_types(flatten, rebuild)
