"""One writer and its readers: modes, late readers, held frames, loans and closing."""

import signal
import time

import pytest

from harness.machine import on_host

OPEN = "w = cudashare.Writer('cam', depth=3)"


def connect(camera, model, options=""):
    camera(OPEN)
    model(f"r = cudashare.Reader('cam', {options})")
    assert camera("w.wait_for_readers(timeout=0)") == 1


def test_a_frame_carries_its_number_source_time_and_meta(camera, model):
    connect(camera, model)
    before = time.monotonic_ns()
    assert camera(
        "w.send(filled(7)), w.send(filled(8), meta=m, timestamp_ns=-5)", m={"a": [1.5]}
    ) == (0, 1)
    source, seq, dropped, epoch, meta, stamp, seen = model(
        "f = r.recv(); f.source, f.seq, f.dropped, f.epoch, f.meta, f.timestamp_ns, peek(f.data)"
    )
    assert (source, seq, dropped, epoch, meta, seen) == ("cam", 0, 0, 0, None, {7})
    assert before < stamp < time.monotonic_ns()
    assert model("f = r.recv(); f.seq, f.meta, f.timestamp_ns") == (1, {"a": [1.5]}, -5)


def test_send_takes_a_snapshot(camera, model):
    connect(camera, model)
    camera("x = filled(1); w.send(x); w.send(fill(x, 2)); peek(fill(x, 3))")
    assert model("drain(r)") == [(0, 0, 1), (1, 0, 2)]


def test_mode_all_holds_the_writer_back_and_loses_nothing(camera, model):
    connect(camera, model)
    camera("for n in range(3): send(w, n, timeout=5)")
    for call in "w.send(filled(9), timeout=0.05)", "send(w, 9, timeout=0)":
        camera.refuses(call, "TimeoutError", '"cam"', "3 frames behind", "Nothing was sent")
    camera.start("for n in range(3, 20): send(w, n)\nw.close()")
    assert model("[(f.seq, f.dropped, *peek(f.data)) for f in r]") == [(n, 0, n) for n in range(20)]
    camera.result()


@pytest.mark.parametrize(
    ("mode", "first", "second"),
    [
        ("queue", [(7, 7, 7), (8, 0, 8), (9, 0, 9)], [(10, 0, 10), (11, 0, 11)]),
        ("latest", [(9, 9, 9)], [(11, 1, 11)]),
    ],
)
def test_the_other_modes_drop_frames_and_count_them(camera, model, mode, first, second):
    connect(camera, model, f"mode={mode!r}")
    camera("for n in range(10): send(w, n, timeout=5)")
    assert model("drain(r)") == first
    camera("send(w, 10); send(w, 11)")
    assert model("drain(r)") == second


@pytest.mark.parametrize(
    ("mode", "seqs"), [("all", [5, 6, 7]), ("queue", [5, 6, 7]), ("latest", [7])]
)
def test_a_late_reader_starts_with_what_the_writer_still_has(camera, model, mode, seqs):
    camera(f"{OPEN}\nfor n in range(8): send(w, n, timeout=5)")
    assert model(f"drain(cudashare.Reader('cam', mode={mode!r}))") == [(n, 0, n) for n in seqs]


def test_readers_share_one_memory_and_each_has_its_own_mode(camera, model):
    connect(camera, model)
    camera("own = cudashare.Reader('cam', mode='latest'); send(w, 1); send(w, 2)")
    assert model("r.recv(); f = r.recv(); peek(fill(f.data, 5))") == {5}
    assert camera("w.wait_for_readers(2), drain(own)") == (2, [(1, 1, 5)])


@pytest.mark.parametrize("holder", ["f", "f.data", "None"], ids=["frame", "view", "control"])
def test_a_held_frame_is_never_overwritten(camera, model, holder):
    connect(camera, model, "mode='latest'")
    camera("send(w, 1)")
    model(
        f"""
        import types
        f = r.recv(); held = {holder}
        address = types.SimpleNamespace(data_ptr=f.data.data_ptr().__int__, shape=f.data.shape)
        del f; assert eventually(lambda: held or not cudashare.stats()["leases"])
        """
    )
    camera("for _ in range(50): send(w, 2)\nw.close()")
    assert model("peek(address)") == ({2} if holder == "None" else {1})


def test_holding_depth_frames_is_the_limit_and_consumes_nothing(camera, model):
    connect(camera, model)
    camera("for n in range(3): send(w, n)")
    model("frames = [r.recv() for _ in range(3)]; view = frames[0].data")
    model.refuses("r.recv()", "TooManyHeldError", "3 frames", '"cam"', "Release")
    camera("send(w, 3, timeout=5)")
    model.refuses("frames[0].release(); r.gather()", "TooManyHeldError")
    model.refuses("frames[0].data", "ClosedError", "released")
    assert model("del view; f = r.recv(5); f.seq, peek(f.data)") == (3, {3})


