"""Builds C and C++ programs against the installed cudashare and torch, and finds the Rust ones."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from . import machine

STRICT = ["-Wall", "-Wextra", "-Werror"]
_programs = tempfile.TemporaryDirectory(prefix="cudashare-native-")


def package(process):
    return Path(process("cudashare.__file__")).parent


class Installation(NamedTuple):
    version: str
    package: Path
    libtorch: Path
    cxx11_abi: int
    standard: int


@functools.cache
def installation(version):
    """What a program needs to know of an environment. Importing its torch would take seconds."""
    code = "import importlib.util as u\nfor m in 'cudashare', 'torch': print(u.find_spec(m).origin)"
    found = subprocess.check_output([machine.python(version), "-c", code], text=True)
    package, libtorch = (Path(line).parent for line in found.splitlines())
    # c10::Device's constructor, from a string of the old ABI.
    abi = b"_ZN3c106DeviceC1ERKSs" not in (libtorch / "lib/libc10.so").read_bytes()
    return Installation(version, package, libtorch, int(abi), 20 if version == "2.16" else 17)


@functools.cache
def build(compiler, source, package, *flags):
    output = Path(tempfile.mkdtemp(dir=_programs.name)) / "program"
    ours = [f"-I{package}/include", f"-L{package}", f"-Wl,-rpath,{package}", "-lcudashare"]
    subprocess.run([compiler, *STRICT, source, "-o", output, *ours, *flags], check=True)
    return output


def build_with_libtorch(source, torch, *more):
    """Links the libtorch of a process, or of an installation."""
    _, package, root, abi, standard = installation(torch.version)
    flags = [f"-std=c++{standard}", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-isystem{root}/include"]
    flags += [f"-isystem{root}/include/torch/csrc/api/include", f"-L{root}/lib"]
    flags += [f"-Wl,-rpath,{root}/lib,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    return build("c++", source, package, *flags, *more)


def build_with_driver(source, process):
    """A C program that links the CUDA driver that a process uses, and no torch."""
    site = Path(process("torch.__path__[0]")).parent
    header = next(site.glob("nvidia/*/include/cuda.h"), Path("/usr/local/cuda/include/cuda.h"))
    driver = process(
        "driver.start(); next(l.split()[-1] for l in open('/proc/self/maps') if '/libcuda.so' in l)"
    )
    return build("cc", source, package(process), f"-isystem{header.parent}", driver)


def find_cmake():
    return shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@functools.cache
def build_project(project, version):
    """A program by its CMakeLists.txt or, where there is no CMake, from its one source."""
    theirs, output = installation(version), tempfile.mkdtemp(dir=_programs.name)
    if not find_cmake():
        return build_with_libtorch(project / f"{project.name}.cpp", theirs)
    options = [f"-DCMAKE_PREFIX_PATH={theirs.package}/share/cmake", f"-DLIBTORCH={theirs.libtorch}"]
    options += [f"-DCXX11_ABI={theirs.cxx11_abi}", f"-DCMAKE_CXX_STANDARD={theirs.standard}"]
    options += [f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}"]
    subprocess.run([find_cmake(), "-S", project, "-B", output, *options], check=True)
    subprocess.run([find_cmake(), "--build", output], check=True)
    return Path(output, project.name)


def rust(name):
    """The command for one of the crate's examples."""
    program = machine.ROOT / "target/debug/examples" / name
    if not program.exists():
        pytest.skip(f"the Rust program {name} is not built; `make rust-test` builds it")
    # Built together, they all link libtorch if one does.
    if "2.11" not in machine.interpreters():
        return [program]
    libraries = installation("2.11").libtorch / "lib"
    return ["sh", "-c", 'LD_LIBRARY_PATH="$0:$LD_LIBRARY_PATH" exec "$@"', libraries, program]


@contextlib.contextmanager
def running(backend, *command, container=False):
    """A program with pipes, which must end well once the block does and its input is closed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*machine.prefix(backend, container), *command], **pipes) as child:
        try:
            yield child
            child.stdin.close()
            assert child.wait(30) == 0
        finally:
            child.kill()
