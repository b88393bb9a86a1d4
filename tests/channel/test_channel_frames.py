"""What a frame may hold, the devices that it moves between, and its ordering on streams."""

import pytest

from harness.machine import on_cuda, on_host, on_sim

STREAMS = "driver.start(); side = torch.cuda.Stream(); seen = filled(0)"


def test_trees_and_changing_shapes_arrive_as_they_were(owner, reader):
    owner("w = cudashare.Writer('cam', depth=16)")
    sent = owner(
        """
        x = place(torch.arange(24.0).reshape(2, 3, 4))
        xs = [x, x[1].t(), x[0, :, 1:2].expand(3, 5), x[1, 1, 1], x[:0]]
        xs.append(place(torch.tensor([True])))
        for each in xs: w.send(each)
        w.send({"a": [x, x[1]], "on cpu": torch.arange(3), "n": (None, "text", 1 << 70)})
        w.send([x[0, 0, n % 4] for n in range(300)], meta={"long": bytes(60_000)})
        with w.loan((0, 3), dtype=torch.int16, device=DEVICE): pass
        [facts(each) for each in xs]
        """
    )
    assert reader("r = cudashare.Reader('cam'); [facts(r.recv().data) for _ in range(6)]") == sent
    assert reader(
        """
        tree = r.recv().data
        whole, part = tree["a"]
        part.data_ptr() - whole.data_ptr(), read(part)[0], tree["on cpu"].tolist(), tree["n"]
        """
    ) == (48, [12, 13, 14, 15], [0, 1, 2], (None, "text", 1 << 70))
    assert reader("f = r.recv(); read(f.data[299]), len(f.meta['long'])") == (3, 60_000)
    assert reader("facts(r.recv().data)[::2]") == ("torch.int16", (0, 3), 0)


def test_a_frame_of_a_large_batch_takes_only_its_own_memory(spawn):
    process = spawn()
    process(
        "w = cudashare.Writer('cam')\n"
        "batch = torch.empty(64, MIB, dtype=torch.uint8, device=DEVICE)"
    )
    assert process("w.send(batch[63]); cudashare.stats()['segment_bytes']") == 2 << 20


@on_host
def test_a_frame_that_the_framework_cannot_take_is_an_error_once_and_is_skipped(camera, reader):
    camera("w = cudashare.Writer('cam'); x = numpy.arange(4); w.send(x[::-1]); w.send(x)")
    reader("r = cudashare.Reader('cam')")
    reader.refuses(
        "r.recv()", "UnsupportedError", "negative strides", 'Frame 0 of "cam" is skipped'
    )
    assert reader("f = r.recv(); f.dropped, f.data.tolist()") == (1, [0, 1, 2, 3])
    assert reader("cudashare.Reader('cam', framework='numpy').recv().data.tolist()") == [3, 2, 1, 0]


def test_a_frame_can_be_sent_on_or_shared_and_is_then_kept(camera, model, reader, gate):
    camera("w = cudashare.Writer('cam', depth=2); send(w, 1, held=1)")
    token = model(
        """
        with cudashare.Reader("cam") as r, r.recv() as f:
            relay = cudashare.Writer("relay"); relay.send(f.data)
            token = cudashare.share(f.data)
        token
        """
    )
    gate.open()
    camera("for _ in range(20): send(w, 2)")
    assert reader("peek(cudashare.open(token))", token=token) == {1}
    assert reader("drain(cudashare.Reader('relay'))") == [(0, 0, 1)]


@on_cuda
def test_a_frame_that_is_sent_on_no_longer_counts_as_held(camera, model, reader, gate):
    camera("w = cudashare.Writer('cam', depth=2)")
    model("r = cudashare.Reader('cam'); relay = cudashare.Writer('relay', depth=6)")
    camera.start("for n in range(6): send(w, n)")
    model("for _ in range(2):\n with r.recv() as f: hold(); relay.send(f.data)")
    gate.blocks(model, "for _ in range(4):\n with r.recv() as f: relay.send(f.data)")
    camera.result()
    assert reader("drain(cudashare.Reader('relay'))") == [(n, 0, n) for n in range(6)]


@pytest.mark.parametrize("ending", ["exit", "stop"])
@on_cuda
def test_frames_that_were_sent_on_unfinished_need_neither_process_later(spawn, model, ending, gate):
    camera, relay = spawn(None), spawn(None)
    camera("w = cudashare.Writer('cam')")
    relay("r = cudashare.Reader('cam'); out = cudashare.Writer('relay')")
    model("r = cudashare.Reader('relay')")
    camera("for n in range(3): send(w, n, held=1)")
    relay("for _ in range(3): out.send(r.recv().data)")
    relay.start("assert list(r) == []; out.close()")
    gate.blocks(camera, "w.close()")
    relay.result()
    assert not getattr(camera, ending)() and not relay.exit()
    assert model("[f.wait() or peek(f.data) for f in r]") == [{0}, {1}, {2}]


