"""A peer that is stopped or idle costs the others nothing, and loses no frame in silence."""

import signal

import pytest

from harness.machine import on_cuda, on_host, on_sim


@on_host
def test_stopped_readers_get_a_small_part_of_the_descriptors_that_may_be_in_flight(spawn):
    camera, model = spawn(None), spawn(None)
    camera("limit_descriptors(512); w = cudashare.Writer('cam', depth=64)")
    model("readers = [cudashare.Reader('cam', mode='latest') for _ in range(40)]")
    model.stop()
    camera("for n in range(100): send(w, n, 3 * MIB)")
    if not (waiting := model.in_flight()):
        pytest.skip("this kernel does not count the descriptors in a socket")
    assert waiting <= 40 + 512 // 16
    model.signal(signal.SIGCONT)
    assert model("{value for r in readers for value in peek(r.recv(0).data)}") == {99}


@on_host
def test_readers_that_give_up_on_a_stopped_writer_leave_no_descriptor_with_it(spawn, model):
    camera = spawn(None)
    camera("w = cudashare.Writer('cam')")
    model("cudashare.Reader('cam').close()")
    camera.stop()
    model.refuses("cudashare.Reader('cam', timeout=0)", "TimeoutError", '"cam"')
    assert camera.in_flight() == 0


def test_a_stopped_reader_drains_a_deep_ring_after_a_normal_exit(spawn):
    camera, model = spawn(None), spawn(None)
    camera("limit_descriptors(256); w = cudashare.Writer('cam', depth=400)")
    model("limit_descriptors(256); r = cudashare.Reader('cam')")
    model.stop()
    camera("for n in range(400): send(w, n % 251, MIB + 1)")
    assert camera("cudashare.stats()['segments']") <= 10
    assert camera.exit() == 0
    model.signal(signal.SIGCONT)
    assert model("[peek(f.data) for f in r]") == [{n % 251} for n in range(400)]


def beyond_the_ration(spawn, names):
    """Leaves stopped readers with more segments to come than may be in flight."""
    camera, model = spawn(None), spawn(None)
    camera("limit_descriptors(128); w = cudashare.Writer('cam', depth=64)")
    model("readers = [cudashare.Reader(names) for _ in range(20)]", names=names)
    model.stop()
    camera("for n in range(64): send(w, n, MIB + 1)\nw.close()")
    return camera, model


@on_host
def test_a_writer_s_exit_waits_for_readers_that_must_ask_it_for_slots(spawn):
    camera, model = beyond_the_ration(spawn, "cam")
    camera.channel.close()
    model.signal(signal.SIGCONT)
    assert model("{sum(peek(f.data) == {f.seq} for f in r) for r in readers}") == {64}
    assert camera.child.wait(30) == 0


@on_host
@pytest.mark.parametrize("names", ["cam", "c*"])
def test_frames_that_are_lost_after_a_close_are_an_error(spawn, names):
    camera, model = beyond_the_ration(spawn, names)
    camera.kill()
    model.signal(signal.SIGCONT)
    model.refuses("while True: readers[-1].recv(10)", "PeerDiedError", "before this reader could")


@on_host
def test_a_stopped_writer_hides_no_other_and_is_joined_when_it_resumes(spawn, camera, model):
    stopped = [spawn(None), spawn(None)]
    for number, process in enumerate(stopped):
        process(f"w = cudashare.Writer('cam/stopped{number}'); send(w, 9)")
        process.stop()
    model("r = cudashare.Reader('cam/*')")
    # Each writer is gone before the next try at a stopped one could have ended.
    camera("for n in range(20):\n with cudashare.Writer(f'cam/{n}') as w: send(w, n)")
    assert sorted(model("drain(r)")) == [(0, 0, n) for n in range(20)]
    stopped[1].signal(signal.SIGCONT)
    assert model("r.recv(10).source") == "cam/stopped1"


@on_host
def test_a_slot_that_a_stopped_writer_must_be_asked_for_holds_up_no_other_source(spawn, camera):
    stopped, model = spawn(None), spawn(None)
    camera("w = cudashare.Writer('b')")
    stopped("w = cudashare.Writer('a')")
    model("limit_descriptors(128); r = cudashare.Reader(['a', 'b'])")
    # It cannot take the descriptor that comes ahead of the frame.
    model("taken = take_descriptors()")
    stopped("send(w, 1, 3 * MIB); time.sleep(0.2)")
    stopped.stop()
    model("for descriptor in taken: os.close(descriptor)")
    model.refuses("r.recv(0)", "TimeoutError")
    model.start("f = r.recv(); f.source, peek(f.data)")
    camera("send(w, 2)")
    assert model.result(20) == ("b", {2})
    stopped.signal(signal.SIGCONT)
    assert model("peek(r.recv(10).data)") == {1}


