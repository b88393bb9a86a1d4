"""What `mpi.send`, `recv` and `bcast` have in common: their messages and waits."""

from __future__ import annotations

import enum
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _core
from ..errors import Error, ProtocolError

# Up to this many bytes go inside the message: a token would be no faster.
MAX_INLINE = 64 << 10
# Before MPI 4, a count is a C int.
_MAX_CHUNK = 1 << 30
# MPI's own waits spin for good. Ours do for this many seconds.
_SPIN = 0.02
_MAGIC = b"cudashare:1:"
_HEAD = struct.Struct("<12sBiI")


class Kind(enum.IntEnum):
    # The text is a description, and the payload is behind it.
    INLINE = 1
    # The text is a description, and the payload follows on the side tag.
    STAGED = 2
    # The text is a token. A receiver that cannot open it says so on the side tag, and then gets
    # the value on the tag after that.
    TOKEN = 3
    # From the root of a broadcast: the text is why it has no value.
    FAILED = 4


class Message(NamedTuple):
    kind: Kind
    text: bytes
    side_tag: int = 0
    payload: bytes | memoryview = b""

    def encode(self) -> bytes:
        head = _HEAD.pack(_MAGIC, self.kind, self.side_tag, len(self.text))
        return b"".join([head, self.text, self.payload])

    @classmethod
    def decode(cls, data: bytes | bytearray) -> Message:
        try:
            magic, number, side_tag, size = _HEAD.unpack_from(data)
            kind, end = Kind(number), _HEAD.size + size
        except (struct.error, ValueError):
            magic = None
        if magic != _MAGIC or end > len(data):
            raise ProtocolError(
                f"this message of {len(data)} bytes is not from cudashare.mpi, or is from a later "
                "release of it. Receive a plain message with cudashare.mpi.buffer(), and give the "
                "two kinds different tags."
            )
        return cls(kind, bytes(data[_HEAD.size : end]), side_tag, memoryview(data)[end:])


def unwrap(incoming: _core._Incoming, message: Message) -> None:
    room = incoming.expect(message.text)
    if message.kind != Kind.INLINE or len(room) != len(message.payload):
        raise ProtocolError("this message does not hold what it says. Its sender is faulty.")
    room[:] = message.payload


def offer(x: object, **options: Any) -> str | None:
    """A token, or None if there is no memory or no directory for one."""
    try:
        return _core.share(x, ttl=None, **options)
    except Error:
        return None


def chunks(payload: memoryview) -> Iterator[memoryview]:
    return (payload[at : at + _MAX_CHUNK] for at in range(0, len(payload), _MAX_CHUNK))


def poll(attempt: Callable[[], Any], seconds: float = float("inf")) -> Any:
    """The first result that is true, or else the last."""
    start = time.monotonic()
    while not (result := attempt()) and (waited := time.monotonic() - start) < seconds:
        if waited < _SPIN:
            os.sched_yield()
        else:
            time.sleep(min(waited / 200, 0.001))
    return result
