"""Peers, contexts and ordinals. One real GPU shows none of it, so most runs on the simulator."""

from pathlib import Path

import pytest

from harness.machine import on_cuda, on_sim
from harness.ranks import Job

# Unlike the kit's, these make no context but on the device that they are given.
SETUP = """
from harness.kit import *
from sim.driver import contexts

LEGACY = 1

def made(device, value=0):
    x = cudashare.empty(4096, dtype="uint8", device=device)
    driver.enter(device)
    driver.fill(x.data_ptr(), value, 4096)
    return x

def seen(x, device):
    driver.enter(device)
    driver.call("cuCtxSynchronize")
    return str(x.device), driver.read(x.data_ptr())[0]

def touch(x, device):
    driver.enter(device)
    driver.store(0, x.data_ptr())
    return driver.status("cuCtxSynchronize")
"""
# As CUDA 12's runtime does, each switch of device starts a context, also the switch back.
CUPY = """
from types import SimpleNamespace

def current_device():
    device = ctypes.c_int()
    driver.call("cudaGetDevice", ctypes.byref(device))
    return device.value

@contextlib.contextmanager
def Device(ordinal):
    before = current_device()
    driver.call("cudaSetDevice", ordinal)
    yield
    driver.call("cudaSetDevice", before)

cuda = SimpleNamespace(
    Device=Device,
    Stream=None,
    ExternalStream=lambda *_: contextlib.nullcontext(),
    get_current_stream=lambda *_: SimpleNamespace(ptr=0, use=int),
)
sys.modules["cupy"] = SimpleNamespace(cuda=cuda, from_dlpack=lambda x: current_device())
"""
NO_PEERS = {"CUDASIM_LACKS": "peers"}
BROKEN = {"CUDASIM_BROKEN_PEERS": "1"}
SWITCHED_OFF = {"CUDASHARE_PEERS": "0"}
PLAIN = (
    "driver.enter(0); a = driver.allocate(4096, 5); x = cudashare.from_pointer(a, 4096, 'uint8')"
)


@pytest.fixture
def start(spawn):
    return lambda version=None, **options: spawn(version, setup=SETUP, **options)


@on_sim
@pytest.mark.parametrize(
    ("env", "outcome"),
    [({}, "SUCCESS"), (NO_PEERS, "ILLEGAL_ADDRESS"), (SWITCHED_OFF, "ILLEGAL_ADDRESS")],
)
def test_our_memory_is_open_to_a_peer_that_starts_later(start, env, outcome):
    owner, reader = start(env=env), start(env=env)
    token = owner("x = made(0); cudashare.share(x)")
    assert reader("y = cudashare.open(token); contexts()", token=token) == [0]
    assert owner("contexts()") == [0]
    assert (reader("touch(y, 1)"), owner("touch(x, 1)")) == (outcome, outcome)


@on_sim
def test_a_read_only_mapping_is_read_only_for_peers_too(start):
    token = start()("x = made(0, 3); cudashare.share(x, readonly=True)")
    reader = start()
    assert reader("y = cudashare.open(token); seen(y, 1)", token=token) == ("cuda:0", 3)
    assert reader("touch(y, 1)") == "ILLEGAL_ADDRESS"


@on_sim
def test_of_more_than_eight_peers_only_those_in_use_get_access(start):
    process = start(env={"CUDASIM_GPUS": "10"})
    code = "driver.enter(4); x = made(0); touch(x, 4), touch(x, 5)"
    assert process(code) == ("SUCCESS", "ILLEGAL_ADDRESS")


@on_sim
def test_torch_copies_between_another_gpu_and_our_memory_or_its_pool(start):
    code = """
        with cudashare.pool():
            pooled = torch.empty(8, dtype=torch.uint8, device="cuda:0")
        xs = [pooled, cudashare.empty(8, dtype=torch.uint8, device="cuda:0")]
        far = torch.full([8], 3, dtype=torch.uint8).to("cuda:1")
        [(x.copy_(far).tolist()[0], touch(x, 1)) for x in xs]
    """
    assert start("default")(code) == [(3, "SUCCESS")] * 2


@on_cuda
def test_our_memory_is_marked_for_rdma(start):
    code = "driver.attribute(ours().data_ptr(), 'rdma'), driver.get('cuDeviceGetAttribute', 110, 0)"
    marked, supported = start()(code)
    assert marked == supported


