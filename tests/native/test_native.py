"""C, C++ and Rust programs, with no Python in their processes, and Python at the other end."""

import contextlib
import select
import subprocess
from pathlib import Path

import pytest

from harness import apart, machine, native
from harness.machine import on_cuda, on_sim

NATIVE, EXAMPLES = Path(__file__).parent, machine.ROOT / "examples"
both_string_abis = pytest.mark.parametrize("version", ["2.1", "2.11"])


@both_string_abis
def test_the_cpp_header_shares_sends_and_throws(backend, version):
    program = native.build_with_libtorch(NATIVE / "peer.cpp", native.installation(version))
    device = "cpu" if backend == "host" else "cuda:0"
    subprocess.run([*machine.prefix(backend), program, device], check=True, timeout=120)


@on_sim
@both_string_abis
@pytest.mark.parametrize(("block", "status"), [("cached", 0), ("kept", 11)])
def test_torchs_cache_makes_room_with_no_python(backend, version, tmp_path, block, status):
    program = native.build_with_libtorch(NATIVE / "peer.cpp", native.installation(version))
    small_gpu = ["env", f"CUDASIM_DIR={tmp_path}", "CUDASIM_MEMORY_MIB=4096"]
    command = [*small_gpu, *machine.prefix(backend), program, "cuda", block]
    assert subprocess.run(command, timeout=120).returncode == status


@pytest.mark.parametrize("order", ["C, tch", "tch, C", "Rust"])
def test_python_c_and_rust_each_exchange_tensors_with_the_others(backend, owner, order):
    commands = {
        "C": lambda: [native.build("cc", EXAMPLES / "relay.c", native.package(owner))],
        "tch": lambda: native.rust("relay_tch"),
        "Rust": lambda: native.rust("relay"),
    }
    stages = [commands[stage]() for stage in order.split(", ")]
    owner("x = filled(1); cudashare.publish('stage0', x); w = cudashare.Writer('stage0')")
    with contextlib.ExitStack() as stack:
        for number, command in enumerate(stages):
            names = f"stage{number}", f"stage{number + 1}"
            stack.enter_context(native.running(backend, *command, *names))
        # It has passed through every program, and is still the same memory.
        same = "y = cudashare.open(last, timeout=60); y.data_ptr() == x.data_ptr() and peek(y)"
        assert owner(same, last=names[1]) == {1}
        owner("r = cudashare.Reader(last, timeout=60)")
        for turn in range(10):
            assert owner(
                """
                w.send(torch.tensor([turn, 7.0]).to(DEVICE), meta={"turn": turn}, timestamp_ns=5)
                frame = r.recv(60)
                read(frame.data), frame.data.device.type == DEVICE, frame.meta, frame.timestamp_ns
                """,
                turn=turn,
            ) == ([turn + len(stages), 7 + len(stages)], True, {"turn": turn}, 5)
        assert owner("w.close(); cudashare.unpublish('stage0'); list(r)") == []


@pytest.fixture(params=["C", "C++ 2.1", "C++ 2.11", "cudarc", "tch"])
def program(request):
    return request.param


@pytest.fixture
def container():
    return False


@pytest.fixture
def peer(backend, owner, program, gate, container):
    """Gives orders to a program of native/peer.*, whose tensors have one letter for a name."""
    language, _, version = program.partition(" ")
    if language == "C":
        command = [native.build_with_driver(NATIVE / "peer.c", owner)]
    elif language == "C++":
        command = [native.build_with_libtorch(NATIVE / "peer.cpp", native.installation(version))]
    else:
        command = [*native.rust("peer"), language]
    with native.running(backend, *command, container=container) as child:

        def order(verb, name="-", word="-", *, blocks=False):
            print(verb, name, word, file=child.stdin)
            if blocks:
                gate.open_after_grace(lambda: select.select([child.stdout], [], [], 0)[0])
            answer = child.stdout.readline()
            assert answer, f"the program ended with {child.wait()}"
            return answer.strip()

        yield order


# The program reads before and after the call that orders it. The first read is the control.
def _reads_after_the_writer(peer, owner):
    peer("open", "a", owner("x = filled(1); cudashare.share(x)"))
    assert peer("peek", "a") == "1"
    token = owner("hold(); cudashare.share(fill(x, 2))")
    assert peer("peek", "a") == "1"
    peer("open", "b", token)
    assert peer("peek", "b", blocks=True) == "2"

    owner("w = cudashare.Writer('down'); send(w, 3)")
    peer("recv", "f", "down")
    assert peer("peek", "f") == "3"
    owner("hold(); w.send(fill(x, 4))")
    assert peer("peek", "a") == "2"
    peer("recv", "f", "down")
    assert peer("peek", "f", blocks=True) == "4"


