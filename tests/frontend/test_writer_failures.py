"""An exception that ends a writer reaches its readers, after the frames that were sent."""

import subprocess
import sys

import pytest

from harness import machine
from harness.machine import on_host

pytestmark = on_host
SEEN = "seen = []\nfor f in r: seen.append(f.data)"


def end_of(model, told):
    """Asserts that both frames come, and then an error with that text or else a normal end."""
    if told:
        model.refuses(SEEN, "PeerDiedError", '"cam"', told)
    else:
        model(SEEN)
    assert model("seen") == [1, 2]
    model.refuses("r.recv(0)", "ClosedError")


@pytest.mark.parametrize(
    ("error", "told"),
    [
        ("ZeroDivisionError('a bad exposure')", "ZeroDivisionError: a bad exposure"),
        ("SystemExit(3)", "SystemExit: 3"),
        (r"ValueError('\x1b[2J\ud800')", r"ValueError: \u{1b}[2J\\ud800"),
        ("ValueError('é' * 9000)", "ValueError: éé"),
        ("type('Mute', (Exception,), {'__str__': None})()", "Mute"),
        ("KeyboardInterrupt()", None),
        ("SystemExit(0)", None),
        ("GeneratorExit()", None),
        ("__import__('asyncio').CancelledError()", None),
    ],
)
def test_an_exception_that_leaves_the_block(camera, model, error, told):
    camera("w = cudashare.Writer('cam')")
    model("r = cudashare.Reader('cam')")
    assert camera(
        f"""
        try:
            with w:
                w.send(1); w.send(2)
                raise (error := {error})
        except BaseException as caught:
            is_same = caught is error
        is_same
        """
    )
    end_of(model, told)
    assert camera("eventually(lambda: not cudashare.stats()['exports'])")


def test_fail_gives_its_text_and_a_follower_goes_on_to_the_next_writer(camera, model):
    camera("w = cudashare.Writer('cam')")
    model("r, follower = cudashare.Reader('cam'), cudashare.Reader('cam', reconnect=True)")
    camera("w.send(1); w.send(2); w.fail('no light'); w = cudashare.Writer('cam'); w.send(3)")
    end_of(model, "no light")
    assert model("[follower.recv(10).data for _ in range(3)]") == [1, 2, 3]


PROGRAM = """
import multiprocessing, sys

def work(ending):
    import cudashare
    w = cudashare.Writer("cam")
    w.wait_for_readers(1, 60); w.send(1); w.send(2)
    exec(ending)

if __name__ == "__main__":
    method, ending = sys.argv[1:]
    if method:
        multiprocessing.get_context(method).Process(target=work, args=(ending,)).start()
    else:
        work(ending)
"""


@pytest.mark.parametrize("method", ["", "fork", "spawn"], ids=["main", "fork", "spawn"])
@pytest.mark.parametrize(
    ("ending", "told"),
    [("{}['lens']", "KeyError: 'lens'"), ("raise KeyboardInterrupt", None), ("sys.exit(0)", None)],
)
def test_an_exception_that_ends_the_process(model, tmp_path, method, ending, told):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [*machine.prefix("host"), sys.executable, tmp_path / "program.py", method, ending]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
        model("r = cudashare.Reader('cam', timeout=60)")
        assert ("KeyError" in program.communicate(timeout=60)[1]) == bool(told)
    end_of(model, told)
