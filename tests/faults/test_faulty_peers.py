"""A faulty peer costs a ProtocolError or a TimeoutError, and the other peers carry on."""

import contextlib
import os
import random
import socket

import pytest

from harness import rogue
from harness.machine import on_cuda, on_host
from harness.rogue import memfd, sized, varint


@pytest.fixture
def liar():
    with contextlib.closing(rogue.Owner()) as liar:
        yield liar


def _refused(reader, owner, token, kind="ProtocolError", *phrases):
    reader.refuses("cudashare.open(token, timeout=0.1)", kind, *phrases, token=token)
    assert reader("peek(cudashare.open(token))", token=owner("cudashare.share(filled(5))")) == {5}


@on_host
def test_control_an_honest_peer_of_another_make_is_understood(liar, reader):
    assert reader("read(cudashare.open(token))", token=liar.token(liar.manifest())) == [7] * 16
    assert (
        reader("read(cudashare.open(token))", token=liar.token(liar.spilled(liar.manifest())))
        == [7] * 16
    )


LIES = {
    "garbage for a welcome": lambda liar: setattr(liar, "welcome", b"\xff" * 5000),
    "a later version": lambda liar: setattr(liar, "welcome", varint(1, 2) + sized(liar.id)),
    "another's id": lambda liar: setattr(liar, "welcome", varint(1, 1) + sized(bytes(16))),
    "too few files": lambda liar: os.close(liar.pages.pop()),
    "a short fence page": lambda liar: liar.pages.insert(1, memfd(8)),
    "short hold cells": lambda liar: liar.pages.insert(2, memfd(4096)),
    "a segment that can shrink": lambda liar: liar.segments.update(
        {0: (memfd(4096, seals=0), 4096)}
    ),
    "a segment shorter than said": lambda liar: liar.segments.update({0: (memfd(8), 1 << 20)}),
    "an absurd segment": lambda liar: liar.segments.update({0: (memfd(8), 2**64 - 1)}),
    "a pipe for a segment": lambda liar: liar.segments.update({0: (os.pipe()[0], 4096)}),
    "a storage past its segment": lambda liar: liar.token(liar.manifest(offset=4090)),
    "a tensor past its storage": lambda liar: liar.token(liar.manifest(shape=[17])),
    "an overflowing shape": lambda liar: liar.token(liar.manifest(shape=[2**62, 2**62])),
    "garbage for a manifest": lambda liar: liar.token(random.Random(1).randbytes(400)),
    "an entry past the table": lambda liar: liar.token(liar.manifest(), index=2**32 - 1),
    "a manifest past its segment": lambda liar: liar.token(
        liar.spilled(liar.manifest(), size=1 << 20)
    ),
}


@pytest.mark.parametrize("lie", LIES)
@on_host
def test_an_owner_that_lies_costs_a_protocol_error(liar, owner, reader, lie):
    honest = liar.token(liar.manifest())
    _refused(reader, owner, LIES[lie](liar) or honest)


@pytest.mark.parametrize(
    "lie",
    [
        "not GPU memory",
        "a larger chunk",
        "a garbage handle",
        "a garbage handle and no copy",
        "a larger allocation",
    ],
)
@on_cuda
def test_an_owner_that_lies_about_gpu_memory_costs_a_protocol_error(liar, owner, reader, lie):
    uuid, handle = owner(
        "driver.start(); driver.uuids()[0], driver.memory_handle(driver.allocate(2 * MIB))"
    )
    uuid, route, offset = bytes.fromhex(uuid[4:].replace("-", "")), bytes([rogue.VMM]), 0
    if lie == "not GPU memory":
        liar.segments[0] = memfd(2 << 20), 2 << 20
    elif lie == "a larger chunk":
        liar.segments[0] = _first_segment_of(owner("cudashare.share(ours(2 * MIB))")), 4 << 20
    else:
        garbage = "garbage" in lie
        if "copy" in lie:
            liar.welcome += varint(0xFF)
        route = bytes([rogue.IPC]) + sized(bytes(range(64)) if garbage else handle) + varint(0)
        offset = 0 if garbage else (2 << 20) - 8
    _refused(reader, owner, liar.token(liar.manifest(uuid=uuid, route=route, offset=offset)))


def _first_segment_of(token):
    """The descriptor behind a token whose value is one GPU tensor of cudashare's own memory."""
    thief = rogue.Reader(token)
    with thief.socket:
        body = os.pread(thief.ask(varint(1, 0, 1))[1][0], 480, 512 * thief.index + 32)
        start = body.index(sized(thief.owner)) + 17
        serial = body[start : start + 1 + next(i for i in range(10) if body[start + i] < 128)]
        return thief.ask(varint(2, 1) + sized(thief.owner) + serial + varint(0))[1][0]


