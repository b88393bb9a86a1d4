"""What the CUDA driver does. The same assertions hold on the simulator and on a real GPU."""

import os
from contextlib import closing

import pytest

from harness import machine

from .driver import FD_HANDLE, MIB
from .lab import START, Lab, eventually

DEVICE_MEMORY, HOST_MEMORY = 2, 1
# So much larger than a context that memory counts can tell the two apart.
HUGE = 4096 * MIB
OWN_SHM = ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]


@pytest.fixture(scope="module", params=["sim", "gpu"])
def lasting_lab(request):
    with closing(Lab(request.param)) as lab:
        yield lab


@pytest.fixture
def lab(lasting_lab):
    yield lasting_lab
    lasting_lab.tidy()


@pytest.fixture
def owner(lab):
    return lab.keep("owner")


@pytest.fixture
def reader(lab):
    return lab.keep("reader")


@pytest.fixture
def container(lab):
    """Pid 1 of its own pid, IPC and network namespaces, with its own /dev/shm."""
    return lab.keep("container", container=True, wrapper=OWN_SHM)


@pytest.fixture
def twin_container(lab):
    """Another pid 1, which sees the machine's /dev/shm."""
    return lab.keep("twin", container=True)


def need_namespaces():
    if not machine.has_containers():
        pytest.skip("this user may not create namespaces with unshare")


def legacy_handle(process, value=7, size=2 * MIB):
    return process("memory = allocate(size, value); memory_handle(memory)", size=size, value=value)


def vmm_fd(process, value=7, size=2 * MIB):
    process(
        """
        physical = vmm_create(size)
        memory = vmm_map(physical, size)
        fill(memory, value, 2 * MIB)
        """,
        size=size,
        value=value,
    )
    return process.take_fd("vmm_export(physical)")


def event_handle(process):
    return process(
        """
        event = get("cuEventCreate", DISABLE_TIMING | INTERPROCESS)
        event_handle(event)
        """
    )


def share_word(source, target):
    source("word = Word()")
    target("word = Word(fd)", fd=target.give_fd(source.take_fd("os.dup(word.fd)")))


def read_legacy(process, handle):
    return process("read(open_memory(handle))", handle=handle)


def read_vmm(process, fd):
    return process("read(vmm_map(vmm_import(fd), 2 * MIB))", fd=process.give_fd(fd))


def is_pending(process, stream="stream"):
    return process(f"status('cuStreamQuery', {stream})") == "NOT_READY"


def stays_pending(process):
    return not eventually(lambda: not is_pending(process), seconds=0.15)


def drains(process):
    return eventually(lambda: process("status('cuStreamQuery', stream)") == "SUCCESS")


def word_orders(source, target):
    share_word(source, target)
    target("word.wait(stream, 1)")
    held = stays_pending(target)
    source("word.write(stream, 1)")
    return held and drains(target)


def subset(found, **expected):
    """`found`, cut down to the expected keys, and those: two things to compare."""
    return {key: found[key] for key in expected}, expected


