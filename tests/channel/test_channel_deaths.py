"""Writers and readers that are killed, stopped or forked, or that exit."""

import os
import signal
import time

import pytest

from harness.machine import on_cuda, on_host
from harness.process import RemoteError

FRAMES = int(os.environ.get("STRESS_FRAMES", "5000"))


@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_readers_drain_frames_that_they_never_mapped_after_the_writer_is_gone(spawn, model, ending):
    camera = spawn(None)
    camera("w = cudashare.Writer('cam')")
    model("r = cudashare.Reader('cam')")
    model.stop()
    try:
        camera("for n in range(3): send(w, n, 3 * MIB, meta=bytes(1000))\npeek(ours())")
        assert not getattr(camera, ending)()
    finally:
        model.signal(signal.SIGCONT)
    assert model("[peek(r.recv(5).data) for _ in range(3)]") == [{0}, {1}, {2}]
    if ending == "kill":
        model.refuses("next(r)", "PeerDiedError", '"cam"')
    model.refuses("r.recv(5)", "ClosedError")
    assert model("settled()")


WORKER = """
import multiprocessing, sys, threading
from harness.kit import *

def work():
    global w
    w = cudashare.Writer("cam"); w.wait_for_readers()
    threading.Timer(0.2, lambda: send(w, 1, held=1)).start()

if __name__ == "__main__":
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start() if sys.argv[1] == "worker" else work()
"""


@pytest.mark.parametrize("kind", ["main", "worker"])
@on_cuda
def test_a_process_that_ends_normally_finishes_its_frames_and_closes(model, kind, gate):
    model(
        "import subprocess; child = subprocess.Popen([sys.executable, '-c', text, kind])",
        text=WORKER,
        kind=kind,
    )
    model(
        """
        def name_is_free():
            try:
                cudashare.Reader("cam", timeout=0).close()
            except cudashare.NotFoundError:
                return True

        r = cudashare.Reader("cam", timeout=60)
        assert eventually(name_is_free, 20)
        """
    )
    assert gate.blocks(model, "child.wait(60)") == 0
    assert model("[f.wait() or peek(f.data) for f in r]") == [{1}]


@on_cuda
def test_a_writer_killed_in_the_middle_of_a_frame_releases_the_stream_and_others_go_on(
    spawn, camera, reader, gate
):
    doomed = spawn(None)
    camera("w = cudashare.Writer('other')")
    doomed("w = cudashare.Writer('doomed'); send(w, 1, held=1); send(w, 2, held=2); send(w, 3)")
    reader("r = cudashare.Reader(['doomed', 'other']); whole, torn = r.recv(), r.recv()")
    gate.open()
    assert reader("whole.wait(10); pending()")
    doomed.signal(signal.SIGKILL)
    assert reader("eventually(torch.cuda.current_stream().query, 1)")
    reader.refuses("torn.wait()", "PeerDiedError", "incomplete", '"doomed"')
    assert reader("whole.wait(); peek(whole.data)") == {1}
    camera("send(w, 4)")
    reader.refuses("r.gather()", "PeerDiedError", '"doomed"')
    assert reader("{name: peek(f.data) for name, f in r.gather().items()}") == {"other": {4}}
    reader.refuses("r.recv(0.05)", "TimeoutError")


@on_cuda
def test_a_writer_whose_gpu_work_faults_counts_as_dead(spawn, model, gate):
    camera = spawn(None)
    camera(
        "w = cudashare.Writer('cam'); send(w, 1)\n"
        "x = cudashare.open(cudashare.share(ours(), readonly=True))"
    )
    model("r = cudashare.Reader('cam', wait='host'); r.recv().seq")
    camera(
        """
        driver.start()
        with w.loan(8, dtype="uint8", device="cuda"):
            hold(); driver.store(0, x.data_ptr())
        """
    )
    model.refuses("r.recv(0.01)", "TimeoutError")
    gate.open()
    model.refuses("r.recv(10)", "PeerDiedError", "faulted")


def test_a_killed_reader_frees_the_writer_and_its_slots(spawn, camera):
    model = spawn(None)
    camera("w = cudashare.Writer('cam', depth=2); send(w, 1); send(w, 2)")
    model("r = cudashare.Reader('cam'); held = r.recv(), r.recv()")
    camera("send(w, 3); send(w, 4)")
    camera.refuses("send(w, 5, timeout=0.05)", "TimeoutError")
    camera.start("send(w, 5, timeout=10)")
    model.kill()
    camera.result()
    assert camera("w.close(); settled()")


