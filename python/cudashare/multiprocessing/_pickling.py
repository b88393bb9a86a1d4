"""Has `ForkingPickler` write CUDA tensors as tokens.

One token stands for all of a pickle's views of one storage, and which those are is known only at
its end. So the pickler writes blanks of a token's length, which are filled in before the bytes go
to the file. A pickle that fails has therefore shared nothing.
"""

from __future__ import annotations

import functools
import io
import multiprocessing
import os
import pickle
import pkgutil
import re
import sys
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from types import MethodType
from typing import Any

from .. import _core
from .._call import Call, Reduced, reduce_method
from ..errors import NotShareableError
from . import _handover, _parameters, _tokens

torch: Any = sys.modules.get("torch")
# Whether tensors go as snapshots.
copy = False
# What a pickle names to open its tokens.
_opener: Callable[..., Any]

_TOKEN_SIZE = 56
_MARK = os.urandom(16).hex().encode()
_DIGITS = _TOKEN_SIZE - len(_MARK)
_BLANK = re.compile(rb"%s(\d{%d})" % (_MARK, _DIGITS))


class _Source:
    """The views of one storage in one pickle, or one array, which has no storage."""

    def __init__(self, number: int, storage: Any) -> None:
        self.storage, self.views = storage, dict[int, Any]()
        ticket, *self.others = (b"%s%0*d" % (_MARK, _DIGITS, 3 * number + n) for n in range(3))
        framework = "dlpack" if storage is None else None
        self.opened = Call(_opener, ticket, _handover.own_heir(), framework)

    def add(self, x: object, layout: tuple[Any, ...] | None) -> Reduced:
        number = len(self.views)
        self.views[number] = x
        return methodcaller("get", number, (*self.others, layout)), (self.opened,)


class _Output:
    """A pickler's file, and its reducers."""

    def __init__(self, file: Any) -> None:
        self.file = file
        # The reducers that ours stand in for.
        self.others: dict[type, Any] = {}
        self.sources: dict[int, _Source] = {}
        self.chunks: list[Any] = []
        # What the pickle in hand has shared, and the GPU work that must end before it is sent.
        self.tickets: list[bytes] = []
        self.work: list[_core._Outgoing] = []
        # Takes those two over, if the pickle is sent later.
        self.keeper: Pickled | None = None

    def write(self, chunk: Any) -> None:
        (self.chunks.append if self.sources else self.file.write)(chunk)

    def dump(self, dump: Callable[[object], None], item: object) -> None:
        try:
            dump(item)
            tokens = self._share(item)
            if self.keeper:
                self.keeper.tickets, self.keeper.work = self.tickets, self.work
            while self.work and not self.keeper:
                self.work.pop().finish()
            for chunk in self.chunks:
                is_text = isinstance(chunk, bytes)
                self.file.write(
                    _BLANK.sub(lambda m: tokens[int(m[1])], chunk) if is_text else chunk
                )
        except BaseException:
            _tokens.withdraw(self.tickets)
            raise
        finally:
            self.sources, self.chunks, self.tickets, self.work = {}, [], [], []

    def _share(self, item: object) -> list[bytes]:
        """Returns what belongs in the blanks."""
        # A daemon, such as a pool's worker, is killed as soon as its results are in. And a result
        # is loaded by a thread that cannot know on which stream it will be used.
        is_result = type(item).__name__ == "_ResultItem"
        must_finish = is_result or multiprocessing.current_process().daemon
        tokens: list[bytes] = []
        for source in self.sources.values():
            # Through torch, a CPU tensor arrives as the same memory.
            is_snapshot = copy and (source.storage is None or source.storage.is_cuda)
            issued = _tokens.issue(source.views, source.storage, is_snapshot)
            self.tickets.append(issued[0])
            tokens += (token.ljust(_TOKEN_SIZE) for token in issued)
            if must_finish:
                x = source.views[0]
                is_on_torch = str(x.device) != "cpu" and torch and torch.cuda.is_initialized()
                stream = torch.cuda.current_stream(x.device) if is_on_torch else None
                self.work.append(_core._Outgoing(x, stream))
        return tokens

    def _source(self, key: int, storage: Any) -> _Source:
        if key not in self.sources:
            self.sources[key] = _Source(len(self.sources), storage)
        return self.sources[key]

    def reduce_pickled(self, item: Pickled) -> Reduced:
        tickets, work = item.hand_on()
        self.tickets += tickets
        self.work += work
        return pickle.loads, (item.data,)

    def reduce_array(self, x: _core.Array) -> Reduced:
        return self._source(id(x), None).add(x, None)

    def reduce_storage(self, storage: Any) -> Any:
        """A subclass of `Tensor` pickles its storage, as torch's reducer does for the CPU.

        Torch would move a CPU storage out of our memory, and so away from its readers.
        """
        is_cpu = storage.device.type == "cpu"
        is_ours = is_cpu and _core._is_mappable(storage.data_ptr(), storage.nbytes())
        if not (is_ours or storage.is_cuda):
            return self.others[type(storage)](storage)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        get, arguments = self._source(storage._cdata, storage).add(whole, _describe(whole)[1])
        return methodcaller("untyped_storage"), (Call(get, *arguments),)

    def reduce_tensor(self, x: Any) -> Any:
        other, requires_grad = self.others[type(x)], x.requires_grad
        is_ours = type(x) in (torch.Tensor, torch.nn.Parameter) or other is _torch_reducer()
        if is_ours and x.is_quantized:
            # Torch's reducer would lose the scales. This keeps them, and pickles the storage.
            return x.__reduce_ex__(2)
        reduced = None
        # Torch has its own way for the rest, or its own error.
        if is_ours and x.is_cuda and (x.is_leaf or not requires_grad):
            reduced = self._reduce_data(x)
        if reduced is None:
            return other(x)
        if type(x) is torch.nn.Parameter:
            return type(x), (Call(reduced[0], *reduced[1]), requires_grad)
        if requires_grad:
            return methodcaller("requires_grad_"), (Call(reduced[0], *reduced[1]),)
        return reduced

    def _reduce_data(self, x: Any) -> Reduced | None:
        # It is shared later, and by then a `__getstate__` may have given the original other memory.
        # A subclass would reach only the first load.
        with torch._C.DisableTorchFunctionSubclass():
            x = x.detach()
        if x.is_nested or x.layout != torch.strided:
            return _reduce_to_parts(x)
        storage, layout = _describe(x)
        return self._source(storage._cdata, storage).add(x, layout)


