"""Work before `share` is seen by work after `open`, and a lease outlasts the reader's GPU work.

Each test has a control, in which the mechanism is pointed at a stream that does not do the work.
"""

import pytest

from harness.machine import on_cuda, on_sim

STREAMS = "driver.start(); side, idle = torch.cuda.Stream(), torch.cuda.Stream()"
# A copy into it runs in stream order, so it is the GPU that reads, whenever its turn comes.
SNAPSHOT = "seen = filled(0)"


@pytest.fixture
def warm(owner, reader):
    """An `x` of ones, which the reader has mapped."""
    token = owner(f"{STREAMS}; x = filled(1); cudashare.share(x)")
    reader(
        f"{STREAMS}; {SNAPSHOT}; first = cudashare.open(token); peek(seen.copy_(first))",
        token=token,
    )


@pytest.mark.parametrize("calls", ["cudashare", "torch.ops.cudashare"])
@pytest.mark.parametrize("stream", ["torch.cuda.default_stream()", "side"])
@pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "control"])
@on_cuda
def test_a_read_behind_unfinished_work_is_right_and_neither_call_waits(
    owner, reader, warm, calls, stream, fenced, gate
):
    share = f"{calls}.share(x)" if fenced else "cudashare.share(x, stream=idle)"
    token = owner(f"torch.cuda.set_stream({stream}); hold(); fill(x, 2); {share}")
    reader(f"torch.cuda.set_stream({stream}); seen.copy_({calls}.open(token))", token=token)
    assert owner("pending()")
    assert gate.peek(reader, "seen", waits=fenced) == ({2} if fenced else {1})


@pytest.mark.parametrize(
    ("ordered", "expected"), [("side", 2), ("idle", 1)], ids=["fenced", "control"]
)
@on_cuda
def test_the_stream_argument_picks_what_is_ordered(owner, reader, warm, ordered, expected, gate):
    token = owner(
        "hold(side.cuda_stream); fill(x, 2, side.cuda_stream); cudashare.share(x, stream=side)"
    )
    reader(f"y = cudashare.open(token, stream={ordered})", token=token)
    reader("torch.cuda.set_stream(side)")
    assert gate.peek(reader, "y", waits=ordered == "side") == {expected}


@on_cuda
def test_a_snapshot_follows_earlier_work_and_not_later_work(owner, reader, warm, gate):
    token = owner("hold(); t = cudashare.share(fill(x, 2), copy=True); fill(x, 3); t")
    assert gate.peek(reader, "cudashare.open(token)", token=token) == {2}
    assert owner("peek(x)") == {3}


@on_cuda
def test_a_blocking_stream_is_fenced_behind_the_legacy_stream(owner, reader, warm, gate):
    owner("blocking = driver.get('cuStreamCreate', 0); hold(); fill(x, 2); None")
    token = owner("cudashare.share(x, stream=blocking)")
    assert reader("peek(first)") == {1}
    assert gate.peek(reader, "cudashare.open(token)", token=token) == {2}


@on_cuda
def test_wait_returns_once_the_value_is_finished(owner, reader, warm, gate):
    token = owner("hold(); t = cudashare.share({'a': [fill(x, 2)]}); t")
    reader("y = cudashare.open(token, stream=idle)", token=token)
    reader.refuses("cudashare.wait(y, timeout=0.01)", "TimeoutError")
    assert not owner("cudashare.wait_opened(t, timeout=0)")
    assert reader("peek(y['a'][0])") == {1}
    assert gate.blocks(reader, "cudashare.wait(y); peek(y['a'][0])") == {2}
    assert owner("cudashare.wait_opened(t, timeout=0)")


