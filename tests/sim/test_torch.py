"""The unmodified CUDA wheels of torch run on the simulator."""

import pytest

from harness import machine
from harness.process import Process

COPIES = """
import torch
from sim import driver

expected = torch.arange(6 << 20, dtype=torch.float32)
first = expected.cuda()
second = first.clone().to("cuda:1")
[tensor.cpu().equal(expected) for tensor in (first, second)]
"""


@pytest.mark.parametrize("version", machine.VERSIONS)
def test_copies_streams_events_and_memory_counts(version, tmp_path):
    with Process("sim", version, env={"CUDASIM_DIR": str(tmp_path)}) as process:
        assert process(COPIES) == [True, True]
        assert process("torch.cuda.device_count()") == 2

        early = process(
            """
            torch.cuda.set_device(1)
            stream, event = torch.cuda.Stream(), torch.cuda.Event()
            pinned, gate = torch.zeros_like(expected).pin_memory(), driver.Word()
            gate.wait(stream.cuda_stream, 1)
            with torch.cuda.stream(stream):
                pinned.copy_(second, non_blocking=True)
                event.record()
            torch.cuda.current_stream().wait_event(event)
            event.query(), torch.cuda.current_stream().query(), pinned.equal(expected)
            """
        )
        assert early == (False, False, False)
        assert process("gate.release(); torch.cuda.synchronize(); pinned.equal(expected)")

        before = process("torch.cuda.mem_get_info()[0]")
        after = process("del second; torch.cuda.empty_cache(); torch.cuda.mem_get_info()[0]")
        assert after - before == 24 << 20


@pytest.mark.parametrize("version", machine.VERSIONS)
def test_expandable_segments_are_vmm_chunks(version):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with Process("sim", version, env=env) as process:
        assert process(COPIES) == [True, True]
        assert process("driver.address_range(first.data_ptr())[1]") == 20 << 20
        exportable = process("driver.attribute(first.data_ptr(), 'handle_types')") != 0
        assert exportable == (version not in ("2.1", "2.3"))
        assert process("del first; torch.cuda.empty_cache(); torch.cuda.memory_reserved()") == 0


@pytest.mark.parametrize("version", machine.VERSIONS)
def test_async_allocator_gives_pool_memory(version):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    with Process("sim", version, env=env) as process:
        assert process(COPIES) == [True, True]
        assert process("driver.attribute(first.data_ptr(), 'pool')") != 0


def test_mem_pool_uses_a_pluggable_allocator():
    with Process("sim", "2.11") as process:
        process(COPIES)
        handle_types, same = process(
            """
            import ctypes
            from ctypes import c_int, c_size_t, c_void_p

            @ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
            def allocate(size, device, stream):
                return driver.vmm_map(driver.vmm_create(size), size)

            @ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)
            def free(address, size, device, stream):
                driver.call("cuMemUnmap", address, size)

            functions = [ctypes.cast(f, c_void_p).value for f in (allocate, free)]
            allocator = torch._C._cuda_customAllocator(*functions)
            pool = torch.cuda.MemPool(allocator)
            with torch.cuda.use_mem_pool(pool):
                pooled = first.clone()
            driver.attribute(pooled.data_ptr(), "handle_types"), pooled.cpu().equal(expected)
            """
        )
        assert (handle_types, same) == (1, True)
