"""Drivers that lack something, as those of Jetson, WSL and virtual GPUs do."""

import contextlib
import json
import struct
import subprocess

import pytest

from harness import command, machine
from harness.machine import on_sim

pytestmark = on_sim

SETUP = """
from harness.kit import *
from harness import gate as gates
import warnings

warned = []
warnings.showwarning = lambda message, *_: warned.append(str(message))

def plain(value):
    driver.enter()
    return cudashare.from_pointer(driver.allocate(4096, value), 4096, "uint8")

@ctypes.CFUNCTYPE(None, ctypes.c_uint64)
def wait_for_gate(value):
    while gates.page()[1].opened < value:
        time.sleep(0.002)

def hold(stream=0):
    "As the kit's, which needs what these drivers lack."
    words = gates.page()[1]
    driver.enter()
    driver.call("cuLaunchHostFunc", stream, wait_for_gate, words.opened + 1)
    words.awaited = words.opened + 1
"""
# What is lacking, and the routes on which our own memory and ordinary memory then arrive.
ROUTES = {
    "vmm": ("ipc", "ipc"),
    "descriptors": ("ipc", "ipc"),
    "ipc": ("vmm", "vmm copy"),
    "vmm,ipc": ("host copy", "host copy"),
    "registration": ("vmm", "ipc"),
    "stream_ops": ("vmm", "ipc"),
    "vmm,ipc,registration,stream_ops": ("host copy", "host copy"),
}
each_lack = pytest.mark.parametrize("lacks", ROUTES)
# What the owner lacks, and what the reader does. With a "!" it claims to have it.
FENCES = [
    ("stream_ops", "stream_ops"),
    ("registration", "registration"),
    ("stream_ops!", "stream_ops!"),
    ("registration!", "registration!"),
    ("", "stream_ops"),
]


def settings(lacks):
    return {"CUDASIM_LACKS": lacks.rstrip("!"), "CUDASIM_CLAIMS_ALL": str(int("!" in lacks))}


@pytest.fixture
def start(spawn):
    def start(lacks, version=None, container=False, **env):
        return spawn(version, setup=SETUP, env={**settings(lacks), **env}, container=container)

    return start


def arrival(reader, source):
    """The bytes, the device and the route of what opens."""
    code = "y = cudashare.open(source); i = cudashare.info(y); peek(y), y.device, i.route, i.copied"
    values, device, route, copied = reader(code, source=source)
    return values, device, route + " copy" * copied


@each_lack
@pytest.mark.parametrize("claims", ["", "!"])
def test_tokens_and_names_take_the_next_best_route(start, lacks, claims):
    owner, reader = start(lacks + claims), start(lacks + claims)
    token = owner("x = fill(ours(), 1); cudashare.publish('n', plain(2)); cudashare.share(x)")
    own, ordinary = ROUTES[lacks]
    assert arrival(reader, "n") == ({2}, "cuda:0", ordinary)
    assert arrival(reader, token) == ({1}, "cuda:0", own)
    assert reader("['doctor' in text for text in warned]") == [True] * ("copy" in ordinary)
    reader("peek(fill(y, 9))")
    assert owner("peek(x)") == ({1} if "copy" in own else {9})
    reader("del y")
    owner("del x; cudashare.unpublish('n')")
    assert reader("settled()") and owner("settled()")


@pytest.mark.parametrize(
    ("lacks", "routes", "refused", "phrase"),
    [
        ("vmm", ["host copy", "ipc"], 0, "lacks VMM"),
        ("ipc", ["vmm", "vmm copy"], 1, "lacks legacy IPC"),
    ],
)
def test_a_reader_that_lacks_a_route_of_a_full_owner_gets_a_copy(
    start, lacks, routes, refused, phrase
):
    owner, reader = start(""), start(lacks)
    tokens = owner("[cudashare.share(x) for x in (fill(ours(), 3), plain(3))]")
    reader.refuses("cudashare.open(t, copy=False)", "UnsupportedError", phrase, t=tokens[refused])
    assert [arrival(reader, token) for token in tokens] == [({3}, "cuda:0", r) for r in routes]


