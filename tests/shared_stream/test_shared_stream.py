"""`SharedStream`: the order of blocks, taking turns, and deaths."""

import os
import signal
import time

import pytest

from harness.machine import on_cuda, on_gpu, on_host, on_sim

JOIN = "s = cudashare.SharedStream('work')"


def meet(first, *others):
    """Gives each the stream `s`, the same `x` of ones, and a `seen` of its own."""
    token = first(f"{JOIN}; x = filled(1); cudashare.share(x, readers=None, ttl=20)")
    for process in first, *others:
        process(f"{JOIN}; x = cudashare.open(token); seen = filled(0)", token=token)
        process("with s: fill(seen, 0)\ns.synchronize()")
    first("cudashare.revoke(token)")


@pytest.mark.parametrize("name", ["work", "other"], ids=["one name", "control"])
@on_cuda
def test_a_block_follows_an_earlier_block_and_neither_waits_for_the_gpu(owner, reader, name, gate):
    meet(owner, reader)
    assert owner("with s: hold(); fill(x, 2)\npending()")
    reader("with cudashare.SharedStream(name): seen.copy_(x)", name=name)
    assert gate.peek(reader, "seen", waits=name == "work") == ({2} if name == "work" else {1})


@pytest.mark.parametrize("ordered", [True, False], ids=["current stream", "control"])
@on_cuda
def test_a_block_follows_its_process_s_earlier_work_and_later_work_follows_it(owner, ordered, gate):
    meet(owner)
    owner(
        """
        side, other, copied = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
        torch.cuda.set_stream(side)
        work = side if ordered else other
        hold(work.cuda_stream); fill(x, 2, work.cuda_stream)
        with s:
            assert torch.cuda.current_stream().cuda_stream == s.cuda_stream != side.cuda_stream
            seen.copy_(x); copied.record(); hold(openings=2); fill(x, 3)
        assert torch.cuda.current_stream() == side and s.cuda_stream is None
        """,
        ordered=ordered,
    )
    assert owner("eventually(copied.query, 0.2 if ordered else 10)") != ordered
    gate.open()
    owner("torch.cuda.set_stream(work)")
    after, before = gate.peek(owner, "x", waits=ordered), owner("peek(seen)")
    assert (before, after) == (({2}, {3}) if ordered else ({1}, {2}))


@on_cuda
def test_synchronize_waits_for_every_process_and_a_cpu_member_waits_to_enter(camera, model, gate):
    meet(camera, model)
    camera("with s: hold(); fill(x, 2)")
    model.refuses("s.synchronize(0.01)", "TimeoutError", '"work"')
    assert model("peek(x)") == {1}
    assert gate.blocks(model, "s.synchronize(); peek(x)") == {2}
    camera("with s: hold(); fill(x, 3)")
    on_the_cpu = "with cudashare.SharedStream('work', device='cpu'): found = peek(x)\nfound"
    assert gate.blocks(model, on_the_cpu) == {3}


def test_entering_waits_until_the_holder_has_left_and_blocks_may_nest(camera, model):
    meet(camera, model)
    camera("s.__enter__()\nwith cudashare.SharedStream('work'): s.synchronize()")
    model.refuses(
        "with cudashare.SharedStream('work', timeout=0.05): pass", "TimeoutError", "did not leave"
    )
    model.refuses("s.synchronize(0)", "TimeoutError")
    model.start("with s: found = peek(x)\nfound")
    camera("time.sleep(0.1); fill(x, 2); s.__exit__()")
    assert model.result() == {2}
    assert "KeyError" in camera.error("with s: {}[0]").kinds
    model("with s: pass")


