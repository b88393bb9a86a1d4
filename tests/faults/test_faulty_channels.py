"""A faulty writer or reader of a channel neither crashes nor hangs the other end."""

import contextlib
import mmap
import os
import random
import socket

import pytest

from harness import rogue
from harness.machine import on_host
from harness.rogue import memfd, varint

pytestmark = on_host


@pytest.fixture
def liar():
    with contextlib.closing(rogue.Owner()) as liar:
        liar.channel("cam")
        yield liar


def test_control_an_honest_writer_of_another_make_is_understood(liar, model):
    liar.send(0)
    assert model("f = cudashare.Reader('cam').recv(); f.timestamp_ns, f.meta, peek(f.data)") == (
        3,
        None,
        {7},
    )


@pytest.mark.parametrize(
    "joined",
    [varint(4, 0, 0, 0), varint(4, 4000, 0, 0), varint(4, 2, 5000, 0), b"\xff"],
    ids=["no depth", "a short ring", "no such seat", "garbage"],
)
def test_a_lie_in_the_answer_is_a_protocol_error(liar, model, joined):
    liar.joined = joined
    model.refuses("cudashare.Reader('cam')", "ProtocolError", '"cam"')
    model.refuses("cudashare.Reader('c*').recv(0)", "TimeoutError")


def test_a_damaged_frame_is_an_error_once_and_the_next_is_received(liar, model):
    model("r = cudashare.Reader('cam')")
    liar.send(0, liar.manifest(size=1 << 20))
    model.refuses("r.recv()", "ProtocolError", "skipped")
    liar.send(1)
    assert model("drain(r)") == [(1, 1, 7)]


@pytest.mark.parametrize("options", ["", "mode='latest'", "mode='queue', wait='host'"])
def test_a_ring_of_noise_costs_errors_alone(liar, model, options):
    chance = random.Random(1)
    for _ in range(50):
        liar.joined = varint(4, 2, 0, chance.choice([0, 1, 2**63, 2**64 - 1]))
        model(f"r = cudashare.Reader('cam', {options})")
        for _ in range(4):
            seq = chance.choice([0, 1, 2**62, 2**63 - 2, 2**64 - 2])
            liar.send(seq)
            if chance.random() < 0.5:
                os.pwrite(liar.ring, chance.randbytes(8), rogue.CELLS_AT + 8 * chance.randrange(4))
            model("with contextlib.suppress(cudashare.Error): assert peek(r.recv(0).data) == {7}")


def test_a_faulty_reader_does_not_hold_up_the_writer_or_other_readers(camera, model):
    camera("w = cudashare.Writer('cam', depth=2)")
    for files in [], [memfd(8), memfd(8)], [memfd(64, seals=0), memfd(8)]:
        connection, reply, _ = rogue.join("cam", files)
        assert reply[1] == 0, "it must be refused"
        connection.close()
    # Its bell asks for every poke, on a blocking socket that it never reads.
    bell, (_unread, poke) = memfd(64), socket.socketpair(type=socket.SOCK_SEQPACKET)
    connection, reply, (ring,) = rogue.join("cam", [bell, poke.fileno()])
    assert reply == varint(1, 4, 2, 0, 0)
    mmap.mmap(ring, 4096)[64:192] = b"\xff" * 128
    camera(
        """
        import mmap
        with open(f"/proc/{pid}/fd/{bell}", "r+b") as file:
            page = mmap.mmap(file.fileno(), 64)
        for n in range(2000):
            page[:12] = b"\\xff" * 12; send(w, n % 256, 1 << n % 23, timeout=5)
        """,
        pid=os.getpid(),
        bell=bell,
    )
    assert model("drain(cudashare.Reader('cam', mode='latest'))") == [(1999, 0, 1999 % 256)]
    connection.send(b"noise")
    assert camera("eventually(lambda: w.wait_for_readers(0) == 0)")
