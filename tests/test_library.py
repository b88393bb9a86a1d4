"""libcudashare.so, in programs with no Python."""

import subprocess
from pathlib import Path

import pytest

from harness import machine, native
from harness.machine import on_host

NATIVE = Path(__file__).with_name("native")
RELAY = """
def forward(self, token: str) -> str:
    x = torch.ops.cudashare.open(token)
    x.copy_(x.cpu() + 1)
    return torch.ops.cudashare.share(x)
"""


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


@pytest.mark.parametrize("version", ["2.1", "2.11"])
def test_a_libtorch_program_uses_the_operators(backend, borrow, owner, version, tmp_path):
    theirs = borrow("reader", version)
    program = native.build_with_libtorch(NATIVE / "relay.cpp", theirs)

    model = str(tmp_path / "relay.pt")
    theirs("m = torch.jit.ScriptModule(); m.define(source); m.save(path)", source=RELAY, path=model)
    token = owner("x = place(torch.tensor([1, 2])); cudashare.share(x)")
    command = [*machine.prefix(backend), program, model, token]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        returned = child.stdout.readline()
        maps = Path(f"/proc/{child.pid}/maps").read_text()
        assert owner(
            "y = cudashare.open(t); read(x), y.data_ptr() == x.data_ptr()", t=returned
        ) == ([2, 3], True)
    assert child.returncode == 0
    assert f"shim-torch{version}-abi" in maps and "libpython" not in maps


@on_host
def test_a_library_loaded_after_python_uses_pythons_core_and_a_second_core_refuses(spawn):
    process = spawn()
    assert process("ctypes.CDLL('libcudashare.so').cudashare_load_ops()") == 0
    process("second = ctypes.CDLL(path)", path=str(native.package(process) / "libcudashare.so"))
    process("second.cudashare_last_error.restype = ctypes.c_char_p")
    status, message = process("second.cudashare_load_ops(), second.cudashare_last_error()")
    assert status == 1 and b"another copy of the cudashare core" in message
    assert process("peek(cudashare.open(cudashare.share(filled(2))))") == {2}
