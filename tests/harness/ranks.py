"""The ranks of one real `mpiexec`, each of which runs the code that a test sends it."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from . import machine
from .process import WORKER, Process

# Open MPI refuses root, and more ranks than cores. Neither MPI may pin a rank to a core.
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # As in a container: a receiver cannot take a message out of its sender's memory.
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
RANK = """
import runpy, socket, sys
from mpi4py import MPI

link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
link.send(bytes([MPI.COMM_WORLD.rank]))
sys.argv[1] = str(link.detach())
runpy.run_path(sys.argv[2], run_name="__main__")
"""


def launcher(backend, flavour, count):
    """The words that start Python on that many ranks: from `make test`'s MPI, or the machine's."""
    programs = machine.ROOT / ".venvs" / flavour / "bin"
    mpiexec, python, path = programs / "mpiexec", programs / "python", [Process._path()]
    if mpiexec.exists():
        with_torch = Path(machine.python(machine.default_version())).parents[1]
        path += map(str, with_torch.glob("lib/*/site-packages"))
    else:
        mpiexec, python = shutil.which("mpiexec"), sys.executable
        if not mpiexec or not importlib.util.find_spec("mpi4py"):
            pytest.skip("mpi4py or mpiexec is not installed here; `make test` installs them")
        is_mpich = b"HYDRA" in subprocess.check_output([mpiexec, "--version"])
        if is_mpich != (flavour == "mpich"):
            pytest.skip(f"this machine's MPI is not {flavour}; `make test` installs both")
    settings = {**SETTINGS, "PYTHONPATH": os.pathsep.join(path)}
    settings = [f"{name}={value}" for name, value in settings.items()]
    return [*machine.prefix(backend), "env", *settings, mpiexec, "-n", str(count), python]


class Rank(Process):
    def __init__(self, job, link):
        self.job, self.child, self.unanswered = job, job.child, 0
        self.channel = Connection(link.detach())

    def kill(self):
        self.job.stop()


class Job(list):
    """`job("rank + 1")` runs code on every rank at once, and returns their values."""

    def __init__(self, backend, flavour, count):
        command = launcher(backend, flavour, count)
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door:
            door.bind(f"{folder}/door")
            door.listen()
            door.settimeout(120)
            self.child = subprocess.Popen(
                [*command, "-c", RANK, f"{folder}/door", WORKER], stdin=subprocess.DEVNULL
            )
            try:
                links = [door.accept()[0] for _ in range(count)]
            except BaseException:
                self.stop()
                raise
        self.extend(Rank(self, link) for link in sorted(links, key=lambda link: link.recv(1)))

    def __call__(self, code, **names):
        return self.each(dict.fromkeys(range(len(self)), code), **names)

    def each(self, code_by_rank, **names):
        """Runs each rank's own code at once. A failure stops the job, as others may wait for it."""
        for rank, code in code_by_rank.items():
            self[rank].start(code, **names)
        try:
            return [self[rank].result() for rank in code_by_rank]
        except BaseException:
            self.stop()
            raise

    def exit(self):
        for rank in self:
            rank.channel.close()
        return self.child.wait(60)

    def stop(self):
        self.child.terminate()
        self.child.wait()