class TestBoundaries:
    def test_memory_and_fence_words_cross_into_a_container(self, owner, container):
        assert read_legacy(container, legacy_handle(owner, 1)) == b"\1"
        assert read_vmm(container, vmm_fd(owner, 2)) == b"\2"
        assert word_orders(owner, container)

    def test_equal_pids_refuse_legacy_handles(self, container, twin_container):
        assert container("os.getpid()") == twin_container("os.getpid()")
        memory, event = legacy_handle(container), event_handle(container)
        assert twin_container("outcome(open_memory, h)", h=memory) == "INVALID_CONTEXT"
        assert twin_container("outcome(open_event, h)", h=event) == "INVALID_CONTEXT"

    def test_equal_pids_share_vmm_memory_and_fence_words(self, container, twin_container):
        assert read_vmm(twin_container, vmm_fd(container, 3)) == b"\3"
        assert word_orders(container, twin_container)

    @pytest.mark.parametrize(
        ("wrapper", "expected"),
        [
            ([*machine.UNSHARE, "--ipc", "--net"], "SUCCESS"),
            ([*machine.UNSHARE, "--mount", *OWN_SHM], "MAP_FAILED"),
        ],
        ids=["own_ipc_and_net", "own_shm"],
    )
    def test_ipc_event_needs_a_common_shm(self, lab, owner, wrapper, expected):
        need_namespaces()
        stranger = lab.spawn(wrapper=wrapper)
        assert stranger("outcome(open_event, h)", h=event_handle(owner)) == expected

    @pytest.mark.root
    def test_another_user_opens_both_kinds_of_memory(self, lab, owner):
        stranger = lab.spawn(cuda=False)
        stranger("library(); os.setgid(65534); os.setuid(65534)")
        stranger(START)
        assert read_legacy(stranger, legacy_handle(owner, 4)) == b"\4"
        assert read_vmm(stranger, vmm_fd(owner, 5)) == b"\5"

    def test_pid_namespace_needs_its_own_proc(self, lab):
        need_namespaces()
        child = lab.spawn(cuda=False, wrapper=[*machine.UNSHARE, "--pid", "--fork", "--kill-child"])
        assert child("status('cuInit', 0)") != "SUCCESS"

    def test_no_visible_device_fails_initialisation(self, lab):
        child = lab.spawn(cuda=False, env={"CUDA_VISIBLE_DEVICES": ""})
        assert child("status('cuInit', 0)") == "NO_DEVICE"

    def test_forked_child_has_no_cuda(self, owner):
        answer = owner(
            """
            import signal
            out, into = os.pipe()
            if (pid := os.fork()) == 0:
                signal.alarm(5)
                allocated = status("cuMemAlloc_v2", byref(c_uint64()), MIB)
                os.write(into, f"{allocated} {status('cuInit', 0)}".encode())
                os._exit(0)
            os.close(into)
            os.waitpid(pid, 0)
            os.read(out, 100).decode().split()
            """
        )
        assert answer == ["NOT_INITIALIZED"] * 2


class TestHandles:
    def test_owner_opens_its_own_vmm_fd_but_not_its_legacy_handle(self, owner):
        assert owner("outcome(open_memory, h)", h=legacy_handle(owner)) == "INVALID_CONTEXT"
        assert read_vmm(owner, vmm_fd(owner, 6)) == b"\6"

    def test_legacy_handle_names_the_whole_allocation(self, owner, reader):
        handle = owner("memory = allocate(6 * MIB, 8); memory_handle(memory + 3 * MIB)")
        opened = reader("opened = open_memory(handle); opened", handle=handle)
        assert reader("address_range(opened + MIB)") == (opened, 6 * MIB)
        assert reader("read(opened)") == b"\x08"

    def test_opening_twice_gives_one_counted_pointer(self, owner, reader):
        first, second = reader("open_memory(h), open_memory(h)", h=legacy_handle(owner, 9))
        assert first == second
        assert reader("call('cuIpcCloseMemHandle', p); read(p)", p=first) == b"\x09"
        reader("call('cuIpcCloseMemHandle', p)")
        assert reader("outcome(attribute, p, 'memory_type')") == "INVALID_VALUE"

    def test_garbage_handle_is_refused_without_harm(self, owner, reader):
        assert reader("outcome(open_memory, bytes(range(64)))") == "INVALID_VALUE"
        assert read_legacy(reader, legacy_handle(owner, 1)) == b"\1"

    def test_vmm_memory_has_no_legacy_handle(self, owner):
        owner("memory = vmm_map(vmm_create(2 * MIB), 2 * MIB)")
        assert owner("outcome(memory_handle, memory)") == "INVALID_VALUE"

    def test_vmm_memory_maps_whole_in_units_of_2_mib(self, owner):
        assert owner("get('cuMemGetAllocationGranularity', vmm_properties(), 0)") == 2 * MIB
        assert owner("outcome(vmm_create, MIB)") == "INVALID_VALUE"
        assert owner("outcome(vmm_map, vmm_create(4 * MIB), 2 * MIB)") == "NOT_SUPPORTED"

    def test_another_kind_of_fd_is_not_imported(self, owner):
        assert owner("outcome(vmm_import, os.memfd_create('plain'))") == "UNKNOWN"

    def test_vmm_memory_is_exported_only_if_it_was_made_for_that(self, owner):
        assert owner("outcome(vmm_export, vmm_create(2 * MIB, 0))") != "SUCCESS"

    def test_imported_memory_cannot_be_exported_again(self, owner, reader):
        reader("opened = open_memory(handle)", handle=legacy_handle(owner))
        assert reader("outcome(memory_handle, opened)") != "SUCCESS"
        reader("imported = vmm_import(fd)", fd=reader.give_fd(vmm_fd(owner)))
        assert reader("outcome(vmm_export, imported)") != "SUCCESS"

    def test_released_vmm_memory_is_exported_from_its_address(self, owner, reader):
        os.close(vmm_fd(owner, 5))
        owner("call('cuMemRelease', physical)")
        fd = owner.take_fd("vmm_export(get('cuMemRetainAllocationHandle', memory + MIB))")
        assert read_vmm(reader, fd) == b"\5"

    def test_addresses_are_reused_and_buffer_ids_are_not(self, owner):
        legacy, vmm = owner(
            """
            legacy, vmm, place = [], [], vmm_reserve(2 * MIB)
            for _ in range(4):
                memory = allocate(2 * MIB)
                legacy.append((memory, attribute(memory, "buffer_id")))
                call("cuMemFree_v2", memory)
                physical = vmm_create(2 * MIB)
                vmm.append(attribute(vmm_map(physical, 2 * MIB, place), "buffer_id"))
                call("cuMemUnmap", place, 2 * MIB)
                call("cuMemRelease", physical)
            legacy, vmm
            """
        )
        addresses, ids = zip(*legacy)
        assert len(set(addresses)) < 4
        assert len({*ids, *vmm}) == 8

    def test_memory_of_a_created_context_is_usable_until_that_is_destroyed(self, owner, reader):
        handle = owner(
            """
            created = get("cuCtxCreate_v2", 0, 0)
            memory = allocate(2 * MIB, 3)
            get("cuCtxPopCurrent_v2")
            memory_handle(memory)
            """
        )
        assert owner("get('cuCtxGetCurrent') == context != created")
        assert owner("attribute(memory, 'context') == created")
        assert owner("read(memory)") == read_legacy(reader, handle) == b"\3"
        owner("call('cuCtxDestroy_v2', created)")
        assert owner("outcome(attribute, memory, 'memory_type')") == "INVALID_VALUE"


