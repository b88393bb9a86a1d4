"""Where a reader cannot map the memory, its owner copies it."""

import os
import signal
import subprocess
import time

import pytest

from harness import apart
from harness.apart import SETUP, WAYS, ways
from harness.machine import on_cuda, on_sim

ON_A_GPU = ["equal pids", "another GPU", "a GPU in common"]


@pytest.fixture
def pair(spawn, way):
    return apart.start(spawn, way)


@ways()
def test_a_token_opens_as_one_copy_that_says_so_once(pair, way):
    owner, reader = pair
    token = owner("x = legacy(1); cudashare.share(x, readers=2)")
    (said,) = reader("y, said = warned(lambda: cudashare.open(t)); said", t=token)
    assert "neither direction" in said
    assert ("share_memory_" if way == "equal pids" else "CUDA_VISIBLE_DEVICES") in said
    device, route, reason = WAYS[way][2]
    assert reader("y.device, *told(y)") == (device, True, reason, route, None, None)
    owner("peek(fill(x, 2))")
    assert reader("z, said = warned(lambda: cudashare.open(t)); said") == []
    assert reader("values(y), values(z)") == ({1}, {2})
    reader.refuses("cudashare.open(t)", "NotFoundError", "used up")
    assert not owner("cudashare.wait_opened(timeout=3) is False")


@ways()
def test_the_copy_follows_the_shares_fence(pair, way, gate):
    owner, reader = pair
    reader("values(cudashare.open(t))", t=owner("x = legacy(1); cudashare.share(x)"))
    # The control: work that comes after `share` is not waited for.
    token = owner("t = cudashare.share(x); peek(x); hold(); fill(x, 2); t")
    assert reader("values(cudashare.open(t))", t=token) == {1}
    token = owner("t = cudashare.share(x); t")
    if way == "no GPU":
        reader.refuses("cudashare.open(t, timeout=0)", "TimeoutError", "not spent", t=token)
    else:
        reader("y = cudashare.open(t)", t=token)
        reader.refuses("cudashare.wait(y, timeout=0.1)", "TimeoutError")
    assert not owner("cudashare.wait_opened(t, timeout=0.1)")
    opening = "y = cudashare.open(t)" if way == "no GPU" else ""
    assert gate.blocks(reader, f"{opening}\nvalues(y)") == {2}
    assert owner("cudashare.wait_opened(t, timeout=3)")


@ways("equal pids")
def test_an_unfinished_value_delays_no_other_copy(pair, gate):
    owner, reader = pair
    done = owner("a, b = legacy(1), legacy(1); t = cudashare.share(a, readers=2); peek(a); t")
    reader("values(cudashare.open(t))", t=done)
    reader("y = cudashare.open(t)", t=owner("hold(); cudashare.share(fill(b, 2))"))
    assert reader("cudashare.wait(cudashare.open(t), timeout=5)", t=done) is None
    assert gate.blocks(reader, "values(y)") == {2}


@ways("equal pids", "no GPU")
def test_a_finished_value_is_copied_by_the_time_that_open_returns(spawn, way):
    owner, reader = apart.start(spawn, way, env={"CUDASIM_DELAY_US": "50000"})
    token = owner("x = legacy(1, 64 * MIB); t = cudashare.share(x); peek(x); t")
    reader("y = cudashare.open(t); cudashare.wait(y, timeout=0)", t=token)
    owner.kill()
    assert reader("cudashare.wait(y), values(y)") == (None, {1})


@ways(*ON_A_GPU[:1], "no GPU")
def test_inside_a_shared_streams_block_it_follows_the_earlier_blocks(pair, gate):
    owner, reader = pair
    token = owner("x = legacy(1); t = cudashare.share(x, readers=None); peek(x); t")
    reader("s = cudashare.SharedStream('copies'); values(cudashare.open(t))", t=token)
    owner("s = cudashare.SharedStream('copies')\nwith s: hold(); fill(x, 2)")
    assert reader("values(cudashare.open(t))") == {1}
    assert gate.blocks(reader, "with s: y = cudashare.open(t)\nvalues(y)") == {2}


