"""A view that is mostly gaps is copied without them, unless it shares an element with a leaf."""

import pytest

from harness.machine import on_cuda, on_host, on_sim

# Views of one 40 MB matrix, which has an odd pitch. No kernel makes or reads them.
MATRIX = """
    import types
    SHAPE = 1000, 10_001
    whole = numpy.arange(SHAPE[0] * SHAPE[1], dtype=numpy.int32).reshape(SHAPE)
    VIEWS = {
        "column": lambda x: x[:, 7],
        "band": lambda x: x[:, 3:6],
        "turned band": lambda x: x[:, 3:6].T,
        "grid": lambda x: x[::50, ::100],
        "blocks": lambda x: x.reshape(10, 100, 73, 137)[:, 1:4, ::30, 5:7],
        "reversed": lambda x: x[::-1, 9:2:-3],
        "repeated": lambda x: numpy.broadcast_to(x[:, 1:2], (1000, 4)),
        "windows": lambda x: numpy.lib.stride_tricks.sliding_window_view(x[:, 2], 3),
    }

    def matrix(device=DEVICE):
        global base
        base = cudashare.empty(SHAPE, dtype="int32", device=device, framework="dlpack")
        if device == "cpu":
            numpy.asarray(base)[...] = whole
        else:
            driver.enter(int(base.device[5:]))
            driver.call("cuMemcpyHtoD_v2", base.data_ptr(), whole.ctypes.data, whole.nbytes)
            driver.call("cuCtxSynchronize")

    def of_base(view):
        "What that view of `whole` is of `base`."
        pointer = base.data_ptr() + view.ctypes.data - whole.ctypes.data
        fields = {**view.__array_interface__, "data": (pointer, False)}
        if base.device == "cpu":
            return numpy.asarray(types.SimpleNamespace(__array_interface__=fields, base=base))
        return types.SimpleNamespace(__cuda_array_interface__=fields, base=base)

    def values(x):
        if x.device == "cpu":
            return numpy.asarray(x).copy()
        steps = [4 * stride * (count - 1) for stride, count in zip(x.strides, x.shape)]
        below = sum(step for step in steps if step < 0)
        span = numpy.empty(sum(map(abs, steps)) + 4, numpy.uint8)
        driver.enter(int(x.device[5:]))
        driver.call("cuMemcpyDtoH_v2", span.ctypes.data, x.data_ptr() + below, span.size)
        return numpy.ndarray(x.shape, "int32", span, -below, [4 * step for step in x.strides])

    def is_dense(x):
        axes = sorted((abs(step), count) for step, count in zip(x.strides, x.shape) if step)
        return [step for step, _ in axes] == [1, *numpy.cumprod([n for _, n in axes])[:-1]]

    def faults(copy):
        "The views whose copies have gaps or wrong values."
        copies = {name: copy(of_base(view(whole))) for name, view in VIEWS.items()}
        right = lambda name, x: is_dense(x) and numpy.array_equal(values(x), VIEWS[name](whole))
        return [name for name, x in copies.items() if not right(name, x)]

    def snapshot(x):
        return cudashare.open(cudashare.share(x, copy=True))

    def frame(x, device=None):
        with cudashare.Writer("columns", device=device) as out:
            frames = cudashare.Reader("columns")
            out.send(x)
            return frames.recv(10).data

    def packed(x, device=None):
        description, payload = cudashare._core._Outgoing(x, None).stage()
        incoming = cudashare._core._Incoming(device, None, False)
        incoming.expect(description)[:] = payload
        return incoming.unload()
"""


@pytest.fixture
def columns(camera):
    camera(MATRIX)
    camera("matrix()")
    return camera


@pytest.mark.parametrize("way", ["snapshot", "frame", "packed"])
def test_a_view_of_any_strides_arrives_dense(columns, way):
    assert columns(f"faults({way})") == []


@on_cuda
def test_it_does_between_the_cpu_and_a_gpu(columns):
    assert columns("faults(lambda x: frame(x, 'cpu'))") == []
    assert columns("matrix('cpu'); faults(lambda x: frame(x, 'cuda:0'))") == []


@on_sim
def test_it_does_between_two_gpus(columns):
    assert columns("faults(lambda x: frame(x, 'cuda:1'))") == []


@on_cuda
def test_it_does_in_a_copy_of_a_pointer_or_of_an_array(columns):
    columns("column = lambda **how: cudashare.from_pointer(base.data_ptr(), 1000, 'int32', **how)")
    columns("x = column(strides=SHAPE[1], copy=True)")
    assert columns("x.strides, (values(x) == whole[:, 0]).all()") == ((1,), True)
    columns(
        """
        capsule = column(strides=SHAPE[1]).__dlpack__(dl_device=(1, 0))
        x = types.SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
        x = numpy.from_dlpack(x)
        """
    )
    assert columns("x.strides, (x == whole[:, 0]).all()") == ((4,), True)


