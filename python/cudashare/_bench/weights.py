"""A trainer's weights pushed to a worker that follows them, and a file that `serve` loads.

The worker's model is a module. It checks every version that it takes, once the time is taken. A
row that fails is reported at the end, and the rows after it get a new worker.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import pickle
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

import cudashare

from . import loading
from .results import FailedError, Table, Target, UnavailableError
from .run import DEVICE, Run, free_bytes, peer, progress, synchronize

DICT, HURRIED, RESTED = "a dict", "a dict, with no pause", "a dict, after a rest"
MODULE, CONVERTED, FLAT = "a module", "a dict, converted from float32", "a flat copy"
UPDATE, RELOAD = "update", "torch's reducer and copy_"
PEAK, AT_REST = "at the peak", "at rest"
# Seconds between two pushes: a short training step, and long enough for spare memory to be freed.
STEP, REST = 0.03, 1.3
TIME_TO_REST, TIME_TO_ANSWER = 3, 30
WARM_UP, AHEAD = 2, 10
MOST_ON_THE_CPU = 64 * 10**6

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, torch.Tensor]


def llama_7b() -> Shapes:
    width, inner, words = 4096, 11008, 32000
    layer: Shapes = {
        **{f"self_attn.{letter}_proj": (width, width) for letter in "qkvo"},
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    return {
        "model.embed_tokens.weight": (words, width),
        **{f"model.layers.{n}.{key}.weight": layer[key] for n in range(32) for key in layer},
        "model.norm.weight": (width,),
        "lm_head.weight": (words, width),
    }


def many_experts() -> Shapes:
    return {f"layers.{n // 100}.experts.{n % 100}.weight": (400, 500) for n in range(10_000)}


class Model(NamedTuple):
    """Its tensors are bfloat16."""

    shapes: Shapes
    # How many times as long as a flat copy a push may take.
    slack: float
    converts: bool = False

    @property
    def size(self) -> int:
        return 2 * sum(map(math.prod, self.shapes.values()))

    def within(self, most: int) -> Model:
        """As many tensors, of 256 bytes at least."""
        if (share := most / self.size) >= 1:
            return self
        steps = {key: int(math.prod(shape) * share) // 128 for key, shape in self.shapes.items()}
        return self._replace(shapes={key: (128 * max(n, 1),) for key, n in steps.items()})


def amount(size: int) -> str:
    return f"{size / 10**9:.3g} GB" if size >= 10**9 else f"{size / 10**6:.0f} MB"


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: str = DEVICE) -> torch.Tensor:
    # The CPU's pages exist only once they are written.
    return (torch.zeros if device == "cpu" else torch.empty)(shape, dtype=dtype, device=device)


def make(shapes: Shapes, dtype: torch.dtype = torch.bfloat16, device: str = DEVICE) -> Tensors:
    return {key: blank(shape, dtype, device) for key, shape in shapes.items()}


def as_module(tensors: Tensors) -> torch.nn.Module:
    root = torch.nn.Module()
    for key, x in tensors.items():
        module, (*path, last) = root, key.split(".")
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        module.register_parameter(last, torch.nn.Parameter(x))
    return root


def ends(tensors: Tensors) -> list[torch.Tensor]:
    """Both ends of the first tensor, the middle one and the last."""
    keys = sorted(tensors)
    chosen = [tensors[keys[at]].detach().view(-1) for at in (0, len(keys) // 2, -1)]
    return [end for x in chosen for end in (x[:1], x[-1:])]


def marks(turn: int) -> list[int]:
    """What those ends hold. Each is exact in bfloat16."""
    return [1 + (turn + 40 * n) % 255 for n in range(6)]


def verify(held: list[torch.Tensor], turn: int) -> None:
    if (values := [end.item() for end in held]) != marks(turn):
        raise FailedError(f"push {turn} arrived as {values}, and not as {marks(turn)}")


def since(start: float) -> float:
    return 1000 * (time.monotonic() - start)


def tidy(room: float = math.inf) -> None:
    """Torch keeps its cache if there is that much room, since 10,000 tensors fill it slowly."""
    gc.collect()
    cudashare.empty_cache()
    if DEVICE == "cuda":
        torch.cuda.ipc_collect()
        if free_bytes() < room:
            torch.cuda.empty_cache()


def follow(pipe: Connection, name: str, shapes: Shapes) -> None:
    """Waits for each version up to the turn that it is told. With no turn, one is ready."""
    module = as_module(make(shapes, device="meta"))
    with cudashare.follow(name, module, timeout=TIME_TO_ANSWER) as weights:
        held = ends(dict(module.named_parameters()))
        verify(held, weights.meta["turn"])
        pipe.send(None)
        while (last := pipe.recv()) != "done":
            while True:
                start = time.monotonic()
                is_new = weights.update(timeout=0 if last is None else TIME_TO_ANSWER)
                end = time.monotonic()
                if not is_new:
                    raise FailedError(f"no version came after {weights.version}")
                verify(held, weights.meta["turn"])
                pipe.send((weights.meta["turn"], start, end))
                if last in (None, weights.meta["turn"]):
                    break


def reload(pipe: Connection, shapes: Shapes) -> None:
    own = make(shapes)
    pipe.send(None)
    while (order := pipe.recv()) != "done":
        (turn, message), start = order, time.monotonic()
        theirs = pickle.loads(message)
        for key, x in own.items():
            x.copy_(theirs[key])
        synchronize()
        elapsed = since(start)
        del theirs
        verify(ends(own), turn)
        pipe.send(elapsed)


def work(pipe: Connection) -> None:
    torch.ones(1).to(DEVICE)
    while True:
        job, *arguments = pipe.recv()
        job(pipe, *arguments)
        tidy()
        pipe.send(None)


class Worker:
    """The process that runs `work`, and what has failed so far."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._stack = contextlib.ExitStack()
        self._pipe: Connection | None = None

    def start(self) -> Connection:
        self._pipe = self._pipe or self._stack.enter_context(peer(work))
        return self._pipe

    def kill(self) -> None:
        """`peer` does not wait for a process that it leaves with an error."""
        self._pipe = None
        self._stack.__exit__(FailedError, FailedError(), None)

    def send(self, order: object) -> None:
        self.start().send(order)

    def receive(self) -> Any:
        if not self.start().poll(2 * TIME_TO_ANSWER):
            raise FailedError("the worker does not answer")
        return self.start().recv()

    def ask(self, order: object) -> Any:
        self.send(order)
        return self.receive()

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            why = "the worker has ended" if isinstance(error, EOFError) else repr(error)
            self.failures.append(f"{what}: {why}")
            self.kill()


