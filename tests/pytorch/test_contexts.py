"""Memory from other contexts and other programs, and the caller's own context."""

import subprocess
from pathlib import Path

import pytest

from harness import machine, native
from harness.machine import on_cuda, on_sim

both_ways = pytest.mark.parametrize("calls", ["cudashare", "torch.ops.cudashare"])
FOREIGN = """
    driver.start()
    context = driver.get("cuCtxCreate_v2", 0, 0)
    pointer = driver.allocate(4096, 7)
    driver.get("cuCtxPopCurrent_v2")
"""


@on_cuda
def test_the_cpp_example_wraps_memory_of_another_context(backend, owner):
    site = Path(owner("torch.__path__[0]")).parent
    header = next(site.glob("nvidia/*/include/cuda.h"), Path("/usr/local/cuda/include/cuda.h"))
    library = owner(
        "driver.start(); next(l.split()[-1] for l in open('/proc/self/maps') if '/libcuda.so' in l)"
    )
    source = machine.ROOT / "examples/foreign_context.cpp"
    program = native.build_with_libtorch(source, owner, f"-isystem{header.parent}", library)
    command = [*machine.prefix(backend), program, *(["--on-cpu"] if backend == "sim" else [])]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert lines[:3] == [
        "our context was still current: yes",
        "the view gives 240",
        "the copy outlives the context and gives 240",
    ]
    assert lines[3].startswith("InvalidArgumentError: ") and "context was destroyed" in lines[3]


@both_ways
@on_cuda
def test_another_contexts_memory_is_wrapped_in_place_and_can_be_shared(owner, reader, calls):
    owner(FOREIGN)
    owner(f"x = {calls}.from_pointer(pointer, [4096], torch.uint8)")
    assert owner("x.data_ptr() == pointer and peek(x)") == {7}
    reader("peek(fill(cudashare.open(token), 8))", token=owner("t = cudashare.share(x); t"))
    assert owner("peek(x)") == {8}
    owner(
        "del x; assert cudashare.wait_released(t, timeout=10)\n"
        "driver.call('cuCtxDestroy_v2', context)"
    )


@pytest.mark.parametrize(
    ("copy", "expected"),
    [
        ("y = cudashare.from_pointer(pointer, 4096, 'uint8', copy=True)", 9),
        ("driver.call('cuMemcpyDtoDAsync_v2', y.data_ptr(), pointer, 4096, 0)", 7),
    ],
    ids=["ours", "control"],
)
@on_cuda
def test_a_copy_follows_the_other_contexts_work(spawn, copy, expected, gate):
    owner = spawn(None)
    owner(FOREIGN)
    owner(
        """
        y = filled(0)
        driver.call("cuCtxPushCurrent_v2", context)
        stream = driver.get("cuStreamCreate", 1)
        hold(stream)
        driver.call("cuMemsetD8Async", pointer, 9, 4096, stream)
        driver.get("cuCtxPopCurrent_v2")
        """
    )
    code = f"{copy}; peek(y)"
    assert (gate.blocks(owner, code) if expected == 9 else owner(code)) == {expected}


@on_cuda
def test_a_tree_keeps_memory_that_an_earlier_leaf_only_points_to(owner, reader):
    token = owner(
        """
        x = filled(1, 5 * MIB)
        cudashare.share([cudashare.from_pointer(x.data_ptr(), len(x), "uint8"), x])
        """
    )
    owner("del x; others = [filled(9, 5 * MIB) for _ in range(4)]")
    assert reader("[peek(y) for y in cudashare.open(token)]", token=token) == [{1}, {1}]


@on_cuda
def test_the_owner_lives_as_long_as_the_last_view_and_its_gpu_work(owner, gate):
    owner(
        """
        import weakref
        base = place(torch.arange(6.0))
        address = base.data_ptr() + 4
        x = cudashare.from_pointer(address, (2, 2), torch.float32, strides=(1, 3), owner=base)
        alive, row = weakref.ref(base), x[1]
        del base, x
        """
    )
    assert owner("time.sleep(0.1); alive() is not None and read(row)") == [2, 5]
    assert owner("hold(); del row; pending() and alive() is not None")
    gate.open()
    assert owner("eventually(lambda: alive() is None)")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("0, 1, 'uint8'", "not GPU memory"),
        ("-1, 1, 'uint8'", "not an address"),
        ("numpy.ones(4).ctypes.data, 1, 'uint8'", "not GPU memory"),
        ("p, 2 * MIB + 1, 'uint8'", "outside its allocation"),
        ("p, 2, 'uint8', strides=[-1]", "negative strides"),
        ("p, 2, 'uint8', strides=[-1], framework='dlpack'", "outside its allocation"),
        ("p, 2, 'uint8', strides=[1, 1]", "does not match"),
        ("p + 1, 1, 'float32'", "not aligned"),
    ],
)
@on_cuda
def test_a_pointers_range_is_checked(owner, arguments, phrase):
    owner("driver.start(); p = driver.allocate(2 * MIB)")
    error = owner.error(f"cudashare.from_pointer({arguments})")
    assert error.kinds[1] == "Error" and phrase in error.message
    owner("driver.call('cuMemFree_v2', p)")