@on_host
def test_an_owner_that_never_answers_costs_a_timeout(liar, owner, reader):
    liar.silent = True
    _refused(reader, owner, liar.token(liar.manifest()), "TimeoutError", "did not answer")


def _many_tensors(liar, count):
    """The most memory that a manifest's bytes can stand for, and then one dimension too many."""
    start = liar.manifest(nodes=b"")[: -len(rogue.layout([16])) - 1]
    nodes = varint(count + 2, 8, count + 1) + bytes(count + 1)
    return (
        start + nodes + varint(count + 1) + rogue.layout([1] * 64) * count + rogue.layout([1] * 65)
    )


MIB = 1 << 20
PAST_A_LIMIT = {
    "leaves": lambda liar: liar.manifest(nodes=varint(10**6 + 2, 8, 10**6 + 1, 0) + b"\1" * 10**6),
    "nodes": lambda liar: liar.manifest(nodes=varint(60 * MIB) + b"\1" * (60 * MIB)),
    "claimed nodes": lambda liar: liar.manifest(nodes=varint(2**60)),
    "claimed text": lambda liar: liar.manifest(nodes=varint(1, 6, 2**40)),
    "levels": lambda liar: liar.manifest(nodes=varint(10**6 + 1) + b"\x08\1" * 10**6 + b"\0"),
    "dimensions": lambda liar: liar.manifest(shape=[1] * 65),
    "dimensions, at the very end": lambda liar: _many_tensors(liar, 450_000),
    "bytes": lambda liar: liar.manifest() + bytes(64 * MIB),
}
CAPPED = """
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
    start = time.process_time()
"""


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
@on_host
def test_input_past_a_limit_is_refused_quickly_under_a_memory_cap(liar, spawn, owner, limit):
    reader = spawn(None, env={"OPENBLAS_NUM_THREADS": "1"})
    token = liar.token(liar.spilled(PAST_A_LIMIT[limit](liar)))
    reader(CAPPED)
    _refused(reader, owner, token, "ProtocolError", "invalid")
    assert reader("time.process_time() - start") < 1


@on_host
def test_a_reader_that_sends_garbage_is_refused_and_is_not_told_that_we_died(spawn, reader):
    owner = spawn(None)
    token = owner("cudashare.share(filled(5))")
    fds, noise = owner("time.sleep(0.1); usage()['fds']"), random.Random(2)
    mute, flooding, babbling = (rogue.Reader(token) for _ in range(3))
    for _ in range(500):
        assert babbling.ask(b"\1\x7f" + noise.randbytes(noise.randrange(6000)))[0][:2] == b"\1\0"
        assert babbling.ask(noise.randbytes(noise.randrange(40)))[0]
    for _ in range(2000):
        socket.send_fds(flooding.socket, [varint(1, 0, 1)], [0, 1, 2])
    flooding.socket.shutdown(socket.SHUT_WR)
    assert reader("peek(cudashare.open(token))", token=token) == {5}
    assert owner("start = time.process_time(); time.sleep(0.5); time.process_time() - start") < 0.25
    for each in mute, flooding, babbling:
        each.socket.close()
    # The honest reader's socket and hold cells stay, and the segment goes.
    assert owner("eventually(lambda: usage()['fds'] == fds + 1)", fds=fds)


@pytest.mark.parametrize("seed", range(3))
def test_a_reader_that_scribbles_spoils_only_the_tokens_of_that_moment(
    spawn, reader, backend, seed, gate
):
    owner = spawn(None)
    share = "x = filled(0); is_late and hold(); cudashare.share(fill(x, value))"
    waits = backend != "host"
    token = owner(share, is_late=True, value=1)
    assert gate.peek(reader, "held := cudashare.open(token)", waits=waits, token=token) == {1}
    tokens = [owner(share, is_late=False, value=2) for _ in range(20)]
    scribbler = rogue.Reader(tokens[0])
    with scribbler.socket:
        owner("peek(x)")
        for page in scribbler.pages():
            page[:] = random.Random(seed).randbytes(len(page))
        for token in tokens:
            error = reader.error("cudashare.open(token)", token=token)
            assert error.kinds[0] == "ProtocolError", error
        for value in range(3, 6):
            token = owner(share, is_late=True, value=value)
            assert gate.peek(reader, "cudashare.open(token)", waits=waits, token=token) == {value}
    owner("time.sleep(0.5); others = [filled(9) for _ in range(30)]")
    assert reader("peek(held)") == {1}
    reader("del held")
    assert owner("eventually(lambda: not cudashare.stats()['exports'])")
