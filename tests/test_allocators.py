"""Each of torch's allocators, and memory that CUDA cannot pass on."""

import pytest

from harness.machine import on_cuda, on_sim

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@on_cuda
def test_expandable_segments_are_shared_in_place(spawn, reader):
    owner = spawn(env=EXPANDABLE)
    token = owner("xs = [filled(i, size) for i, size in enumerate([99, 7 * MIB, 70 * MIB])]; cudashare.share(xs)")
    reader("before = cudashare.stats()['vmm_mappings']; ys = cudashare.open(token)", token=token)
    assert reader("[peek(y) for y in ys]") == [{0}, {1}, {2}]
    reader("peek(fill(ys[2], 5))")
    assert owner("peek(xs[2])") == {5}
    assert owner("cudashare.stats()['segments']") == 0


@on_cuda
def test_a_chunk_mapped_anew_at_an_old_address_is_not_mistaken_for_the_old_one(spawn, reader):
    owner, addresses = spawn(env=EXPANDABLE), set()
    for value in range(1, 4):
        token, address = owner("x = filled(v, 30 * MIB); t = cudashare.share(x); t, x.data_ptr()", v=value)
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
def test_stream_ordered_memory_is_refused_and_can_be_copied(spawn, reader):
    owner = spawn(env=ASYNC)
    owner.refuses("x = filled(4); cudashare.share(x)", "NotShareableError", "cudaMallocAsync", "copy=True")
    assert reader("peek(cudashare.open(token))", token=owner("cudashare.share(x, copy=True)")) == {4}


@on_sim
def test_expandable_segments_before_torch_2_5_are_refused_and_can_be_copied(spawn, reader):
    owner = spawn("2.3", env=EXPANDABLE)
    owner.refuses("x = filled(4); cudashare.share(x)", "NotShareableError", "before 2.5", "copy=True")
    assert reader("peek(cudashare.open(token))", token=owner("cudashare.share(x, copy=True)")) == {4}