@ways("equal pids")
def test_a_later_block_does_not_overtake_the_copy(pair, gate):
    owner, reader = pair
    token = owner("x = legacy(1); s = cudashare.SharedStream('later'); cudashare.share(x)")
    reader("s = cudashare.SharedStream('later'); values(cudashare.open(t))", t=token)
    # The share's fence is on a stream that no block follows.
    owner("side = driver.get('cuStreamCreate', 1); hold(side)")
    reader("with s: y = cudashare.open(t)", t=owner("cudashare.share(x, stream=side)"))
    owner("with s: fill(x, 2)")
    assert owner("pending()")
    assert gate.blocks(reader, "values(y)") == {1}


@ways()
def test_the_owner_is_released_when_the_reader_is_done_with_the_copy(pair):
    owner, reader = pair
    reader("y = cudashare.open(t); values(y)", t=owner("t = cudashare.share(legacy(1)); t"))
    assert owner("cudashare.wait_opened(timeout=3), cudashare.wait_released(t, timeout=0.2)") == (
        True,
        False,
    )
    reader("del y")
    assert owner("cudashare.wait_released(t, timeout=3)")
    reader("y = cudashare.open(t, copy=True)", t=owner("t = cudashare.share(legacy(2)); t"))
    assert owner("cudashare.wait_released(t, timeout=3)")
    assert reader("values(y)") == {2}
    reader("del y")
    assert reader("settled()") and owner("settled()")


@ways("equal pids")
def test_a_copy_that_is_shared_onward_keeps_the_first_token_held(pair, spawn):
    (owner, middle), last = pair, spawn(None, setup=SETUP)
    token = owner("t = cudashare.share(legacy(1)); t")
    last("y = cudashare.open(t)", t=middle("cudashare.share(cudashare.open(t))", t=token))
    middle.kill()
    assert not owner("cudashare.wait_released(t, timeout=0.5)")
    assert last("found = values(y); del y; found") == {1}
    assert owner("cudashare.wait_released(t, timeout=3)")


@ways("equal pids")
def test_the_middle_process_copies_what_its_reader_cannot_open(pair, spawn):
    (owner, last), middle = pair, spawn(None, setup=SETUP)
    token = owner("x = legacy(1); cudashare.share(x)")
    onward = middle("y = cudashare.open(t); cudashare.share(y, readers=None)", t=token)
    found = "y = cudashare.open(t); values(y), cudashare.info(y).reason"
    assert last(found, t=onward) == ({1}, "equal pids")
    late = spawn(None, setup=SETUP)
    owner.kill()
    assert late(found, t=onward) == ({1}, "owner exited")


@ways(*ON_A_GPU)
def test_an_owners_death_before_the_copy_is_told_and_hangs_nothing(pair, gate):
    owner, reader = pair
    reader("values(cudashare.open(t))", t=owner("x = legacy(1); cudashare.share(x)"))
    reader("y = cudashare.open(t)", t=owner("hold(); cudashare.share(fill(x, 2))"))
    owner.kill()
    reader.refuses("cudashare.wait(y)", "PeerDiedError")
    assert reader("values(y)") != {2}


@ways("no GPU")
def test_an_owners_death_during_a_copy_to_the_cpu_raises(pair, gate):
    owner, reader = pair
    token = owner("x = legacy(1); hold(); cudashare.share(fill(x, 2))")
    reader.start("cudashare.open(t, timeout=None)", t=token)
    assert owner("eventually(lambda: cudashare.stats()['exports'] == 2, 30)")
    owner.kill()
    with pytest.raises(Exception, match=r"PeerDiedError|NotFoundError"):
        reader.result()


