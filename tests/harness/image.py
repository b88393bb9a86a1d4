"""A small file system for `docker import`: this machine's Python and shell, and their libraries.

Its `python` finds the packages of whatever environment is mounted at `PACKAGES`.
"""

import io
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

PACKAGES, GPU, TEAM, TEAM_GID = "/opt/packages", "/gpu", "/team", 4242
VENV = "/opt/venv"
SITE = f"{VENV}/lib/python{sysconfig.get_python_version()}/site-packages"
# What a manylinux wheel may expect of its system.
SYSTEM = "libstdc++.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libz.so.1"
UNNEEDED = re.compile(r"/(test|(site|dist)-packages|config-3[^/]*|idlelib|ensurepip)$|\.opt-\d")


def _libraries(programs):
    env = {**os.environ, "LD_PRELOAD": SYSTEM}
    listing = subprocess.run(["ldd", *programs], env=env, capture_output=True, text=True).stdout
    return set(re.findall(r"(/\S+) \(0x", listing))


def _add(archive, path, text="", **fields):
    entry = tarfile.TarInfo(path.lstrip("/"))
    entry.size = len(text)
    for name, value in fields.items():
        setattr(entry, name, value)
    archive.addfile(entry, io.BytesIO(text.encode()))


def write(path, packages=()):
    """Writes the tar file. `packages` are folders that it has installed."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    programs = ["/bin/sh", python]
    with tarfile.open(path, "w", dereference=True) as archive:
        for file in *programs, *_libraries([*programs, *library.glob("lib-dynload/*.so")]):
            archive.add(file)
        archive.add(library, filter=lambda entry: None if UNNEEDED.search(entry.name) else entry)
        for package in packages:
            archive.add(package, f"{SITE}/{package.name}")
        _add(archive, f"{VENV}/bin/python", type=tarfile.SYMTYPE, linkname=str(python))
        _add(archive, f"{VENV}/pyvenv.cfg", f"home = {python.parent}\n")
        _add(archive, f"{SITE}/mounted.pth", f"{PACKAGES}\n")
        _add(archive, "/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
        # A new volume takes the group and mode of the folder that it is first mounted on.
        for folder, mode, gid in ("/tmp", 0o1777, 0), (GPU, 0o777, 0), (TEAM, 0o2770, TEAM_GID):
            _add(archive, folder, type=tarfile.DIRTYPE, mode=mode, gid=gid)
