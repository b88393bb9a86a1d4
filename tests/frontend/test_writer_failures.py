"""An exception that ends a writer reaches its readers, after the frames that were sent."""

import itertools
import subprocess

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
import contextlib, multiprocessing, sys, threading
sys.modules["torch"] = None
method, when, ending = sys.argv[1:]
if when == "early":
    import cudashare

def work():
    import cudashare
    w = cudashare.Writer("cam")
    w.wait_for_readers(1, 60); w.send(1); w.send(2)
    exec(ending)

if __name__ == "__main__":
    multiprocessing.get_context(method).Process(target=work).start() if method else work()
"""
ENDINGS = {
    "{}['lens']": "KeyError: 'lens'",
    "sys.exit('no lens')": "SystemExit: no lens",
    "exit(3)": "SystemExit: 3",
    "raise KeyboardInterrupt": None,
    "sys.exit(0)": None,
    "with contextlib.suppress(SystemExit): sys.exit(1)": None,
    "t = threading.Thread(target=sys.exit, args=[1]); t.start(); t.join()": None,
}


@pytest.mark.parametrize("version", [None, "3.9", "3.12", "3.13"])
@pytest.mark.parametrize(
    ("method", "when"),
    [("", "early"), *itertools.product(["fork", "spawn", "forkserver"], ["early", "late"])],
)
def test_an_exception_that_ends_the_process(model, tmp_path, version, method, when):
    command = [*machine.prefix("host"), *machine.program(tmp_path, PROGRAM, version), method, when]
    for ending, told in ENDINGS.items():
        with subprocess.Popen([*command, ending], stderr=subprocess.PIPE, text=True) as program:
            model("r = cudashare.Reader('cam', timeout=60)")
            said = program.communicate(timeout=60)[1]
        assert ("KeyError" in said) == ("KeyError" in str(told)) and "ignored" not in said, said
        end_of(model, told)
