"""CUDA graph capture, which our calls must not join and our threads must not break."""

import pytest

from harness.machine import on_cuda

CAPTURE = """
    import contextlib
    side, counter = torch.cuda.Stream(), torch.zeros(1).cuda()
    driver.start()

    @contextlib.contextmanager
    def capture():
        global graph
        if driver.simulated():
            with torch.cuda.stream(side):
                driver.call("cuStreamBeginCapture_v2", side.cuda_stream, driver.GLOBAL)
                try:
                    yield
                finally:
                    ended = ctypes.c_void_p()
                    driver.call("cuStreamEndCapture", side.cuda_stream, ctypes.byref(ended))
        else:
            counter.add_(0)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
                yield
                counter.add_(1)

    def replays():
        return driver.simulated() or graph.replay() or counter.item() == 1
"""


@pytest.mark.parametrize(
    "call",
    [
        "cudashare.share(x)",
        "cudashare.publish('captured', x, copy=True)",
        "cudashare.open(token)",
        "cudashare.empty(8, dtype='uint8', device='cuda')",
        "cudashare.from_pointer(x.data_ptr(), 8, 'uint8', copy=True)",
        "torch.ops.cudashare.open(token)",
        "w.send(x)",
        "w.loan(8, dtype='uint8', device='cuda')",
        "r.recv()",
        "cudashare.SharedStream('captured').__enter__()",
    ],
)
@on_cuda
def test_a_call_that_enqueues_work_raises_and_the_capture_survives(owner, reader, call):
    reader(CAPTURE)
    message = reader(
        f"""
        x, message = filled(1), None
        w = cudashare.Writer("captured"); w.send(x); r = cudashare.Reader("captured")
        with capture():
            try:
                {call}
            except RuntimeError as error:
                message = str(error)
        message
        """,
        token=owner("cudashare.share(filled(2))"),
    )
    assert "cannot be captured in a CUDA graph" in message
    assert reader("replays() and peek(cudashare.open(token))") == {2}
    assert reader("w.send(x), drain(r)") == (1, [(0, 0, 1), (1, 0, 1)])


@on_cuda
def test_leases_mappings_and_deaths_during_a_capture_do_not_break_it(spawn, owner, gate):
    reader, doomed = spawn(), spawn(None)
    reader(CAPTURE)
    tokens = owner("ts = [cudashare.share(filled(1, 30 * MIB)) for _ in range(2)]; ts")
    tokens.append(doomed("x = filled(1); hold(); cudashare.share(x)"))
    reader("inside, *before = map(cudashare.open, tokens)", tokens=tokens)
    gate.blocks(reader, "torch.cuda.synchronize()")
    reader(
        "cudashare.share([filled(1), ours()], ttl=0.3)\n"
        "block = capture(); before.clear(); block.__enter__()"
    )
    reader("del inside")
    doomed.kill()
    # By now a legacy mapping is closed, a fence page is unregistered, and a segment is freed.
    assert reader(
        "eventually(lambda: cudashare.stats()['mappings'] == 1 > cudashare.stats()['segments'], 5)"
    )
    assert owner("[cudashare.wait_released(t, timeout=0) for t in ts]") == [False, True]
    assert reader("block.__exit__(None, None, None); replays()")
    assert owner("cudashare.wait_released(ts[0], timeout=10)")


@on_cuda
def test_control_a_thread_that_is_not_relaxed_breaks_a_capture(spawn):
    reader = spawn()
    reader(CAPTURE)
    error = reader.error(
        """
        from concurrent.futures import ThreadPoolExecutor
        event, context, other = driver.get("cuEventCreate", 2), driver.start(), torch.cuda.Stream()
        def meddle():
            driver.call("cuCtxSetCurrent", context)
            driver.status("cuEventRecord", event, other.cuda_stream)
            driver.status("cuEventQuery", event)
        with capture():
            ThreadPoolExecutor().submit(meddle).result()
        """
    )
    assert "capture" in error.message.lower()
