"""Turns moves.cu into moves.ptx. `make kernel` runs it with the NVRTC of CUDA 12.0.

Every CUDA 12 driver can compile what that release writes, for every GPU that it supports.
"""

import ctypes
import hashlib
import re
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

SOURCE = Path(__file__).with_name("moves.cu")
PTX = SOURCE.with_suffix(".ptx")
OPTIONS = [b"--gpu-architecture=compute_50", b"--std=c++17", b"--ftz=false"]


def stamp():
    """The first line of a fresh moves.ptx."""
    digest = hashlib.sha256(b" ".join([*OPTIONS, SOURCE.read_bytes()])).hexdigest()
    return f"// Made by `make kernel` from moves.cu, {digest[:16]}. Do not edit.\n"


def main():
    import nvidia.cuda_nvrtc

    folder = Path(nvidia.cuda_nvrtc.__path__[0]) / "lib"
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    nvrtc, program = ctypes.CDLL(str(folder / "libnvrtc.so.12")), c_void_p()

    def fetch(what):
        size = c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    nvrtc.nvrtcCreateProgram(byref(program), SOURCE.read_bytes(), b"moves.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (c_char_p * len(OPTIONS))(*OPTIONS))
    sys.stderr.write(fetch("ProgramLog"))
    if failed:
        sys.exit(f"NVRTC gave error {failed}")
    # The constants of NVRTC's built-in header, which nothing uses.
    text = re.sub(r"(?m)^\.global .*2nv6target.*\n", "", fetch("PTX"))
    PTX.write_text(stamp() + text.rstrip() + "\n")


if __name__ == "__main__":
    main()