@pytest.mark.parametrize(
    ("lacks", "call", "phrase"),
    [
        ("ipc", "share(plain(1), copy=False)", "legacy IPC"),
        ("vmm,ipc", "share(ours(), copy=False)", "neither VMM nor legacy IPC"),
        ("vmm", "share(ours(), copy=False, readonly=True)", "lacks VMM"),
    ],
)
def test_sharing_in_place_is_refused_by_name(start, lacks, call, phrase):
    start(lacks).refuses(f"cudashare.{call}", "NotShareableError", phrase)


def test_a_raw_handle_is_refused_by_name(start):
    handle = start("")("driver.memory_handle(plain(1).data_ptr())")
    for lacks in "ipc", "ipc!":
        code = "cudashare.open_ipc_handle(h, 8, 'uint8')"
        start(lacks).refuses(code, "UnsupportedError", "lacks legacy IPC", h=handle)


@pytest.mark.parametrize("memory", ["fill(ours(), 1)", "plain(1)"])
def test_without_vmm_a_read_only_value_is_copied_for_each_reader(start, memory):
    owner, reader = start("vmm"), start("vmm")
    token = owner(f"x = {memory}; cudashare.share(x, readonly=True, readers=2)")
    for _ in range(2):
        assert arrival(reader, token) == ({1}, "cuda:0", "ipc copy")
        reader("peek(fill(y, 9))")
    assert owner("peek(x)") == {1}


def test_without_vmm_equal_pids_go_through_the_host(start):
    owner, reader = (start("vmm", container=True) for _ in range(2))
    token = owner("w = cudashare.Writer('cam'); cudashare.share(fill(ours(), 4))")
    assert arrival(reader, token) == ({4}, "cuda:0", "host copy")
    reader("r = cudashare.Reader('cam')")
    owner("send(w, 1)")
    reader.refuses("r.recv(5)", "NotShareableError", "lacks VMM", 'device="cpu"')


def test_without_vmm_torchs_pool_is_shared_in_place(start):
    owner, reader = start("vmm", "default"), start("vmm")
    token = owner("with cudashare.pool(): x = filled(5)\ncudashare.share(x, copy=False)")
    assert arrival(reader, token) == ({5}, "cuda:0", "ipc")


@each_lack
@pytest.mark.parametrize("device", [None, "cpu"])
def test_frames_arrive_where_they_would_and_outlast_the_close(start, lacks, device):
    writer, reader = start(lacks), start(lacks)
    writer("w = cudashare.Writer('cam', depth=4)")
    reader("r = cudashare.Reader('cam', device=device)", device=device)
    reader("def look(x): return x.device, peek(x) if x.device != 'cpu' else {*numpy.asarray(x)}")
    expected = device or "cuda:0"
    for value in range(1, 7):
        writer("send(w, v) if v % 2 else w.send(plain(v))", v=value)
        assert reader("look(r.recv(5).data)") == (expected, {value})
    writer("w.send([numpy.full(3, 8, 'uint8'), fill(ours(5 * MIB), 7)]); w.close()")
    writer.channel.close()
    # It ends at once, unless a slot could not be mapped without it.
    with contextlib.suppress(subprocess.TimeoutExpired):
        writer.child.wait(0.5)
    assert reader("[look(x) for x in r.recv(5).data]") == [("cpu", {8}), (expected, {7})]
    assert writer.exit() == 0 and reader("warned") == []


@pytest.mark.parametrize(("owners", "readers"), FENCES)
def test_a_reader_whose_stream_cannot_wait_waits_itself(start, gate, owners, readers):
    owner, reader = start(owners), start(readers)
    reader("old = cudashare.open(t)", t=owner("x = fill(ours(), 1); cudashare.share(x)"))
    token = owner("hold(); cudashare.share(fill(x, 2))")
    assert reader("peek(old)") == {1}
    reader.refuses("cudashare.open(t, timeout=0.05)", "TimeoutError", "64-bit stream", t=token)
    assert gate.blocks(reader, "peek(cudashare.open(t))") == {2}


@pytest.mark.parametrize("lacks", ["stream_ops", "registration"])
def test_a_full_readers_stream_waits_for_a_host_function(start, gate, lacks):
    owner, reader = start(lacks), start("")
    token = owner("x = fill(ours(), 1); hold(); cudashare.share(fill(x, 2))")
    assert gate.peek(reader, "cudashare.open(t)", t=token) == {2}