class TestCapabilities:
    def test_a_data_centre_gpu_has_all_that_we_ask_for(self, owner):
        wanted = [99, 102, 103, 110, 122, 125]
        assert owner("[get('cuDeviceGetAttribute', a, 0) for a in w]", w=wanted) == [1] * 6
        assert owner("get('cuDeviceCanAccessPeer', 0, 0)") == 0

    def test_both_uuids_agree_on_a_whole_gpu(self, owner):
        owner("card = ctypes.create_string_buffer(16); call('cuDeviceGetUuid', card, 0)")
        assert owner("card.raw.hex()") == owner("uuids()[0][4:].replace('-', '')")

    def test_a_context_that_only_tried_a_handle_ends_and_can_start_again(self, lab, owner):
        code = """
            enter()
            opened = open_memory(handle)
            device = attribute(opened, "device")
            call("cuIpcCloseMemHandle", opened)
            call("cuCtxSetCurrent", 0)
            call("cuDevicePrimaryCtxRelease_v2", 0)
            device, contexts()
        """
        child = lab.spawn(cuda=False)
        assert child(code, handle=legacy_handle(owner, 4)) == (0, [])
        assert child("enter(); read(open_memory(handle))") == b"\4"

    def test_vmm_calls_need_no_context_and_make_none(self, lab):
        child = lab.spawn(cuda=False)
        child(
            """
            call("cuInit", 0)
            physical = vmm_create(2 * MIB)
            memory, spare = vmm_map(physical, 2 * MIB), vmm_map(physical, 2 * MIB)
            imported = vmm_map(vmm_import(vmm_export(physical)), 2 * MIB)
            call("cuMemUnmap", spare, 2 * MIB)
            call("cuMemAddressFree", spare, 2 * MIB)
            """
        )
        assert child("contexts(), outcome(address_range, memory)") == ([], "INVALID_CONTEXT")
        assert child("enter(); fill(memory, 5, MIB); read(imported), contexts()") == (b"\5", [0])

    def test_vmm_memory_is_rdma_capable_by_a_flag_that_an_import_loses(self, owner):
        owner("marked, plain = (vmm_create(2 * MIB, rdma=flag) for flag in (True, False))")
        owner("handles = marked, plain, vmm_import(vmm_export(marked))")
        assert owner("[attribute(vmm_map(h, 2 * MIB), 'rdma') for h in handles]") == [1, 0, 0]

    def test_a_pointer_tells_the_current_contexts_access(self, owner):
        owner("mapped = [vmm_map(vmm_create(2 * MIB), 2 * MIB, access=a) for a in (1, 3)]")
        owner("shut = vmm_reserve(2 * MIB)")
        owner("call('cuMemMap', shut, 2 * MIB, 0, vmm_create(2 * MIB), 0)")
        assert owner("[access(a) for a in [shut, *mapped, allocate(MIB)]]") == [0, 1, 3, 3]

    def test_a_host_function_runs_after_the_streams_earlier_work(self, owner):
        owner(
            """
            word, ran = Word(), []
            function = ctypes.CFUNCTYPE(None, c_void_p)(ran.append)
            word.wait(stream, 1)
            call("cuLaunchHostFunc", stream, function, 7)
            """
        )
        assert stays_pending(owner) and owner("ran") == []
        assert owner("word.release(); call('cuStreamSynchronize', stream); ran") == [7]

    def test_rows_are_copied_to_pageable_memory_before_the_call_returns(self, owner):
        code = """
            rows, memory = ctypes.create_string_buffer(8), allocate(MIB, 5)
            source, target = [0, 0, 4, 0, memory, 0, 64], [0, 0, 4, 0, ctypes.addressof(rows), 0, 2]
            call("cuMemcpy2DAsync_v2", (c_uint64 * 16)(*source, *target, 2, 4), stream)
            rows.raw
        """
        assert owner(code) == b"\5" * 8