@ways("equal pids")
def test_a_readers_death_frees_nothing_under_the_copy(pair, gate):
    owner, reader = pair
    owner("x = legacy(1); side = driver.get('cuStreamCreate', 1)")
    token = owner("t = cudashare.share(x, stream=side); t")
    reader("s = cudashare.SharedStream('dying'); hold()")
    reader("with s: y = cudashare.open(t, copy=True)", t=token)
    assert not owner("cudashare.wait_released(t, timeout=0.3)")
    reader.kill()
    assert owner("cudashare.wait_released(t, timeout=5), settled()") == (True, True)


@ways("no GPU")
def test_a_stopped_owner_times_out_and_nothing_is_spent_or_left(pair):
    owner, reader = pair
    reader("cudashare.open(t)", t=owner("cudashare.share(legacy(0))"))
    token = owner("cudashare.share(legacy(1))")
    owner.stop()
    reader.refuses("cudashare.open(t, timeout=0)", "TimeoutError", "not spent", t=token)
    owner.signal(signal.SIGCONT)
    assert reader("values(cudashare.open(t))") == {1}
    assert owner("settled()")


@ways("no GPU")
def test_the_connection_for_copies_ends_when_idle_and_is_made_again(pair):
    owner, reader = pair
    token = owner("cudashare.share(legacy(1), readers=2)")
    assert reader("values(cudashare.open(t))", t=token) == {1}
    owner("""
        from pathlib import Path
        def copiers():
            with contextlib.suppress(OSError):
                names = [task.read_text() for task in Path('/proc/self/task').glob('*/comm')]
                return names.count('cudashare-copy\\n')
    """)
    assert owner("copiers(), eventually(lambda: copiers() == 0, 10)") == (1, True)
    assert reader("values(cudashare.open(t))") == {1}


@ways("equal pids")
def test_the_owner_copies_while_another_thread_has_the_gil(pair, tmp_path):
    owner, reader = pair
    os.mkfifo(fifo := tmp_path / "fifo")
    # Their storages are Python's objects, which only the GIL can free.
    spent = owner("""
        class Array:
            def __init__(self, x):
                self.x, self.__cuda_array_interface__ = x, x.__cuda_array_interface__
        [cudashare.share(Array(legacy(n))) for n in range(20)]
    """)
    owner.start("ctypes.PyDLL(None).open(path, os.O_RDONLY) > 0", path=bytes(fifo))
    time.sleep(0.1)
    for number, token in enumerate(spent):
        assert reader("values(cudashare.open(t))", t=token) == {number}
    assert not owner.channel.poll(0)
    os.close(os.open(fifo, os.O_WRONLY))
    assert owner.result()


@ways()
def test_many_opens_take_bounded_memory(pair):
    owner, reader = pair
    token = owner("cudashare.share(legacy(1, 4 * MIB), readers=None)")
    reader("for _ in range(200): cudashare.open(t); unleased()", t=token)
    assert owner("cudashare.stats()['segments']") <= 3


@ways("equal pids")
def test_only_what_cannot_be_mapped_is_copied(pair):
    owner, reader = pair
    token = owner(
        "a, b = legacy(1), filled(2); cudashare.share({'a': a, 'b': b, 'again': a, 3: 4})"
    )
    reader("y = cudashare.open(t); peek(fill(y['a'], 5)), peek(fill(y['b'], 6))", t=token)
    assert owner("peek(a), peek(b)") == ({1}, {6})
    assert reader("peek(y['again']), y[3]") == ({5}, 4)
    assert reader("[cudashare.info(x).copied for x in (y, y['a'], y['b'])]") == [True, True, False]


@on_sim
def test_each_gpu_of_a_tree_takes_its_own_route(spawn):
    owner = spawn(None, setup=SETUP, env={"CUDASIM_GPUS": "3"})
    reader = spawn(None, setup=SETUP, env={"CUDASIM_GPUS": "3", "CUDA_VISIBLE_DEVICES": "2,1"})
    token = owner("cudashare.share([legacy(1), legacy(2, gpu=1), numpy.full(4, 3, 'uint8')])")
    found = reader("[(x.device, values(x), *told(x)[:3]) for x in cudashare.open(t)]", t=token)
    assert found == [
        ("cuda:0", {1}, True, "invisible GPU", "vmm"),
        ("cuda:1", {2}, False, None, "ipc"),
        ("cpu", {3}, True, "CPU memory", "host"),
    ]


