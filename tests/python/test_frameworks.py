"""NumPy, CuPy, JAX, DLPack and `__cuda_array_interface__`, with and without torch."""

import os
import subprocess
import sys

import pytest

from harness import machine, packages
from harness.machine import on_cuda, on_gpu, on_host


@on_host
def test_numpy_needs_no_torch_and_no_driver(borrow, reader):
    bare = borrow("owner", None)
    bare(
        "a = cudashare.empty((2, 3), dtype=numpy.int16, device='cpu', framework='numpy'); a[:] = 4"
    )
    reader(
        "y = cudashare.open(token); y[0, 0] = 5", token=bare("cudashare.share(a.T[1:], copy=False)")
    )
    assert bare("a.tolist()") == [[4, 5, 4], [4, 4, 4]]
    bare(
        "b = cudashare.open(token, framework='numpy'); b[0] = 7",
        token=reader("x = ours(2); cudashare.share(x)"),
    )
    assert reader("int(x[0])") == 7
    bare.refuses("cudashare.open('x', framework='torch')", "UnsupportedError", "needs torch")
    bare.refuses("cudashare.empty(1, dtype='uint8', device='cuda')", "CudaError")


def test_an_array_describes_its_view_and_torch_takes_it(owner, reader):
    token = owner("x = place(torch.arange(6.0)); t = cudashare.share(x.view(2, 3).t()[1:]); t")
    reader("a = cudashare.open(token, framework='dlpack')", token=token)
    assert reader("a.shape, a.strides, a.dtype, a.readonly") == ((2, 2), (1, 3), "float32", False)
    assert reader("y = torch.from_dlpack(a); del a; read(y)") == [[1, 4], [2, 5]]
    assert not owner("cudashare.wait_released(t, timeout=0.1)")
    reader("del y")
    assert owner("cudashare.wait_released(t, timeout=10)")


def test_anything_with_dlpack_is_shared(owner, reader):
    token = owner(
        """
        from types import SimpleNamespace
        x = place(torch.arange(6.0)).view(2, 3).t()
        other = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
        cudashare.share(other, copy=False)
        """
    )
    assert reader("y = cudashare.open(token); write(y[0, :1], [9]); read(y)", token=token) == [
        [9, 3],
        [1, 4],
        [2, 5],
    ]
    assert owner("read(x)[0]") == [9, 3]


@on_cuda
def test_dlpack_orders_the_consumers_stream(owner, reader, gate):
    token = owner("x = filled(1); cudashare.share(x)")
    reader(
        "first = cudashare.open(token); peek(first); torch.cuda.set_stream(torch.cuda.Stream())",
        token=token,
    )
    token = owner("hold(); cudashare.share(fill(x, 2))")
    reader("a = cudashare.open(token, framework='dlpack', stream=torch.cuda.Stream())", token=token)
    assert reader("first.tolist()[0]") == 1
    assert gate.peek(reader, "torch.from_dlpack(a)") == {2}


@pytest.mark.parametrize(
    ("value", "framework", "phrase"),
    [
        ("numpy.arange(3)[::-1]", "torch", "negative strides"),
        ("torch.ones(2, dtype=torch.bfloat16)", "numpy", "bfloat16"),
        ("torch.ones(2, dtype=torch.complex64).conj()", "numpy", "conjugate"),
    ],
)
@on_host
def test_what_a_framework_lacks_is_refused_and_spends_nothing(
    owner, reader, value, framework, phrase
):
    token = owner(f"t = cudashare.share({value}); t")
    reader.refuses(
        f"cudashare.open(token, framework='{framework}')", "UnsupportedError", phrase, token=token
    )
    reader(
        f"cudashare.open(token, framework='{'numpy' if framework == 'torch' else 'torch'}'); None"
    )
    assert owner("cudashare.wait_opened(t, timeout=0)")


INTERFACE = """
    from types import SimpleNamespace

    def bare(x, **changes):
        fields = {"version": 3, "data": (x.data_ptr(), False), "typestr": "|u1", "shape": x.shape}
        return SimpleNamespace(__cuda_array_interface__={**fields, **changes}, owner=x)
"""


@on_cuda
def test_the_cuda_array_interface_is_shared_in_place_after_its_stream(borrow, reader, gate):
    bare = borrow("owner", None)
    bare(INTERFACE)
    token = bare(
        """
        x, side = filled(1), driver.get("cuStreamCreate", 1)
        cudashare.share(bare(x, typestr="<i2", shape=(2, 3), strides=(2, 8)), copy=False)
        """
    )
    assert reader("y = cudashare.open(t); str(y.dtype), y.stride(), read(y)", t=token) == (
        "torch.int16",
        (1, 4),
        [[257] * 3] * 2,
    )
    unordered, ordered = bare(
        """
        hold(side); fill(x, 2, side)
        [cudashare.share(bare(x, stream=s)) for s in (None, side)]
        """
    )
    assert reader("peek(cudashare.open(t))", t=unordered) == {1}
    assert gate.peek(reader, "cudashare.open(t)", t=ordered) == {2}
    token = bare("cudashare.share(bare(x, data=(0, False), shape=(0, 2)))")
    assert reader("tuple(cudashare.open(t).shape)", t=token) == (0, 2)