class TestLifetimes:
    def test_mapping_keeps_its_data_and_memory_after_the_owner_frees_it(self, owner, reader):
        reader("opened = open_memory(handle)", handle=legacy_handle(owner, 1, HUGE))
        during = reader("free_bytes()")
        owner("call('cuMemFree_v2', memory); allocate(2 * MIB, 2)")
        assert reader("read(opened)") == b"\1"
        assert reader("free_bytes()") < during + HUGE / 2
        reader("call('cuIpcCloseMemHandle', opened)")
        assert eventually(lambda: reader("free_bytes()") > during + HUGE / 2)

    def test_mappings_outlive_a_killed_owner_and_legacy_handles_do_not(self, lab, reader):
        victim = lab.spawn()
        opened, unopened = legacy_handle(victim, 1), legacy_handle(victim, 2)
        reader("legacy = open_memory(handle)", handle=opened)
        fd = reader.give_fd(vmm_fd(victim, 3))
        reader("vmm = vmm_map(vmm_import(fd), 2 * MIB); os.close(fd)", fd=fd)
        victim.kill()
        assert reader("read(legacy), read(vmm)") == (b"\1", b"\3")
        assert reader("outcome(open_memory, handle)", handle=unopened) == "INVALID_HANDLE"

    def test_only_memory_whose_fd_is_held_outlives_a_killed_owner(self, lab, reader):
        victim = lab.spawn()
        before = reader("free_bytes()")

        def settles_at(allocations):
            return eventually(
                lambda: round((before - reader("free_bytes()")) / HUGE) == allocations
            )

        legacy_handle(victim, size=HUGE)
        fd = vmm_fd(victim, 4, HUGE)
        assert settles_at(2)
        victim.kill()
        assert settles_at(1)
        reader("physical = vmm_import(fd); os.close(fd)", fd=reader.give_fd(fd))
        assert reader("memory = vmm_map(physical, size); read(memory)", size=HUGE) == b"\4"
        reader("call('cuMemUnmap', memory, size); call('cuMemRelease', physical)")
        assert settles_at(0)

    def test_context_costs_hundreds_of_mib(self, lab, reader):
        before = reader("free_bytes()")
        lab.spawn()
        assert 300 * MIB < before - reader("free_bytes()") < 800 * MIB

    def test_allocation_beyond_the_capacity_is_out_of_memory(self, owner):
        assert owner("outcome(allocate, 1 << 39)") == "OUT_OF_MEMORY"
        assert owner("outcome(vmm_create, 1 << 39)") == "OUT_OF_MEMORY"