def _hold_back(peer, process, value):
    """Leaves the program's stream waiting, with a tensor g of that value behind the wait."""
    peer(
        "open",
        "g",
        process(f"g = ours(); peek(fill(g, 0)); hold(); cudashare.share(fill(g, {value}))"),
    )


def _writes_before_the_reader(peer, owner, reader, gate):
    peer("make", "m", 5)
    assert reader("y = cudashare.open(t); peek(y)", t=peer("share", "m")) == {5}
    _hold_back(peer, owner, 6)
    peer("copy", "m", "g")
    assert reader("peek(y)", t=peer("share", "m")) == {5}
    assert gate.peek(reader, "cudashare.open(t)") == {6}

    peer("send", "m", "up")
    assert reader("r = cudashare.Reader('up'); peek(r.recv(10).data)") == {6}
    _hold_back(peer, owner, 7)
    peer("copy", "m", "g")
    peer("send", "m", "up")
    assert reader("peek(y)") == {6}
    assert gate.peek(reader, "r.recv(10).data") == {7}


def _holds_until_its_stream_has_passed(peer, owner, reader, gate):
    for is_busy in False, True:
        peer("open", "h", owner("t = cudashare.share(fill(ours(), 1)); t"))
        if is_busy:
            _hold_back(peer, reader, 1)
        peer("drop", "h")
        assert owner("cudashare.wait_released(t, timeout=wait)", wait=0.1 if is_busy else 10) != (
            is_busy
        )
    gate.open()
    assert owner("cudashare.wait_released(t, timeout=10)")


def _follows_a_shared_stream(peer, owner, program):
    owner("s = cudashare.SharedStream('turns'); peek(fill(x, 8))")
    for verb in "enter", "leave":
        peer(verb, "-", "turns")
    owner("with s: hold(); fill(x, 9)")
    assert peer("peek", "a") == "8"
    peer("enter", "-", "turns")
    assert peer("peek", "a", "raw" if program == "cudarc" else "-", blocks=True) == "9"
    peer("leave")


@on_cuda
def test_a_program_is_ordered_with_python_in_both_directions(peer, program, owner, reader, gate):
    _reads_after_the_writer(peer, owner)
    _writes_before_the_reader(peer, owner, reader, gate)
    _holds_until_its_stream_has_passed(peer, owner, reader, gate)
    _follows_a_shared_stream(peer, owner, program)
    # Not before the last gate: unmapping it would wait for that.
    reader("del y")


@on_cuda
@pytest.mark.parametrize("program", ["C"])
def test_a_stream_is_released_only_once_nothing_uses_it(peer, owner, gate):
    timeout, done = "6", "0"
    peer("open", "g", owner("x = filled(0); hold(); cudashare.share(fill(x, 1))"))
    assert peer("release", "-", 0) == timeout
    peer("drop", "g")
    assert peer("release", "-", 0.5) == timeout
    gate.open()
    assert peer("release", "-", 10) == done


@on_cuda
@pytest.mark.parametrize("container", [True])
def test_a_program_under_an_equal_pid_gets_a_copy_and_knows_it(peer, spawn):
    source = spawn(None, setup=apart.SETUP, container=True)
    token = source("x = legacy(1); cudashare.share(x, readers=2)")
    assert peer("strict", "a", token) == "refused"
    peer("open", "a", token)
    assert (peer("peek", "a"), peer("info", "a")) == ("1", "1|equal pids|vmm||0")
    assert peer("tocpu", "b", token) == "cpu"
    assert peer("info", "b").startswith("1|")
    version = source("y = fill(ours(), 2); cudashare.publish('apart', y)")
    assert peer("strict", "c", "apart") == ""
    assert (peer("peek", "c"), peer("info", "c")) == ("2", f"0||vmm|apart|{version}")


@on_cuda
@pytest.mark.parametrize("container", [True])
@pytest.mark.parametrize("program", ["C++ 2.1", "C++ 2.11"])
def test_libtorch_warns_once_of_a_copy_and_moves_a_storage_to_avoid_one(peer, spawn):
    other = spawn(None, setup=apart.SETUP, container=True)
    token = other("x = legacy(1); cudashare.share(x, readers=2)")
    assert "same pid" in peer("operator", "a", token)
    assert (peer("operator", "a", token), peer("peek", "a")) == ("", "1")
    peer("make", "m", 5)
    for reason in "equal pids", None:
        opened = "y = cudashare.open(t); peek(y), cudashare.info(y).reason"
        assert other(opened, t=peer("share", "m")) == ({5}, reason)
        other("del y; assert unleased()")
        peer("move", "m")
