"""`empty` and `empty_like` take what torch's functions take."""

import pytest

from harness.machine import on_cuda, on_host, on_sim

FACTS = "facts = lambda x: (x.shape, x.stride(), x.dtype, x.requires_grad)"


@pytest.mark.parametrize(
    "arguments",
    [
        "2, 3",
        "(2, 3)",
        "5",
        "()",
        "torch.Size([0, 4])",
        "size=[2, 3], dtype=torch.int16",
        "numpy.int64(2), 3, dtype=float, requires_grad=True",
        "2, 3, 4, 5, memory_format=torch.channels_last",
        "2, 3, 4, 5, 6, memory_format=torch.channels_last_3d",
        "2, 3, memory_format=torch.contiguous_format, layout=torch.strided",
        "2, dtype=None, device=None, out=None, pin_memory=False",
    ],
)
@on_host
def test_empty_gives_what_torch_gives(owner, arguments):
    owner(f"{FACTS}; x = cudashare.empty({arguments})")
    assert owner(f"facts(x) == facts(torch.empty({arguments}))")
    owner("cudashare.revoke(cudashare.share(x, copy=False))")


def test_the_defaults_are_float32_and_the_gpu_if_there_is_one(owner, camera, backend):
    device = "cpu" if backend == "host" else "cuda:0"
    for process in owner, camera:
        process("x = cudashare.empty(shape=(2, 3))")
        dtype, *others = process("str(x.dtype), str(x.device), tuple(x.shape)")
        assert (dtype.removeprefix("torch."), *others) == ("float32", device, (2, 3))
    assert camera("cudashare.empty(2, framework='numpy').dtype.name") == "float32"


@on_sim
def test_the_default_gpu_is_torchs_current_one(owner):
    owner("with torch.cuda.device(1): x = cudashare.empty(2)")
    assert owner("x.device.index, cudashare.empty_like(x).device.index") == (1, 1)


@pytest.mark.parametrize(
    ("call", "kind", "phrase"),
    [
        ("empty(2, pin_memory=True)", "UnsupportedError", "pin_memory"),
        ("empty(2, out=torch.ones(2))", "UnsupportedError", "`out`"),
        ("empty(2, layout=torch.sparse_coo)", "UnsupportedError", "layout"),
        ("empty(2, memory_format=torch.channels_last)", "InvalidArgumentError", "memory_format"),
        ("empty(2, memory_format=torch.preserve_format)", "InvalidArgumentError", "memory_format"),
        ("empty(2, requires_grad=True, framework='numpy')", "InvalidArgumentError", "requires_"),
        ("empty(2, -1)", "InvalidArgumentError", "negative"),
        ("empty_like(torch.ones(2).to_sparse())", "UnsupportedError", "layout"),
        ("empty_like(torch.ones(2, device='meta'))", "InvalidArgumentError", "meta"),
        ("empty_like([1])", "NotShareableError", "list"),
    ],
)
@on_host
def test_what_makes_no_sense_here_is_refused_by_name(owner, call, kind, phrase):
    owner.refuses(f"cudashare.{call}", kind, phrase)


@pytest.mark.parametrize("arguments", ["", "2, size=2", "size=2, shape=2"])
@on_host
def test_there_is_exactly_one_size(camera, arguments):
    assert "one size" in camera.error(f"cudashare.empty({arguments})").message


@on_host
def test_empty_like_has_torchs_strides(owner):
    owner(
        f"""
        import itertools
        {FACTS}
        def cases():
            for shape in (2, 3, 4, 5), (2, 1, 4, 1):
                for order in itertools.permutations(range(4)):
                    x = torch.empty(shape).permute(order)
                    yield from (x, x[::2], x[:, :, ::2], x[:1].expand(3, -1, -1, -1))
                    yield x[:, :, :1].expand(-1, -1, 3, -1)
        def differ(**options):
            pairs = [(x, cudashare.empty_like(x, **options)) for x in cases()]
            return [facts(x) for x, y in pairs if facts(y) != facts(torch.empty_like(x, **options))]
        """
    )
    assert owner("differ()") == []
    assert owner("differ(memory_format=torch.channels_last, dtype=torch.int8)") == []
    assert owner("cudashare.empty_like(torch.empty(3, 0).T).shape == (0, 3)")
    owner(
        "x = cudashare.empty_like(torch.ones(2, device='meta'), device='cpu', requires_grad=True)"
    )
    assert owner("x.requires_grad and x.is_leaf")


@on_host
def test_empty_like_of_a_numpy_array_is_one(camera):
    camera("x = numpy.ones((2, 3, 4), 'int16').transpose(2, 0, 1)[::-2]")
    camera("y = cudashare.empty_like(x); cudashare.revoke(cudashare.share(y, copy=False))")
    assert camera("type(y) is numpy.ndarray and (y.dtype, y.shape) == (x.dtype, x.shape)")
    assert camera("y.strides") == camera("numpy.empty_like(x).strides")


@on_cuda
def test_empty_like_stays_on_its_arrays_device(owner):
    owner("y = cudashare.empty_like(cudashare.empty(2, 3, dtype='int8', framework='dlpack'))")
    assert owner("type(y).__name__, y.device, y.dtype") == ("Array", "cuda:0", "int8")
    assert owner("cudashare.empty_like(y, framework='torch').is_cuda")
    assert not owner("cudashare.empty_like(torch.ones(2)).is_cuda")