@on_sim
@pytest.mark.parametrize("claims", ["0", "1"])
def test_a_gpu_without_rdma_gets_unmarked_vmm_memory(start, claims):
    process = start(env={"CUDASIM_LACKS": "rdma", "CUDASIM_CLAIMS_ALL": claims})
    found = process("driver.attributes(ours().data_ptr())")
    assert (found["rdma"], found["handle_types"]) == (0, 1)


@on_sim
@pytest.mark.parametrize(
    ("lacks", "used"), [("", [1]), ("vmm", [0, 1]), ("peers", [0, 1]), ("vmm,peers", [0, 1])]
)
def test_a_reader_with_a_device_needs_a_context_at_the_source_only_without_peers(
    start, lacks, used
):
    writer, reader = (start(env={"CUDASIM_LACKS": lacks}) for _ in range(2))
    writer("w = cudashare.Writer('cam')")
    reader("r = cudashare.Reader('cam', device='cuda:1')")
    for value in 1, 2:
        writer("w.send(made(0, value))", value=value)
        assert reader("seen(r.recv(5).data, 1), contexts()") == (("cuda:1", value), used)
    assert reader("r.close(); cudashare.empty_cache(); contexts()") == used


@on_sim
@pytest.mark.parametrize("memory", ["x = made(0, 5)", PLAIN], ids=["vmm", "ipc"])
def test_open_on_a_peer_leaves_the_source_alone_and_a_later_open_is_in_place(start, memory):
    owner, reader = start(), start()
    token = owner(f"{memory}; cudashare.share(x, readers=2)")
    code = "seen(cudashare.open(token, device=1), 1), contexts()"
    assert reader(code, token=token) == (("cuda:1", 5), [1])
    assert reader("touch(cudashare.open(token), 0)") == "SUCCESS"
    assert owner("seen(x, 0), contexts()") == (("cuda:0", 255), [0])


@on_sim
@pytest.mark.parametrize(("env", "used"), [({}, [0]), (NO_PEERS, [0, 1]), (BROKEN, [0, 1])])
def test_a_copy_for_another_gpu_makes_no_context_there(start, env, used):
    owner, reader = start(env=env), start(env={"CUDA_VISIBLE_DEVICES": "1"})
    token = owner("x = made(0, 6); w = cudashare.Writer('cam', device=1); cudashare.share(x)")
    code = "r = cudashare.Reader('cam'); seen(cudashare.open(token, copy=True), 0)"
    assert reader(code, token=token) == ("cuda:0", 6)
    owner("w.send(x)")
    assert reader("seen(r.recv(5).data, 0)") == ("cuda:0", 6)
    assert owner("w.close(); cudashare.empty_cache(); contexts()") == used


@on_sim
@pytest.mark.parametrize("version", [None, "2.1", "default"])
def test_a_process_on_the_second_gpu_never_touches_the_first(start, version):
    token = start()("x = made(1, 2); cudashare.share(x)")
    code = """
        y = cudashare.open(token)
        z = cudashare.empty(8, dtype="uint8", device="cuda:1")
        cudashare.wait(cudashare.open(cudashare.share([y, z], copy=True)))
        with cudashare.Writer("cam") as w, cudashare.Reader("cam") as r:
            w.send(y)
            r.recv(5).wait()
        with cudashare.SharedStream("s", device=1 if torch else None) as stream:
            inside = torch.cuda.current_stream().cuda_stream if torch else stream.cuda_stream
            assert inside == stream.cuda_stream
        stream.synchronize()
        cudashare.empty_cache()
        contexts(), torch.cuda.current_device() if torch else 0
    """
    assert start(version)(code, token=token) == ([1], 0)


@on_sim
def test_cupy_is_put_on_a_gpu_and_back_with_no_context_on_the_first(start):
    token, reader = start()("x = made(1); cudashare.share(x)"), start()
    reader(CUPY)
    assert reader("cudashare.open(token, framework='cupy'), contexts()", token=token) == (1, [1])
    reader("with cudashare.SharedStream('s', device=1): inside = current_device()")
    assert reader("inside, current_device(), contexts()") == (1, 0, [1])
    assert reader("with Device(1): pass\ncontexts()") == [0, 1]