@pytest.fixture
def warm(owner, reader):
    """Every slot holds ones, and the reader has mapped them."""

    def connect(options=""):
        owner(f"{STREAMS}; w = cudashare.Writer('cam', depth=2)")
        reader(f"{STREAMS}; r = cudashare.Reader('cam', {options})")
        for _ in range(6):
            owner("send(w, 1)")
            reader("peek(seen.copy_(r.recv().data))")

    return connect


@pytest.mark.parametrize(
    "how", ["send(w, 2, held=1)", "hold(); w.send(fill(seen, 2))"], ids=["loan", "send"]
)
@pytest.mark.parametrize("fenced", [True, False], ids=["fenced", "control"])
@on_cuda
def test_neither_call_waits_and_the_current_stream_reads_the_finished_frame(
    owner, reader, warm, how, fenced, gate
):
    warm()
    assert owner(f"{how}; pending()")
    reader("f = r.recv()")
    reader.refuses("f.wait(0)", "TimeoutError", '"cam"')
    stream = "torch.cuda.current_stream()" if fenced else "side"
    reader(f"torch.cuda.set_stream({stream})")
    assert (gate.peek(reader, "f.data", waits=fenced) == {2}) == fenced
    assert reader("f.wait(); peek(seen.copy_(f.data))") == {2}


@on_cuda
def test_a_loan_is_sent_behind_every_stream_that_was_recorded(owner, reader, warm, gate):
    warm()
    for value, record in (2, "cudashare.record_stream(slot, side)"), (3, ""):
        owner(
            f"""
            with w.loan(4096, dtype=torch.uint8, device="cuda") as slot:
                hold(side.cuda_stream); fill(slot, {value}, side.cuda_stream); {record}
            """
        )
        assert (gate.peek(reader, "r.recv().data", waits=bool(record)) == {value}) == bool(record)
    owner("side.synchronize()")


@pytest.mark.parametrize("mode", ["all", "latest"])
@on_cuda
def test_with_a_host_wait_only_finished_frames_are_returned(owner, reader, warm, mode, gate):
    warm(f"wait='host', mode={mode!r}")
    owner("send(w, 2, held=1)")
    reader.refuses("r.recv(0.01)", "TimeoutError")
    code = "f = r.recv(); f.wait(0); f.dropped, peek(f.data, side.cuda_stream)"
    assert gate.blocks(reader, code) == (0, {2})


POLL = """
    def poll(reader):
        try:
            frame = reader.recv(0)
        except cudashare.TimeoutError:
            return []
        with frame:
            frame.wait(0)
            return [(frame.seq, *peek(frame.data))]

    def latest():
        return cudashare.Reader("cam", mode="latest", wait="host")
"""


@on_cuda
def test_a_polling_reader_of_finished_frames_is_not_starved_by_a_writer_ahead_of_its_gpu(
    camera, model, gate
):
    """At each poll, both frames in the ring are unfinished. The control is a new reader."""
    model(POLL)
    camera("w = cudashare.Writer('cam', depth=2); send(w, 0, held=1); send(w, 1, held=2)")
    seen = model("r = latest(); poll(r)")
    for n in range(2, 60):
        gate.open()
        camera("send(w, n, held=2)", n=n)
        assert model("with latest() as new: control = poll(new)\ncontrol") == []
        seen += model("assert unleased(); poll(r)")
    # It takes three frames to get one: a poll picks the newest, which is finished two polls later.
    assert seen == [(n, n) for n in range(1, 58, 3)]
    gate.open()
    gate.blocks(camera, "w.close()")
    assert model("assert unleased(); poll(r)") == [(59, 59)]
    model.refuses("poll(r)", "ClosedError")


@on_cuda
def test_a_writer_stays_no_more_than_its_depth_ahead_of_its_gpu(camera, gate):
    camera("w = cudashare.Writer('cam', depth=2); send(w, 1, held=1); send(w, 2, timeout=0)")
    camera.refuses("send(w, 3, timeout=0.01)", "TimeoutError", "the GPU has yet to finish")
    assert gate.blocks(camera, "w.close(); driver.status('cuStreamQuery', 0)") == "SUCCESS"


@pytest.mark.parametrize(
    ("stream", "expected"), [("None", 2), ("side", 3)], ids=["current", "control"]
)
@on_cuda
def test_a_released_frame_is_kept_while_its_stream_still_reads_it(
    owner, reader, warm, stream, expected, gate
):
    warm("mode='latest'")
    owner("send(w, 2); torch.cuda.synchronize()")
    reader(f"f = r.recv()\nwith torch.cuda.stream({stream}): hold(); seen.copy_(f.data)\ndel f")
    is_kept = expected == 2
    assert reader("unleased(seconds)", seconds=0.2 if is_kept else 10) != is_kept
    owner("for _ in range(20): send(w, 3); torch.cuda.synchronize()")
    gate.open()
    assert reader("torch.cuda.synchronize(); peek(seen)") == {expected}