@pytest.mark.parametrize("lacks", ["stream_ops", "registration"])
def test_the_owners_copy_follows_the_fence(start, gate, lacks):
    owner, reader = start(lacks), start(lacks, CUDA_VISIBLE_DEVICES="1")
    token = owner("x = fill(ours(), 1); hold(); cudashare.share(fill(x, 2))")
    assert gate.blocks(reader, "peek(cudashare.open(t))", t=token) == {2}


def test_a_death_ends_the_cpus_wait(start, gate):
    owner, reader = start("stream_ops"), start("stream_ops")
    token = owner("x = ours(); hold(); cudashare.share(fill(x, 2))")
    reader.refuses("cudashare.open(t, timeout=0.05)", "TimeoutError", t=token)
    reader.start("cudashare.open(t, timeout=None)")
    assert not reader.channel.poll(0.2)
    owner.kill()
    with pytest.raises(Exception, match="PeerDiedError"):
        reader.result(timeout=10)


@pytest.mark.parametrize("mode", ["all", "latest"])
@pytest.mark.parametrize("lacks", ["stream_ops", "registration"])
def test_an_unfinished_frame_is_not_given_out_and_the_timeout_holds(start, gate, lacks, mode):
    writer, reader = start(lacks), start(lacks)
    writer("w = cudashare.Writer('cam', depth=2)")
    reader("r = cudashare.Reader('cam', mode=mode)", mode=mode)
    # By then each slot has been seen, so the next frame may take the short way.
    for value in range(4):
        writer("send(w, value)", value=value)
        assert reader("peek(r.recv(5).data)") == {value}
    writer("with w.loan(4096, dtype='uint8', device='cuda') as slot: hold(); fill(slot, 9)")
    reader.refuses("r.recv(0.05)", "TimeoutError")
    assert gate.blocks(reader, "peek(r.recv().data)") == {9}


@pytest.mark.parametrize(("firsts", "seconds"), [FENCES[0], FENCES[1], ("stream_ops", "")])
def test_a_shared_stream_keeps_its_order(start, gate, firsts, seconds):
    first, second = start(firsts), start(seconds)
    second("y = cudashare.open(t)", t=first("x = fill(ours(), 1); cudashare.share(x)"))
    first("with cudashare.SharedStream('s') as s: hold(s.cuda_stream); fill(x, 2, s.cuda_stream)")
    assert second("peek(y)") == {1}
    if seconds:
        second.refuses("with cudashare.SharedStream('s', timeout=0.05): pass", "TimeoutError")
    code = "with cudashare.SharedStream('s') as s: seen = peek(y, s.cuda_stream)\nseen"
    assert gate.blocks(second, code) == {2}


@pytest.mark.parametrize("lacks", ["registration", "vmm,ipc"])
def test_a_writer_with_a_device_uploads_cpu_memory(start, lacks):
    code = """
        with cudashare.Writer("cam", device="cuda:1") as w, cudashare.Reader("cam") as r:
            w.send(numpy.full(5 * MIB, 6, "uint8"))
            x = r.recv(5).data
        cudashare.wait(x)
        driver.enter(1)
        x.device, driver.read(x.data_ptr() + 5 * MIB - 1)
    """
    assert start(lacks)(code) == ("cuda:1", b"\6")


@each_lack
def test_serve_publishes_weights_that_open(backend, start, tmp_path, monkeypatch, lacks):
    header = json.dumps({"w": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}}).encode()
    (path := tmp_path / "m.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header + b"\5" * 9
    )
    monkeypatch.setenv("CUDASIM_LACKS", lacks)
    with command.serving(backend, "net", path):
        code = "y = cudashare.open('net'); peek(y['w']), cudashare.info(y).route"
        assert start(lacks)(code) == ({5}, ROUTES[lacks][0].split()[0])


def test_an_open_that_finds_freed_memory_still_mapped_is_retried_or_copied(start):
    owner, reader = start(""), start("", CUDASIM_STILL_MAPPED="1")
    owner("def replaced(a, v): driver.call('cuMemFree_v2', a); return plain(v)")
    handle = owner("x = plain(1); driver.memory_handle(x.data_ptr())")
    reader("old = cudashare.open_ipc_handle(h, 8, 'uint8')", h=handle)
    token = owner("x = replaced(x.data_ptr(), 2); cudashare.share(x, readers=None)")
    code = "cudashare.open(t, copy=False)"
    reader.refuses(code, "UnsupportedError", "ALREADY_MAPPED", t=token)
    assert arrival(reader, token) == ({2}, "cuda:0", "vmm copy")
    assert reader(f"del old; peek({code})") == {2}


