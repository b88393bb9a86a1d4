"""Streams of green contexts and of `cuCtxCreate`'s are ordered like any other."""

import pytest

from harness.machine import on_gpu

ENTER = """
    driver.start()
    if KIND == "green":
        whole, part, groups = (ctypes.c_char * 1024)(), (ctypes.c_char * 1024)(), ctypes.c_uint(1)
        driver.call("cuDeviceGetDevResource", 0, whole, 1)
        driver.call("cuDevSmResourceSplitByCount", part, ctypes.byref(groups), whole, None, 0, 16)
        description = driver.get("cuDevResourceGenerateDesc", part, 1)
        green = driver.get("cuGreenCtxCreate", description, 0, 1)
        context, destroy = driver.get("cuCtxFromGreenCtx", green), ("cuGreenCtxDestroy", green)
    else:
        context = driver.get("cuCtxCreate_v2", 0, 0)
        driver.get("cuCtxPopCurrent_v2")
        destroy = "cuCtxDestroy_v2", context

    @contextlib.contextmanager
    def inside():
        driver.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            driver.get("cuCtxPopCurrent_v2")

    seen = driver.Word()
    def look(y):
        driver.call("cuMemcpyDtoHAsync_v2", seen.host, y.data_ptr(), 1, stream)
    def result():
        driver.call("cuStreamSynchronize", stream)
        return ctypes.string_at(seen.host, 1)[0]

    x = filled(1)
    with inside():
        stream = driver.get("cuStreamCreate", 1) if IS_NAMED else 1
    on = {"stream": stream} if IS_NAMED else {}
"""


@pytest.fixture(params=[("sim", "created"), ("gpu", "created"), ("gpu", "green")], ids="-".join)
def case(request):
    return request.param


@pytest.fixture
def backend(case):
    return case[0]


@pytest.fixture(params=[False, True], ids=["default stream", "named stream"])
def other(request, spawn, case):
    """A process with a second context, and a `stream` there, which calls take as `**on`."""
    process = spawn(None)
    process(ENTER, KIND=case[1], IS_NAMED=request.param)
    return process


def inside(process, code, **names):
    return process(f"with inside(): value = {code}\nglobals().pop('value')", **names)


def write_late(process, value=2):
    inside(process, f"hold(stream), fill(x, {value}, stream) and None")


@pytest.mark.parametrize("copy", [False, True])
def test_a_share_follows_its_work(other, model, gate, copy):
    write_late(other)
    token = inside(other, f"cudashare.share(x, copy={copy}, **on)")
    model("y = cudashare.open(token)", token=token)
    assert gate.peek(model, "y") == {2}


def test_control_the_primary_contexts_stream_does_not(other, model, gate):
    write_late(other)
    model("y = cudashare.open(token)", token=other("cudashare.share(x)"))
    assert gate.peek(model, "y", waits=False) == {1}


def test_a_frame_follows_its_work(other, model, gate):
    other("writer = cudashare.Writer('cam')")
    model("frames = cudashare.Reader('cam')")
    write_late(other)
    inside(other, "writer.send(x, **on)")
    model("y = frames.recv(10).data")
    assert gate.peek(model, "y") == {2}


@pytest.mark.parametrize("way", ["token", "frame", "control"])
def test_its_work_follows_an_open(other, camera, gate, way):
    camera("x = filled(1); writer = cudashare.Writer('cam')")
    other("frames = cudashare.Reader('cam')")
    token = camera("hold(); writer.send(fill(x, 2)); cudashare.share(x)")
    take = "cudashare.open(token, **on)"
    if way == "frame":
        camera("cudashare.revoke(token)", token=token)
        take = "frames.recv(10).data; on and y.__dlpack__(**on)"
    if way == "control":
        other("y = cudashare.open(token)", token=token)
        assert inside(other, "look(y) or result()") == 1
        return
    other(f"with inside(): y = {take}", token=token)
    assert inside(other, "look(y) or pending(stream)")
    gate.open()
    assert inside(other, "result()") == 2


