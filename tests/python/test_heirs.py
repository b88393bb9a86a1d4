"""What a child leaves in a queue, under each Python and start method, and with peers stopped."""

import subprocess

import pytest

from harness import machine
from harness.machine import on_host

PRELUDE = """
import ctypes, multiprocessing, os, signal, socket, sys, time
sys.modules["torch"] = None
import cudashare
from cudashare.multiprocessing import _handover

def row(value):
    x = cudashare.empty(8, dtype="uint8", device="cpu")
    ctypes.memset(x.data_ptr(), value, 8)
    return x

def first(x):
    return ctypes.string_at(x.data_ptr(), 1)[0]

def put(queue, value):
    queue.put(row(value))

def report(queue, answers):
    answers.put(first(queue.get(timeout=30)))

def run(context, work, *arguments):
    child = context.Process(target=work, args=arguments)
    child.start()
    child.join(25)
    assert child.exitcode == 0, child.exitcode
"""
EVERY_WAY = """
def put_and_change(queue):
    x = row(1)
    queue.put(x), queue.put(x)
    ctypes.memset(x.data_ptr(), 2, 8)

if __name__ == "__main__":
    from concurrent.futures import ProcessPoolExecutor
    context = multiprocessing.get_context(sys.argv[1])
    queue, answers = context.Queue(), context.Queue()
    cudashare.multiprocessing.install(copy=True)
    run(context, put_and_change, queue)
    run(context, report, queue, answers)
    print(answers.get(timeout=10), first(queue.get(timeout=10)))
    cudashare.multiprocessing.install()
    run(context, put, queue, 3)
    print(first(queue.get(timeout=10)))
    for copy in False, True:
        cudashare.multiprocessing.install(copy=copy)
        with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
            print(*pool.map(first, pool.imap(row, [4, 5])), *executor.map(first, [row(6)]))
"""
STOPPED_HEIR = """
def outlive(queue, ancestor):
    _handover._WITHOUT_HEIR = 1
    os.kill(ancestor, signal.SIGSTOP)
    put(queue, 1)

def watch(queue, ancestor):
    try:
        run(multiprocessing.get_context("fork"), outlive, queue, ancestor)
    finally:
        os.kill(ancestor, signal.SIGCONT)

if __name__ == "__main__":
    cudashare.multiprocessing.install()
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    run(context, watch, queue, os.getpid())
    try:
        queue.get(timeout=10)
    except cudashare.NotFoundError:
        print("gone")
"""
STOPPED_CLIENTS = """
def stop_in_the_handover(queue):
    token = cudashare.share(row(1))
    with multiprocessing.connection.Client(_handover.heir(), authkey=_handover._key()) as peer:
        queue.put(token)
        # The heir gets the request only once this process can no longer answer it.
        if not os.fork():
            while open(f"/proc/{os.getppid()}/stat").read().split()[2] != "T":
                time.sleep(0.01)
            time.sleep(0.1)
            peer.send({token: "dlpack"})
            queue.put(0)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGSTOP)

if __name__ == "__main__":
    cudashare.multiprocessing.install()
    context = multiprocessing.get_context("spawn")
    queue, news = context.Queue(), context.SimpleQueue()
    stopped = context.Process(target=stop_in_the_handover, args=(news,))
    stopped.start()
    try:
        news.get(), news.get()
        with socket.socket(socket.AF_UNIX) as silent:
            silent.connect(_handover.heir())
            run(context, put, queue, 2)
            print(first(queue.get(timeout=10)))
    finally:
        stopped.kill()
"""
UNJOINED = """
def put_patiently(queue):
    _handover._WITHOUT_HEIR = 1000
    put(queue, 1)

if __name__ == "__main__":
    cudashare.multiprocessing.install()
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=put_patiently, args=(queue,)).start()
    while queue.empty():
        time.sleep(0.01)
"""
CHILD_INSTALLS = """
def install_and_put(queue):
    cudashare.multiprocessing.install()
    run(multiprocessing.get_context("fork"), id, 0)
    put(queue, 4)

if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    context.Process(target=install_and_put, args=(queue,)).start()
    while queue.empty():
        time.sleep(0.01)
    time.sleep(3 * _handover._GRACE)
    print(first(queue.get(timeout=10)))
"""


def output(tmp_path, program, *arguments, python=None):
    command = [*machine.program(tmp_path, PRELUDE + program, python), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


EXPECTED = ["1 1", "3", "4 5 6", "4 5 6"]


@on_host
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_items_outlive_their_sender_under_each_start_method(backend, tmp_path, method):
    assert output(tmp_path, EVERY_WAY, method) == EXPECTED


@on_host
@pytest.mark.parametrize("version", ["3.9", "3.10", "3.12", "3.13"])
def test_items_outlive_their_sender_under_each_python(backend, tmp_path, version):
    assert output(tmp_path, EVERY_WAY, "spawn", python=version) == EXPECTED


@on_host
def test_the_heir_does_not_depend_on_where_python_puts_its_listeners(backend, tmp_path):
    """Python 3.10.8 and its contemporaries use abstract addresses."""
    abstract = """
import multiprocessing.connection
multiprocessing.connection.arbitrary_address = lambda _: "\\0" + os.urandom(8).hex()
"""
    assert output(tmp_path, abstract + EVERY_WAY, "spawn") == EXPECTED


@on_host
def test_a_child_exits_though_its_heir_is_stopped(backend, tmp_path):
    assert output(tmp_path, STOPPED_HEIR) == ["gone"]


@on_host
def test_stopped_and_silent_clients_do_not_keep_the_heir_from_others(backend, tmp_path):
    assert output(tmp_path, STOPPED_CLIENTS) == ["2"]


@on_host
def test_a_heir_that_is_exiting_and_can_start_no_thread_still_answers(backend, tmp_path):
    assert output(tmp_path, UNJOINED, python="3.12") == []


@on_host
def test_a_child_that_is_the_first_to_install_waits_for_its_reader(backend, tmp_path):
    assert output(tmp_path, CHILD_INSTALLS) == ["4"]