def test_a_loan_is_sent_only_if_its_block_ends_well_and_meta_is_read_then(camera, model):
    connect(camera, model)
    camera(
        """
        for _ in range(10):
            with contextlib.suppress(KeyError), w.loan(8, dtype="uint8", device=DEVICE) as slot:
                raise KeyError
        w.loan(8, dtype="uint8")
        meta = {}
        with (loan := w.loan((8,), dtype="uint8", device=DEVICE, meta=meta)) as slot:
            meta["exposure"] = 4.0
            fill(slot, 6)
        """
    )
    assert camera("loan.seq") == 0
    camera.refuses("with loan: pass", "ClosedError", "used already")
    assert model("f = r.recv(); f.seq, f.meta, peek(f.data)") == (0, {"exposure": 4.0}, {6})
    model("peek(fill(f.data, 7))")
    assert camera("peek(slot)") == {7}


def test_loans_may_overlap_up_to_the_depth(camera, model):
    connect(camera, model)
    camera("loans = [w.loan(8, dtype='uint8', device=DEVICE) for _ in range(3)]")
    camera.refuses("send(w, 0)", "TooManyHeldError", "3 loans")
    camera("for n in 2, 0, 1:\n with loans[n] as slot: fill(slot, n)")
    assert model("drain(r)") == [(0, 0, 2), (1, 0, 0), (2, 0, 1)]


def test_threads_share_a_writer_and_a_reader(camera, model):
    connect(camera, model)
    pool = "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor({})"
    camera.start(
        pool.format(6) + "; x = filled(1)\n"
        "seqs = sorted(pool.map(lambda n: w.send(x, meta=n), range(600))); w.close(); seqs"
    )
    parts = model(
        pool.format(2) + "\nlist(pool.map(lambda _: list(map(lambda f: (f.seq, f.meta), r)), 'ab'))"
    )
    assert camera.result() == list(range(600))
    assert [sorted(column) for column in zip(*parts[0], *parts[1])] == [list(range(600))] * 2


@pytest.mark.parametrize("ending", ["w.close()", "del w"])
def test_after_close_readers_drain_and_end_and_the_name_is_free(camera, model, ending):
    connect(camera, model)
    camera(f"send(w, 1); send(w, 2); {ending}; {OPEN}; send(w, 3)")
    assert model("[peek(f.data) for f in r]") == [{1}, {2}]
    model.refuses("r.recv()", "ClosedError", "has ended")
    model.refuses("r.gather()", "ClosedError")
    camera("w.close(); w.close()")
    for call in "w.send(1)", "send(w, 1)", "w.wait_for_readers()":
        camera.refuses(call, "ClosedError", '"cam" is closed')
    assert camera("settled()") and model("settled()")


def test_a_reader_that_leaves_frees_the_writer_and_keeps_its_frames(camera, model):
    connect(camera, model)
    camera("send(w, 1)")
    camera.start("for _ in range(20): send(w, 2, timeout=10)")
    assert model("f = r.recv(); time.sleep(0.1); r.close(); r.close(); list(r)") == []
    camera.result()
    assert model("peek(f.data)") == {1}
    model.refuses("r.recv()", "ClosedError", "reader is closed")


@on_host
def test_close_from_a_thread_or_a_signal_handler_ends_a_blocked_call(camera, model):
    connect(camera, model)
    model.refuses(
        "import threading; threading.Timer(0.05, r.close).start(); r.recv()", "ClosedError"
    )
    model(
        """
        import signal
        r = cudashare.Reader("cam")
        signal.signal(signal.SIGALRM, lambda *_: r.close()); signal.setitimer(0, 0.05)
        assert list(r) == []
        """
    )


@pytest.mark.parametrize(
    "call",
    [
        "cudashare.Reader('nobody', timeout=None)",
        "r.recv()",
        "cudashare.Reader('cam', spin=float('inf')).gather()",
        "w.wait_for_readers(2)",
        "[w.send(n) for n in range(9)]",
    ],
)
@on_host
def test_a_blocked_call_answers_ctrl_c(camera, call):
    connect(camera, camera)
    camera.start(call)
    time.sleep(0.2)
    camera.signal(signal.SIGINT)
    with pytest.raises(Exception, match="KeyboardInterrupt"):
        camera.result(timeout=5)


