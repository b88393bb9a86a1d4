"""Ten times the usual counts, under the usual limit of 1,024 descriptors, with `ls` looking on."""

import tempfile
import time

import pytest

from harness import command
from harness.machine import on_host

TOKENS, CHANNELS, PEERS = 100_000, 100, 64


@pytest.fixture
def start(spawn, monkeypatch):
    def start():
        process = spawn(None, env={"OPENBLAS_NUM_THREADS": "1"})
        process.start("limit_descriptors(1024)", unanswered=True)
        return process

    with tempfile.TemporaryDirectory() as short_enough_for_a_socket:
        monkeypatch.setenv("CUDASHARE_DIR", short_enough_for_a_socket)
        yield start


def ls():
    """On a busy machine, a process may miss the half second that `ls` gives it."""
    deadline = time.monotonic() + 60
    while True:
        listing = command.ls()
        if all(row["status"] == "running" for row in listing["processes"]):
            return listing
        assert time.monotonic() < deadline, listing["processes"]


@on_host
def test_100_000_live_tokens_each_open_their_own_value(start):
    owner, reader = start(), start()
    tokens = owner(
        """
        def numbered(number):
            x = ours(8)
            ctypes.c_uint64.from_address(x.data_ptr()).value = number
            return x

        [cudashare.share(numbered(number)) for number in range(count)]
        """,
        count=TOKENS,
    )
    reader("values = [cudashare.open(token) for token in tokens]", tokens=tokens)
    listing = ls()
    rows = {row["pid"]: (row["tokens"], row["leases"]) for row in listing["processes"]}
    assert rows == {owner.child.pid: (TOKENS, 0), reader.child.pid: (0, TOKENS)}
    assert [row["bytes"] for row in listing["holds"]] == [8 * TOKENS]
    numbers = reader("[ctypes.c_uint64.from_address(x.data_ptr()).value for x in values]")
    assert numbers == list(range(TOKENS))
    assert owner("cudashare.wait_opened(timeout=60)")
    # One more, which expires, is found among them.
    owner("cudashare.share(0, ttl=0.1)")
    assert owner("eventually(lambda: cudashare.stats()['exports'] == count, 60)")
    assert reader("del values; settled(60)") and owner("settled(60)")


def test_one_reader_follows_100_channels_of_one_process(start):
    camera, model = start(), start()
    model("reader = cudashare.Reader('camera/*')")
    camera("writers = [cudashare.Writer(f'camera/{n}') for n in range(count)]", count=CHANNELS)
    camera("for writer in writers: writer.wait_for_readers(1, 60)")
    camera.start(
        """
        for seq in range(10):
            for number, writer in enumerate(writers):
                send(writer, seq + number, timeout=60)
        """
    )
    frames = model(
        "[(f.source, f.seq, *peek(f.data)) for f in map(reader.recv, [60] * count)]",
        count=10 * CHANNELS,
    )
    camera.result()
    expected = [(f"camera/{n}", seq, seq + n) for n in range(CHANNELS) for seq in range(10)]
    assert sorted(frames) == sorted(expected)
    rows = [(row["frames"], row["dropped"], len(row["readers"])) for row in ls()["channels"]]
    assert rows == [(10, 0, 1)] * CHANNELS
    camera("for writer in writers: writer.close()")
    assert model("reader.close(); settled(60)") and camera("settled(60)")


@on_host
def test_64_peers_open_one_another_s_values_and_share_a_channel_and_a_stream(start):
    parent = start()
    assert parent("from harness.crowd import *; c = Crowd(n); c.turns.value", n=PEERS) == PEERS
    listing = ls()
    assert len(listing["processes"]) == PEERS
    assert [row["readers"] for row in listing["names"]] == [PEERS] * PEERS
    assert [len(row["readers"]) for row in listing["channels"]] == [PEERS] + [0] * (PEERS - 1)
    assert parent("c.leave()") == [0] * PEERS
