"""Several sources: turns, patterns, `gather`, reconnecting, `fileno` and `async for`."""

import signal

import pytest

from harness.machine import on_host

WRITERS = "a, b = cudashare.Writer('cam/a'), cudashare.Writer('cam/b')"
SEEN = "[(f.source, f.epoch, f.seq) for f in (r.recv(5) for _ in range(count))]"
BATCH = "{{name: f.seq for name, f in r.gather({}).items()}}"
pytestmark = on_host


@pytest.fixture
def two(camera, model):
    camera(WRITERS)
    model("r = cudashare.Reader(['cam/b', 'cam/a', 'cam/a'])")


def test_sources_take_fair_turns_and_the_last_to_close_ends_the_reader(camera, model, two):
    camera("[a.send(n) for n in range(4)], [b.send(n) for n in range(2)], b.close()")
    assert [(name[-1], seq) for name, _, seq in model(SEEN, count=6)] == list(
        zip("babaaa", [0, 0, 1, 1, 2, 3])
    )
    model.refuses("r.recv(0)", "TimeoutError", '"cam/a"')
    camera("a.close()")
    model.refuses("r.recv(5)", "ClosedError")


def test_a_source_of_which_too_many_are_held_does_not_stop_the_others(camera, model, two):
    camera("for _ in range(4): send(a, 1)")
    model("held = [r.recv() for _ in range(4)]")
    model.refuses("r.recv(0)", "TimeoutError")
    camera("send(a, 2); send(b, 3)")
    assert model("r.recv().source") == "cam/b"
    model.refuses("r.recv()", "TooManyHeldError", "cam/a")


def test_gather_gives_one_frame_of_each_in_the_order_named_and_an_error_consumes_none(
    camera, model, two
):
    camera("a.send(0), a.send(1)")
    model.refuses("r.gather(0.05)", "TimeoutError", 'from "cam/b".', "No frame was consumed")
    camera("b.send(0)")
    assert list(model(BATCH.format("")).items()) == [("cam/b", 0), ("cam/a", 0)]
    camera("b.close()")
    assert model(BATCH.format("")) == {"cam/a": 1}


def test_gather_with_a_window_does_without_late_sources(camera, model, two):
    camera("a.send(0)")
    batch, took = model(f"timed(lambda: {BATCH.format('window=0.1')})")
    assert batch == {"cam/a": 0} and took >= 0.1
    model.start(BATCH.format("window=60"))
    camera("a.send(1); time.sleep(0.1); b.send(0)")
    assert model.result(10) == {"cam/a": 1, "cam/b": 0}
    camera("b.send(1)")
    assert model(BATCH.format("0.05, window=60")) == {"cam/b": 1}


def test_gather_in_mode_latest_takes_what_is_newest_when_the_last_arrives(camera, model):
    camera(f"{WRITERS}; a.send(0)")
    model("r = cudashare.Reader('cam/*', mode='latest')")
    model.start(BATCH.format(""))
    camera("time.sleep(0.1); [a.send(n) for n in range(9)]; b.send(0)")
    assert model.result() == {"cam/a": 9, "cam/b": 0}


def test_a_reader_waits_for_its_writer_to_appear(camera, model):
    model.start("r = cudashare.Reader('cam', timeout=30)")
    camera(
        "time.sleep(0.2); w = cudashare.Writer('cam'); w.wait_for_readers(timeout=10); w.send(4)"
    )
    model.result()
    assert model("r.recv().data") == 4


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("cam/*", ["cam/a", "cam/b/c"]),
        ("*a", ["cam/a", "camera"]),
        ("c*/*/*", ["cam/b/c"]),
        ("cam*am", []),
    ],
)
def test_a_pattern_follows_present_and_future_writers(camera, model, pattern, matched):
    camera("a = cudashare.Writer('cam/a'); a.send(0)")
    model("r = cudashare.Reader([pattern, 'las*t'])", pattern=pattern)
    camera(
        """
        others = [cudashare.Writer(name) for name in ["cam/b/c", "camera", "cam", "last"]]
        [w.send(0) for w in others], others[-1].wait_for_readers(timeout=10)
        """
    )
    assert sorted(model(BATCH.format("5"))) == [*matched, "last"]
    camera("a.close(); del others")
    model.refuses("r.recv(0.1)", "TimeoutError")