@ways("equal pids", "no GPU")
def test_either_side_can_refuse_a_copy_and_nothing_is_spent(pair, way):
    owner, reader = pair
    kind = "NotShareableError" if way == "equal pids" else "CudaError"
    bound, free = owner("x = legacy(1); b = cudashare.share(x, copy=False); b, cudashare.share(x)")
    for options in ["", "copy=True", "device='cpu'"]:
        call = f"cudashare.open(t, {options})"
        error = reader.error(call, t=bound)
        assert error.kinds[0] in (kind, "NotShareableError") and "copy=False" in error.message
    assert not owner("cudashare.wait_opened(b, timeout=0)")
    reader.refuses("cudashare.open(t, copy=False)", kind, "copy=False", "not spent", t=free)
    reader("warnings.simplefilter('error')")
    for _ in range(2):
        assert reader.error("cudashare.open(t)").kinds[:2] == ["CopyWarning", "RuntimeWarning"]
    assert reader("values(cudashare.open(t, copy=True))") == {1}


@on_sim
def test_an_owner_with_a_full_gpu_says_so_and_nothing_is_spent(spawn, tmp_path):
    env = {"CUDASIM_DIR": str(tmp_path), "CUDASIM_MEMORY_MIB": "1200"}
    owner, reader = apart.start(spawn, "equal pids", env=env)
    token = owner("cudashare.share(legacy(1, 100 * MIB))")
    reader.refuses("cudashare.open(t)", "CudaError", "out of memory", "not spent", t=token)
    assert reader("values(cudashare.open(t, device='cpu'))") == {1}


@ways("equal pids", "no GPU")
def test_a_name_follows_the_rule_and_tells_its_version(pair):
    owner, reader = pair
    for value in [1, 2]:
        version = owner("cudashare.publish('far', legacy(v))", v=value)
        found = reader("y = cudashare.open('far'); values(y), *told(y)[3:], told(y)[0]")
        assert found == ({value}, "far", version, True)
    owner("cudashare.unpublish('far')")


@on_cuda
@pytest.mark.parametrize("way", ["equal pids", "no GPU"])
def test_views_of_torchs_tensors_arrive_whole(spawn, way):
    owner, reader = apart.start(spawn, way, "default")
    token, expected = owner("""
        base = torch.arange(3 * MIB, dtype=torch.float32).cuda()
        wide = torch.arange(32 * MIB, dtype=torch.int32).view(2048, -1).cuda()
        z = torch.tensor([1 + 2j, 3j]).cuda()
        x = [base[-6:].view(2, 3).t(), base[-4::2], base[:0], z.conj(), wide[:, 5], z[:0]]
        x.append(torch.empty(0, 2, device='cuda'))
        cudashare.share(x), [read(one) for one in x]
    """)
    assert reader("y = cudashare.open(t); [read(one) for one in y]", t=token) == expected
    assert reader("{str(one.device) for one in y}") == {WAYS[way][2][0]}
    assert reader("y[0].stride(), y[0].data_ptr() + 8 == y[1].data_ptr()") == ((1, 3), True)
    assert owner("cudashare.stats()['segment_bytes']") <= 4 << 20


@on_cuda
def test_attach_refuses_what_would_not_be_live(spawn):
    owner, reader = apart.start(spawn, "equal pids", "default")
    owner("m = torch.nn.Linear(2, 2).cuda(); cudashare.publish('live', m)")
    reader("m = torch.nn.Linear(2, 2).cuda(); before = read(m.weight)")
    reader.refuses("cudashare.attach('live', m)", "NotShareableError", "live weights", "copy=True")
    reader.refuses("cudashare.info(m)", "InvalidArgumentError", "opened")
    assert reader("read(m.weight) == before")
    assert reader("warned(lambda: cudashare.attach('live', m, copy=True))[1]") == []
    assert reader("read(m.weight)") == owner("read(m.weight)")
    assert reader("told(m)") == (True, "equal pids", "vmm", "live", 1)
    owner("cudashare.publish('live', m, copy=True)")
    assert reader("told(cudashare.attach('live', m))[1:]") == ("asked", "vmm", "live", 2)


