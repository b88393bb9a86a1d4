"""Expandable segments take few descriptors, and a want of descriptors is called that."""

import os

import pytest

from harness.apart import check_copied_at_share
from harness.machine import on_cuda, on_sim

# Memory as torch's expandable segments have it, but in chunks of 2 MiB. It needs no torch.
CHUNKS = """
    def chunks(count, handle_types=driver.FD_HANDLE):
        driver.start()
        start = driver.vmm_reserve(count * 2 * MIB)
        for at in range(count):
            chunk = driver.vmm_create(2 * MIB, handle_types)
            driver.vmm_map(chunk, 2 * MIB, start + at * 2 * MIB)
        return start
    def row(start, size):
        return cudashare.from_pointer(start, size, "uint8")
    def long_row(count):
        x = row(start := chunks(count), count * 2 * MIB)
        fill(row(start, 1), 1); peek(fill(row(start + count * 2 * MIB - 1, 1), 2))
        return x
"""
LIMIT = """
    def leave(spare):
        limit_descriptors(256)
        taken.extend(take_descriptors())
        for _ in range(min(spare, len(taken))):
            os.close(taken.pop())
    taken = []
"""


def descriptors(process):
    return len(os.listdir(f"/proc/{process.child.pid}/fd"))


@pytest.fixture
def three(spawn):
    processes = [spawn(None) for _ in range(3)]
    for process in processes:
        process(f"{CHUNKS}{LIMIT}    filled(0); leave(100)")
    return processes


@on_cuda
def test_more_chunks_than_descriptors_are_shared_and_passed_on(three):
    owner, middle, last = three
    token = owner("cudashare.share(long_row(300))")
    token = middle("y = cudashare.open(token); cudashare.share(y)", token=token)
    assert last("z = cudashare.open(token); peek(z)", token=token) == {1, 2}
    assert all(descriptors(process) < 256 - 70 for process in three)
    owner.kill()
    assert middle("peek(y)") == last("peek(z)") == {1, 2}


@on_cuda
def test_so_are_as_many_tensors_in_a_chunk_or_two_each(three):
    owner, middle, last = three
    token = owner(
        "start = chunks(150)\n"
        "xs = [fill(row(start + at * 3 * MIB // 2, 3 * MIB // 2), at) for at in range(200)]\n"
        "cudashare.share(xs)"
    )
    token = middle("cudashare.share(cudashare.open(token))", token=token)
    assert last("[peek(z) for z in cudashare.open(t)]", t=token) == [{at} for at in range(200)]


@on_cuda
def test_they_are_mapped_while_the_owner_holds_the_gil(three):
    owner, reader, _ = three
    token = owner("cudashare.share(long_row(40))")
    owner.start("ctypes.PyDLL(None).pause()")
    assert reader("peek(cudashare.open(token))", token=token) == {1, 2}
    owner.kill()


@on_cuda
def test_a_few_are_passed_on_after_their_owners_death_and_many_are_copied(three):
    owner, middle, last = three
    tokens = owner("[cudashare.share(long_row(count)) for count in (3, 40)]")
    middle("few, many = map(cudashare.open, tokens)", tokens=tokens)
    tokens = middle("[cudashare.share(y) for y in (few, many)]")
    owner.kill()
    assert last("peek(cudashare.open(token))", token=tokens[0]) == {1, 2}
    assert "has exited" in last.error("cudashare.open(t, copy=False)", t=tokens[1]).message
    assert last("y = cudashare.open(t); peek(y), cudashare.info(y).copied") == ({1, 2}, True)
    middle("x = many")
    assert check_copied_at_share(middle, last, "owner exited", "has exited") == {1, 2}


@on_cuda
def test_torchs_expandable_segments_keep_few(spawn):
    owner = spawn(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    reader = spawn(None)
    reader("peek(cudashare.open(token))", token=owner("cudashare.share(filled(0))"))
    before = [descriptors(owner), descriptors(reader)]
    token = owner(
        "xs = [torch.empty(70 * MIB, dtype=torch.uint8, device='cuda') for _ in range(100)]\n"
        "for at, x in enumerate(xs): fill(x[:1], at); fill(x[-1:], at)\n"
        "cudashare.share(xs)"
    )
    seen = reader("ys = cudashare.open(token); [peek(y) for y in ys]", token=token)
    assert seen == [{at} for at in range(100)]
    assert descriptors(owner) - before[0] <= 50 and descriptors(reader) - before[1] <= 50


def names_descriptors(process, code, **names):
    error = process.error(code, **names)
    assert error.kinds[0] == "ResourceError", error
    assert "ulimit -n" in error.message and "nvidia-smi" not in error.message, error


@pytest.mark.parametrize("spare", [0, 2, 10])
@on_cuda
def test_a_driver_that_cannot_start_for_want_of_descriptors_says_so(spawn, spare):
    process = spawn(None)
    process(f"{LIMIT}    cudashare.empty(1, dtype='uint8', device='cpu'); leave({spare})")
    names_descriptors(process, "ours()")
    if spare == 10:
        assert process("leave(100); peek(filled(4))") == {4}


@on_cuda
def test_so_does_an_export_or_an_import(three):
    owner, reader, _ = three
    owner("x = long_row(2)")
    reader("y = cudashare.open(token)", token=owner("cudashare.share(filled(0))"))
    token = owner("cudashare.share(long_row(2))")
    owner("leave(0)")
    names_descriptors(owner, "cudashare.share(x)")
    names_descriptors(owner, "ours(50 * MIB)")
    reader("leave(0)")
    names_descriptors(reader, "cudashare.open(token)", token=token)


@on_sim
def test_memory_for_fabric_handles_is_not_blamed_on_torchs_version(spawn, model):
    owner = spawn(None, env={"CUDASIM_FABRIC": "1"})
    owner(f"{CHUNKS}    x = fill(row(chunks(1, handle_types=8), 4096), 4)")
    assert "2.5" not in owner.error("cudashare.share(x, copy=False)").message
    assert check_copied_at_share(owner, model, "fabric memory", "fabric handles") == {4}
