"""Peers that are killed or exit, forks, and Ctrl-C."""

import os
import signal
import time

import pytest

from harness.machine import on_cuda, on_host


def test_the_owner_gets_its_memory_back_when_the_reader_is_killed(spawn):
    owner, reader = spawn(), spawn(None)
    token = owner(
        "cudashare.revoke(cudashare.share(filled(0))); assert settled(); cudashare.share(filled(1))"
    )
    fds = owner("usage()['fds'] - cudashare.stats()['segments']")
    reader("y = cudashare.open(token)", token=token)
    assert owner("time.sleep(0.5); cudashare.stats()['exports']") == 1
    reader.kill()
    assert owner("settled(3) and usage()['fds']") in range(1, fds + 1)
    assert owner("DEVICE == 'cpu' or torch.cuda.memory_allocated() == 0")


@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_reader_keeps_data_after_the_owner_ends(spawn, reader, ending):
    owner = spawn()
    tokens = owner("[cudashare.share([filled(1), fill(ours(), 2)]) for _ in range(2)]")
    reader("ys = cudashare.open(token)", token=tokens[0])
    assert owner("cudashare.wait_opened(token)", token=tokens[0])
    assert not getattr(owner, ending)()
    assert reader("time.sleep(0.3); cudashare.wait(ys); [peek(y) for y in ys]") == [{1}, {2}]
    reader.refuses("cudashare.open(token)", "NotFoundError", "has exited", token=tokens[1])


@on_cuda
def test_a_worker_that_waits_until_its_result_is_opened_may_exit(spawn, reader, gate):
    worker = spawn()
    token = worker("x = filled(1); hold(); cudashare.share(fill(x, 2))")
    worker.start("assert cudashare.wait_opened(); os._exit(0)")
    reader("y = cudashare.open(token)", token=token)
    gate.open_after_grace(lambda: worker.child.poll() is not None)
    assert worker.child.wait(30) == 0
    assert reader("cudashare.wait(y); peek(y)") == {2}


@on_cuda
def test_a_stream_that_waits_for_a_killed_owner_is_released_and_the_reader_is_told(
    spawn, reader, gate
):
    owner = spawn(None)
    done, token = owner(
        """
        a, b = filled(1), filled(1)
        hold(); done = cudashare.share(fill(a, 2))
        hold(openings=2); done, cudashare.share(fill(b, 2))
        """
    )
    reader("finished, y = cudashare.open(done), cudashare.open(token)", done=done, token=token)
    gate.open()
    assert owner("cudashare.wait_opened(done, timeout=10)") and reader("pending()")
    owner.signal(signal.SIGKILL)
    assert reader("eventually(torch.cuda.current_stream().query, 1)")
    reader.refuses("cudashare.wait(y)", "PeerDiedError", "incomplete")
    reader.refuses("cudashare.share(y)", "PeerDiedError")
    assert reader("cudashare.wait(finished); peek(finished)") == {2}


@on_cuda
def test_the_release_needs_neither_the_gil_nor_the_driver(spawn, gate):
    owner, reader = spawn(None), spawn(None)
    reader("driver.start(); spare = driver.allocate(MIB)")
    reader("y = cudashare.open(token)", token=owner("x = filled(1); hold(); cudashare.share(x)"))
    # Freeing waits for all of the process's GPU work, and PyDLL keeps the GIL meanwhile.
    reader.start("ctypes.PyDLL('libcuda.so.1').cuMemFree_v2(ctypes.c_uint64(spare))")
    assert not reader.channel.poll(0.3)
    owner.kill()
    assert reader.result(10) == 0


@on_cuda
def test_an_owner_whose_context_faults_fails_its_own_fences(spawn, reader, gate):
    owner = spawn(None)
    token = owner(
        """
        x, guarded = filled(1), cudashare.open(cudashare.share(filled(1), readonly=True))
        driver.start(); hold(); driver.store(0, guarded.data_ptr())
        cudashare.share(x)
        """
    )
    reader("y = cudashare.open(token)", token=token)
    assert reader("pending()")
    gate.open()
    reader.refuses("cudashare.wait(y, timeout=10)", "PeerDiedError", "faulted")
    assert reader("eventually(torch.cuda.current_stream().query, 1)")
    owner.refuses("cudashare.share(x)", "CudaError", "restart")


def test_a_process_exits_cleanly_with_live_tensors_tokens_and_threads(spawn, owner, capfd):
    process = spawn()
    process(
        """
        import threading
        held = cudashare.open(token)
        cudashare.publish("left behind", [filled(1), ours(), numpy.ones(2)])

        def churn():
            while True:
                cudashare.open(cudashare.share([held, numpy.ones(2)]), framework="dlpack")

        held = cudashare.open(cudashare.share(held), framework="dlpack")
        threading.Thread(target=churn, daemon=True).start()
        threading.Thread(target=lambda: cudashare.open("never", timeout=None), daemon=True).start()
        time.sleep(0.1)
        """,
        token=owner("t = cudashare.share(filled(1)); t"),
    )
    assert process.exit() == 0
    assert capfd.readouterr().err == ""
    assert owner("cudashare.wait_released(t, timeout=10)")