def _describe(x: Any) -> tuple[Any, tuple[Any, ...]]:
    storage = x.untyped_storage()
    if not storage.nbytes() and x.numel():
        # Torch's reducer would give the receiver uninitialised memory.
        raise NotShareableError(
            "this tensor's storage has been resized to nothing, so it has no values to send. "
            "Send it before the resize, or after it is filled again."
        )
    dtype = str(x.dtype).removeprefix("torch.")
    return storage, (dtype, tuple(x.shape), x.stride(), x.storage_offset(), x.is_conj(), x.is_neg())


def _is_lone(item: Any) -> bool:
    """Whether it is one dense tensor whose work need not finish, and so needs no blanks."""
    if not (torch and type(item) is torch.Tensor) or multiprocessing.current_process().daemon:
        return False
    is_odd = item.requires_grad or item.is_nested or item.is_quantized
    return bool(item.is_cuda and item.layout == torch.strided and not is_odd)


def _torch_reducer() -> Any:
    return torch.multiprocessing.reductions.reduce_tensor


def _reduce_to_parts(x: Any) -> Reduced | None:
    """A sparse or nested tensor, by its dense parts. A jagged one does this itself."""
    if x.layout == torch.strided:
        # As CPU tensors, these would load only once, and only while their sender lives.
        tables = x._nested_tensor_size(), x._nested_tensor_strides()
        table = functools.partial(torch.tensor, dtype=torch.int64, device="cpu")
        lists = (Call(table, t.tolist()) for t in (*tables, x._nested_tensor_storage_offsets()))
        # Torch 2.1 has it only as an operator.
        view = methodcaller("_nested_view_from_buffer", x.values(), *lists)
        return view, (Call(pkgutil.resolve_name, "torch:ops.aten"),)
    # To check it again, the receiver would have to wait for the GPU.
    options = {"size": tuple(x.shape), "check_invariants": False}
    if x.layout == torch.sparse_coo:
        make = functools.partial(torch.sparse_coo_tensor, is_coalesced=x.is_coalesced(), **options)
        return make, (x._indices(), x._values())
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = x.crow_indices(), x.col_indices()
    elif x.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = x.ccol_indices(), x.row_indices()
    else:
        return None
    make = functools.partial(torch.sparse_compressed_tensor, layout=x.layout, **options)
    return make, (*indices, x.values())


