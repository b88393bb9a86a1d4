"""A process that ends normally has status 0, wherever in our calls its daemon threads are."""

import subprocess
import sys

import pytest

from harness import machine
from harness.machine import on_cuda, on_host

# Each call has a thread of its own, since a thread's first call protects it for good.
DAEMONS = """
import queue, threading, weakref
arrived = queue.Queue()

def linger(*_):
    "Never returns, and keeps asking for the GIL."
    arrived.put(None)
    while True:
        time.sleep(0.001)

class Slow:
    __dlpack__ = __dlpack_device__ = __cuda_stream__ = __index__ = __iter__ = __str__ = linger

def repeat(call):
    call()
    arrived.put(None)
    while True:
        with contextlib.suppress(cudashare.Error, RuntimeError):
            call()

def start(*calls):
    for call in calls:
        threading.Thread(target=call, daemon=True).start()
    for _ in calls:
        arrived.get(timeout=60)

class Late:
    "Lets go of the GIL once the interpreter is finalizing."
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

sys.modules["late"] = Late()
"""


def _ends_quietly(process, capfd):
    assert process.exit() == 0
    assert capfd.readouterr().err == ""


@on_host
def test_a_thread_may_be_in_python_code_that_a_call_runs(spawn, capfd):
    process = spawn(None)
    process(DAEMONS)
    process(
        """
        out, frames = cudashare.Writer("daemons"), cudashare.Reader("daemons")
        def doomed():
            out.send(ours())
            frame = cudashare.Reader("daemons", mode="latest", framework="numpy").recv(5)
            weakref.finalize(frame.data, linger).atexit = False
            return frame

        released, dropped = doomed(), [doomed()]
        loan = out.loan(1, dtype="uint8", meta=Slow())
        start(
            lambda: cudashare.share([Slow()]),
            lambda: cudashare.share(1, stream=Slow()),
            lambda: cudashare.publish("daemons", Slow()),
            lambda: cudashare.wait(Slow()),
            lambda: cudashare.unsafe_buffer(Slow()),
            lambda: cudashare.open("daemons", stream=Slow()),
            lambda: cudashare.empty(Slow(), dtype="uint8", device="cpu"),
            lambda: cudashare.Reader(Slow()),
            lambda: cudashare.Writer("other", device=Slow()),
            lambda: cudashare.SharedStream("daemons", device=Slow()),
            lambda: out.send(Slow()),
            lambda: loan.__exit__(None, None, None),
            released.release,
            dropped.clear,
        )
        """
    )
    _ends_quietly(process, capfd)


@on_host
@pytest.mark.skipif(sys.version_info >= (3, 13, 8), reason="this Python parks the thread itself")
def test_control_a_thread_without_our_handler_aborts_the_process(spawn):
    process = spawn(None, wrapper=["prlimit", "--core=0"])
    process(DAEMONS)
    process(
        """
        class Unprotected(Slow):
            def __dlpack_device__(self):
                ctypes.CDLL(None)._pthread_cleanup_pop(ctypes.create_string_buffer(32), 0)
                linger()

        start(lambda: cudashare.share(Unprotected()))
        """
    )
    assert process.exit() != 0


def test_threads_may_be_looping_over_calls(spawn, capfd):
    process = spawn(None)
    process(DAEMONS)
    process(
        """
        tree = [ours(), numpy.ones(4), 1 << 70] * 20
        cudashare.publish("looping", tree)
        out, turns = cudashare.Writer("looping"), cudashare.SharedStream("looping", device=DEVICE)
        frames, silent = cudashare.Reader("looping", mode="latest"), cudashare.Reader("silent/*")
        out.send(tree)

        def take_turn():
            with turns:
                time.sleep(0.001)

        calls = [
            lambda: cudashare.revoke(cudashare.share(tree, copy=True)),
            lambda: cudashare.open("looping"),
            lambda: out.send(tree),
            lambda: send(out, 1),
            lambda: frames.recv(5),
            lambda: cudashare.Writer("brief").send(tree),
            take_turn,
        ]
        threading.Thread(target=silent.recv, daemon=True).start()
        start(*[functools.partial(repeat, call) for call in calls])
        """
    )
    _ends_quietly(process, capfd)


@on_host
def test_threads_may_be_looping_over_operators(spawn, capfd):
    process = spawn()
    process(DAEMONS)
    process(
        """
        ops, x = torch.ops.cudashare, torch.ones(4)
        ops.publish("operators", x), ops.open_reader("silent/*")
        calls = [
            lambda: ops.open("operators"),
            lambda: ops.send("operators", x),
            lambda: ops.open_dict(ops.share_dict({"x": x})),
        ]
        def wait_in_vain():
            with contextlib.suppress(RuntimeError):
                ops.recv("silent/*", 0.05)

        start(*[functools.partial(repeat, call) for call in [*calls, wait_in_vain]])
        """
    )
    _ends_quietly(process, capfd)


# A library with a thread of its own, and an exit handler that runs when the driver's would.
LATECOMER = """
#include <cudashare.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

static decltype(&cudashare_empty) empty;

static int allocate() {
  const int64_t size = 1;
  const cudashare_layout layout = {"uint8", 1, &size, nullptr};
  cudashare_value* value;
  return empty(&layout, 0, nullptr, &value);
}

extern "C" void prepare(decltype(empty) function) {
  empty = function;
  std::atexit([] {
    std::thread([] { dprintf(1, "other %d ", allocate()); }).join();
    dprintf(1, "exiting %d", allocate());
  });
}
"""


@on_cuda
@pytest.mark.parametrize("is_late", [True, False], ids=["late", "control"])
def test_only_the_exiting_thread_reaches_a_driver_that_is_ending(spawn, capfd, tmp_path, is_late):
    include, path = machine.ROOT / "cpp/include", str(tmp_path / "latecomer.so")
    command = ["g++", "-shared", "-fPIC", "-pthread", f"-I{include}", "-xc++", "-", "-o", path]
    subprocess.run(command, input=LATECOMER, text=True, check=True)
    process = spawn(None)
    process("core = ctypes.CDLL(cudashare._core.__file__)", path=path)
    steps = ["ctypes.CDLL(path).prepare(core.cudashare_empty)", "x = ours()"]
    process("\n".join(steps if is_late else reversed(steps)))
    assert process.exit() == 0
    # By then a real driver's own handler has run, and it refuses by itself.
    exiting = 11 if is_late and process.backend == "gpu" else 0
    assert capfd.readouterr().out == f"other {11 if is_late else 0} exiting {exiting}"
