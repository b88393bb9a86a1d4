"""libcudashare.so, and what loading the core does to a process."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import machine, native
from harness.machine import VERSIONS, on_host, on_sim

NATIVE = Path(__file__).parent


@on_host
def test_a_c_program_loads_the_library_with_nothing_else(borrow):
    program = native.build("cc", NATIVE / "no_torch.c", native.package(borrow("owner", None)))
    assert subprocess.check_output([program], text=True).startswith(
        "1 1 UnsupportedError: this process has not loaded libtorch_cpu.so"
    )
    needed = subprocess.check_output(["ldd", program], text=True)
    libraries = [line.split()[0] for line in needed.splitlines()]
    assert "libcudashare.so" in libraries
    assert not [
        name for name in libraries if name.startswith(("libpython", "libcuda.", "libtorch"))
    ]


@on_host
def test_the_c_abi_works_and_refuses_bad_input(backend, camera):
    program = native.build("cc", NATIVE / "abi.c", native.package(camera), "-std=c99", "-pedantic")
    subprocess.run([*machine.prefix(backend), program], check=True, timeout=60)


@on_host
def test_both_builds_export_exactly_what_the_header_declares(camera):
    package = native.package(camera)
    header = re.sub(
        r"/\*.*?\*/", "", (package / "include/cudashare.h").read_text(), flags=re.DOTALL
    )
    for library in "libcudashare.so", "_core.abi3.so":
        symbols = subprocess.check_output(
            ["nm", "-D", "--defined-only", package / library], text=True
        )
        assert {*re.findall(r" (cudashare_\w+)", symbols)} == {
            *re.findall(r"(cudashare_\w+)\(", header)
        }


@pytest.mark.parametrize("version", VERSIONS)
@on_sim
def test_importing_starts_no_thread_and_no_cuda(spawn, version):
    process = spawn(version, setup="import os, sys, torch\nfrom sim import driver")
    process(
        """
        def state():
            try:
                driver.get("cuDeviceGetCount")
                started = True
            except driver.CudaError:
                started = False
            return len(os.listdir("/proc/self/task")), started, "torch._dynamo" in sys.modules
        """
    )
    threads, *others = before = process("state()")
    assert others == [False, False]
    assert process("import cudashare; state()") == before
    # The control: the first use starts both.
    after = process("x = cudashare.empty(1, dtype='uint8', device='cuda'); state()")
    assert after[0] > threads and after[1]


@on_host
def test_a_library_loaded_after_python_uses_pythons_core_and_a_second_core_refuses(spawn):
    process = spawn()
    assert process("ctypes.CDLL('libcudashare.so').cudashare_load_ops()") == 0
    process("second = ctypes.CDLL(path)", path=str(native.package(process) / "libcudashare.so"))
    process("second.cudashare_last_error.restype = ctypes.c_char_p")
    status, message = process("second.cudashare_load_ops(), second.cudashare_last_error()")
    assert status == 1 and b"another copy of the cudashare core" in message
    assert process("peek(cudashare.open(cudashare.share(filled(2))))") == {2}