def test_a_driver_without_an_optional_function_still_loads(spawn, start, tmp_path):
    start("")("")
    library = (machine.ROOT / "build/sim/libcuda.so.1").read_bytes()
    for name in b"cuMemCreate", b"cuStreamWaitValue64_v2":
        library = library.replace(name + b"\0", name.upper() + b"\0")
    (tmp_path / "libcuda.so.1").write_bytes(library)
    wrapper = ["env", f"LD_PRELOAD={tmp_path}/libcuda.so.1"]
    owner, reader = (spawn(None, setup=SETUP, wrapper=wrapper) for _ in range(2))
    token = owner("x = ours(); busy(50); cudashare.share(fill(x, 3))")
    assert arrival(reader, token) == ({3}, "cuda:0", "ipc")


@pytest.mark.parametrize(("lacks", "route"), [("", "vmm copy"), ("vmm", "host copy")])
def test_a_refused_handle_of_a_live_owner_is_copied_and_no_exit_is_claimed(start, lacks, route):
    owner, reader = (start(lacks, CUDASIM_REFUSES_HANDLES="1") for _ in range(2))
    token = owner("w = cudashare.Writer('cam'); cudashare.share(plain(4))")
    reader.refuses("cudashare.open(t, copy=False)", "NotShareableError", "is running", t=token)
    assert arrival(reader, token) == ({4}, "cuda:0", route)
    assert reader("['share_memory_' in text for text in warned]") == [not lacks]
    if lacks:
        reader("r = cudashare.Reader('cam')")
        owner("send(w, 1)")
        reader.refuses("r.recv(5)", "NotShareableError", "is running", 'device="cpu"')


@pytest.mark.parametrize(
    ("visible", "device", "expected", "used"),
    [
        ("0,1", "cpu", "cpu", []),
        ("0,1", 1, "cuda:1", [1]),
        ("1,0", None, "cuda:1", [1]),
        ("1", None, "cuda:0", [0]),
        ("", None, "cpu", None),
        ("", "cpu", "cpu", None),
    ],
)
def test_a_frame_in_host_slots_does_not_need_the_writers_gpu(
    start, visible, device, expected, used
):
    writer, reader = start("vmm,ipc"), start("vmm,ipc", CUDA_VISIBLE_DEVICES=visible)
    writer("w = cudashare.Writer('cam')")
    reader("r = cudashare.Reader('cam', device=device)", device=device)
    writer("send(w, 7)")
    assert reader("x = r.recv(5).data; cudashare.wait(x); x.device") == expected
    assert used is None or reader("driver.contexts()") == used
    read = f"driver.enter({expected[-1]}); driver.read(x.data_ptr())[0]"
    assert reader("int(numpy.asarray(x)[0])" if expected == "cpu" else read) == 7


def test_timeouts_hold_where_stream_operations_are_only_claimed(start, gate):
    writer, reader, member = start(""), start("stream_ops!"), start("stream_ops!")
    writer("w = cudashare.Writer('cam', depth=2); x = ours()")
    reader("r = cudashare.Reader('cam')")
    # Finished frames fill its cache, and tell it nothing of its driver.
    for value in range(6):
        writer("send(w, value); driver.call('cuCtxSynchronize')", value=value)
        assert reader("seen = peek(r.recv(5).data); unleased(); seen") == {value}
    writer("with w.loan(4096, dtype='uint8', device='cuda') as slot: hold(); fill(slot, 9)")
    writer("with cudashare.SharedStream('s') as s: fill(x, 2, s.cuda_stream)")
    reader.refuses("r.recv(0.05)", "TimeoutError")
    member.refuses("with cudashare.SharedStream('s', timeout=0.05): pass", "TimeoutError")
    assert gate.blocks(reader, "peek(r.recv().data)") == {9}


def test_one_allocation_with_no_handle_leaves_legacy_ipc_to_the_others(start):
    owner, reader = start("", CUDASIM_ODD_SIZE="8192"), start("")
    owner("driver.enter(); odd = cudashare.from_pointer(driver.allocate(8192, 1), 8, 'uint8')")
    assert arrival(reader, owner("cudashare.share(odd)")) == ({1}, "cuda:0", "vmm copy")
    assert arrival(reader, owner("cudashare.share(plain(2))")) == ({2}, "cuda:0", "ipc")