@pytest.mark.parametrize(
    "call",
    [
        "cudashare.open_ipc_handle(handle, (4, 4), torch.uint8, offset=256)",
        "torch.ops.cudashare.open_ipc_handle("
        "torch.tensor(list(handle), dtype=torch.uint8), 256, [4, 4], torch.uint8)",
    ],
    ids=["call", "operator"],
)
@on_cuda
def test_a_raw_handle_from_a_plain_cuda_program_opens(spawn, reader, call):
    program = spawn(None)
    handle = program(
        "driver.start(); p = driver.allocate(2 * MIB, 1)\n"
        "driver.fill(p + 256, 2, 8); driver.memory_handle(p)"
    )
    assert reader(f"y = {call}; read(y)", handle=handle) == [[2] * 4] * 2 + [[1] * 4] * 2
    reader("write(y[0], [3, 4, 5, 6]); read(y)")
    assert program("driver.read(p + 256, 5)") == bytes([3, 4, 5, 6, 2])


@on_cuda
def test_a_raw_handle_that_cannot_be_opened_says_why(spawn, reader):
    program, opening = spawn(None), "cudashare.open_ipc_handle(handle, 16, 'uint8', offset=offset)"
    first, second = program(
        "driver.start(); [driver.memory_handle(driver.allocate(2 * MIB)) for _ in 'ab']"
    )
    program.refuses(opening, "NotShareableError", "from_pointer", handle=first, offset=0)
    reader.refuses(opening, "InvalidArgumentError", "outside", handle=first, offset=(2 << 20) - 15)
    reader.refuses(opening, "InvalidArgumentError", "offset", offset=-1)
    reader.refuses(opening, "BadTokenError", "is 66", handle=b"\1c" + first, offset=0)
    reader.refuses(opening, "BadTokenError", "does not take", handle=bytes(range(64)))
    program.kill()
    reader.refuses(opening, "NotFoundError", "exited", handle=second)


@pytest.mark.parametrize(
    "current", ["0", "driver.get('cuCtxCreate_v2', 0, 0)"], ids=["none", "foreign"]
)
@on_cuda
def test_no_call_changes_the_current_context(spawn, owner, current, gate):
    process = spawn()
    process(f"driver.call('cuInit', 0); context = {current}")
    tokens = owner("x = filled(1); hold(); [cudashare.share(v) for v in (x, ours(), x)]")
    for call in [
        "y = cudashare.open(tokens[0])",
        "z = torch.ops.cudashare.open(tokens[1])",
        "open_gate(); cudashare.wait(y)",
        "cudashare.share(y, copy=True)",
        "cudashare.empty(8, dtype='uint8', device='cuda')",
        "torch.ops.cudashare.empty([8], torch.uint8, 'cuda')",
        "cudashare.from_pointer(z.data_ptr(), 8, 'uint8', copy=True)",
        "del y, z",
    ]:
        assert process(f"{call}; driver.get('cuCtxGetCurrent') == context", tokens=tokens), call


@both_ways
@on_sim
def test_no_context_is_made_on_a_gpu_that_is_not_used(spawn, calls, gate):
    owner, reader = spawn(), spawn()
    token = owner("torch.cuda.set_device(1); x = filled(1); hold(); cudashare.share(x)")
    reader(f"y = {calls}.open(token); {calls}.share(y, copy=True, ttl=0)", token=token)
    gate.open()
    reader(f"{calls}.empty([8], dtype=torch.uint8, device='cuda:1'); del y; assert settled()")
    active = """
        def active(gpu):
            flags, state = ctypes.c_uint(), ctypes.c_int()
            driver.call("cuDevicePrimaryCtxGetState", gpu, *map(ctypes.byref, [flags, state]))
            return state.value
        [active(0), active(1)]
    """
    assert owner(active) == reader(active) == [0, 1]
    assert reader("torch.cuda.current_device()") == 0


@on_cuda
def test_cpu_tensors_never_start_cuda(spawn):
    process = spawn()
    process("cudashare.open(cudashare.share(torch.ones(2)))")
    assert (
        process("driver.status('cuDeviceGetCount', ctypes.byref(ctypes.c_int()))")
        == "NOT_INITIALIZED"
    )