class Pickled:
    """Loads as the item that it is filled with, as that was then. Pickling it waits for `fill`."""

    def __init__(self) -> None:
        self.data = b""
        self.error: BaseException | None = None
        self.tickets: list[bytes] = []
        self.work: list[_core._Outgoing] = []
        # Held until it is filled or abandoned.
        self.filling = threading.Lock()
        self.filling.acquire()

    def fill(self, item: object) -> Pickled:
        """Keeps an error for the thread that would have met it."""
        try:
            self.data = self._lone(item) if _is_lone(item) else self._any(item)
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self.filling.release()
        return self

    def _any(self, item: object) -> bytes:
        file = io.BytesIO()
        pickler = ForkingPickler(file)
        pickler._cudashare.keeper = self  # type: ignore[attr-defined]
        pickler.dump(item)
        return file.getvalue()

    def _lone(self, x: Any) -> bytes:
        """The same in half the time."""
        storage, layout = _describe(x)
        ticket, spare, anchor = _tokens.issue({0: x}, storage, copy)
        self.tickets = [ticket]
        opened = Call(_opener, ticket, _handover.own_heir(), None)
        return pickle.dumps(Call(methodcaller("get", 0, (spare, anchor, layout)), opened))

    def abandon(self) -> None:
        """Unless it is filled, has whoever waits for that fail."""
        if not (self.data or self.error):
            self.error = pickle.PicklingError("the call that sent this item was interrupted")
            self.filling.release()

    def hand_on(self) -> tuple[list[bytes], list[_core._Outgoing]]:
        with self.filling:
            if self.error:
                raise self.error
        duties, self.tickets, self.work = (self.tickets, self.work), [], []
        return duties

    def finished(self) -> bytes:
        for work in self.hand_on()[1]:
            work.finish()
        return self.data

    def __reduce__(self) -> Reduced:
        return pickle.loads, (self.finished(),)

    def __del__(self) -> None:
        """It was never sent, as when its future is cancelled."""
        if self.tickets and not sys.is_finalizing():
            _tokens.withdraw(self.tickets)


@functools.lru_cache(1)
def _tensor_types(registered: tuple[type, ...]) -> list[type]:
    return [
        kind for kind in registered if isinstance(kind, type) and issubclass(kind, torch.Tensor)
    ]


def hook(opener: Callable[..., Any]) -> None:
    """Our reducers go into each pickler's own table, where no later `register` replaces them."""
    global _opener
    _opener = opener
    init, dump = ForkingPickler.__init__, ForkingPickler.dump
    dumps = vars(ForkingPickler)["dumps"].__func__

    @functools.wraps(init)
    def init_with_reducers(self: Any, file: Any, *arguments: Any, **options: Any) -> None:
        output = self._cudashare = _Output(file)
        init(self, output, *arguments, **options)
        table = self.dispatch_table
        table[_core.Array], table[Pickled] = output.reduce_array, output.reduce_pickled
        if getattr(table[MethodType], "__module__", None) == ForkingPickler.__module__:
            table[MethodType] = reduce_method
        if torch:
            for kind in _tensor_types(tuple(table)):
                output.others[kind], table[kind] = table[kind], output.reduce_tensor
            for kind in _parameters.subclasses(torch.nn.Parameter):
                table.setdefault(kind, _parameters.reduce)
            kind = torch.UntypedStorage
            output.others[kind], table[kind] = table[kind], output.reduce_storage

    @functools.wraps(dump)
    def dump_with_tokens(self: Any, item: object) -> None:
        # A pickler from before `install` has none.
        if output := getattr(self, "_cudashare", None):
            output.dump(functools.partial(dump, self), item)
        else:
            dump(self, item)

    @functools.wraps(dumps)
    def dumps_once(cls: type, obj: object, protocol: int | None = None) -> Any:
        return memoryview(obj.finished()) if type(obj) is Pickled else dumps(cls, obj, protocol)

    ForkingPickler.dumps = classmethod(dumps_once)  # type: ignore[assignment]
    ForkingPickler.__init__ = init_with_reducers  # type: ignore[method-assign]
    ForkingPickler.dump = dump_with_tokens  # type: ignore[method-assign]
