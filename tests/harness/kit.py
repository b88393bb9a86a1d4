"""What a child starts with. It moves data by copies alone, since the simulator runs no kernel."""

import contextlib
import ctypes
import gc  # noqa: F401
import os
import sys
import time

if os.environ["KIT_TORCH"]:
    import torch
else:
    torch = sys.modules["torch"] = None


import numpy  # noqa: F401

import cudashare
from sim import driver

DEVICE = os.environ["KIT_DEVICE"]
MIB = 1 << 20


def place(x):
    """A copy of a contiguous CPU tensor, on the device and in memory that `share` never copies."""
    if DEVICE == "cuda":
        return x.cuda()
    return cudashare.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)


def _bytes(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def read(x):
    """The values of a tensor with any strides."""
    whole = _bytes(x).cpu().untyped_storage()
    seen = torch.empty(0, dtype=x.dtype).set_(whole, x.storage_offset(), x.shape, x.stride())
    seen = seen.conj() if x.is_conj() else seen
    return (torch._neg_view(seen) if x.is_neg() else seen).tolist()


def write(x, values):
    x.copy_(torch.tensor(values, dtype=x.dtype))


def facts(x):
    """All that must arrive as it was, with each element as its bytes, which suits every dtype."""
    size = x.element_size()
    strides = [stride * size for stride in x.stride()]
    whole = _bytes(x).cpu()
    elements = []
    if x.numel():
        elements = whole.as_strided(
            [*x.shape, size], [*strides, 1], x.storage_offset() * size
        ).tolist()
    return str(x.dtype), x.device.type, tuple(x.shape), x.stride(), x.storage_offset(), elements


def _stream():
    """The current stream, with its context current for the driver's calls."""
    driver.start(torch.cuda.current_device() if torch else 0)
    return torch.cuda.current_stream().cuda_stream if torch else 0


def ours(size=4096):
    """Bytes in cudashare's own memory. It works with no torch, like the next four."""
    return cudashare.empty(size, dtype="uint8", device=DEVICE)


def fill(x, value, stream=None):
    """Sets every byte of a row of bytes, in stream order."""
    if DEVICE == "cpu":
        ctypes.memset(x.data_ptr(), value, x.shape[0])
    else:
        driver.call("cuMemsetD8Async", x.data_ptr(), value, x.shape[0], stream or _stream())
    return x


def filled(value, size=4096):
    """A finished row of bytes, in torch's allocator where there is one for the device."""
    x = (
        torch.empty(size, dtype=torch.uint8, device=DEVICE)
        if torch and DEVICE == "cuda"
        else ours(size)
    )
    peek(fill(x, value))
    return x


def peek(x, stream=None):
    """The byte values at the two ends of a row, read in stream order."""
    ends = [x.data_ptr(), x.data_ptr() + x.shape[0] - 1]
    if DEVICE == "cpu":
        return {ctypes.string_at(end, 1)[0] for end in ends}
    driver.call("cuStreamSynchronize", stream or _stream())
    return {driver.read(end)[0] for end in ends}


def send(writer, value, size=4096, ms=0, **options):
    """Sends a loaned row of that byte, behind a kernel of that length."""
    with writer.loan(size, dtype="uint8", device=DEVICE, **options) as slot:
        if ms:
            busy(ms)
        fill(slot, value)


def drain(reader):
    """The number, the drops and the byte values of each frame, until the reader has no more."""
    frames = []
    with contextlib.suppress(cudashare.TimeoutError, cudashare.ClosedError):
        while frame := reader.recv(0.1):
            frames.append((frame.seq, frame.dropped, *peek(frame.data)))
    return frames


def busy(ms=50, stream=None):
    """Queues a kernel that takes this long."""
    driver.delay(stream or _stream(), ms)


def timed(work):
    start = time.monotonic()
    return work(), time.monotonic() - start


def eventually(condition, seconds=3):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def settled(seconds=3):
    """Whether every count falls to 0 in time."""
    return eventually(lambda: not any(cudashare.stats().values()), seconds)


def usage():
    with open("/proc/self/status") as status, open("/proc/self/maps") as maps:
        fields = dict(line.split(":", 1) for line in status)
        return {
            "kib": int(fields["RssAnon"].split()[0]) + int(fields["RssShmem"].split()[0]),
            "fds": len(os.listdir("/proc/self/fd")),
            "shared_maps": sum("cudashare-" in line for line in maps),
        }


def loaded_shims():
    with open("/proc/self/maps") as maps:
        return sorted({line.split(None, 5)[5].strip() for line in maps if "/shim-torch" in line})


def clean_up(namespace):
    """Readies a borrowed process for the next test."""
    for value in list(namespace.values()):
        if isinstance(value, (cudashare.Writer, cudashare.Reader)):
            value.close()
    namespace.clear()
    if DEVICE == "cuda" and torch and torch.cuda.is_initialized():
        torch.cuda.set_stream(torch.cuda.default_stream())
        torch.cuda.synchronize()
