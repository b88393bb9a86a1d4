"""Objects of every kind that needs no package but NumPy and torch, and a way to compare any two."""

import collections
import collections.abc
import dataclasses
import enum
import sys
import typing
import warnings

import numpy

torch = sys.modules.get("torch")


@dataclasses.dataclass
class Batch:
    first: object
    second: object = None

    def __post_init__(self):
        calls.append("init")
        self.derived = 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object = None


@dataclasses.dataclass(init=False)
class Slotted:
    __slots__ = "first", "second"
    first: object
    second: object

    def __init__(self, first, second=None):
        calls.append("init")
        self.first, self.second = first, second

    def __setstate__(self, state):
        calls.append("setstate")
        self.first, self.second = state[1]["first"], state[1]["second"]


class Pair(typing.NamedTuple):
    first: object
    second: object = None


class NotedPair(Pair):
    pass


class Color(enum.Enum):
    RED = 1
    NOTHING = None
    TUPLE = (1, 2)


class Level(enum.IntEnum):
    HIGH = 2


class Word(str, enum.Enum):
    YES = "yes"


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


class Tagged(dict):
    pass


class Rows(list):
    pass


class Row(tuple):
    pass


class Lookup(collections.abc.Mapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Handle:
    """Of no kind, until it is registered."""

    def __init__(self, inner):
        calls.append("init")
        self.inner = inner


calls = []
ENUMS = [*Color, Level.HIGH, Word.YES, Rights.READ, Rights.READ | Rights.WRITE, Rights(0)]
NUMBERS = [
    *(kind(3) for kind in (numpy.int8, numpy.uint16, numpy.int64, numpy.bool_, numpy.str_)),
    *(kind(1) / kind(3) for kind in (numpy.float16, numpy.float32, numpy.float64)),
    *(numpy.uint64(2**64 - 1), numpy.longdouble(1) / 3, numpy.complex64(1.1 - 2j), 1.5 - 2j),
    *(numpy.datetime64("2026-01-02T03:04:05.000000006"), numpy.timedelta64(5, "ms")),
    *(numpy.float32("nan"), numpy.bytes_(b"ab")),
]

if torch:

    class Marked(torch.Tensor):
        pass

    class Scaled(torch.Tensor):
        """It wraps another."""

        @staticmethod
        def __new__(cls, inner, unit):
            return cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)

        def __init__(self, inner, unit):
            self.inner, self.unit = inner, unit

        def __tensor_flatten__(self):
            return ["inner"], self.unit

        @staticmethod
        def __tensor_unflatten__(inner, unit, size, stride):
            return Scaled(inner["inner"], unit)

        @classmethod
        def __torch_dispatch__(cls, *arguments, **options):
            raise NotImplementedError


def marked(x, **attributes):
    x = x.as_subclass(Marked)
    vars(x).update(attributes)
    return x


def _dense(x):
    """The simulator copies whole storages only."""
    whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).cpu()
    place = whole.untyped_storage(), x.storage_offset(), x.shape, x.stride()
    plain = torch.empty(0, dtype=torch.uint8 if x.element_size() == 1 else x.dtype).set_(*place)
    return str(x.dtype), x.device.type, plain.tolist()


def _tensor(x):
    if hasattr(x, "__tensor_flatten__"):
        names, context = x.__tensor_flatten__()
        if x.is_nested:
            return x._ragged_idx, [
                t if t is None else _dense(t) for t in (x._values, x._offsets, x._lengths)
            ]
        return x.shape, picture(context), [picture(getattr(x, name)) for name in names]
    if x.is_nested:
        return [_dense(one) for one in x.unbind()]
    if x.is_quantized:
        return x.dtype, x.stride(), x.device.type, x.cpu().dequantize().tolist()
    if x.layout == torch.sparse_coo:
        return x.shape, x.is_coalesced(), _dense(x._indices()), _dense(x._values())
    if x.layout != torch.strided:
        by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = (
            (x.crow_indices(), x.col_indices()) if by_row else (x.ccol_indices(), x.row_indices())
        )
        return x.layout, x.shape, [_dense(one) for one in (*indices, x.values())]
    return _dense(x.data.as_subclass(torch.Tensor))


def picture(x):
    """Text that is equal for two objects only if their types and contents are."""
    state = {
        k: v for k, v in getattr(x, "__dict__", {}).items() if k not in ("module", "_encodings")
    }
    if isinstance(x, (enum.Enum, type)):
        inside = repr(x)
    elif torch and isinstance(x, torch.Tensor):
        inside = _tensor(x), not hasattr(x, "__tensor_flatten__") and picture(state)
    elif hasattr(x, "is_locked"):
        items = (
            x.to_tensordict(retain_none=False).items() if dataclasses.is_dataclass(x) else x.items()
        )
        inside = x.batch_size, x.names, x.is_locked, sorted(map(picture, items))
        inside += (getattr(x, "_non_tensordict", None),)
    elif isinstance(x, (dict, list, tuple, collections.deque)):
        inside = [picture(item) for item in (x.items() if isinstance(x, dict) else x)]
        inside += [picture(state)] if state else []
    elif state or dataclasses.is_dataclass(x):
        inside = picture(state or [x.first, x.second])
    else:
        inside = repr(x)
    return f"{type(x).__qualname__}({inside})".replace("\\", "").replace('"', "'")


def said(call):
    """Its result, and the text of each warning."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = call()
    return result, [str(one.message) for one in seen if "plain parts" in str(one.message)]