@on_cuda
def test_released_frames_that_are_still_read_make_recv_wait_and_not_raise(
    owner, reader, warm, gate
):
    warm()
    owner("send(w, 2); send(w, 3)")
    reader("frames = [r.recv(), r.recv()]; hold(); del frames")
    owner("send(w, 4); torch.cuda.synchronize()")
    reader.refuses("r.recv(0.01)", "TimeoutError")
    code = "f = r.recv(); torch.cuda.current_stream().query(), peek(f.data)"
    assert gate.blocks(reader, code) == (True, {4})


@on_cuda
def test_cpu_frames_go_into_gpu_slots_without_waiting_for_the_gpu(owner, reader, gate):
    owner(
        "driver.start(); w = cudashare.Writer('cam', depth=8, device='cuda')\n"
        "image = torch.arange(5 * MIB // 4)"
    )
    reader("r = cudashare.Reader('cam')")
    assert owner(
        """
        odd = numpy.frombuffer(bytes(range(9)), "uint16", offset=1)
        hold()
        w.send({"image": image, "small": image[:2] + 7, "odd": odd.view("int16"), "gpu": ours(2)})
        image.zero_()
        with w.loan(3, dtype=torch.int32, device="cpu") as slot: slot.fill_(5)
        pending()
        """
    )
    gate.open()
    assert reader(
        """
        tree, loaned = r.recv().data, r.recv().data
        assert all(x.is_cuda for x in [*tree.values(), loaned])
        assert torch.equal(tree["image"].cpu(), torch.arange(5 * MIB // 4))
        read(tree["small"]), read(tree["odd"]), read(loaned)
        """
    ) == ([7, 8], [0x201, 0x403, 0x605, 0x807], [5, 5, 5])


@on_cuda
def test_a_writer_with_no_torch_and_no_cuda_feeds_a_reader_on_the_gpu(spawn, reader, gate):
    camera = spawn(None, on="host")
    camera("w = cudashare.Writer('cam', depth=2)")
    reader(f"{STREAMS}; r = cudashare.Reader('cam', mode='latest', device='cuda')")
    camera("for _ in range(3): w.send(numpy.full(4096, 1, 'uint8'))")
    assert reader("hold(); f = r.recv(); f.data.is_cuda and pending()")
    reader.refuses("f.wait(0)", "TimeoutError")
    # The upload is still to run, and must find the slot as it was.
    camera("for _ in range(20): w.send(numpy.full(4096, 2, 'uint8'))")
    token = reader("cudashare.share(f.data, stream=side)")
    reader("torch.cuda.set_stream(side)")
    assert gate.peek(reader, "cudashare.open(token)", token=token) == {1}
    reader("torch.cuda.set_stream(torch.cuda.default_stream())")
    assert reader("f.wait(); peek(f.data), peek(r.recv().data)") == ({1}, {2})
    assert "libcuda" not in camera("open('/proc/self/maps').read()")


@pytest.mark.parametrize("side", ["writer", "reader"])
@on_cuda
def test_gpu_frames_reach_the_cpu_finished(camera, model, side, gate):
    camera("w = cudashare.Writer('cam', device=device)", device="cpu" if side == "writer" else None)
    model("r = cudashare.Reader('cam', device='cpu', framework='numpy')")
    # Whichever side copies to the CPU waits.
    camera.start("send(w, 4, held=1)")
    assert gate.blocks(model, "first = r.recv(); set(first.data)") == {4}
    camera.result()
    camera.start("x = ours(); hold(); w.send([fill(x, 5)])")
    assert gate.blocks(model, "set(r.recv().data[0])") == {5}
    camera.result()


@on_cuda
def test_a_copy_to_the_cpu_behind_the_reader_s_own_work_keeps_the_timeout(camera, model, gate):
    camera("a, b = cudashare.Writer('a'), cudashare.Writer('b')")
    model("r = cudashare.Reader(['a', 'b'], device='cpu', framework='numpy')")
    camera("for n in 1, 2: send(a, n); send(b, n)")
    model("first = r.gather(); hold()")
    model.refuses("r.gather(0.05)", "TimeoutError")
    assert gate.blocks(model, "[set(f.data) for f in r.gather(10).values()]") == [{2}, {2}]


@pytest.mark.parametrize("side", ["writer", "reader"])
@on_sim
def test_frames_move_between_gpus(camera, model, side, gate):
    camera("w = cudashare.Writer('cam', device=device)", device=1 if side == "writer" else None)
    model(
        "r = cudashare.Reader('cam', device=device)", device=None if side == "writer" else "cuda:1"
    )
    camera("x = ours(); hold(); w.send(fill(x, 5)); fill(x, 6)")
    model("f = r.recv()")
    assert gate.blocks(model, "f.wait(); f.data.device, peek(f.data)") == ("cuda:1", {5})
