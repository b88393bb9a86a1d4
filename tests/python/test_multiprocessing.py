"""`multiprocessing.install()`. Most children come from a fork server, which has torch loaded."""

import subprocess

import pytest

from harness import machine
from harness.machine import on_cuda

pytestmark = on_cuda
SETUP = """
    import concurrent.futures, multiprocessing, pickle, warnings
    from multiprocessing.reduction import ForkingPickler
    from harness import children

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.children"])
    cudashare.multiprocessing.install()

    def started(work, *arguments):
        child = context.Process(target=work, args=arguments)
        child.start()
        return child

    def through(x):
        return pickle.loads(ForkingPickler.dumps(x))
"""


@pytest.fixture
def parent(borrow):
    process = borrow("parent")
    process(SETUP)
    return process


def test_a_pool_works_on_the_parents_memory(parent):
    code = """
        x = filled(1)
        with context.Pool(1) as pool:
            said, back = pool.apply(children.overwrite, (x, 2)), pool.apply(children.echo, (x,))
        said, peek(x), back.data_ptr() == x.data_ptr()
    """
    assert parent(code) == (({1}, {2}, True), {2}, True)
    assert parent("del x, back; settled()")


@pytest.mark.parametrize(
    "pool",
    [
        "context.Pool(1)",
        "context.Pool(1, maxtasksperchild=1)",
        "concurrent.futures.ProcessPoolExecutor(1, context)",
    ],
)
def test_results_are_finished_and_valid_after_the_pool_has_ended(parent, pool, gate):
    code = f"with {pool} as pool: results = list(pool.map(children.slowly, [2, 3]))"
    gate.blocks(parent, code, openings=2)
    assert parent("cudashare.wait(results); [peek(x) for x in results]") == [{2}, {3}]
    assert parent("eventually(lambda: cudashare.stats()['leases'] == 2)")


def test_a_bare_token_is_unfinished_when_the_pool_ends(parent, gate):
    """The control for the test above."""
    parent("with context.Pool(1) as pool: x = cudashare.open(pool.apply(children.late_token))")
    parent.refuses("cudashare.wait(x)", "PeerDiedError")


def test_the_result_of_a_dead_worker_is_sent_on_as_a_copy_with_a_warning(parent, gate):
    code = """
        with context.Pool(1) as pool:
            x = pool.apply(children.slowly, [2])
        time.sleep(0.3)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            y = through(x)
        peek(y), [one.category.__name__ for one in said]
    """
    assert gate.blocks(parent, code) == ({2}, ["CopyWarning"])


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_queue_is_read_after_its_writer_was_joined(parent, method, gate):
    code = """
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        child = started(children.put, queue, [2, 3])
        child.join(60)
        child.exitcode, [peek(queue.get(timeout=10)) for _ in range(2)]
    """
    assert gate.blocks(parent, code, openings=2, method=method) == (0, [{2}, {3}])
    assert parent("settled()")


def test_a_sibling_reads_what_a_child_left(parent, gate):
    code = """
        queue, answers = context.Queue(), context.Queue()
        started(children.put, queue, [2]).join(60)
        started(children.report, queue, answers).join(60)
        answers.get(timeout=10), settled()
    """
    assert gate.blocks(parent, code) == ({2}, True)


def test_what_a_killed_child_left_is_an_error_and_no_hang(parent):
    """The control for the two tests above: this child cannot hand its items to an heir."""
    code = """
        queue, answers = context.Queue(), context.Queue()
        child = started(children.put_from_a_side_stream, queue, answers)
        eventually(lambda: not queue.empty(), 60)
        child.kill(); child.join()
    """
    parent(code)
    parent.refuses("queue.get(timeout=10)", "NotFoundError")


def test_put_follows_the_stream_that_was_current_for_it(parent, gate):
    code = """
        queue, answers = context.Queue(), context.Queue()
        child = started(children.put_from_a_side_stream, queue, answers)
        first, side = queue.get(timeout=60), torch.cuda.Stream()
        peek(first); answers.put(0)
        eventually(lambda: not queue.empty(), 60)
        peek(first)
    """
    assert parent(code) == {1}
    parent("torch.cuda.set_stream(side)")
    assert gate.peek(parent, "queue.get(timeout=60)") == {2}
    parent("answers.put(0); child.join(60)")


def test_a_data_loader_sends_gpu_batches_and_is_left_early_without_a_wait(parent):
    code = """
        loader = torch.utils.data.DataLoader(
            children.Rows(), batch_size=None, num_workers=2, multiprocessing_context=context
        )
        batches = iter(loader)
        taken, workers = [next(batches) for _ in range(3)], list(batches._workers)
        del batches
        seen = [(peek(row), int(number), number.is_cuda) for row, number in taken]
        seen, [worker.exitcode for worker in workers]
    """
    assert parent(code) == ([({n}, n, False) for n in range(3)], [0, 0])
    assert parent("eventually(lambda: cudashare.stats()['leases'] == 3)")


def test_parameters_views_and_what_torch_refuses_are_as_they_were(parent):
    parent("x = place(torch.arange(6.0)); v = x.view(2, 3).t()[1:]")
    assert parent("facts(through(v)) == facts(v)")
    code = """
        sent = torch.nn.Parameter(x), torch.nn.Parameter(x, False), x.detach().requires_grad_()
        [(type(y).__name__, y.requires_grad) for y in through(sent)]
    """
    assert parent(code) == [("Parameter", True), ("Parameter", False), ("Tensor", True)]
    assert "non-leaf" in parent.error("through(sent[0][1:])").message
    assert parent("through(torch.ones(2)).is_shared()")
    assert parent(
        "a = cudashare.open(cudashare.share(x), framework='dlpack'); repr(through(a)) == repr(a)"
    )


def test_copy_sends_snapshots(parent):
    parent("x = filled(1); same = through(x); cudashare.multiprocessing.install(copy=True)")
    assert parent("snapshot = through(x); fill(x, 2); peek(same), peek(snapshot)") == ({2}, {1})


def test_the_example_runs(backend):
    python = machine.python(machine.default_version())
    command = [*machine.prefix(backend), python, machine.ROOT / "examples/worker_pool.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "On cuda, after the worker has exited: [0.0, 1.0, 2.0]\n"


LEAVES_EARLY = """
import multiprocessing
from harness.kit import *
import cudashare.multiprocessing._handover

def put(queue):
    queue.put(ours()); queue.put(ours())

if __name__ == "__main__":
    cudashare.multiprocessing.install()
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    context.Process(target=put, args=(queue,)).start()
    queue.get()
else:
    # Only a child that finds no heir waits this long.
    cudashare.multiprocessing._handover._WITHOUT_HEIR = 1000
"""


def test_a_parent_that_leaves_items_unread_and_joins_no_child_still_exits(borrow, tmp_path):
    (tmp_path / "early.py").write_text(LEAVES_EARLY)
    command = "import subprocess; subprocess.run([sys.executable, path], timeout=60).returncode"
    assert borrow("owner", None)(command, path=str(tmp_path / "early.py")) == 0