@on_cuda
def test_a_wrong_cuda_array_interface_is_refused_by_its_fault(borrow):
    bare = borrow("owner", None)
    bare(INTERFACE + "\n    x = filled(1)")
    for change, kind, phrase in [
        ("mask=x", "NotShareableError", "mask"),
        ("typestr='>f4'", "NotShareableError", ">f4"),
        ("typestr='|V8'", "NotShareableError", "V8"),
        ("typestr='<f4', strides=(3,)", "NotShareableError", "whole elements"),
        ("data=None", "NotShareableError", "__cuda_array_interface__"),
        ("data=(8, False)", "NotShareableError", "not GPU memory"),
        ("stream=77", "NotShareableError", "stream"),
        ("shape=(1 << 30,)", "InvalidArgumentError", "outside"),
    ]:
        bare.refuses(f"cudashare.share(bare(x, {change}))", kind, phrase)


@on_cuda
def test_an_array_has_the_cuda_array_interface_and_orders_its_stream(owner, reader, gate):
    reader("first = cudashare.open(t); peek(first)", t=owner("x = filled(1); cudashare.share(x)"))
    code = """
        a = cudashare.open(t, framework="dlpack", stream=torch.cuda.Stream())
        stale, fields = peek(first), a.__cuda_array_interface__
        stale, fields.pop("data") == (a.data_ptr(), False), fields
    """
    token = owner("hold(); cudashare.share(fill(x, 2).view(torch.int16).view(2, -1).t())")
    fields = {"version": 3, "typestr": "<i2", "shape": (1024, 2), "strides": (2, 2048), "stream": 1}
    assert reader(code, t=token) == ({1}, True, fields)
    # Stream 1 is the legacy stream, which is the current one.
    assert gate.peek(reader, "first") == {2}
    assert not reader("hasattr(a, '__array_interface__')")
    assert "from_dlpack" in reader.error("numpy.asarray(a)").message


def test_dlpack_gives_the_capsule_that_is_asked_for_and_copies_only_on_request(borrow):
    bare = borrow("owner", None)
    bare("x = filled(5); a = cudashare.open(cudashare.share(x, readonly=True))")
    code = """
        def look(**options):
            capsule, pointer = a.__dlpack__(**options), ctypes.pythonapi.PyCapsule_GetPointer
            name = repr(capsule).split('"')[1]
            pointer.restype = ctypes.POINTER(ctypes.c_uint64)
            words = pointer(ctypes.py_object(capsule), name.encode())
            flags, address = (words[3], words[4]) if "versioned" in name else (None, words[0])
            return name, flags, address == a.data_ptr()

        new = {"max_version": (1, 0)}
        look(), look(max_version=(0, 8), stream=-1), look(**new), look(**new, copy=True)
    """
    assert bare(code) == (
        ("dltensor", None, True),
        ("dltensor", None, True),
        ("dltensor_versioned", 1, True),
        ("dltensor_versioned", 2, False),
    )
    assert bare("set(numpy.from_dlpack(a, device='cpu').tolist())") == {5}
    assert "BufferError" in bare.error("a.__dlpack__(dl_device=(10, 0))").kinds
    assert bare("del x, a; settled()")


@on_host
def test_a_producer_of_legacy_dlpack_is_shared_and_its_refusal_is_ours(borrow):
    bare = borrow("owner", None)
    code = """
        class Old:
            def __dlpack__(self):
                return numpy.arange(3).__dlpack__()

            def __dlpack_device__(self):
                return 1, 0

        numpy.asarray(cudashare.open(cudashare.share(Old()))).tolist()
    """
    assert bare(code) == [0, 1, 2]
    bare("Old.__dlpack__ = lambda self: numpy.array(['a']).__dlpack__()")
    bare.refuses("cudashare.share(Old())", "NotShareableError", "Old")


@on_host
def test_a_negative_stride_is_understood_as_cupy_miscalculates_it(borrow):
    code = """
        from types import SimpleNamespace

        x, pointer = numpy.arange(3, dtype="int32")[::-1], ctypes.pythonapi.PyCapsule_GetPointer
        capsule, pointer.restype = x.__dlpack__(), ctypes.POINTER(ctypes.c_uint64)
        strides = pointer(ctypes.py_object(capsule), b"dltensor")[4]
        ctypes.c_int64.from_address(strides).value = (2**64 - 4) // 4
        odd = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=x.__dlpack_device__)
        cudashare.open(cudashare.share(odd), framework="numpy").tolist()
    """
    assert borrow("owner", None)(code) == [2, 1, 0]


