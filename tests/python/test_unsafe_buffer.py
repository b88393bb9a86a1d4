"""The buffer protocol over a tensor's own memory."""

from harness.machine import on_host

ADDRESS = "ctypes.addressof(ctypes.c_char.from_buffer(b))"


def test_it_has_the_tensors_address_shape_and_format(owner):
    owner("x = place(torch.zeros(3, 2, 4))[1:]; b = cudashare.unsafe_buffer(x)")
    assert owner(f"{ADDRESS} == x.data_ptr()")
    facts = owner("type(b), b.shape, b.format, b.nbytes, b.readonly, b.c_contiguous")
    assert facts == (memoryview, (2, 2, 4), "f", 64, False, True)
    assert owner(
        "cudashare.unsafe_buffer(x[:0]).nbytes, cudashare.unsafe_buffer(x[0, 0, 0]).shape"
    ) == (0, ())


@on_host
def test_numpy_sees_the_dtype_and_writes_the_tensor(owner):
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float64", "complex64"]
    for name, seen in [*zip(names, names), ("complex128",) * 2, ("bfloat16", "uint16")]:
        owner(
            f"x = torch.ones(2, dtype=torch.{name}); a = numpy.asarray(cudashare.unsafe_buffer(x))"
        )
        assert owner("a[0] = 0; a.dtype.name, x.tolist()") == (seen, [0, 1])


def test_it_keeps_the_memory_for_its_last_slice(owner, reader):
    token = owner("t = cudashare.share(filled(3)); t")
    reader("b = cudashare.unsafe_buffer(cudashare.open(token))[1:]; gc.collect()", token=token)
    assert not owner("cudashare.wait_released(t, timeout=0.1)")
    reader("del b")
    assert owner("cudashare.wait_released(t, timeout=10)")


def test_read_only_memory_gives_a_read_only_buffer(owner):
    owner("x = cudashare.open(cudashare.share(filled(3), copy=True, readonly=True))")
    sources = "x, numpy.frombuffer(b'12345678')"
    assert owner(f"[cudashare.unsafe_buffer(one).readonly for one in ({sources})]") == [True] * 2


def test_what_is_not_one_run_of_bytes_is_refused(owner):
    owner("x = place(torch.zeros(2, 4))")
    for view in "x.t()", "x[:, :2]", "x[0].expand(2, 4)", "x.view(torch.complex64).conj()":
        owner.refuses(f"cudashare.unsafe_buffer({view})", "NotShareableError", "contiguous")
    owner.refuses("cudashare.unsafe_buffer([x])", "NotShareableError", "list")
