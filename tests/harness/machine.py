"""What this machine can run: its back ends and its torch versions."""

import functools
import glob
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
on_cuda = pytest.mark.parametrize("backend", ["sim", "gpu"])
on_host = pytest.mark.parametrize("backend", ["host"])
on_sim = pytest.mark.parametrize("backend", ["sim"])
on_gpu = pytest.mark.parametrize("backend", ["gpu"])
VERSIONS = ["2.1", "2.3", "2.5", "2.11", "2.16"]
# An ordinary user makes namespaces inside a user namespace of its own.
UNSHARE = ["unshare", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
CONTAINER = [
    *UNSHARE,
    "--pid",
    "--mount",
    "--ipc",
    "--net",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@functools.cache
def interpreters():
    """Python by torch version: those of `make venvs`, or else the one that runs the tests."""
    wanted = os.environ.get("TORCH", "").split() or VERSIONS
    found = {v: ROOT / f".venvs/torch-{v}/bin/python" for v in wanted}
    found = {v: str(python) for v, python in found.items() if python.exists()}
    if found:
        return found
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return {}
    return {".".join(version.split(".")[:2]): sys.executable}


def default_version():
    return "2.11" if "2.11" in interpreters() else next(iter(interpreters()), "2.11")


def python(version):
    """The interpreter for a torch version. `None` asks for one that needs no torch."""
    if version is None:
        return sys.executable
    if version not in interpreters():
        pytest.skip(f"torch {version} is not installed here; `make venvs` installs it")
    return interpreters()[version]


def succeeds(command):
    try:
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    except FileNotFoundError:
        return False


def _find_python(version):
    """`CUDASHARE_PYTHONS` may name folders to look in first, as PATH does."""
    pyenv = glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin"))
    folders = [os.getenv("CUDASHARE_PYTHONS"), *pyenv, os.getenv("PATH")]
    found = shutil.which(f"python{version}", path=os.pathsep.join(filter(None, folders)))
    if not (found and succeeds([found, "-c", ""])):
        pytest.skip(f"this machine has no Python {version}")
    return found


def program(folder, text, version=None):
    """The command for a program that needs only cudashare, under that version of Python or ours."""
    (folder / "program.py").write_text(text)
    # The core suits every Python, and the rest of this one's packages may not.
    (folder / "cudashare").symlink_to(Path(importlib.util.find_spec("cudashare").origin).parent)
    return [_find_python(version) if version else sys.executable, "-B", folder / "program.py"]


@functools.cache
def has_gpu():
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return succeeds([sys.executable, "-c", probe])


@functools.cache
def has_containers():
    return succeeds([*CONTAINER, "true"])


def prefix(backend, container=False):
    """The words that go before a command to run it on a back end."""
    if backend == "gpu" and not has_gpu():
        pytest.skip("this machine has no GPU")
    if container and not has_containers():
        pytest.skip("this user may not create namespaces with unshare")
    words = {
        "host": ["env", "CUDA_VISIBLE_DEVICES="],
        "sim": [str(ROOT / "tests/sim/run")],
        "gpu": [],
    }[backend]
    return words + (CONTAINER if container else [])