@pytest.mark.parametrize("name", ["'work'", "str(os.getpid())"], ids=["one name", "control"])
@on_host
def test_processes_and_threads_take_turns(camera, model, name):
    meet(camera, model)
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        count, turns = ctypes.c_uint32.from_address(x.data_ptr() + 8), []
        def add(_, s=cudashare.SharedStream({name})):
            with s:
                turns.append(before := count.value); time.sleep(0.001); count.value = before + 1
        list(ThreadPoolExecutor(3).map(add, range(300))); turns
        """
    camera.start(code)
    theirs, ours = model(code), camera.result()
    assert (len({*theirs, *ours}) == 600) == (name == "'work'")
    # Neither has had to wait until the other was through.
    assert min(ours) < max(theirs) and min(theirs) < max(ours)


@on_host
def test_a_stopped_process_that_waits_to_enter_does_not_keep_others_out(spawn, camera):
    stopped = spawn(None)
    meet(camera, stopped)
    camera("s.__enter__(); None")
    stopped.start("with s: pass")
    time.sleep(0.2)
    stopped.stop()
    assert camera("s.__exit__(); timed(lambda: [s.synchronize(5) for _ in range(500)])[1]") < 5
    stopped.signal(signal.SIGCONT)
    stopped.result()


@on_host
def test_waiting_to_enter_answers_ctrl_c(camera, model):
    meet(camera, model)
    camera("s.__enter__(); None")
    model.start("with s: pass")
    time.sleep(0.2)
    model.signal(signal.SIGINT)
    with pytest.raises(Exception, match="KeyboardInterrupt"):
        model.result(5)
    camera("s.__exit__()")


@on_host
def test_ctrl_c_at_any_point_of_a_block_gives_the_turn_back(spawn, camera):
    interrupted = spawn(None)
    meet(camera, interrupted)
    interrupted("import signal; signal.signal(signal.SIGALRM, signal.default_int_handler); None")
    for turn in range(100):
        interrupted(
            """
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 1e-5)
                while True:
                    with s: pass
            """,
            turn=turn,
        )
        camera("s.synchronize(5)")


@on_cuda
def test_a_newcomer_that_waits_for_a_stopped_member_does_not_keep_others_out(
    spawn, camera, model, gate
):
    stopped = spawn(None)
    meet(stopped, camera)
    stopped("with s: hold()")
    gate.blocks(camera, "s.synchronize()")
    stopped("with s: hold()")
    stopped.stop()
    model("filled(0)")
    model.start("with cudashare.SharedStream('work'): pass")
    assert not model.channel.poll(0.2)
    camera("with cudashare.SharedStream('work', timeout=10): pass")
    stopped.signal(signal.SIGCONT)
    model.result()


def test_a_death_inside_a_block_is_raised_once_in_each_other_and_the_stream_goes_on(
    spawn, camera, model
):
    doomed, newcomer = spawn(None), spawn(None)
    meet(camera, model, doomed)
    doomed("s.__enter__(); None")
    model.start("with s: entered = True")
    doomed.kill()
    with pytest.raises(Exception, match=r'PeerDiedError.*"work"'):
        model.result(10)
    assert "entered" not in model("dir()")
    camera.refuses("s.synchronize()", "PeerDiedError", "goes on")
    for process in camera, model, newcomer:
        process(f"{JOIN}\nwith s: pass\ns.synchronize()")


@on_host
def test_a_death_before_anyone_else_joined_is_not_raised_and_no_file_is_left(spawn, tmp_path):
    first, second = (spawn(None, env={"CUDASHARE_DIR": str(tmp_path)}) for _ in range(2))
    first(f"{JOIN}; other = cudashare.SharedStream('other'); s.__enter__(); None")
    first.kill()
    second(f"{JOIN}\nwith s: pass")
    assert second.exit() == 0 and not list(tmp_path.glob("stream-*"))


@pytest.mark.parametrize("met", [True, False], ids=["waiting", "never met"])
@on_cuda
def test_a_death_before_a_block_s_gpu_work_is_finished_releases_the_others(
    spawn, reader, met, gate
):
    doomed = spawn(None)
    reader(f"{JOIN}; driver.start()")
    doomed(f"{JOIN}\nwith s: hold()")
    if met:
        assert reader("with s: pass\npending()")
    doomed.kill()
    assert reader("eventually(torch.cuda.current_stream().query, 1)")
    reader.refuses("s.synchronize(5)", "PeerDiedError")
    reader("with s: pass\ns.synchronize(5)")


@on_cuda
def test_a_block_still_follows_a_live_process_when_a_later_one_has_died(spawn, camera, model, gate):
    doomed = spawn(None)
    meet(camera, model, doomed)
    camera("with s: hold(); fill(x, 2)")
    doomed("with s: pass")
    model("with s: driver.call('cuMemcpyDtoDAsync_v2', seen.data_ptr(), x.data_ptr(), 4096, 0)")
    doomed.kill()
    assert gate.blocks(model, "peek(seen)") == {2}


@pytest.mark.parametrize("ending", ["exit", "kill"])
@on_cuda
def test_a_process_that_exits_or_is_killed_once_its_work_is_done_is_no_death(
    spawn, model, ending, gate
):
    child = spawn(None)
    token = model(f"{JOIN}; x = filled(1); cudashare.share(x)")
    child(f"{JOIN}; x = cudashare.open(token)\nwith s: hold(); fill(x, 2)", token=token)
    if ending == "kill":
        gate.blocks(child, "s.synchronize()")
    else:
        child.channel.close()
        gate.open_after_grace(lambda: child.child.poll() is not None)
    assert not getattr(child, ending)()
    assert model("with s: found = peek(x)\ns.synchronize(); found") == {2}


@on_host
def test_a_forked_child_joins_by_itself_and_a_damaged_file_is_an_error_once(spawn, tmp_path):
    process = spawn(None, env={"CUDASHARE_DIR": str(tmp_path)})
    assert (
        process(
            """
        s = cudashare.SharedStream("work", timeout=0.05)
        with s:
            if (child := os.fork()) == 0:
                with contextlib.suppress(cudashare.TimeoutError), s:
                    os._exit(1)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
        status
        """
        )
        == 0
    )
    (file,) = tmp_path.glob("stream-*")
    file.write_bytes(os.urandom(8192))
    process.refuses("with s: pass", "ProtocolError", "afresh")
    process("with s: pass")
    file.write_bytes(b"")
    process("with s: pass")


@on_sim
def test_a_pickled_copy_is_the_same_stream_on_the_same_gpu(camera, spawn):
    other = spawn(None, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    pickled = camera(
        "import pickle; s = cudashare.SharedStream('work', device=1, timeout=0.05); pickle.dumps(s)"
    )
    other(
        "import pickle; s = pickle.loads(pickled); s.__enter__(); driver.start(0)", pickled=pickled
    )
    assert other(
        "context = ctypes.c_uint64()\n"
        "driver.call('cuStreamGetCtx', s.cuda_stream, ctypes.byref(context))\n"
        "context.value == driver.start(0)"
    )
    camera.refuses("with s: pass", "TimeoutError")
    other("s.__exit__()")


@on_gpu
def test_it_is_cupy_s_current_stream_too(spawn, owner, gate):
    pytest.importorskip("cupy")
    other = spawn(None)
    meet(owner, other)
    other(
        "import cupy; y = cupy.from_dlpack(x); y.copy()\n"
        "own = cupy.cuda.Stream(non_blocking=True).use().ptr"
    )
    owner("with s: hold(); fill(x, 2)")
    other("with s:\n assert cupy.cuda.get_current_stream().ptr == s.cuda_stream; z = y.copy()")
    code = "int(z.get()[0]), cupy.cuda.get_current_stream().ptr == own"
    assert gate.blocks(other, code) == (2, True)