@on_cuda
def test_a_lease_still_ends_while_python_is_exiting(spawn, owner, gate):
    # An exit handler from before the import runs after cudashare's, as multiprocessing's join does.
    setup = """
        import atexit, time
        atexit.register(lambda: open_gate() or time.sleep(60))
        from harness.kit import *
    """
    reader = spawn(None, setup=setup)
    reader(
        "y = cudashare.open(token); hold(); del y",
        token=owner("t = cudashare.share(filled(1)); t"),
    )
    assert not owner("cudashare.wait_released(t, timeout=0.2)")
    reader.channel.close()
    assert owner("cudashare.wait_released(t, timeout=10)")
    assert reader.child.poll() is None


FORK = """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def in_child(work):
        if not (pid := os.fork()):
            try:
                work()
                ctypes.CDLL(None).exit(0)
            finally:
                os._exit(1)
        return pid
"""


def test_a_forked_child_that_drops_everything_and_exits_leaves_the_parent_as_it_was(
    owner, spawn, reader
):
    parent = spawn()
    parent(FORK)
    parent("held = [cudashare.open(token)]", token=owner("t = cudashare.share(filled(1)); t"))
    token = parent("cudashare.publish('forked', 3); cudashare.share(filled(2))")
    assert parent("os.waitpid(in_child(held.clear), 0)[1]") == 0
    assert not owner("cudashare.wait_released(t, timeout=0.5)")
    assert reader("peek(cudashare.open(token)), cudashare.open('forked')", token=token) == ({2}, 3)
    parent("held.clear()")
    assert owner("cudashare.wait_released(t, timeout=10)")


def test_a_parents_death_is_noticed_while_its_forked_child_lives(owner, spawn):
    parent = spawn(None)
    parent(FORK)
    parent("y = cudashare.open(token)", token=owner("t = cudashare.share(filled(1)); t"))
    token, child = parent("cudashare.share(1), in_child(lambda: time.sleep(60))")
    try:
        parent.kill()
        assert owner("cudashare.wait_released(t, timeout=3)")
        owner.refuses("cudashare.open(token)", "NotFoundError", "has exited", token=token)
    finally:
        os.kill(child, signal.SIGKILL)


@on_host
def test_children_forked_in_the_midst_of_sharing_can_share_too(spawn):
    parent = spawn(None)
    parent(FORK)
    statuses = parent(
        """
        import threading
        def exchange():
            assert peek(cudashare.open(cudashare.share(filled(3)))) == {3}
            assert cudashare.open(token) == "from the parent"

        def churn():
            while True:
                exchange()

        token = cudashare.share("from the parent", readers=None)
        threading.Thread(target=churn, daemon=True).start()
        {os.waitpid(in_child(exchange), 0)[1] for _ in range(100)}
        """
    )
    assert statuses == {0}


@on_cuda
def test_cuda_in_a_forked_child_is_a_clear_error(spawn):
    parent = spawn(None)
    parent(FORK)
    message = parent(
        """
        token, (source, sink) = cudashare.share(filled(1)), os.pipe()
        def report():
            try:
                cudashare.open(token)
            except cudashare.CudaError as error:
                os.write(sink, str(error).encode())
        os.waitpid(in_child(report), 0); os.close(sink)
        os.read(source, 1000).decode()
        """
    )
    assert '"spawn"' in message


@pytest.mark.parametrize(
    "call",
    [
        "cudashare.open('never', timeout=None)",
        "cudashare.open(stopped, timeout=None)",
        "cudashare.wait_opened(cudashare.share(1, ttl=5))",
        "cudashare.wait_released(cudashare.share(1, ttl=5))",
        "try: torch.ops.cudashare.open('never', None)\nexcept RuntimeError: time.sleep(0)",
    ],
)
@on_host
def test_a_blocking_call_lets_other_threads_run_and_answers_ctrl_c(spawn, reader, call):
    silent = spawn(None)
    reader("stopped = token", token=silent("cudashare.share(1)"))
    silent.stop()
    reader("import threading; threading.Timer(0.3, os.kill, [os.getpid(), 2]).start()")
    assert reader.error(call).kinds[0] == "KeyboardInterrupt"
    assert reader("time.sleep(0.05); cudashare.open(cudashare.share(1))") == 1


@on_cuda
def test_waiting_for_a_value_answers_ctrl_c(spawn, gate):
    owner, reader = spawn(None), spawn(None)
    reader("y = cudashare.open(token)", token=owner("x = filled(1); hold(); cudashare.share(x)"))
    reader.start("cudashare.wait(y)")
    time.sleep(0.2)
    reader.signal(signal.SIGINT)
    with pytest.raises(Exception, match="KeyboardInterrupt"):
        reader.result(5)


@on_host
def test_what_the_dead_leave_in_the_directory_is_cleared(spawn, tmp_path):
    env = {"CUDASHARE_DIR": str(tmp_path)}
    dead, live, later = (spawn(None, env=env) for _ in range(3))
    live("cudashare.publish('live', 1)")
    kept = set(os.listdir(tmp_path))
    dead("cudashare.publish('dead', 1)")
    dead.kill()
    left = set(os.listdir(tmp_path)) - kept
    for name in os.listdir(tmp_path):
        os.utime(tmp_path / name, (0, 0), follow_symlinks=False)
    assert len(left) == 2
    later("cudashare.share(1)")
    assert later(
        "eventually(lambda: not left & set(os.listdir(path)))", left=left, path=str(tmp_path)
    )
    assert kept < set(os.listdir(tmp_path))
