"""On the simulator, torch succeeds and fails where it does for users."""

import signal

import pytest

from harness import machine
from harness.process import Process

EXPORT = """
import pickle, torch
from torch.multiprocessing.reductions import reduce_tensor

tensor = torch.arange(4.0).cuda()
pickle.dumps(reduce_tensor(tensor))
"""

REBUILD = """
import pickle, torch

rebuild, arguments = pickle.loads(message)
tensor = rebuild(*arguments)
tensor.cpu().tolist()
"""


def test_torch_shares_from_2_1_to_2_5():
    with Process("sim", "2.1") as producer, Process("sim", "2.5") as consumer:
        assert consumer(REBUILD, message=producer(EXPORT)) == [0, 1, 2, 3]
        consumer("tensor.copy_(torch.ones(4)); torch.cuda.synchronize(); del tensor")
        assert producer("tensor.cpu().tolist()") == [1, 1, 1, 1]
        assert (consumer.exit(), producer.exit()) == (0, 0)


def test_torch_cannot_share_from_2_5_to_2_1():
    with Process("sim", "2.5") as producer, Process("sim", "2.1") as consumer:
        error = consumer.error(REBUILD, message=producer(EXPORT))
        assert "incorrect handle size" in error.message
        producer.exit()  # So that torch removes its counter file from /dev/shm.


def test_cpu_read_of_a_device_pointer_crashes():
    with Process("sim", machine.default_version()) as process:
        process("import ctypes, resource, torch; tensor = torch.ones(4).cuda()")
        process("resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
        with pytest.raises(EOFError):
            process("ctypes.string_at(tensor.data_ptr(), 4)")
        assert process.exit() == -signal.SIGSEGV


@pytest.mark.parametrize("version", machine.VERSIONS)
def test_kernel_launch_fails_loudly(version, capfd):
    with Process("sim", version) as process:
        process("import torch; tensor = torch.ones(4).cuda()")
        assert "operation not supported" in process.error("tensor + 1").message
        assert "the simulator runs none" in capfd.readouterr().err
        assert process("tensor.cpu().tolist()") == [1, 1, 1, 1]