@on_cuda
@pytest.mark.parametrize("way", ["equal pids", "no GPU"])
def test_a_pickle_loads_again_as_a_copy_with_the_right_offsets(spawn, way):
    owner, reader = apart.start(spawn, way, "default")
    pickled = owner("""
        from multiprocessing.reduction import ForkingPickler
        cudashare.multiprocessing.install()
        base = torch.arange(2 * MIB, dtype=torch.int32).cuda()
        bytes(ForkingPickler.dumps([base[-2:], base[MIB : MIB + 1]]))
    """)
    load = (
        "import pickle; y, said = warned(lambda: pickle.loads(p)); [read(x) for x in y], len(said)"
    )
    expected = [[(2 << 20) - 2, (2 << 20) - 1], [1 << 20]]
    assert [reader(load, p=pickled) for _ in range(3)] == [(expected, n) for n in (1, 0, 0)]


@ways("equal pids")
def test_an_owner_that_exits_finishes_the_copies_first(pair, gate):
    owner, reader = pair
    token = owner("cudashare.share(legacy(1))")
    reader("s = cudashare.SharedStream('exit'); hold()")
    reader("with s: y = cudashare.open(t)", t=token)
    owner.channel.close()
    with pytest.raises(subprocess.TimeoutExpired):
        owner.child.wait(1)
    gate.open()
    assert (owner.exit(), reader("cudashare.wait(y), values(y)")) == (0, (None, {1}))


@ways("no GPU")
def test_one_readers_unfinished_value_delays_no_other_reader(spawn, way, gate):
    (owner, first), (_, second) = apart.start(spawn, way), apart.start(spawn, way)
    token = owner("x = legacy(1); cudashare.share(x, readers=2)")
    for reader in first, second:
        reader("cudashare.open(t)", t=token)
    # Its copier takes long to get the memory, and has enqueued nothing meanwhile.
    large = owner("cudashare.share(legacy(2, 64 * MIB))")
    late = owner(
        "side = driver.get('cuStreamCreate', 1); hold(side); cudashare.share(x, stream=side)"
    )
    first.start("(y := cudashare.open(t)).shape", t=large)
    time.sleep(0.005)
    second.start("values(cudashare.open(t, timeout=None))", t=late)
    assert first.result() == (64 << 20,)
    assert not second.channel.poll(0)
    gate.open()
    assert second.result() == {1}


@ways("no GPU")
def test_an_owners_copy_false_binds_the_readers_of_an_onward_share(pair, spawn):
    (owner, last), middle = pair, spawn(None, setup=SETUP)
    middle("y = cudashare.open(t)", t=owner("cudashare.share(legacy(1), copy=False)"))
    last.refuses("cudashare.open(t)", "CudaError", "copy=False", t=middle("cudashare.share(y)"))
    assert last("values(cudashare.open(t))", t=middle("cudashare.share(y, copy=True)")) == {1}


@on_cuda
def test_an_heir_with_no_gpu_leaves_an_item_for_a_reader_that_has_one(spawn):
    found = spawn(None, setup=SETUP)("""
        import multiprocessing
        cudashare.multiprocessing.install()
        context = multiprocessing.get_context('fork')
        items, answers = context.Queue(), context.Queue()
        def receive():
            time.sleep(2)
            y = items.get()
            answers.put((y.device, values(y), cudashare.info(y).copied))
        children = [context.Process(target=f) for f in (lambda: items.put(legacy(7)), receive)]
        [child.start() for child in children]
        os.environ['CUDA_VISIBLE_DEVICES'] = ''
        found = answers.get(timeout=30)
        [child.join() for child in children]
        found
    """)
    assert found == ("cuda:0", {7}, False)
