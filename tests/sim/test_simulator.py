"""What the simulator promises beyond the driver's behaviour: its runner, settings and thrift."""

import os
import subprocess
from contextlib import closing

import pytest

from harness import machine

from .driver import MIB
from .lab import Lab

UUIDS = ["GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf", "GPU-b1b2b3b4-b5b6-b7b8-b9ba-bbbcbdbebfc0"]


@pytest.fixture
def lab():
    with closing(Lab("sim")) as lab:
        yield lab


def test_run_becomes_the_command():
    command = [*machine.prefix("sim"), "sh", "-c", "echo $$; exit 3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert int(child.stdout.read()) == child.pid
    assert child.returncode == 3


@pytest.mark.parametrize(
    ("visible", "gpus"),
    [
        ("0,1", [0, 1]),
        ("1,0", [1, 0]),
        ("1", [1]),
        ("1,7,0", [1]),
        (f"{UUIDS[1]},{UUIDS[0]}", [1, 0]),
        ("GPU-b1b2", [1]),
    ],
)
def test_visible_devices_choose_and_order_the_devices(lab, visible, gpus):
    child = lab.spawn(cuda=False, env={"CUDA_VISIBLE_DEVICES": visible})
    assert child("uuids()") == [UUIDS[gpu] for gpu in gpus]


def test_memory_stays_on_its_device_whatever_the_ordinal(lab):
    owner = lab.spawn(env={"CUDA_VISIBLE_DEVICES": "1"})
    handle = owner("memory_handle(allocate(MIB, 1))")
    blind = lab.spawn(env={"CUDA_VISIBLE_DEVICES": "0"})
    assert blind("outcome(open_memory, handle)", handle=handle) == "INVALID_DEVICE"
    reader = lab.spawn(env={"CUDA_VISIBLE_DEVICES": "0,1", "CUDASIM_LACKS": "peers"})
    assert reader("outcome(open_memory, handle)", handle=handle) == "PEER_ACCESS_UNSUPPORTED"
    reader("start(1); opened = open_memory(handle)")
    assert reader("read(opened), attribute(opened, 'device')") == (b"\1", 1)


def test_a_handle_opens_from_a_peer_and_tells_its_own_device(lab):
    handle = lab.spawn(env={"CUDA_VISIBLE_DEVICES": "1"})("memory_handle(allocate(MIB, 1))")
    code = "a = open_memory(handle); read(a), attribute(a, 'device'), access(a), contexts()"
    assert lab.spawn()(code, handle=handle) == (b"\1", 1, 3, [0])


@pytest.mark.parametrize(
    ("memory", "grant"),
    [
        ("allocate(MIB)", "call('cuCtxEnablePeerAccess', context, 0)"),
        ("vmm_map(vmm_create(2 * MIB), 2 * MIB)", "vmm_grant(memory, 2 * MIB, 1)"),
    ],
)
def test_a_kernel_faults_on_another_gpus_memory_unless_it_was_given_access(lab, memory, grant):
    touch = "store(0, memory); status('cuCtxSynchronize')"
    granted, refused = lab.spawn(), lab.spawn(env={"CUDASIM_LACKS": "peers"})
    for child in granted, refused:
        child(f"memory = {memory}; start(1)")
    assert granted(f"before = access(memory); {grant}; before, access(memory)") == (0, 3)
    assert granted(touch) == "SUCCESS"
    assert refused.error(grant).message in ["PEER_ACCESS_UNSUPPORTED", "INVALID_DEVICE"]
    assert refused(touch) == "ILLEGAL_ADDRESS"


def test_another_gpus_mapping_is_copied_only_with_access_or_with_both_contexts(lab):
    child = lab.spawn()
    child("far = vmm_map(vmm_create(2 * MIB), 2 * MIB); second = start(1); near = allocate(MIB)")
    plain = "status('cuMemcpyDtoDAsync_v2', near, far, 8, 0)"
    assert child(plain) == "INVALID_VALUE"
    assert child("status('cuMemcpyPeerAsync', near, second, far, context, 8, 0)") == "SUCCESS"
    assert child(f"vmm_grant(far, 2 * MIB, 1); {plain}") == "SUCCESS"


def test_mig_instances_differ_only_in_the_second_version_of_their_uuid(lab):
    child = lab.spawn(env={"CUDASIM_MIG": "1"})
    child("cards = [ctypes.create_string_buffer(16) for _ in range(2)]")
    child("for device, card in enumerate(cards): call('cuDeviceGetUuid', card, device)")
    code = "cards[0].raw == cards[1].raw, len(set(uuids())), get('cuDeviceCanAccessPeer', 0, 1)"
    assert child(code) == (True, 2, 0)


@pytest.mark.parametrize(
    ("lacks", "attribute", "use"),
    [
        ("vmm", 102, "vmm_create(2 * MIB, 0)"),
        ("descriptors", 103, "vmm_create(2 * MIB)"),
        ("rdma", 110, "vmm_create(2 * MIB, rdma=True)"),
        ("ipc", 125, "memory_handle(allocate(MIB))"),
        ("registration", 99, "Word()"),
        ("stream_ops", 122, "Word().write(stream, 1)"),
        ("stream_ops", 122, "Word().wait(stream, 0)"),
    ],
)
def test_a_lacking_capability_shows_in_its_attribute_and_its_calls(lab, lacks, attribute, use):
    code = f"get('cuDeviceGetAttribute', {attribute}, 0), outcome(lambda: {use})"
    assert lab.spawn()(code) == (1, "SUCCESS")
    for claims in 0, 1:
        child = lab.spawn(env={"CUDASIM_LACKS": lacks, "CUDASIM_CLAIMS_ALL": str(claims)})
        assert child(code) == (claims, "NOT_SUPPORTED")


def test_a_mapping_of_freed_memory_can_be_set_to_block_the_next_open(lab):
    owner, reader = lab.spawn(), lab.spawn(env={"CUDASIM_STILL_MAPPED": "1"})
    reader("stale = open_memory(h)", h=owner("a = allocate(MIB); memory_handle(a)"))
    handle = owner("call('cuMemFree_v2', a); memory_handle(allocate(MIB, 2))")
    assert reader("outcome(open_memory, h)", h=handle) == "ALREADY_MAPPED"
    assert reader("call('cuIpcCloseMemHandle', stale); read(open_memory(h))") == b"\2"


def test_settings_give_the_count_and_size_of_the_devices(lab):
    child = lab.spawn(env={"CUDASIM_GPUS": "3", "CUDASIM_MEMORY_MIB": "1024"})
    assert child("len(set(uuids())), free_bytes()") == (3, (1024 - 520) * MIB)


def test_delay_setting_holds_back_every_operation(lab):
    child = lab.spawn(env={"CUDASIM_DELAY_US": "200000"})
    assert child("began = time.monotonic(); allocate(MIB); time.monotonic() - began") >= 0.2


def test_memory_of_a_killed_process_is_deleted_and_allocated_again(lab):
    victim, survivor = lab.spawn(), lab.spawn()
    victim("allocate(10 << 30)")
    assert survivor("outcome(allocate, 10 << 30)") == "OUT_OF_MEMORY"
    victim.kill()
    survivor("call('cuMemFree_v2', allocate(10 << 30))")
    assert len(os.listdir(lab.directory.name)) == 1  # The survivor's context.


def test_forked_child_does_not_keep_its_parents_memory(lab):
    parent, watcher = lab.spawn(), lab.spawn()
    before = watcher("free_bytes()")
    parent(
        """
        memory = allocate(64 * MIB)
        out, into = os.pipe()
        if os.fork() == 0:
            os.close(into)
            os.read(out, 1)
            os._exit(0)
        call("cuMemFree_v2", memory)
        """
    )
    assert watcher("free_bytes()") == before


def test_unmapping_memory_that_queued_work_needs_faults_the_context(lab):
    answer = lab.spawn()(
        """
        memory, word = vmm_map(vmm_create(2 * MIB), 2 * MIB), Word()
        word.wait(stream, 1)
        store(stream, memory)
        call("cuMemUnmap", memory, 2 * MIB)
        word.release()
        status("cuStreamSynchronize", stream)
        """
    )
    assert answer == "ILLEGAL_ADDRESS"


def test_operations_leak_no_memory_fds_or_threads(lab):
    child = lab.spawn()
    child(
        """
        word = Word()
        def usage_after(rounds):
            for i in range(rounds):
                event = get("cuEventCreate", DISABLE_TIMING)
                word.write(stream, i)
                call("cuEventRecord", event, stream)
                call("cuStreamWaitEvent", other, event, 0)
                call("cuEventDestroy_v2", event)
                if i % 500 == 0:
                    passing = get("cuStreamCreate", 0)
                    word.write(passing, i)
                    call("cuStreamDestroy_v2", passing)
                    call("cuMemFree_v2", allocate(MIB))
            call("cuCtxSynchronize")
            time.sleep(0.2)
            with open("/proc/self/statm") as statm:
                resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")
            return resident, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
        """
    )
    resident, *counts = child("usage_after(5000)")
    child.start("usage_after(100_000)")
    later_resident, *later_counts = child.result(timeout=120)
    assert later_counts == counts
    assert later_resident - resident < MIB