@on_sim
@pytest.mark.parametrize("lacks", ["", "peers", "broken", "vmm", "vmm,ipc,registration"])
def test_mpi_ranks_keep_to_their_own_gpus_where_those_are_peers(backend, monkeypatch, lacks):
    monkeypatch.setenv("CUDASIM_BROKEN_PEERS", str(int(lacks == "broken")))
    for name, value in {"KIT_DEVICE": "cuda", "KIT_TORCH": "", "CUDASIM_LACKS": lacks}.items():
        monkeypatch.setenv(name, value)
    job = Job(backend, "mpich", count=3)
    try:
        job(SETUP + "from cudashare import mpi")
        job.each({0: "x = fill(ours(MIB), 7)", 1: "driver.enter(1)"})
        to_cpu = "int(mpi.recv(0, device='cpu', framework='numpy')[0])"
        codes = {0: "mpi.send(x, 1); mpi.send(x, 2)", 1: "seen(mpi.recv(0), 1)", 2: to_cpu}
        assert job.each(codes)[1:] == [("cuda:1", 7), 7]
        # Only a rank that refused a token is sent the bytes.
        far = job[0](
            "sorted(rank for rank, _ in mpi._send._far_ranks(mpi._send.library().COMM_WORLD))"
        )
        assert far == ([1, 2] if "ipc" in lacks else [2])
        codes = {0: "mpi.bcast(x); 0", 1: "seen(mpi.bcast(), 1)", 2: "mpi.bcast(device='cpu'); 0"}
        assert job.each(codes)[1] == ("cuda:1", 7)
        job[0]("column = cudashare.from_pointer(x.data_ptr(), 3, 'uint8', strides=[100])")
        assert job[0]("with mpi.buffer(column, 'r') as b: found = bytes(b)\nfound") == b"\7" * 3
        assert job("contexts()") == [[0], [1] if lacks == "" or "ipc" in lacks else [0, 1], []]
    finally:
        assert job.exit() == 0


@on_sim
@pytest.mark.parametrize(
    ("env", "device"), [({}, None), ({}, 2), (NO_PEERS, None), (NO_PEERS, 0), (SWITCHED_OFF, 1)]
)
def test_a_raw_handle_opens_on_its_own_gpu_unless_a_peer_is_named(start, env, device):
    owner, reader = (start(env={"CUDASIM_GPUS": "3", **env}) for _ in range(2))
    for value in 1, 2:
        handle = owner("driver.enter(2); driver.memory_handle(driver.allocate(8, v))", v=value)
        code = "seen(cudashare.open_ipc_handle(h, 8, 'uint8', device=d), 2), contexts()"
        assert reader(code, h=handle, d=device) == (("cuda:2", value), [2])


