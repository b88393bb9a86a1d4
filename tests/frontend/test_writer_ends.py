"""A worker of `multiprocessing` closes its writers at its end, whichever interface opened them."""

import subprocess

import pytest

from harness import machine
from harness.machine import on_host

pytestmark = on_host
PROGRAM = """
import ctypes, multiprocessing.util, os, sys, threading, time

method, way, imports_first = sys.argv[1:]
if imports_first:
    import cudashare

def operator():
    import torch
    torch.ops.cudashare.send("ends", torch.ones(2))

def python():
    global writer
    writer = sys.modules["cudashare"].Writer("ends")

def c():
    library = ctypes.CDLL(sys.modules["cudashare._core"].__file__)
    writer = ctypes.byref(ctypes.c_void_p())
    assert library.cudashare_writer_open(b"ends", ctypes.c_int64(4), -2, writer) == 0

def finish(start, pipe):
    start()
    pipe.send("open")
    pipe.recv()

def work(pipe):
    import cudashare
    if way == "late thread":
        late = lambda: (threading.main_thread().join(), python())
        return threading.Thread(target=finish, args=(late, pipe)).start()
    if way == "finalizer":
        late = lambda: writer.send(cudashare.empty(1, dtype="uint8", device="cpu"))
        multiprocessing.util.Finalize(None, late, exitpriority=-50)
        return finish(python, pipe)
    finish(globals().get(way, operator), pipe)
    if way == "abrupt":
        os._exit(0)

if __name__ == "__main__":
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(theirs,))
    worker.start()
    print(ours.recv(), flush=True)
    ours.send(input())
    worker.join()
    sys.exit(worker.exitcode)
"""


def _end_of(model, tmp_path, method, way, imports_first=True):
    """The error with which a reader learns that the worker's channel has ended."""
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [*machine.prefix("host"), machine.python(machine.default_version())]
    command += [tmp_path / "program.py", method, way, "yes" * imports_first]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as program:
        try:
            assert program.stdout.readline() == "open\n"
            model("r = cudashare.Reader('ends')")
            program.communicate("end\n", timeout=60)
        finally:
            program.kill()
    assert program.returncode == 0
    return model.error("received = 0\nwhile r.recv(10): received += 1").kinds[0]


@pytest.mark.parametrize("way", ["operator", "python", "c", "late thread"])
def test_a_forked_worker_ends_its_channel_cleanly(model, tmp_path, way):
    assert _end_of(model, tmp_path, "fork", way) == "ClosedError"


@pytest.mark.parametrize(
    ("method", "imports_first"), [("fork", False), ("forkserver", True), ("spawn", True)]
)
def test_it_does_however_it_was_started(model, tmp_path, method, imports_first):
    assert _end_of(model, tmp_path, method, "operator", imports_first) == "ClosedError"


def test_the_workers_own_finalizers_can_still_send(model, tmp_path):
    assert _end_of(model, tmp_path, "fork", "finalizer") == "ClosedError"
    assert model("received") == 1


def test_control_a_worker_that_skips_its_end_has_died(model, tmp_path):
    assert _end_of(model, tmp_path, "fork", "abrupt") == "PeerDiedError"