def _environment(*libraries):
    return {**packages.environment("jax", *libraries), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.mark.parametrize("backend", ["host", "gpu"])
def test_jax_takes_shared_memory_as_it_is_or_says_why_not(spawn, owner):
    other = spawn(None, env=_environment("jax"))
    other("import warnings, jax; take = lambda token: cudashare.open(token, framework='jax')")
    owner("x = place(torch.arange(64.0)); big = place(torch.tensor([2**40 + 1]))")
    token = owner("cudashare.share([x, x.view(8, 8).t(), big, place(torch.ones(2).bfloat16())])")
    other("x, turned, big, half = take(token)", token=token)
    assert other("big.tolist(), str(half.dtype)") == ([2**40 + 1], "bfloat16")
    assert other("turned.tolist()[0][:2], (turned + 1)[0, :2].tolist()") == ([0, 8], [1, 9])
    owner("write(x[:1], [100]); read(x)")
    assert other("float(x.sum())") == 63 * 32 + 100

    other.refuses("take(t)", "UnsupportedError", "gaps", t=owner("cudashare.share(x[::2])"))
    assert other("cudashare.open(t).shape") == (32,)
    code = """
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            values = (take(t) + 1).tolist()
        values, ["copy" in str(one.message) for one in said]
    """
    assert other(code, t=owner("cudashare.share(x[1:3])")) == ([2, 3], [True])

    token = other("mine = jax.numpy.arange(4) * 2; cudashare.share(mine)")
    assert owner("read(cudashare.open(token))", token=token) == [0, 2, 4, 6]
    assert other("cudashare.unsafe_buffer(mine).readonly")
    other("new = cudashare.empty(2, dtype=jax.numpy.int8, device=mine.device, framework='jax')")
    assert other("new.device == mine.device")


@on_gpu
def test_torch_cupy_and_jax_each_read_what_the_others_shared(spawn, owner):
    cupy, jax = (spawn(None, env=_environment(name)) for name in ("cupy", "jax"))
    processes = {"torch": owner, "cupy": cupy, "jax": jax}
    owner("x = place(torch.arange(6.0)).view(2, 3) * 2")
    cupy("import cupy; x = cupy.arange(6, dtype='float32').reshape(2, 3) * 2")
    jax("import jax; x = jax.numpy.arange(6.0).reshape(2, 3) * 2")
    for producer in processes.values():
        token = producer("cudashare.share(x, readers=3, copy=False)")
        for name, consumer in processes.items():
            code = f"(cudashare.open(token, framework='{name}') + 1).tolist()"
            assert consumer(code, token=token) == [[1, 3, 5], [7, 9, 11]]


@on_gpu
def test_cupys_views_and_streams_are_followed_in_both_directions(spawn, gate):
    first, second = (spawn(None, env=_environment("cupy")) for _ in range(2))
    for process in first, second:
        process(
            "import cupy; side = cupy.cuda.Stream(non_blocking=True); x = cupy.ones(8, 'uint8')"
        )
    second("old = cudashare.open(t, framework='cupy'); old.tolist()", t=first("cudashare.share(x)"))
    token = first(
        "with side: hold(side.ptr); x.data.memset_async(2, 8, side); t = cudashare.share(x)\nt"
    )
    assert second("old.tolist()[0]") == 1
    second("with side: new = cudashare.open(t, framework='cupy')", t=token)
    assert gate.blocks(second, "with side: fresh = new.tolist()[0]\nfresh") == 2
    token = first(
        "x = cupy.arange(12).reshape(3, 4); cudashare.share([x[::-1, 1], x.T[1:], x[:0]])"
    )
    expected = first("[v.tolist() for v in (x[::-1, 1], x.T[1:], x[:0])]")
    assert second("[v.tolist() for v in cudashare.open(t, framework='cupy')]", t=token) == expected
    token = first("cudashare.share(x.T)")
    code = "a = cudashare.open(t); y = cupy.asarray(a); y.data.ptr == a.data_ptr(), y.tolist()"
    assert second(code, t=token) == (True, first("x.T.tolist()"))


@pytest.mark.parametrize(
    ("backend", "ours", "theirs"),
    [("host", "numpy", "jax"), ("host", "jax", "numpy"), ("gpu", "cupy", "jax")],
)
def test_the_example_runs(backend, ours, theirs):
    script, environment = machine.ROOT / "examples/frameworks.py", _environment(ours, theirs)
    command = [*machine.prefix(backend), sys.executable, script, ours, theirs]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env={**os.environ, **environment}
    )
    assert done.stdout == f"{theirs} opened step 7: [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]\n", (
        done.stderr
    )
    assert "copy" not in done.stderr
