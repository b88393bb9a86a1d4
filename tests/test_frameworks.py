"""NumPy and DLPack, with and without torch."""

import pytest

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
def test_dlpack_orders_the_consumers_stream(owner, reader):
    token = owner("x = filled(1); cudashare.share(x)")
    reader(
        "first = cudashare.open(token); peek(first); torch.cuda.set_stream(torch.cuda.Stream())",
        token=token,
    )
    token = owner("busy(500); cudashare.share(fill(x, 2))")
    reader("a = cudashare.open(token, framework='dlpack', stream=torch.cuda.Stream())", token=token)
    assert reader("first.tolist()[0], torch.from_dlpack(a).tolist()[0]") == (1, 2)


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


@pytest.mark.parametrize(("name", "module"), [("cupy", "cupy"), ("jax", "jax.numpy")])
@on_gpu
def test_cupy_and_jax_exchange_gpu_memory_with_torch(spawn, owner, name, module):
    other = spawn(None, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    if not other(f"import importlib.util; bool(importlib.util.find_spec('{name}'))"):
        pytest.skip(f"{name} is not installed here")
    token = owner("x = place(torch.arange(256.0)); cudashare.share(x)")
    assert (
        other(f"y = cudashare.open(token, framework='{name}'); float(y.sum())", token=token)
        == 255 * 128
    )
    owner("write(x[:1], [100]); read(x)")
    assert other("float(y.sum())") == 255 * 128 + 100
    token = other(f"import {module} as library; cudashare.share(library.arange(4) * 2, copy=True)")
    assert owner("read(cudashare.open(token))", token=token) == [0, 2, 4, 6]
