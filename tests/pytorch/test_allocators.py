"""Each of torch's allocators, and memory that CUDA cannot pass on."""

import contextlib
import errno

import pytest

from harness.apart import check_copied_at_share
from harness.machine import on_cuda, on_sim
from harness.process import RemoteError

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@on_cuda
def test_expandable_segments_are_shared_in_place(spawn, reader):
    owner = spawn(env=EXPANDABLE)
    token = owner(
        "xs = [filled(i, size) for i, size in enumerate([99, 7 * MIB, 70 * MIB])]\n"
        "cudashare.share(xs)"
    )
    reader("before = cudashare.stats()['vmm_mappings']; ys = cudashare.open(token)", token=token)
    assert reader("[peek(y) for y in ys]") == [{0}, {1}, {2}]
    reader("peek(fill(ys[2], 5))")
    assert owner("peek(xs[2])") == {5}
    assert owner("cudashare.stats()['segments']") == 0


@on_cuda
def test_a_chunk_mapped_anew_at_an_old_address_is_not_mistaken_for_the_old_one(spawn, reader):
    owner, addresses = spawn(env=EXPANDABLE), set()
    for value in range(1, 4):
        token, address = owner(
            "x = filled(v, 30 * MIB); t = cudashare.share(x); t, x.data_ptr()", v=value
        )
        assert reader("peek(cudashare.open(token))", token=token) == {value}
        owner("del x; assert cudashare.wait_released(t, timeout=10); torch.cuda.empty_cache()")
        addresses.add(address)
    assert len(addresses) < 3


@on_cuda
def test_a_block_allocated_anew_at_an_old_address_is_not_mistaken_for_the_old_one(owner, reader):
    for value in range(1, 4):
        token = owner("t = cudashare.share(filled(v, 30 * MIB)); t", v=value)
        assert reader("peek(cudashare.open(token))", token=token) == {value}
        owner("assert cudashare.wait_released(t, timeout=10); torch.cuda.empty_cache()")


@on_cuda
def test_stream_ordered_memory_is_copied_at_share(spawn, reader, gate):
    owner = spawn(env=ASYNC)
    owner("x = filled(4)")
    assert check_copied_at_share(owner, reader, "cudaMallocAsync", "cudaMallocAsync") == {4}
    token = owner("hold(); t = cudashare.share(fill(x, 5)); fill(x, 6); t")
    assert gate.peek(reader, "cudashare.open(t)", t=token) == {5}


@on_sim
def test_expandable_segments_before_torch_2_5_are_copied_at_share(spawn, reader):
    owner = spawn("2.3", env=EXPANDABLE)
    owner("x = filled(4)")
    assert check_copied_at_share(owner, reader, "not exportable", "before 2.5") == {4}


@on_cuda
def test_managed_memory_is_copied_at_share(spawn, reader):
    owner = spawn(None)
    owner("driver.start(); p = driver.get('cuMemAllocManaged', 4096, 1)")
    owner("x = fill(cudashare.from_pointer(p, 4096, 'uint8'), 4)")
    assert check_copied_at_share(owner, reader, "managed memory", "managed memory") == {4}


DENY = """
    import struct
    # A seccomp filter that fails pidfd_getfd (438) and ptrace (101) with EPERM, as containers do.
    steps = [(0x20, 0, 0, 0), (0x15, 2, 0, 438), (0x15, 1, 0, 101)]
    steps += [(6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
    libc.syscall(438, os.pidfd_open(os.getpid()), 0, 0), ctypes.get_errno()
"""


@on_cuda
def test_expandable_segments_need_neither_pidfd_getfd_nor_ptrace(spawn):
    owner, reader = spawn(env=EXPANDABLE), spawn(None)
    assert owner(DENY) == reader(DENY) == (-1, errno.EPERM)
    assert reader("peek(cudashare.open(t))", t=owner("cudashare.share(filled(6, 30 * MIB))")) == {6}


@on_sim
def test_a_segment_of_more_chunks_than_one_message_carries_arrives(spawn):
    owner, reader = spawn(env=EXPANDABLE), spawn(None)
    owner(
        "x = torch.empty(3000 * MIB, dtype=torch.uint8, device='cuda')\n"
        "fill(x[:1], 1); peek(fill(x[-1:], 2))"
    )
    assert reader("peek(cudashare.open(t))", t=owner("cudashare.share(x)")) == {1, 2}


@pytest.mark.parametrize("version", ["2.5", "2.11", "2.16"])
@on_cuda
def test_a_pool_puts_torchs_own_allocations_on_the_vmm_route(spawn, version):
    owner, reader = spawn(version), spawn(None)
    owner(
        """
        with cudashare.pool():
            outer = filled(1)
            with cudashare.pool():
                inner = filled(2, 30 * MIB)
        after = filled(3)
        """
    )
    reader("ys = cudashare.open(token)", token=owner("cudashare.share([outer, inner, after])"))
    assert reader("[peek(y) for y in ys]") == [{1}, {2}, {3}]
    assert reader("[cudashare.stats()[route + '_mappings'] for route in ('vmm', 'ipc')]") == [2, 1]
    reader("peek(fill(ys[1], 5))")
    assert owner("peek(inner)") == {5}
    owner("def address():\n    with cudashare.pool(): return filled(0, 40 * MIB).data_ptr()")
    assert owner("len({address() for _ in range(5)})") == 1
    assert owner.exit() == 0


@on_sim
def test_a_pool_is_refused_where_torch_cannot_have_one(spawn):
    entering = "cudashare.pool().__enter__()"
    spawn("2.1").refuses(entering, "UnsupportedError", "MemPool", "cudashare.empty")
    spawn(env=ASYNC).refuses(entering, "UnsupportedError", "cudashare.empty")


@pytest.mark.parametrize("readonly", [True, False], ids=["readonly", "control"])
def test_a_reader_cannot_write_a_readonly_value(owner, spawn, backend, readonly):
    middle, last = spawn(None), spawn(None)
    token = owner(f"x = fill(ours(), 1); cudashare.share(x, readonly={readonly})")
    token = middle("y = cudashare.open(token); cudashare.share(y)", token=token)
    assert last("z = cudashare.open(token); z.readonly, peek(z)", token=token) == (readonly, {1})
    write = "fill(z, 255)" if backend == "host" else "driver.store(0, z.data_ptr())"
    with pytest.raises((EOFError, RemoteError)) if readonly else contextlib.nullcontext():
        last(f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {write}; peek(z)")
    assert owner("read(x[:1])") == [1 if readonly else 255]


@on_cuda
def test_readonly_is_a_copy_where_cuda_cannot_enforce_it(spawn, reader):
    owner = spawn()
    owner("x = filled(1)")
    assert check_copied_at_share(owner, reader, "readonly", options="readonly=True") == {1}
    token = owner("cudashare.share(x, readonly=True)")
    assert reader("cudashare.open(token, framework='dlpack').readonly", token=token)
