"""A stream object outlives the work that a call leaves on it, also where the call fails."""

import pytest

from harness.machine import on_cuda, on_gpu

# This value is refused for its size only once the copy of its tensor is enqueued.
SETUP = """
    import weakref

    class Stream:
        '''As CuPy's, whose end destroys the stream. This one's leaves it, for the control.'''

        def __init__(self):
            driver.start()
            self.ptr = driver.get("cuStreamCreate", 1)

    def fail(call, stream):
        try:
            eval(call, globals(), {"x": [row, bytes(64 << 20)], "stream": stream})
        except cudashare.NotShareableError as error:
            return str(error)

    row, w = filled(1), cudashare.Writer("refused")
"""
CALLS = [
    "cudashare.share(x, copy=True, stream=stream)",
    "cudashare.publish('refused', x, copy=True, stream=stream)",
    "w.send(x, stream=stream)",
]


def _outlives_the_failure(process, gate, call, kind, argument="s"):
    process(SETUP)
    process(f"s = {kind}; kept = weakref.ref(s); hold(s.ptr)")
    assert "the limit is 64 MiB" in process(f"fail(call, {argument})", call=call)
    is_kept = process("del s; not eventually(lambda: gc.collect() < 0 or not kept(), 0.3)")
    gate.open()
    assert process("eventually(lambda: not kept(), 10)")
    return is_kept


@pytest.mark.parametrize("call", CALLS)
@on_cuda
def test_a_stream_is_kept_until_the_copy_of_a_failed_call_has_run(camera, gate, call):
    assert _outlives_the_failure(camera, gate, call, "Stream()")


@on_cuda
def test_control_a_bare_handle_keeps_nothing(camera, gate):
    assert not _outlives_the_failure(camera, gate, CALLS[0], "Stream()", argument="s.ptr")


@pytest.mark.parametrize("call", CALLS)
@on_gpu
def test_a_cupy_stream_that_is_dropped_after_a_failed_call_is_destroyed_later(spawn, gate, call):
    process = spawn(None)
    if not process("import importlib.util; importlib.util.find_spec('cupy') is not None"):
        pytest.skip("CuPy is not installed here")
    process("import cupy")
    assert _outlives_the_failure(process, gate, call, "cupy.cuda.Stream(non_blocking=True)")
    assert process.exit() == 0