def test_with_reconnect_each_new_writer_raises_the_epoch_after_the_old_is_drained(camera, model):
    model("r = cudashare.Reader('cam', reconnect=True, timeout=0)")
    camera(
        """
        for _ in range(4):
            with cudashare.Writer("cam") as w:
                w.wait_for_readers(timeout=10); send(w, 0); send(w, 1)
        """
    )
    assert model(SEEN, count=8) == [("cam", epoch, seq) for epoch in range(4) for seq in range(2)]
    model.refuses("r.recv(0.05)", "TimeoutError")
    assert camera("settled()") and model("settled()")


def test_a_new_writer_waits_until_a_waiting_reader_has_joined(camera, model):
    model("r = cudashare.Reader('*')")
    # It waits only so long, which a busy machine may miss now and then.
    counts = camera("[cudashare.Writer(str(n)).wait_for_readers(0) for n in range(20)]")
    assert sum(counts) >= 15


def test_a_reader_that_may_drop_frames_keeps_few_past_writers(camera, model):
    model("r = cudashare.Reader('cam', mode='latest', reconnect=True); before = usage()['fds']")
    camera(
        """
        for n in range(30):
            with cudashare.Writer("cam") as w:
                w.wait_for_readers(timeout=10); send(w, n)
        """
    )
    assert model("usage()['fds'] - before") < 12
    assert model("f = r.recv(); f.epoch, peek(f.data)") == (29, {29})


def test_a_stopped_reader_delays_no_writer_for_long_and_joins_once_resumed(camera, model):
    model("r = cudashare.Reader('cam/*')")
    model.stop()
    try:
        assert camera(f"{WRITERS}; a.send(0), a.wait_for_readers(0)") == (0, 0)
    finally:
        model.signal(signal.SIGCONT)
    assert model(SEEN, count=1) == [("cam/a", 0, 0)]


def test_a_stopped_writer_is_a_timeout_or_with_reconnect_is_joined_later(spawn, model):
    camera = spawn(None)
    camera("w = cudashare.Writer('cam'); w.send(0)")
    camera.stop()
    model.refuses("cudashare.Reader('cam', timeout=0)", "TimeoutError", "stopped", '"cam"')
    model("r = cudashare.Reader('cam', reconnect=True)")
    camera.signal(signal.SIGCONT)
    assert model(SEEN, count=1) == [("cam", 0, 0)]


def test_fileno_is_readable_while_there_is_something_to_receive(camera, model, two):
    model("import select; ready = lambda time=0: bool(select.select([r], [], [], time)[0])")
    camera("a.send(0)")
    assert model("ready(), r.recv(0).seq, ready()") == (True, 0, False)
    model.start("ready(10)")
    camera("time.sleep(0.05); a.send(1); b.send(0)")
    assert model.result()
    assert model("[r.recv(0) and ready() for _ in range(2)]") == [True, False]
    camera("a.close(); b.close()")
    assert model("ready(10), list(r), ready()") == (True, [], True)


def test_async_for_leaves_the_loop_free_and_a_cancelled_wait_loses_nothing(camera, model, two):
    model.start(
        """
        import asyncio
        async def main():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(r.__anext__(), 0.05)
            cudashare.publish("cancelled", 1)
            async def take():
                return [f.data async for f in r]
            tasks, ticks = asyncio.gather(take(), take()), 0
            while not tasks.done():
                await asyncio.sleep(0.01)
                ticks += 1
            return sorted(sum(tasks.result(), [])), ticks > 3
        result = asyncio.run(main()); cudashare.unpublish("cancelled"); result
        """
    )
    camera(
        "cudashare.open('cancelled'); time.sleep(0.3); [(a, b)[n % 2].send(n) for n in range(200)]"
    )
    camera("a.close(); b.close()")
    assert model.result() == (list(range(200)), True)


def test_closed_readers_leave_no_descriptor_thread_or_file(camera, model):
    camera(WRITERS)
    model(
        """
        cudashare.Reader("cam/a").close()
        def traces():
            files = os.listdir(os.environ["CUDASHARE_DIR"])
            followers = sum("follower" in f for f in files)
            return usage()["fds"], len(os.listdir("/proc/self/task")), followers
        time.sleep(0.1); before = traces()
        for _ in range(20): cudashare.Reader("cam/*").fileno()
        """
    )
    assert model("eventually(lambda: all(map(int.__le__, traces(), before)))")
    assert camera("eventually(lambda: a.wait_for_readers(0) == 0)")
