"""`cudashare ls` beside a peer whose report is well formed, but absurd."""

import contextlib
import os
import socket
import struct

from harness import command, rogue
from harness.rogue import sized, varint


class Reporter(rogue.Owner):
    """Reports one channel, with a byte on each of that many GPUs."""

    def __init__(self, name, gpus):
        slots = varint(gpus) + b"".join(b"\1" + n.to_bytes(16, "big") + b"\1" for n in range(gpus))
        channel = sized(name) + varint(4, 0, 0) + struct.pack("<d", 0) + slots + varint(0)
        self.report = varint(1) + sized(b"rogue") + sized(b"0.1.0") + varint(0, 0, 0, 1) + channel
        super().__init__()

    def _serve(self, connection):
        file = rogue.memfd(len(self.report), self.report)
        socket.send_fds(connection, [connection.recv(4096)[:1] + varint(8)], [file])
        os.close(file)


def table_with(peer):
    with contextlib.closing(peer):
        # On a busy machine, it may miss the half second that `ls` gives it.
        for _ in range(20):
            done = command.run("host", "ls")
            assert done.returncode == 0, done.stderr
            if "no answer" not in done.stdout:
                return done.stdout
    raise AssertionError("the peer never answered in time")


def test_a_very_long_name_is_listed():
    assert "x" * 70_000 in table_with(Reporter(b"x" * 70_000, gpus=2))


def test_a_report_of_a_thousand_gpus_is_no_report():
    assert "no report" in table_with(Reporter(b"camera", gpus=1000))