class TestFaults:
    @pytest.fixture
    def victim(self, lab, owner):
        """Has the owner's memory mapped read-only."""
        victim = lab.spawn()
        fd = victim.give_fd(vmm_fd(owner, 5))
        victim("memory = vmm_map(vmm_import(fd), 2 * MIB, access=READ)", fd=fd)
        return victim

    def test_write_to_a_read_only_mapping_ends_the_context(self, owner, victim):
        assert victim("read(memory)") == b"\5"
        victim("word = Word(); delay(stream, 200); store(stream, memory); word.write(stream, 1)")
        assert victim("status('cuStreamSynchronize', stream)") == "ILLEGAL_ADDRESS"
        assert victim("status('cuStreamQuery', other)") == "ILLEGAL_ADDRESS"
        assert victim("outcome(allocate, MIB)") == "ILLEGAL_ADDRESS"
        assert victim("time.sleep(0.1); word.cell.value") == 0
        assert owner("read(memory)") == b"\5"

    def test_query_of_an_idle_event_reports_the_fault(self, victim):
        victim(
            """
            finished, unrecorded = (get("cuEventCreate", DISABLE_TIMING) for _ in range(2))
            call("cuEventRecord", finished, other)
            call("cuEventSynchronize", finished)
            """
        )

        def queries():
            return victim("status('cuEventQuery', unrecorded), status('cuEventQuery', finished)")

        assert queries() == ("SUCCESS",) * 2
        victim("store(stream, memory)")
        eventually(lambda: "SUCCESS" not in queries(), seconds=2)
        assert queries() == ("ILLEGAL_ADDRESS",) * 2


class TestPointerAttributes:
    def test_legacy_memory(self, owner):
        memory, context = owner("allocate(6 * MIB), context")
        found, expected = subset(
            owner("attributes(p)", p=memory + 3 * MIB),
            context=context,
            memory_type=DEVICE_MEMORY,
            is_managed=0,
            device=0,
            legacy_ipc=1,
            range_start=memory,
            range_size=6 * MIB,
            mapped=1,
            handle_types=0,
            pool=0,
        )
        assert found == expected

    def test_vmm_chunks_side_by_side(self, owner):
        start = owner(
            """
            base = vmm_reserve(16 * MIB)
            chunks = [vmm_map(vmm_create(4 * MIB), 4 * MIB, base + i * 4 * MIB) for i in range(3)]
            base
            """
        )
        found, expected = subset(
            owner("attributes(chunks[1] + MIB)"),
            context=0,
            memory_type=DEVICE_MEMORY,
            is_managed=0,
            device=0,
            legacy_ipc=0,
            range_start=start,
            range_size=16 * MIB,
            mapped=1,
            handle_types=FD_HANDLE,
            pool=0,
        )
        assert found == expected
        assert owner("address_range(chunks[1] + MIB)") == (start + 4 * MIB, 4 * MIB)
        assert owner("len({attribute(chunk, 'buffer_id') for chunk in chunks})") == 3
        assert owner("attributes(base + 13 * MIB)['mapped']") == 0
        assert owner("fill(chunks[1] - 2, 1, 4); read(chunks[1] - 2, 4)") == b"\1" * 4

    def test_managed_memory(self, owner):
        memory = owner("memory = get('cuMemAllocManaged', 2 * MIB, 1); memory")
        found, expected = subset(
            owner("attributes(memory)"),
            memory_type=DEVICE_MEMORY,
            is_managed=1,
            legacy_ipc=0,
            range_start=memory,
            handle_types=0,
            pool=0,
        )
        assert found == expected
        assert owner("outcome(memory_handle, memory)") != "SUCCESS"

    def test_stream_ordered_memory(self, owner):
        owner("memory = get('cuMemAllocAsync', 2 * MIB, stream)")
        assert drains(owner)
        found, expected = subset(
            owner("attributes(memory)"),
            memory_type=DEVICE_MEMORY,
            is_managed=0,
            device=0,
            legacy_ipc=0,
            handle_types=0,
            pool=owner("get('cuDeviceGetDefaultMemPool', 0)"),
        )
        assert found == expected
        assert owner("outcome(memory_handle, memory)") != "SUCCESS"
        owner("call('cuMemFreeAsync', memory, stream)")

    def test_registered_memory(self, owner):
        assert owner("word = Word(); attribute(word.host, 'memory_type')") == HOST_MEMORY
        again = owner("status('cuMemHostRegister_v2', word.host, 4096, 0)")
        assert again == "HOST_MEMORY_ALREADY_REGISTERED"

    def test_unknown_pointer_fails_only_the_singular_call(self, owner):
        owner("buffer = ctypes.create_string_buffer(64); p = ctypes.addressof(buffer)")
        found, expected = subset(
            owner("attributes(p)"), context=0, memory_type=0, buffer_id=0, legacy_ipc=0, mapped=0
        )
        assert found == expected
        assert owner("outcome(attribute, p, 'memory_type')") == "INVALID_VALUE"


