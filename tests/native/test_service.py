"""examples/service: a saved TorchScript model, served by C++ with no Python, answers Python."""

import functools
import itertools
import subprocess
from pathlib import Path

import pytest

from harness import machine, native
from harness.machine import VERSIONS, on_host

SERVICE = machine.ROOT / "examples/service"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Saved under the oldest torch that is here."""

    @functools.cache
    def save():
        path = tmp_path_factory.mktemp("service") / "model.pt"
        oldest = next(iter(machine.interpreters()))
        subprocess.run([machine.python(oldest), SERVICE / "save_model.py", path], check=True)
        return path

    return save


@pytest.mark.parametrize(
    ("backend", "version"), [("host", "2.11"), *itertools.product(["sim", "gpu"], VERSIONS)]
)
def test_the_service_answers_a_client_on_another_torch(backend, borrow, model, version):
    program = native.build_project(SERVICE, version)
    other = "2.1" if version == "2.11" else "2.11"
    client = borrow("owner", other if other in machine.interpreters() else version)
    # The simulator runs no kernel, so there the frames are on its GPU and the model is not.
    device = "cuda" if backend == "gpu" else "cpu"
    with native.running(backend, program, model(), device) as service:
        assert service.stdout.readline() == f"serving on {device}\n"
        maps = Path(f"/proc/{service.pid}/maps").read_text()
        output = client(
            """
            import io, runpy
            with contextlib.redirect_stdout(io.StringIO()) as output:
                runpy.run_path(path, run_name="__main__")
            output.getvalue()
            """,
            path=str(SERVICE / "client.py"),
        )
        assert service.stdout.readline() == "answered 8 requests\n"
    frames = "cpu" if backend == "host" else "cuda"
    assert output.splitlines() == [
        f"{rows} gives {2 * rows + 1}, as ({rows}, 4) on {frames}" for rows in range(1, 9)
    ]
    assert f"cudashare/shims/shim-torch{version}-abi" in maps and "libpython" not in maps


@on_host
@pytest.mark.parametrize(("wanted", "found"), [("", True), ("0.1", True), ("999", False)])
def test_cmake_finds_the_package_by_its_version(camera, tmp_path, wanted, found):
    if not native.find_cmake():
        pytest.skip("CMake is not installed here")
    lines = ["cmake_minimum_required(VERSION 3.18)", "project(p NONE)"]
    lines += [f"find_package(cudashare {wanted} REQUIRED)"] * 2
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    prefix = f"-DCMAKE_PREFIX_PATH={camera('cudashare.cmake_prefix_path')}"
    done = subprocess.run([native.find_cmake(), "-S", tmp_path, "-B", tmp_path / "build", prefix])
    assert (done.returncode == 0) == found
