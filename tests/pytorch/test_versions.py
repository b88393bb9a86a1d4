"""Every torch version with every other, through the Python calls and through the operators."""

from pathlib import Path

import pytest

from harness.machine import VERSIONS

SHIMS = {
    "2.1": "shim-torch2.1-abi0.so",
    "2.3": "shim-torch2.3-abi0.so",
    "2.5": "shim-torch2.5-abi0.so",
    "2.11": "shim-torch2.11-abi1.so",
    "2.16": "shim-torch2.16-abi1.so",
}
every_pair = pytest.mark.parametrize(
    ("first", "second"), [(first, second) for first in VERSIONS for second in VERSIONS]
)


@pytest.mark.parametrize("calls", ["cudashare", "torch.ops.cudashare"])
@every_pair
def test_both_sides_use_the_same_memory(borrow, backend, first, second, calls):
    owner, reader = borrow("owner", first), borrow("reader", second)
    token = owner(f"x = place(torch.tensor([1.0, 2.0, 3.0])); {calls}.share(x)")
    assert reader(f"y = {calls}.open(token); read(y)", token=token) == [1, 2, 3]
    assert reader("y.device.type") == ("cpu" if backend == "host" else "cuda")
    assert reader("cudashare.stats()")["host_mappings" if backend == "host" else "ipc_mappings"]

    reader("write(y, [4, 5, 6]); read(y)")
    assert owner("read(x)") == [4, 5, 6]
    owner("write(x, [7, 8, 9]); read(x)")
    assert reader("read(y)") == [7, 8, 9]

    for process in owner, reader:
        assert process("str(torch.__version__)").startswith(process.version + ".")
        assert [Path(shim).parts[-3:] for shim in process("loaded_shims()")] == [
            ("cudashare", "shims", SHIMS[process.version])
        ]

    assert not owner("cudashare.wait_released(token, timeout=0)", token=token)
    reader("del y")
    assert owner("cudashare.wait_released(token, timeout=10)")


@every_pair
def test_frames_and_a_shared_stream_go_from_one_to_the_other(borrow, backend, first, second, gate):
    owner, reader = borrow("owner", first), borrow("reader", second)
    owner("w = cudashare.Writer('cam'); s = cudashare.SharedStream('work')")
    reader("r = cudashare.Reader('cam'); s = cudashare.SharedStream('work')")
    owner("eye = place(torch.eye(2)); send(w, 1, held=1); w.send(eye.t())")
    assert gate.peek(reader, "x := r.recv().data", waits=backend != "host") == {1}
    assert reader("read(r.recv().data)") == [[1, 0], [0, 1]]
    owner("x = cudashare.open(token)", token=reader("cudashare.share(x)"))
    reader("with s: hold(); fill(x, 2)")
    code = "with s: found = peek(x)\nfound"
    assert (owner(code) if backend == "host" else gate.blocks(owner, code)) == {2}


DTYPES = """
    names = {str(v)[6:] for v in vars(torch).values() if type(v) is torch.dtype}
    sorted(name for name in names if not name.startswith("q"))
"""
SHARE_EACH = """
    def make(name):
        storage = place(torch.arange(200, dtype=torch.uint8)).untyped_storage()
        x = torch.empty(0, dtype=getattr(torch, name), device=DEVICE)
        return x.set_(storage, 1, (3, 2), (1, 4))

    xs = {name: make(name) for name in names}
    {name: (cudashare.share(x), facts(x)) for name, x in xs.items()}
"""


@pytest.mark.filterwarnings("ignore")
@every_pair
def test_a_dtype_arrives_if_both_have_it_and_is_refused_by_name_if_not(borrow, first, second):
    owner, reader = borrow("owner", first), borrow("reader", second)
    known = reader(DTYPES)
    shared = owner(SHARE_EACH, names=owner(DTYPES))
    assert {"bool", "bfloat16", "complex128", "float8_e5m2"} < shared.keys() & set(known)
    for name, (token, expected) in shared.items():
        if name in known:
            assert reader("facts(cudashare.open(token))", token=token) == expected
        else:
            for calls in "cudashare", "torch.ops.cudashare":
                message = reader.error(f"{calls}.open(token)", token=token).message
                assert f"dtype {name}, which torch {second}." in message
            reader.refuses("cudashare.open(token)", "UnsupportedError")
            assert reader("cudashare.open(token, framework='dlpack').dtype") == name