class TestOrdering:
    def test_read_behind_a_kernel_is_stale_without_a_fence_and_right_with_one(self, owner, reader):
        reader("opened = open_memory(handle)", handle=legacy_handle(owner, 1))
        share_word(owner, reader)
        owner("delay(stream, 500); store(stream, memory); word.write(stream, 1)")
        assert reader("read(opened)") == b"\1"
        assert reader("word.wait(0, 1); read(opened)") == b"\xff"

    def test_wait_compares_a_signed_difference_and_a_host_store_releases_it(self, owner):
        owner("word = Word(); word.wait(stream, 5); word.cell.value = 4")
        assert stays_pending(owner)
        owner("word.cell.value = 2**64 - 1")
        assert stays_pending(owner)
        owner("word.cell.value = 4 | 1 << 62")
        assert drains(owner)

    def test_waiting_stream_holds_up_no_other_process(self, owner, reader):
        owner("word = Word(); word.wait(stream, 1)")
        assert reader("read(allocate(2 * MIB, 1))") == b"\1"
        assert is_pending(owner)

    def test_stream_with_only_an_event_wait_is_not_ready(self, owner):
        owner(
            """
            event = get("cuEventCreate", DISABLE_TIMING)
            delay(other, 500)
            call("cuEventRecord", event, other)
            call("cuStreamWaitEvent", stream, event, 0)
            """
        )
        assert stays_pending(owner)
        assert owner("status('cuEventQuery', event)") == "NOT_READY"
        assert drains(owner)

    @pytest.mark.parametrize(
        ("busy", "expected"), [("blocking", True), ("PER_THREAD_STREAM", True), ("stream", False)]
    )
    def test_legacy_stream_is_not_ready_while_a_blocking_one_is_busy(self, owner, busy, expected):
        owner(f"delay({busy}, 300)")
        assert [is_pending(owner, legacy) for legacy in (0, 1)] == [expected] * 2

    def test_blocking_stream_runs_after_the_legacy_one(self, owner):
        owner(
            """
            ordered, free = Word(), Word()
            delay(0, 500)
            ordered.write(blocking, 1)
            free.write(stream, 1)
            """
        )
        assert owner("time.sleep(0.1); ordered.cell.value, free.cell.value") == (0, 1)
        assert eventually(lambda: owner("ordered.cell.value") == 1)

    def test_ipc_event_orders_two_processes(self, owner, reader):
        reader("event = open_event(handle)", handle=event_handle(owner))
        owner("delay(stream, 500); call('cuEventRecord', event, stream)")
        reader("call('cuStreamWaitEvent', stream, event, 0)")
        assert stays_pending(reader)
        assert drains(reader)

    def test_wait_on_a_dead_process_ipc_event_never_ends(self, lab):
        victim, waiter = lab.spawn(), lab.spawn()
        waiter("event = open_event(handle)", handle=event_handle(victim))
        victim("Word().wait(stream, 1); call('cuEventRecord', event, stream)")
        waiter("call('cuStreamWaitEvent', stream, event, 0)")
        victim.kill()
        assert not eventually(lambda: not is_pending(waiter), seconds=0.5)

    def test_launch_blocking_makes_a_kernel_synchronous(self, lab):
        child = lab.spawn(env={"CUDA_LAUNCH_BLOCKING": "1"})
        assert child("delay(stream, 200); status('cuStreamQuery', stream)") == "SUCCESS"


