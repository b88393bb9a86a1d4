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
    reader = lab.spawn(env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert reader("outcome(open_memory, handle)", handle=handle) == "PEER_ACCESS_UNSUPPORTED"
    reader("start(1); opened = open_memory(handle)")
    assert reader("read(opened), attribute(opened, 'device')") == (b"\1", 1)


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