@pytest.mark.parametrize("way", ["opened on it", "recorded", "control"])
def test_a_lease_ends_when_its_work_does(other, camera, gate, way):
    token = camera("token = cudashare.share(filled(3)); token")
    opening = "y = cudashare.open(token" + (", **on)" if way == "opened on it" else ")")
    other(f"with inside(): {opening}" if way == "opened on it" else opening, token=token)
    if way == "recorded":
        inside(other, "cudashare.record_stream(y, stream)")
    inside(other, "hold(stream), look(y)")
    other("del y")
    is_control = way == "control"
    assert (
        camera(f"cudashare.wait_released(token, timeout={10 if is_control else 0.3})") == is_control
    )
    gate.open()
    assert camera("cudashare.wait_released(token, timeout=10)")


@pytest.mark.parametrize("order", ["del y; {destroy}", "{destroy}; del y"])
def test_a_lease_ends_though_the_context_is_destroyed(other, camera, order):
    token = camera("token = cudashare.share(filled(3)); token")
    other("with inside(): y = cudashare.open(token, **on); look(y); result()", token=token)
    other(order.format(destroy="driver.call(*destroy)"))
    assert camera("cudashare.wait_released(token, timeout=10)")
    assert other("peek(x)") == {1} and other.exit() == 0


default_stream = pytest.mark.parametrize("other", [False], indirect=True, ids=["default stream"])


@default_stream
def test_the_default_stream_still_covers_that_of_the_primary_context(other, model, gate):
    other("hold(); fill(x, 2); None")
    model("y = cudashare.open(token)", token=inside(other, "cudashare.share(x)"))
    assert gate.peek(model, "y") == {2}
    token = model("hold(); cudashare.share(fill(y, 3))")
    other("with inside(): z = cudashare.open(token)", token=token)
    assert gate.peek(other, "z") == {3}


@default_stream
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "control"])
def test_a_copy_by_dlpack_follows_its_work(other, gate, is_inside):
    copy = "int(numpy.from_dlpack(y, device='cpu')[0])"
    other(f"y = fill(ours(), 1); peek(y); {copy}")
    inside(other, "hold(stream), fill(y, 2, stream) and None")
    if is_inside:
        assert gate.blocks(other, f"with inside(): value = {copy}\nvalue") == 2
    else:
        assert other(copy) == 1


@default_stream
@pytest.mark.parametrize("where", ["before", "within"])
def test_a_shared_stream_orders_its_work_both_ways(other, model, gate, where):
    model("y = cudashare.open(token)", token=other("cudashare.share(x)"))
    for process in other, model:
        process("shared = cudashare.SharedStream('work')")

    def block(work):
        steps = [work, "with shared: pass"] if where == "before" else [f"with shared: {work}"]
        return "with inside():" + "".join(f"\n    {step}" for step in steps)

    other(block("hold(stream); fill(x, 2, stream)"))
    model("with shared: pass")
    assert gate.peek(model, "y") == {2}

    model("with shared: hold(); fill(y, 3)")
    other(block("look(x)") if where == "within" else block("pass") + "\n    look(x)")
    assert inside(other, "pending(stream)")
    gate.open()
    assert inside(other, "result()") == 3


@pytest.mark.parametrize("stream", ["None", "green.Stream()"])
@pytest.mark.parametrize("case", [None])
@on_gpu
def test_torchs_kernels_are_ordered_in_its_green_context(spawn, gate, case, stream):
    owner, reader = spawn(), spawn()
    if not owner("import importlib.util as u; bool(u.find_spec('torch.cuda.green_contexts'))"):
        pytest.skip("this torch has no green contexts")
    for process in owner, reader:
        process(
            f"""
            x = torch.ones(4096, device="cuda"); hold(openings=0)
            green = torch.cuda.green_contexts.GreenContext.create(16, 0)
            green.set_context()
            torch.cuda.set_stream({stream} or torch.cuda.current_stream())
            handle = torch.cuda.current_stream().cuda_stream or 1
            x.fill_(1).sum().item()
            """
        )
    token = owner("hold(handle); token = cudashare.share(x.fill_(2)); token")
    assert reader("total = cudashare.open(token).sum(); pending(handle)", token=token)
    gate.open()
    assert reader("total.item()") == 2 * 4096
    assert owner("cudashare.wait_released(token, timeout=10)")
    for process in owner, reader:
        assert (
            process("with cudashare.SharedStream('work'): x.fill_(3)\nx.sum().item()") == 3 * 4096
        )