def _overwrite_once_released(owner, gate, is_kept):
    """Fills `x` with twos as soon as token `t` is released. If it is kept, that takes the gate."""
    overwrite = "assert cudashare.wait_released(t, timeout=10); peek(fill(x, 2))"
    if is_kept:
        gate.blocks(owner, overwrite)
    else:
        owner(overwrite)
        gate.open()


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("y = open(); late_read(y); del y", 1),
        ("with on(side): y = open(); late_read(y)\ndel y", 1),
        ("y = open()\nwith on(side): late_read(y); del y", 1),
        ("y = open(); cudashare.record_stream(y, side)\nwith on(side): late_read(y)\ndel y", 1),
        ("y = open()\nwith on(side): late_read(y)\ndel y", 2),
    ],
    ids=["one stream", "opening stream", "deleting stream", "recorded stream", "control"],
)
@on_cuda
def test_a_dropped_tensor_is_kept_while_a_stream_still_reads_it(
    owner, reader, warm, use, expected, gate
):
    token = owner("t = cudashare.share(x); t")
    reader(
        """
        on, open = torch.cuda.stream, lambda: cudashare.open(token)
        def late_read(y):
            hold()
            seen.copy_(y)
        """,
        token=token,
    )
    assert reader(f"{use}\nnot (side.query() and torch.cuda.default_stream().query())")
    _overwrite_once_released(owner, gate, is_kept=expected == 1)
    assert reader("torch.cuda.synchronize(); peek(seen)") == {expected}


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "control"])
@on_cuda
def test_our_memory_is_not_reused_while_a_stream_uses_it(owner, recorded, gate):
    owner(f"{STREAMS}; x = ours(6 * MIB); address = x.data_ptr(); hold(side.cuda_stream)")
    owner("cudashare.record_stream(x, side)" if recorded else "")
    reused = owner(
        """
        del x; others = []
        eventually(lambda: others.append(ours(6 * MIB)) or others[-1].data_ptr() == address, wait)
        address in [other.data_ptr() for other in others]
        """,
        wait=0.2 if recorded else 5,
    )
    assert reused != recorded


@on_sim
def test_each_gpu_of_a_tree_has_its_own_fence(spawn, gate):
    owner, reader = spawn(), spawn(env={"CUDA_VISIBLE_DEVICES": "1,0"})
    reader("torch.cuda.init()")
    token = owner(
        """
        xs = []
        for gpu in range(2):
            with torch.cuda.device(gpu):
                xs.append(filled(1))
                hold(openings=gpu + 1); fill(xs[gpu], 10 + gpu)
        cudashare.share(xs)
        """
    )
    assert reader("ys = cudashare.open(token); [y.device.index for y in ys]", token=token) == [1, 0]
    for n in range(2):
        reader("torch.cuda.set_device(ys[n].device)", n=n)
        assert gate.peek(reader, "ys[n]") == {10 + n}
    owner.refuses(
        "cudashare.share(xs, stream=torch.cuda.Stream(0))", "InvalidArgumentError", "cuda:1"
    )


@on_cuda
def test_the_deleting_stream_counts_in_a_process_that_only_ever_names_its_streams(
    owner, spawn, gate
):
    reader = spawn()
    reader(f"{STREAMS}; {SNAPSHOT}", token=owner("x = filled(1); t = cudashare.share(x); t"))
    reader("y = cudashare.open(token, stream=side); hold(); seen.copy_(y); del y")
    _overwrite_once_released(owner, gate, is_kept=True)
    assert reader("peek(seen)") == {1}


@on_cuda
def test_a_stream_object_is_kept_once_and_until_the_lease_ends(owner):
    owner(
        """
        import weakref
        class Stream:
            ptr = torch.cuda.Stream().cuda_stream
        x, streams = ours(), [Stream() for _ in range(3)]
        for stream in streams:
            cudashare.record_stream(x, stream)
        alive = [weakref.ref(stream) for stream in streams]
        del stream, streams
        """
    )
    assert owner("[ref() is not None for ref in alive]") == [True, False, False]
    assert owner("del x; eventually(lambda: alive[0]() is None)")