@on_sim
@pytest.mark.parametrize("expandable", [False, True])
def test_torchs_handle_opens_on_its_own_gpu_under_another_order(start, expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    producer, consumer = start("default", env=env), start(env={"CUDA_VISIBLE_DEVICES": "1,0"})
    message = producer("x = filled(6); x.untyped_storage()._share_cuda_()")
    code = """
        rest = *message[:4], False, *message[4:]
        y = cudashare.compat.rebuild_cuda_tensor(None, (8,), (1,), 0, None, "uint8", *rest)
        seen(y, 1), contexts()
    """
    try:
        assert consumer(code, message=message) == (("cuda:1", 6), [1])
    finally:
        producer.kill()
        Path("/dev/shm" + message[4].decode()).unlink()


@on_sim
def test_mig_instances_of_one_card_are_different_gpus(start):
    first, same, other = (
        start(env={"CUDASIM_MIG": "1", "CUDA_VISIBLE_DEVICES": name})
        for name in ["MIG-a0a1", "MIG-a0a1", "MIG-b1b2"]
    )
    token = first("x = made(0, 4); cudashare.share(x, readers=None)")
    code = "y = cudashare.open(token); seen(y, 0)[1], cudashare.info(y).route"
    assert same(code, token=token) == (4, "vmm")
    phrases = "MIG-a0a1a2a3-", "It sees cuda:0 (MIG-b1b2b3b4-"
    other.refuses("cudashare.open(token, copy=False)", "CudaError", *phrases, token=token)
    assert other(code) == (4, "host")


@on_sim
@pytest.mark.parametrize("env", [BROKEN, SWITCHED_OFF | BROKEN, {"CUDASIM_PEER_OPENS_FAIL": "1"}])
@pytest.mark.parametrize("memory", ["x = made(0, 5)", PLAIN], ids=["vmm", "ipc"])
def test_bytes_reach_another_gpu_though_peer_access_fails(start, env, memory):
    owner, reader = start(), start(env=env)
    token = owner(f"{memory}; w = cudashare.Writer('cam'); cudashare.share(x)")
    reader("r = cudashare.Reader('cam', device=1)")
    assert reader("seen(cudashare.open(token, device=1), 1)", token=token) == ("cuda:1", 5)
    owner("w.send(x)")
    assert reader("seen(r.recv(5).data, 1)") == ("cuda:1", 5)


@on_sim
def test_control_a_direct_copy_between_broken_peers_loses_the_bytes(start):
    code = """
        x, y = made(0, 5), made(1, 9)
        driver.call("cuMemcpyDtoDAsync_v2", y.data_ptr(), x.data_ptr(), 4096, 0)
        seen(y, 1)
    """
    assert start(env=BROKEN)(code) == ("cuda:1", 9)


@on_sim
def test_the_check_of_a_peer_neither_waits_for_other_work_nor_breaks_a_capture(start, gate):
    token, reader = start()("x = made(0, 5); cudashare.share(x)"), start()
    code = """
        driver.enter(1)
        captured, graph = ctypes.c_void_p(), ctypes.c_void_p()
        driver.call("cuStreamCreate", ctypes.byref(captured), 1)
        hold(LEGACY)
        driver.call("cuStreamBeginCapture_v2", captured, driver.GLOBAL)
        y = cudashare.open(token, device=1)
        driver.call("cuStreamEndCapture", captured, ctypes.byref(graph))
    """
    reader(code, token=token)
    gate.open()
    assert reader("seen(y, 1), contexts()") == (("cuda:1", 5), [1])


@on_sim
@pytest.mark.parametrize(
    ("env", "device", "used"), [({}, 0, [0]), ({}, 1, [1]), (BROKEN, 1, [1, 2])]
)
def test_a_raw_handle_opens_on_a_named_peer_that_works(start, env, device, used):
    owner, reader = (start(env={"CUDASIM_GPUS": "3", **env}) for _ in range(2))
    handle = owner("driver.enter(2); driver.memory_handle(driver.allocate(8, 4))")
    reader("def opened(**to): return cudashare.open_ipc_handle(h, 8, 'uint8', **to)", h=handle)
    code = "y = opened(device=d); seen(y, on), touch(y, on), contexts()"
    assert reader(code, d=device, on=used[-1]) == ((f"cuda:{used[-1]}", 4), "SUCCESS", used)
    assert reader("opened(device=d).data_ptr() == y.data_ptr()")
    assert reader("seen(opened(), 2)") == ("cuda:2", 255)


@on_sim
def test_a_right_guess_does_not_wait_for_the_gpu_of_the_last_handle(start, gate):
    owner, reader = start(), start()
    code = "[driver.enter(d) and 0 or driver.memory_handle(driver.allocate(8)) for d in (0, 1)]"
    reader("driver.enter(0); far = cudashare.open_ipc_handle(h[1], 8, 'uint8')", h=owner(code))
    code = "driver.enter(1); hold(LEGACY); near = cudashare.open_ipc_handle(h[0], 8, 'uint8')"
    assert reader(f"{code}; str(far.device), str(near.device)") == ("cuda:1", "cuda:0")
    gate.open()


@on_sim
def test_a_peers_stream_keeps_the_lease_and_another_gpus_is_refused(start, gate):
    owner, reader, apart = start(), start("default"), start("default", env=NO_PEERS)
    token = owner("x = made(0, 3); t = cudashare.share(x); t")
    code = "y = cudashare.open(t); s = torch.cuda.Stream(1); cudashare.record_stream(y, s)"
    reader(f"{code}; driver.enter(1); hold(s.cuda_stream); driver.enter(0); del y", t=token)
    assert gate.blocks(owner, "cudashare.wait_released(t, timeout=20)")
    apart.refuses(code, "InvalidArgumentError", "cuda:1", t=owner("cudashare.share(x)"))
