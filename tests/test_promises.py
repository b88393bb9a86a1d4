"""What an earlier release made still opens, and what it offered is still there."""

import contextlib
import json
import os
import re
import subprocess

import pytest

from harness import command, machine, native, rogue
from harness.machine import on_host, on_sim

GOLDEN = machine.ROOT / "tests/golden"
PYTHON = """
    import inspect, cudashare.compat, cudashare.mpi, cudashare.multiprocessing

    def lines(path, thing):
        if inspect.ismodule(thing):
            for name in thing.__all__:
                yield from lines(f"{path}.{name}", getattr(thing, name))
        elif inspect.isclass(thing) and issubclass(thing, Exception):
            yield f"{path}({', '.join(base.__name__ for base in thing.__bases__)})"
        elif inspect.isclass(thing):
            yield path + arguments(thing)
            protocols = "enter iter aiter dlpack cuda_array_interface array_interface".split()
            for name in dir(thing):
                if not name.startswith("_") or name.strip("_") in protocols:
                    yield from lines(f"{path}.{name}", getattr(thing, name))
        else:
            yield path + arguments(thing)

    def arguments(thing):
        try:
            found = inspect.signature(thing).parameters.values()
        except (TypeError, ValueError):
            return ""
        bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
        return str(inspect.Signature(bare))

    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("cudashare::")]
    modules = cudashare, cudashare.multiprocessing
    schemas + [line for module in modules for line in lines(module.__name__, module)]
"""


def surface(process):
    package = native.package(process)
    header = re.sub(
        r"/\*.*?\*/", "", (package / "include/cudashare.h").read_text(), flags=re.DOTALL
    )
    functions = re.findall(r"^[\w *]+\bcudashare_\w+\([^;{]*\);", header, re.MULTILINE)
    symbols = subprocess.check_output(["nm", "-D", package / "libcudashare.so"], text=True)
    flags = [
        f"cudashare {name} {flag}"
        for name in ["bench", "doctor", "ls", "serve"]
        for flag in re.findall(r"--[a-z][\w-]*", command.run("host", name, "--help").stdout)
    ]
    exported = [
        " ".join(f.split()) for f in functions if " T " + re.search(r"(\w+)\(", f)[1] in symbols
    ]
    return {*process(PYTHON), *exported, *flags}


@on_host
def test_the_public_names_schemas_functions_and_flags_are_the_listed_ones(owner):
    listed, found = set((GOLDEN / "surface.txt").read_text().splitlines()), surface(owner)
    assert not listed - found, "programs were written against these"
    assert not found - listed, "add these to tests/golden/surface.txt"


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("peer-*.json")), ids=lambda path: path.stem)
@on_host
def test_a_token_and_a_frame_of_an_earlier_release_open(spawn, path):
    recorded, reader = json.loads(path.read_text()), spawn(None)
    token = recorded.pop("token")
    recorded = {name: bytes.fromhex(text) for name, text in recorded.items()}
    with contextlib.closing(rogue.Owner(recorded["welcome"][-16:])) as owner:
        owner.welcome, owner.joined = recorded["welcome"], recorded["joined"]
        os.pwrite(owner.pages[0], recorded["table"], 0)
        os.pwrite(owner.segments[0][0], recorded["segment"], 0)
        os.pwrite(owner.ring, recorded["head"], 0)
        os.pwrite(owner.ring, recorded["cells"], rogue.CELLS_AT)
        owner.channel("golden")
        reader("x = cudashare.open(token, framework='numpy'); rows = x.pop('rows')", token=token)
        assert reader("rows.tolist(), rows.strides") == ([[0, 3], [1, 4], [2, 5]], (2, 6))
        assert reader("x") == {"rest": [None, True, -7, 1 << 70, 0.5, "é", b"\0"], (1, "k"): ()}
        reader("f = cudashare.Reader('golden', framework='numpy').recv(10)")
        assert reader("f.data.tolist(), f.meta, f.timestamp_ns") == ([3, 4, 5], {"gain": 2}, 1234)


# Python cannot load TorchScript in torch 2.16. test_service.py loads a model there from C++.
@pytest.mark.parametrize("version", ["2.1", "2.3", "2.5", "2.11"])
@pytest.mark.parametrize("path", sorted(GOLDEN.glob("model-*.pt")), ids=lambda path: path.stem)
@on_sim
def test_a_model_that_an_earlier_release_saved_runs(borrow, path, version):
    process = borrow("owner", version)
    process("model = torch.jit.load(path)", path=str(path))
    results = process("[x.tolist() for x in model(torch.tensor([0.0, 10.0]))]")
    assert results == [[n, 10 + n] for n in range(6)]
    assert process("x = filled(7); read(model.wrap(x.data_ptr(), None))") == [7, 7]
    assert "64 bytes" in process.error("model.wrap(0, torch.zeros(1))").message