class Trainer:
    def __init__(self, name: str, shapes: Shapes, way: str = DICT) -> None:
        dtype = torch.float32 if way == CONVERTED else torch.bfloat16
        tensors = make(shapes, dtype)
        self.name, self.turn = name, 0
        self.value = as_module(tensors) if way == MODULE else tensors
        self._dtype = torch.bfloat16 if way == CONVERTED else None
        self._ends, self._numbers = ends(tensors), torch.arange(256).to(dtype).to(DEVICE)

    def step(self) -> None:
        """Marks the weights, and does not wait for the GPU."""
        self.turn += 1
        for end, mark in zip(self._ends, marks(self.turn)):
            end.copy_(self._numbers[mark : mark + 1])

    def publish(self) -> None:
        meta = {"turn": self.turn}
        cudashare.publish(self.name, self.value, copy=True, dtype=self._dtype, meta=meta)


class Rows:
    """The ways to measure one model. Each adds its samples as it takes them."""

    _numbers = itertools.count()

    def __init__(self, run: Run, worker: Worker, model: Model) -> None:
        self._run, self._worker, self._model = run, worker, model
        self._count = run.rounds * -(-run.frames // 100)
        self._samples: dict[str, list[float]] = defaultdict(list)

    def jobs(self) -> dict[str, Callable[[], None]]:
        converted = {CONVERTED: lambda: self.warm(CONVERTED)} if self._model.converts else {}
        # On the CPU, the reducer needs two descriptors for each tensor.
        reduces = DEVICE == "cuda" or len(self._model.shapes) < 400
        return {
            FLAT: self.flat,
            DICT: lambda: self.warm(DICT),
            UPDATE: self.pause,
            RESTED: self.rested,
            MODULE: lambda: self.warm(MODULE),
            **converted,
            PEAK: self.ahead,
            **({RELOAD: self.reduced} if reduces else {}),
        }

    @contextlib.contextmanager
    def _followed(self, way: str = DICT) -> Iterator[Trainer]:
        trainer = Trainer(f"{self._run.prefix}/{next(self._numbers)}", self._model.shapes, way)
        trainer.step()
        trainer.publish()
        try:
            self._worker.ask((follow, trainer.name, self._model.shapes))
            yield trainer
            self._worker.ask("done")
        finally:
            cudashare.unpublish(trainer.name)

    def _push(self, trainer: Trainer, row: str, pause: float, warm_up: int, count: int) -> None:
        self._worker.send(trainer.turn + warm_up + count)
        for turn in range(warm_up + count):
            trainer.step()
            synchronize()
            time.sleep(pause)
            start = time.monotonic()
            trainer.publish()
            returned = since(start)
            *_, end = self._worker.receive()
            if turn >= warm_up:
                self._samples[row].append(1000 * (end - start))
                self._samples[f"publish: {row}"].append(returned)

    def flat(self) -> None:
        source, target = (blank((self._model.size // 2,), torch.bfloat16) for _ in range(2))
        for turn in range(WARM_UP + self._count):
            synchronize()
            time.sleep(STEP)
            start = time.monotonic()
            target.copy_(source)
            synchronize()
            self._samples[FLAT] += [since(start)] * (turn >= WARM_UP)

    def warm(self, way: str) -> None:
        with self._followed(way) as trainer:
            self._push(trainer, way, STEP, WARM_UP, self._count)
            if way == DICT:
                self._push(trainer, HURRIED, 0, 1, self._count)

    def rested(self) -> None:
        with self._followed() as trainer:
            self._push(trainer, RESTED, STEP, 1, 0)
            self._push(trainer, RESTED, REST, 0, min(self._run.rounds, 2))

    def pause(self) -> None:
        with self._followed() as trainer:
            for turn in range(WARM_UP + self._count):
                trainer.step()
                trainer.publish()
                synchronize()
                time.sleep(STEP)
                _, start, end = self._worker.ask(None)
                self._samples[UPDATE] += [1000 * (end - start)] * (turn >= WARM_UP)

    def reduced(self) -> None:
        trainer = Trainer("", self._model.shapes)
        self._worker.ask((reload, self._model.shapes))
        for turn in range(1 + self._run.rounds):
            trainer.step()
            synchronize()
            message = bytes(ForkingPickler.dumps(trainer.value))
            self._samples[RELOAD] += [self._worker.ask((trainer.turn, message))] * bool(turn)
        self._worker.ask("done")

    def ahead(self) -> None:
        def held() -> float:
            return cudashare.stats()["segment_bytes"] / self._model.size

        def wait_until(most: float) -> None:
            deadline = time.monotonic() + TIME_TO_REST
            while round(held(), 2) > most and time.monotonic() < deadline:
                time.sleep(0.02)

        # What an earlier row has left would be counted.
        wait_until(0)
        length = min(self._model.size, 10**9) // 2
        source, target = (blank((length,), torch.bfloat16) for _ in range(2))
        with self._followed() as trainer:
            self._worker.send(trainer.turn + AHEAD)
            peak = held()
            for _ in range(AHEAD):
                # A step's work, which takes the GPU far longer than it takes the host.
                for _ in range(30):
                    target.copy_(source)
                trainer.step()
                trainer.publish()
                peak = max(peak, held())
            while self._worker.receive()[0] != trainer.turn:
                pass
            self._samples[PEAK].append(max(peak, held()))
            wait_until(1)
            self._samples[AT_REST].append(held())

    def tables(self, what: str) -> Iterator[Table]:
        def rows(*names: str) -> dict[str, list[float]]:
            return {name: self._samples[name] for name in names if self._samples[name]}

        ways = DICT, HURRIED, RESTED, MODULE, CONVERTED
        pushes = rows(*ways, FLAT, *(f"publish: {way}" for way in ways))
        targets = [Target(way, FLAT, 1 / self._model.slack) for way in ways]
        pauses, held = rows(UPDATE, RELOAD), rows(PEAK, AT_REST)
        faster = [Target(UPDATE, RELOAD, 30)]
        tables = [
            Table(f"{what}, until a waiting worker has them", pushes, targets, "ms"),
            Table(f"{what}, the worker's pause", pauses, faster, "ms", [(UPDATE, 2)]),
            Table(
                f"{what}, the trainer's snapshots", held, (), "models", [(PEAK, 2), (AT_REST, 1)]
            ),
        ]
        return (table for table in tables if table.samples)


def measure_model(run: Run, worker: Worker, whole: Model, most: int) -> Iterator[Table]:
    model = whole.within(most)
    what = f"{len(model.shapes):,} tensors of {amount(model.size)}"
    if model is not whole:
        what += f" (scaled down from {amount(whole.size)})"
    rows = Rows(run, worker, model)
    for name, job in progress(what, [*rows.jobs().items()]):
        with worker.attempt(f"{what}, {name}"):
            tidy(room=5 * model.size)
            job()
    yield from rows.tables(what)


def measure(run: Run) -> Iterator[Table]:
    worker, lacking = Worker(), None
    try:
        # It imports torch while the file is written.
        worker.start()
        with worker.attempt("loading a file"):
            try:
                yield from loading.measure(run)
            except UnavailableError as why:
                lacking = why
        with worker.attempt("the models"):
            tidy()
            # The weights, at twice their size in float32, and two snapshots.
            most = min(run.most_bytes, free_bytes() // 5)
            most = most if DEVICE == "cuda" else min(most, MOST_ON_THE_CPU)
            for model in Model(llama_7b(), 1.5), Model(many_experts(), 5, converts=True):
                yield from measure_model(run, worker, model, most)
    finally:
        worker.kill()
    if worker.failures:
        raise FailedError("; ".join(worker.failures))
    if lacking:
        raise lacking
