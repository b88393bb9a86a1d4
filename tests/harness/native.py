"""Builds C and C++ programs against the installed cudashare and torch."""

import functools
import subprocess
import tempfile
from pathlib import Path

_programs = tempfile.TemporaryDirectory(prefix="cudashare-native-")


def package(process):
    return Path(process("cudashare.__file__")).parent


@functools.cache
def build(compiler, source, package, *flags):
    output = Path(tempfile.mkdtemp(dir=_programs.name)) / "program"
    ours = [f"-I{package}/include", f"-L{package}", f"-Wl,-rpath,{package}", "-lcudashare"]
    strict = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run([compiler, *strict, source, "-o", output, *ours, *flags], check=True)
    return output


def build_with_libtorch(source, process, *more):
    """Links the libtorch that a process has imported."""
    root, abi = process("torch.__path__[0], int(torch.compiled_with_cxx11_abi())")
    flags = ["-std=c++20" if process.version == "2.16" else "-std=c++17"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-isystem{root}/include"]
    flags += [f"-isystem{root}/include/torch/csrc/api/include", f"-L{root}/lib"]
    flags += [f"-Wl,-rpath,{root}/lib,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    return build("c++", source, package(process), *flags, *more)