def test_the_detector_goes_on_while_the_recorder_stalls_and_a_camera_restarts(spawn, camera, model):
    stream = """
        def stream(writers, count):
            for n in range(count):
                for w in writers: send(w, n % 251, timeout=5)
                time.sleep(0.002)
        import threading
        """
    flaky, successor, recorder = spawn(None), spawn(None), spawn(None)
    for process in camera, flaky, successor:
        process(stream)
    camera("writers = [cudashare.Writer(f'camera/{n}') for n in range(7)]")
    start = "writers = [cudashare.Writer('camera/7')]; stream(writers, 1 << 30)"
    flaky.start(start)
    recorder("r = cudashare.Reader('camera/*', mode='queue')")
    model(
        """
        r = cudashare.Reader("camera/*", mode="latest")
        def batches(until):
            while True:
                batch = r.gather(10)
                for f in batch.values():
                    seen = peek(f.data)
                    with contextlib.suppress(cudashare.PeerDiedError):
                        f.wait(); assert seen == {f.seq % 251}
                if until(batch): return len(batch)
        """
    )
    camera("running = True\ndef run():\n while running: stream(writers, 251)")
    camera("thread = threading.Thread(target=run); thread.start()")
    try:
        assert model("batches(lambda batch: 'camera/7' in batch)") == 8
        held = recorder("f = r.recv(); f.seq % 251")
        recorder.stop()
        flaky.kill()
        assert model("batches(lambda batch: 'camera/7' not in batch)") == 7
        successor.start(start)
        assert model("batches(lambda b: 'camera/7' in b and b['camera/7'].seq > 20)") == 8
        assert model("r.gather()['camera/7'].epoch") == 1
        recorder.signal(signal.SIGCONT)
        assert recorder("peek(f.data), r.gather(10)['camera/0'].dropped > 0") == ({held}, True)
    finally:
        camera("running = False; thread.join()")


@on_host
def test_a_forked_child_neither_uses_nor_closes_nor_hides_its_parent_s_ends(spawn, model):
    camera = spawn(None)
    camera("w = cudashare.Writer('cam'); own = cudashare.Reader('c*'); send(w, 1); f = own.recv()")
    model("r = cudashare.Reader('cam')")
    child = camera(
        """
        if (child := os.fork()) == 0:
            for call in lambda: w.send(1), own.recv, f.wait:
                with contextlib.suppress(cudashare.UnsupportedError):
                    call(); os._exit(1)
            w.close(); del w, own, f, call
            cudashare.Writer("child").close(); os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        send(w, 2); assert peek(own.recv(5).data) == {2}
        if (child := os.fork()) == 0:
            time.sleep(30); os._exit(0)
        child
        """
    )
    camera.kill()
    try:
        assert model("r.recv().seq, r.recv().seq") == (0, 1)
        model.refuses("r.recv(5)", "PeerDiedError")
    finally:
        os.kill(child, signal.SIGKILL)


def stress(spawn, frames, careless=False):
    """Returns what each surviving reader counted. STRESS_FRAMES sets the number of frames."""
    setup = "from harness.kit import *; from harness import stress"
    camera = spawn(None, setup=setup)
    camera("w = cudashare.Writer('stress', depth=8)")

    def reader(mode, wait="stream"):
        process = spawn(None, setup=setup)
        process("r = cudashare.Reader('stress', mode=mode, wait=wait)", mode=mode, wait=wait)
        process.start("stress.read(r, slow, careless)", slow=mode != "all", careless=careless)
        return process

    survivors = {"all": reader("all"), "queue": reader("queue"), "latest": reader("latest", "host")}
    victims = [reader("all"), reader("latest")]
    camera.start("stress.write(w, frames)", frames=frames)
    for turn in range(10_000):
        for process in survivors["queue"], victims[turn % 2]:
            process.signal(signal.SIGSTOP)
            time.sleep(0.03)
            process.signal(signal.SIGCONT)
        for process in *survivors.values(), *victims:
            process.raise_if_failed()
        victims[turn % 2].kill()
        if camera.channel.poll(0.2):
            break
        victims[turn % 2] = reader(["all", "latest"][turn % 2])
    camera.result()
    camera("w.close()")
    return {mode: process.result() for mode, process in survivors.items()}


def test_no_held_frame_changes_and_every_frame_is_received_or_counted(spawn):
    counts = stress(spawn, FRAMES)
    print(f"received and dropped of {FRAMES}: {counts}")
    assert counts["all"] == (FRAMES, 0)
    assert all(
        sum(counts[mode]) == FRAMES and min(counts[mode]) > 0 for mode in ["queue", "latest"]
    )


def test_control_a_reader_that_keeps_only_the_address_sees_frames_change(spawn):
    with pytest.raises(RemoteError, match="in place of"):
        stress(spawn, 2000, careless=True)