CALLS = {
    "free": "call('cuMemFree_v2', memory)",
    "close": "call('cuIpcCloseMemHandle', opened)",
    "unregister": "call('cuMemHostUnregister', word.host)",
    "map": "vmm_map(physical, 2 * MIB)",
    "unmap": "call('cuMemUnmap', mapped, 2 * MIB)",
    "allocate": "get('cuMemAlloc_v2', 2 * MIB)",
    "open": "open_memory(unopened)",
    "register": "Word()",
    "event": "call('cuEventRecord', event, other), status('cuEventQuery', event)",
}


@pytest.fixture
def caller(owner, reader):
    """A process with all that CALLS need."""
    reader(
        """
        memory, opened, word = allocate(2 * MIB), open_memory(handle), Word()
        physical, mapped = vmm_create(2 * MIB), vmm_map(vmm_create(2 * MIB), 2 * MIB)
        event = get("cuEventCreate", DISABLE_TIMING)
        """,
        handle=legacy_handle(owner),
        unopened=legacy_handle(owner),
    )
    return reader


class TestBlocking:
    @pytest.mark.parametrize("name", ["free", "close", "unregister"])
    def test_call_waits_for_all_work(self, caller, name):
        caller(f"delay(stream, 300); {CALLS[name]}")
        assert not is_pending(caller)

    @pytest.mark.parametrize("name", ["map", "unmap", "allocate", "open", "register"])
    def test_call_waits_for_no_work(self, caller, name):
        caller(f"delay(stream, 300); {CALLS[name]}")
        assert is_pending(caller)

    @pytest.mark.parametrize("name", ["close", "unregister"])
    def test_waiting_call_stalls_launches_from_other_threads(self, caller, name):
        seconds = caller(
            f"""
            delay(stream, 600)
            thread = in_thread(lambda: {CALLS[name]})
            time.sleep(0.15)
            began = time.monotonic()
            delay(other, 0)
            seconds = time.monotonic() - began
            thread.join()
            seconds
            """
        )
        assert seconds > 0.15


class TestCapture:
    @pytest.mark.parametrize(
        ("name", "mode", "expected"),
        [
            ("event", "GLOBAL", "STREAM_CAPTURE_INVALIDATED"),
            ("event", "RELAXED", "SUCCESS"),
            ("unregister", "GLOBAL", "STREAM_CAPTURE_INVALIDATED"),
            ("unregister", "RELAXED", "SUCCESS"),
            ("close", "GLOBAL", "SUCCESS"),
            ("map", "GLOBAL", "SUCCESS"),
            ("unmap", "GLOBAL", "SUCCESS"),
        ],
    )
    def test_which_calls_break_another_threads_capture(self, caller, name, mode, expected):
        ended, outcomes = caller(
            f"""
            outcomes = []
            def meddle():
                call("cuThreadExchangeStreamCaptureMode", byref(c_int({mode})))
                outcomes.append(outcome(lambda: ({CALLS[name]})))
            call("cuStreamBeginCapture_v2", stream, GLOBAL)
            delay(stream, 0)
            in_thread(meddle).join()
            status("cuStreamEndCapture", stream, byref(c_void_p())), outcomes
            """
        )
        assert ended == expected
        assert outcomes == ["SUCCESS"] or expected != "SUCCESS"

    def test_write_value_is_captured_and_not_run(self, owner):
        states = owner(
            """
            word, states = Word(), [c_int(), c_int()]
            call("cuStreamBeginCapture_v2", stream, GLOBAL)
            word.write(stream, 1)
            call("cuStreamIsCapturing", stream, byref(states[0]))
            call("cuStreamEndCapture", stream, byref(c_void_p()))
            call("cuStreamIsCapturing", stream, byref(states[1]))
            call("cuCtxSynchronize")
            [state.value for state in states]
            """
        )
        assert states == [1, 0]
        assert owner("word.cell.value") == 0
