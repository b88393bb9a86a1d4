"""Peers that speak the wire format by themselves, as docs/design.md gives it, and can break it."""

import base64
import contextlib
import fcntl
import hashlib
import mmap
import os
import socket
import struct
import threading
import zlib

TABLE_BYTES, FENCE_BYTES, HOLD_BYTES = 512 << 22, 64 << 10, 4 << 22
SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
HOST, VMM, IPC = range(3)
CELLS_AT = 64 << 10


def varint(*numbers):
    out = bytearray()
    for number in numbers:
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return bytes(out)


def sized(data):
    return varint(len(data)) + data


def signed_list(numbers):
    return varint(len(numbers), *(2 * n if n >= 0 else -2 * n - 1 for n in numbers))


def layout(shape):
    dimensions = signed_list(shape) + signed_list([1] * len(shape))
    return varint(0) + sized(b"uint8") + b"\1" + dimensions + b"\0\0\0"


def memfd(size, content=b"", seals=SEALS):
    fd = os.memfd_create("rogue", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    os.pwrite(fd, content, 0)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def _socket(peer):
    os.makedirs(os.environ["CUDASHARE_DIR"], 0o700, exist_ok=True)
    path = os.path.join(os.environ["CUDASHARE_DIR"], f"peer-{peer.hex()}")
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), path


def channel_link(name):
    digest = hashlib.sha256(name.encode()).hexdigest()[:32]
    return os.path.join(os.environ["CUDASHARE_DIR"], f"channel-{digest}")


def join(name, files):
    """Joins a channel in mode "queue". Returns the connection, the reply and its files."""
    owner, door, _ = os.readlink(channel_link(name)).split(" ", 2)
    connection, path = _socket(bytes.fromhex(owner))
    connection.settimeout(10)
    connection.connect(path)
    socket.send_fds(connection, [varint(1, 3, int(door), 1)], files)
    return connection, *socket.recv_fds(connection, 4096, 16)[:2]


class Reader:
    """A connection to the owner of a token."""

    def __init__(self, token):
        fields = base64.urlsafe_b64decode(token.split(":")[2])
        self.owner = fields[:16]
        self.index = struct.unpack_from("<I", fields, 16)[0]
        self.socket, path = _socket(self.owner)
        self.socket.settimeout(10)
        self.socket.connect(path)

    def ask(self, message):
        self.socket.send(message)
        return socket.recv_fds(self.socket, 4096, 16)[:2]

    def pages(self):
        """Says hello, and maps the start of the table, of the fences and of the holds."""
        return [mmap.mmap(fd, 64 << 10) for fd in self.ask(varint(1, 0, 1))[1]]


class Owner:
    """Serves one value of 16 bytes, honestly unless a test changes its attributes."""

    def __init__(self, id=None):
        self.id = id or os.urandom(16)
        self.pages = [memfd(TABLE_BYTES), memfd(FENCE_BYTES), memfd(HOLD_BYTES)]
        self.segments = {0: (memfd(4096, bytes([7] * 16)), 4096)}
        self.welcome = varint(1, 1) + sized(self.id)
        self.ring, self.joined, self.links = memfd(CELLS_AT + 2 * 16), varint(4, 2, 0, 0), []
        self.silent = False
        self.connections = []
        self.listener, self.path = _socket(self.id)
        self.listener.bind(self.path + "~")
        self.listener.listen()
        os.rename(self.path + "~", self.path)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.connections.append(self.listener.accept()[0])
                threading.Thread(
                    target=self._serve, args=self.connections[-1:], daemon=True
                ).start()

    def _serve(self, connection):
        with contextlib.suppress(OSError):
            while (request := connection.recv(4096)) and not self.silent:
                if request[1] == 0:
                    socket.send_fds(connection, [request[:1] + self.welcome], self.pages)
                elif request[1] == 3:
                    socket.send_fds(connection, [request[:1] + self.joined], [self.ring])
                elif request[1] > 3:
                    connection.send(request[:1] + varint(0) + sized(b"an earlier release"))
                else:
                    fd, size = self.segments[request[19]]
                    socket.send_fds(connection, [request[:1] + varint(2, 1, 1, size)], [fd])

    def manifest(
        self, *, shape=(16,), offset=0, size=16, uuid=None, route=bytes([HOST]), nodes=b"\1\0"
    ):
        devices = varint(1) + sized(uuid) + b"\0" if uuid else b"\0"
        segments = varint(1) + sized(self.id) + varint(0) + route + b"\0"
        storages = varint(1) + (b"\1\0" if uuid else b"\0") + b"\1\0\0" + varint(offset, size)
        tensors = varint(1) + layout(shape)
        return b"\0" + devices + b"\0\0" + segments + storages + nodes + tensors

    def spilled(self, body, size=None):
        self.segments[1] = memfd(len(body), body), len(body)
        return b"\1" + sized(self.id) + varint(1, 0, size or len(body), zlib.crc32(body))

    def token(self, body, index=0):
        """Opens entry 0, for any number of opens, with that body."""
        deadline = struct.pack("<Q", 2**64 - 1)
        state = struct.pack("<QQ", 1 << 28 | (1 << 27) - 1, 0)
        sizes = struct.pack("<II", len(body), zlib.crc32(deadline + body, 0))
        os.pwrite(self.pages[0], state + deadline + sizes + body, 0)
        fields = self.id + struct.pack("<IIIB", index, 0, 0, 0)
        fields += struct.pack("<I", zlib.crc32(fields))
        return "cudashare:1:" + base64.urlsafe_b64encode(fields).decode()

    def channel(self, name):
        """Offers a channel of depth 2."""
        self.links.append(channel_link(name))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.links[-1])
        os.symlink(f"{self.id.hex()} 0 {name}", self.links[-1])

    def send(self, seq, manifest=None):
        """Puts a frame with the timestamp 3 and no meta into entry 0, and that into the ring."""
        self.token(b"\2" + (manifest or self.manifest())[1:] + varint(6, 1, 1, 0))
        os.pwrite(self.ring, struct.pack("<QQ", seq, 0), CELLS_AT + 16 * (seq % 2))
        os.pwrite(self.ring, struct.pack("<Q", seq + 1), 0)

    def close(self):
        for path in self.path, *self.links:
            os.unlink(path)
        for each in [self.listener, *self.connections]:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)
        for fd in [self.ring, *self.pages, *(fd for fd, _ in self.segments.values())]:
            os.close(fd)