@on_host
def test_a_name_has_one_live_writer_and_is_apart_from_published_names(camera, model):
    camera("w = cudashare.Writer('../é 1'); cudashare.publish('../é 1', 5); w.send(6)")
    for process in camera, model:
        process.refuses("cudashare.Writer('../é 1')", "NameTakenError", "../é 1", "live writer")
    assert model("f = cudashare.Reader(b' ../\\xc3\\xa9 1\\r\\n').recv(); f.source, f.data") == (
        "../é 1",
        6,
    )
    camera("cudashare.unpublish('../é 1')")


@pytest.mark.parametrize(
    ("call", "kind", "phrase"),
    [
        ("cudashare.Writer('a*')", "InvalidArgumentError", "valid name"),
        ("cudashare.Writer('a', depth=1)", "InvalidArgumentError", "from 2 to 4096"),
        ("cudashare.Writer('a', depth=1 << 40)", "InvalidArgumentError", "from 2 to 4096"),
        ("cudashare.Writer('a', device='mps')", "InvalidArgumentError", "device"),
        ("cudashare.Writer('a', device='cuda')", "CudaError", ""),
        ("cudashare.Reader([])", "InvalidArgumentError", "at least one"),
        ("cudashare.Reader('a\\x1b*')", "InvalidArgumentError", "\\u{1b}"),
        ("cudashare.Reader('cam', mode='newest')", "InvalidArgumentError", '"latest"'),
        ("cudashare.Reader('cam', wait='gpu')", "InvalidArgumentError", '"host"'),
        ("cudashare.Reader('cam', spin=-1)", "InvalidArgumentError", "spin"),
        ("cudashare.Reader(['cam', 'other'], timeout=0.05)", "NotFoundError", 'to "other" in'),
        ("r.recv(-1)", "InvalidArgumentError", "timeout"),
        ("r.recv(0.01)", "TimeoutError", '"cam"'),
        ("r.gather(window=float('nan'))", "InvalidArgumentError", "window"),
        ("w.wait_for_readers(2, 0.01)", "TimeoutError", "1 of the 2"),
        ("w.send(object())", "NotShareableError", "'object'"),
        ("w.send(1, meta=bytes(1 << 16))", "InvalidArgumentError", "64 KiB"),
        ("send(w, 1, meta=[ours()])", "InvalidArgumentError", "holds a tensor"),
        ("w.loan(-1, dtype='uint8')", "InvalidArgumentError", "negative"),
        ("w.loan(1 << 50, dtype='uint8')", "InvalidArgumentError", "more memory"),
    ],
)
@on_host
def test_bad_input_is_a_clear_error_and_costs_no_room(camera, call, kind, phrase):
    connect(camera, camera)
    for _ in range(4):
        camera.refuses(call, kind, phrase)
    assert camera("[w.send(n, timeout=5) for n in range(3)], r.recv().data") == ([0, 1, 2], 0)


def test_memory_and_descriptors_do_not_grow_with_frames(spawn, backend):
    camera, model = spawn(None), spawn(None)
    connect(camera, model)

    def run(count):
        camera.start("for n in range(count): send(w, 1, 1000 + n % 3000)\nusage()", count=count)
        after = model("for _ in range(count): r.recv()\nusage()", count=count)
        return camera.result(), after

    count = 40_000 if backend == "host" else 10_000
    for before, after in zip(run(count // 2), run(count)):
        # A slot of each of the three sizes may be first needed late.
        assert all(after[count] <= before[count] + 3 for count in ["fds", "shared_maps"])
        assert after["kib"] - before["kib"] < 512


def test_slots_follow_real_use_and_a_stopped_reader_pins_few(spawn):
    camera, model = spawn(None), spawn(None)
    connect(camera, model, "mode='latest'")
    used = "cudashare.stats()['segment_bytes'] // MIB"
    assert camera(used) == 0
    assert 4 * 8 <= camera(f"for _ in range(40): send(w, 1, 8 * MIB)\n{used}") <= 8 * 8
    assert model("drain(r), cudashare.stats()['mapped_bytes']") == ([(39, 39, 1)], 8 << 20)
    assert model("time.sleep(1.5); cudashare.stats()['mapped_bytes']") == 8 << 20
    assert camera(f"eventually(lambda: send(w, 2, 100) or {used} == 2, 6)")
    assert model("eventually(lambda: cudashare.stats()['mapped_bytes'] == 0)")
    model.stop()
    camera("for n in range(1, 40): [send(w, n, n * MIB) for _ in range(5)]")
    assert model.in_flight() <= 16
    model.signal(signal.SIGCONT)
    assert model("drain(r)")[0][2] == 39