def test_columns_of_one_torch_storage_take_little_memory(spawn):
    owner = spawn(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    owner(
        """
        big = torch.arange(4096 * 4096, dtype=torch.int32).view(4096, 4096).to(DEVICE)
        tree = [big[:, 0], big[0, 2:], big[:, 1], big[:0]]
        cudashare.publish("columns", tree, copy=True)
        copies = cudashare.open("columns")
        """
    )
    assert owner("[read(x) for x in copies] == [read(x) for x in tree]")
    assert owner("[x.stride() for x in copies[:3]]") == [(1,)] * 3
    assert owner("cudashare.stats()['segment_bytes']") < 4 << 20


def test_views_that_share_an_element_keep_their_strides_and_stay_aliased(columns):
    columns("tree = [whole[:, 0], whole[500, :3], whole[:, 3], whole[::2, 5], whole[1::2, 5]]")
    for way in ["snapshot", "frame", "packed"]:
        columns(f"copies = {way}([of_base(view) for view in tree])")
        assert columns("[x.strides[0] for x in copies]") == [10_001, 1, 1, 1, 1]
        assert columns("copies[1].data_ptr() - copies[0].data_ptr()") == 500 * 10_001 * 4
        assert columns("all((values(x) == view).all() for x, view in zip(copies, tree))")


def test_a_view_that_is_not_copied_keeps_its_strides(columns):
    assert columns("cudashare.open(cudashare.share(of_base(whole[:, 0]))).strides") == (10_001,)


@on_host
def test_ordinary_cpu_memory_arrives_row_major(columns):
    columns("x = cudashare.open(cudashare.share(whole[::-1, 3:6].T), framework='numpy')")
    assert columns("x.flags.c_contiguous, (x == whole[::-1, 3:6].T).all()") == (True, True)


@on_cuda
@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "control"])
def test_the_copy_follows_its_stream_and_the_host_does_not_wait(columns, gate, ordered):
    columns(
        """
        column = of_base(whole[:, 0])
        out, frames = cudashare.Writer("columns"), cudashare.Reader("columns")
        busy_stream, other = [driver.get("cuStreamCreate", 1) for _ in range(2)]
        stream = busy_stream if ordered else other
        filled(0)
        for _ in range(2):
            out.send(column, stream=stream), values(frames.recv(10).data)
        hold(busy_stream)
        driver.call("cuMemsetD8Async", base.data_ptr(), 0, whole.nbytes, busy_stream)
        out.send(column, stream=stream)
        got = frames.recv(10)
        """,
        ordered=ordered,
    )
    if ordered:
        gate.blocks(columns, "got.wait()")
    assert columns("got.wait(); bool(values(got.data).any())") != ordered


@on_cuda
@pytest.mark.parametrize("mover", ["writer", "reader"])
@pytest.mark.parametrize(("source", "destination"), [(-1, 0), (0, -1)], ids=["up", "down"])
def test_a_loan_with_gaps_arrives_dense_where_it_is_moved(columns, mover, source, destination):
    """Only C and Rust can lend such a slot."""
    columns(
        """
        library = ctypes.CDLL(cudashare._core.__file__)
        pointer, wide = ctypes.c_void_p, ctypes.c_int64
        def call(name, *arguments):
            result = (pointer * 8)()
            assert getattr(library, f"cudashare_{name}")(*arguments, result) == 0
            return pointer(result[0])

        name, shape, strides = ctypes.c_char_p(b"int32"), wide(SHAPE[0]), wide(SHAPE[1])
        lists = map(ctypes.addressof, [shape, strides])
        layout = (pointer * 4)(ctypes.cast(name, pointer), 1, *lists)
        out = call("writer_open", b"lent", wide(2), destination if mover == "writer" else -2)
        frames = cudashare.Reader("lent", device="cpu" if destination < 0 else 0)
        loan = call("writer_loan", out, layout, source, ctypes.c_double(10), None)
        library.cudashare_loan_slot.restype = pointer
        slot = call("as_tensor", pointer(library.cudashare_loan_slot(loan))).value
        size = whole.nbytes - 4 * (SHAPE[1] - 1)
        if source < 0:
            ctypes.memmove(slot, whole.ctypes.data, size)
        else:
            driver.call("cuMemcpyHtoD_v2", slot, whole.ctypes.data, size)
        call("loan_send", loan, None)
        x = frames.recv(10).data
        cudashare.wait(x), library.cudashare_writer_free(out)
        """,
        mover=mover,
        source=source,
        destination=destination,
    )
    assert columns("x.strides, (values(x) == whole[:, 0]).all()") == ((1,), True)