@on_host
def test_a_writer_that_cannot_tell_the_waiting_readers_raises(spawn, model):
    camera = spawn(None)
    model("r = cudashare.Reader('cam/*')")
    camera("limit_descriptors(128); cudashare.Writer('other').close()")
    camera("taken = take_descriptors()")
    errors = camera(
        """
        errors = []
        while True:
            os.close(taken.pop())
            try:
                w = cudashare.Writer("cam/0"); break
            except cudashare.ResourceError as error:
                errors.append(str(error))
        for descriptor in taken: os.close(descriptor)
        send(w, 1); errors
        """
    )
    assert errors and all("ulimit -n" in error for error in errors)
    assert model("peek(r.recv(10).data)") == {1}


@on_host
def test_a_reader_that_cannot_join_a_new_writer_says_so_and_joins_later(spawn, camera):
    model = spawn(None)
    model("limit_descriptors(128); r = cudashare.Reader('cam/*')")
    model("taken = take_descriptors()")
    camera("w = cudashare.Writer('cam/0'); send(w, 1)")
    model.refuses("r.recv(10)", "ResourceError", "ulimit -n", "could not be joined")
    model("for descriptor in taken: os.close(descriptor)")
    assert model("peek(r.recv(10).data)") == {1}


@on_host
@pytest.mark.parametrize(("mode", "kept"), [("latest", 33), ("queue", 33), ("all", 60)])
def test_an_idle_reader_keeps_few_past_writers_unless_it_must_get_all(spawn, model, mode, kept):
    camera = spawn(None)
    model("r = cudashare.Reader('job/*', mode=mode)", mode=mode)
    camera("for n in range(60):\n with cudashare.Writer(f'job/{n}') as w: send(w, n)")
    assert camera("eventually(lambda: cudashare.stats()['exports'] == kept)", kept=kept)
    assert sorted(model("drain(r)")) == [(0, 0, n) for n in range(60 - kept, 60)]


@on_host
def test_past_writers_are_dropped_before_a_call_fails(spawn, camera):
    model = spawn(None)
    model("limit_descriptors(256); r = cudashare.Reader('job/*', mode='latest')")
    camera("for n in range(20):\n with cudashare.Writer(f'job/{n}') as w: send(w, n)")
    model("taken = take_descriptors()")
    assert model("peek(cudashare.open(token))", token=camera("cudashare.share(filled(1))")) == {1}


@on_host
@pytest.mark.parametrize("mode", ["all", "queue", "latest"])
def test_dropped_counts_a_new_writer_s_first_frames_and_not_a_late_reader_s(spawn, camera, mode):
    model, frames = spawn(None), "for n in range(20): send(w, n)"
    camera(f"w = cudashare.Writer('cam')\n{frames}")
    model("r = cudashare.Reader('cam', mode=mode, reconnect=True)", mode=mode)
    first = 19 if mode == "latest" else 16
    assert model("drain(r)")[0] == (first, 0, first)
    model.stop()
    camera(f"w.close(); w = cudashare.Writer('cam')\n{frames}")
    model.signal(signal.SIGCONT)
    assert model("f = r.recv(10); f.epoch, f.seq, f.dropped") == (1, first, first)


@on_cuda
def test_an_unfinished_frame_of_a_stopped_upstream_holds_up_no_other_source(spawn, gate):
    upstream, relay, model = spawn(None), spawn(None), spawn(None)
    token = upstream("x = filled(1); hold(); cudashare.share(fill(x, 2))")
    relay("a, b = cudashare.Writer('a'), cudashare.Writer('b'); x = cudashare.open(t)", t=token)
    model("r = cudashare.Reader(['a', 'b'])")
    upstream.stop()
    relay("a.send(x); b.send(5)")
    assert model("r.recv(20).data") == 5
    upstream.signal(signal.SIGCONT)
    assert gate.peek(model, "r.recv(20).data") == {2}


@on_sim
def test_a_frame_is_kept_while_the_driver_lacks_the_descriptors_to_start(spawn, camera):
    model = spawn(None)
    camera("w = cudashare.Writer('cam'); send(w, 7)")
    model("limit_descriptors(256); r = cudashare.Reader('cam')")
    model("taken = take_descriptors()")
    model.refuses("r.recv(5)", "ResourceError", "ulimit -n")
    assert model("for fd in taken: os.close(fd)\npeek(r.recv(5).data)") == {7}


@on_host
def test_a_writer_is_joined_before_it_goes_on_though_another_s_knock_found_it(spawn, tmp_path):
    env = {"CUDASHARE_DIR": str(tmp_path)}
    camera, model, earlier = (spawn(None, env=env) for _ in range(3))
    model("r = cudashare.Reader('cam/*')")
    # An earlier release's knock names no channel, so the reader looks at them all.
    earlier.start(
        """
        import glob, socket
        os.chdir(os.environ["CUDASHARE_DIR"])
        while True:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as knock:
                knock.connect(*glob.glob("follower-*")), knock.send(b"*"), knock.recv(1)
        """
    )
    camera("for n in range(200):\n with cudashare.Writer(f'cam/{n}') as w: w.send(n)")
    assert model("sorted(r.recv(5).data for _ in range(200))") == list(range(200))
