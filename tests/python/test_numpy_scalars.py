"""A NumPy scalar works where a Python one does, or the error names its type."""

from harness.machine import on_cuda, on_host


@on_cuda
def test_any_integer_names_a_gpu(camera):
    camera("class Zero:\n    def __index__(self): return 0")
    for device in ["0", "numpy.int64(0)", "numpy.uint8(0)", "numpy.array(0)", "Zero()"]:
        assert camera(f"cudashare.empty(1, dtype='uint8', device={device}).device") == "cuda:0"
    camera.refuses("cudashare.Writer('w', device=numpy.int64(99))", "InvalidArgumentError", ":99")


@on_host
def test_a_truth_value_names_no_gpu(camera):
    for device in ["False", "numpy.False_"]:
        camera.refuses(f"cudashare.Writer('w', device={device})", "InvalidArgumentError", "False")


@on_host
def test_numbers_of_numpy_serve_as_arguments(camera):
    camera(
        """
        two, long = numpy.int32(2), numpy.float32(5)
        x = cudashare.empty(two, dtype=numpy.uint8, device=numpy.str_("cpu"))
        token = cudashare.share(x, readers=two, ttl=long, copy=numpy.True_, readonly=numpy.False_)
        out = cudashare.Writer("numbers", depth=two)
        frames = cudashare.Reader("numbers", timeout=long, spin=long, reconnect=numpy.False_)
        out.send(cudashare.open(token, timeout=long), timestamp_ns=two, meta=numpy.float64(2))
        frame = frames.recv(long)
        """
    )
    assert camera("frame.data.shape, frame.timestamp_ns, frame.meta") == ((2,), 2, 2.0)
