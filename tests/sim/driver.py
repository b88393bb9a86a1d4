"""The CUDA driver through ctypes: the simulator under `tests/sim/run`, and else the real one.

Handles and device addresses are plain ints, and a status is its name, such as "NOT_READY".
"""

import ctypes
import functools
import mmap
import os
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

MIB = 1 << 20
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
READ, READ_WRITE = 1, 3
FD_HANDLE = 1
DISABLE_TIMING, INTERPROCESS = 2, 4

POINTER_ATTRIBUTES = {
    "context": 1,
    "memory_type": 2,
    "buffer_id": 7,
    "is_managed": 8,
    "device": 9,
    "legacy_ipc": 10,
    "range_start": 11,
    "range_size": 12,
    "mapped": 13,
    "handle_types": 14,
    "rdma": 15,
    "pool": 17,
}

PTX = b"""
.version 7.0
.target sm_70
.address_size 64

.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 %length, %end, %now;
    .reg .pred %early;
    ld.param.u64 %length, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %now, %length;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}

.visible .entry store(.param .u64 address) {
    .reg .u64 %target;
    .reg .u32 %ones;
    .reg .pred %none;
    ld.param.u64 %target, [address];
    setp.eq.u64 %none, %target, 0;
    mov.u32 %ones, 0xffffffff;
    @!%none st.global.u32 [%target], %ones;
    ret;
}
"""


class CudaError(Exception):
    """A failed driver call. Its text is the status."""


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def simulated():
    return hasattr(library(), "cudasim_delay")


def status(name, *arguments):
    """Makes a driver call and returns its status. An int is passed in a whole register."""
    arguments = [c_uint64(a) if isinstance(a, int) else a for a in arguments]
    text = c_char_p()
    library().cuGetErrorName(getattr(library(), name)(*arguments), byref(text))
    return text.value.decode().removeprefix("CUDA_").removeprefix("ERROR_")


def call(name, *arguments):
    result = status(name, *arguments)
    if result != "SUCCESS":
        raise CudaError(result)


def get(name, *arguments):
    """Makes a call whose first parameter receives an unsigned result, and returns that."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def outcome(function, *arguments):
    """The status that a function of this module ends with."""
    try:
        function(*arguments)
    except CudaError as error:
        return str(error)
    return "SUCCESS"


def enter(device=0):
    """Makes the device's primary context current, and returns it. It waits for no GPU work."""
    call("cuInit", 0)
    context = get("cuDevicePrimaryCtxRetain", device)
    call("cuCtxSetCurrent", context)
    return context


def start(device=0):
    """Like `enter`, and readies the context for `delay` and `store`."""
    context = enter(device)
    if not simulated():
        _kernels(context)
    return context


def uuids():
    """Those of the visible devices, as CUDA_VISIBLE_DEVICES spells them."""
    call("cuInit", 0)
    found = []
    for device in range(get("cuDeviceGetCount")):
        raw = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2", raw, device)
        digits = raw.raw.hex()
        groups = [digits[a:b] for a, b in [(0, 8), (8, 12), (12, 16), (16, 20), (20, 32)]]
        found.append("-".join(["GPU", *groups]))
    return found


def contexts():
    """The devices on which this process has a primary context. Asking makes none."""
    call("cuInit", 0)
    found, active = [], c_int()
    for device in range(get("cuDeviceGetCount")):
        call("cuDevicePrimaryCtxGetState", device, byref(c_int()), byref(active))
        found += [device] * active.value
    return found


def _launch(kernel, stream, argument):
    value = c_uint64(argument)
    parameters = (c_void_p * 1)(ctypes.addressof(value))
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None)


@functools.cache
def _kernels(context):
    module = get("cuModuleLoadData", PTX)
    kernels = {name: get("cuModuleGetFunction", module, name) for name in (b"spin", b"store")}
    for kernel in kernels.values():
        _launch(kernel, 0, 0)
    call("cuCtxSynchronize")
    return kernels


def _kernel(name):
    call("cuInit", 0)
    return _kernels(get("cuCtxGetCurrent") or start())[name]


def delay(stream, ms):
    """Queues a kernel that takes this long.

    On a real GPU the first use in a context waits for all earlier work, unless `start` came first.
    """
    if simulated():
        call("cudasim_delay", stream, ms)
    else:
        _launch(_kernel(b"spin"), stream, ms * 1_000_000)


def store(stream, address):
    """Queues a kernel that sets four bytes to 0xff, with no check of the address's access."""
    if simulated():
        call("cuMemsetD8Async", address, 0xFF, 4, stream)
    else:
        _launch(_kernel(b"store"), stream, address)


def counts():
    """On the simulator, this process's launches of our kernel and its device-to-device copies."""
    functions = library().cudasim_launches, library().cudasim_device_copies
    for function in functions:
        function.restype = c_uint64
    return tuple(function() for function in functions)


def free_bytes():
    return get("cuMemGetInfo_v2", byref(c_uint64()))


def fill(address, value, size):
    call("cuMemsetD8_v2", address, value, size)
    call("cuStreamSynchronize", 0)


def read(address, size=1):
    buffer = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH_v2", buffer, address, size)
    return buffer.raw


def allocate(size, value=0):
    """Ordinary device memory, whose first 2 MiB hold `value`."""
    address = get("cuMemAlloc_v2", size)
    fill(address, value, min(size, 2 * MIB))
    return address


def address_range(address):
    size = c_uint64()
    return get("cuMemGetAddressRange_v2", byref(size), address), size.value


def attributes(address):
    """All of POINTER_ATTRIBUTES, from one call."""
    count = len(POINTER_ATTRIBUTES)
    values = [c_uint64() for _ in range(count)]
    wanted = (c_int * count)(*POINTER_ATTRIBUTES.values())
    places = (c_void_p * count)(*map(ctypes.addressof, values))
    call("cuPointerGetAttributes", count, wanted, places, address)
    return {name: value.value for name, value in zip(POINTER_ATTRIBUTES, values)}


def attribute(address, name):
    return get("cuPointerGetAttribute", POINTER_ATTRIBUTES[name], address)


def access(address):
    """What a kernel of the current context may do there: 0, READ or READ_WRITE."""
    return get("cuPointerGetAttribute", 16, address)


def _handle(name, subject):
    handle = IpcHandle()
    call(name, byref(handle), subject)
    return bytes(handle)


def memory_handle(address):
    return _handle("cuIpcGetMemHandle", address)


def open_memory(handle):
    return get("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)


def event_handle(event):
    return _handle("cuIpcGetEventHandle", event)


def open_event(handle):
    return get("cuIpcOpenEventHandle", IpcHandle.from_buffer_copy(handle))


def vmm_properties(handle_types=FD_HANDLE, device=0, rdma=False):
    """A CUmemAllocationProp for pinned memory on a device."""
    return (c_int * 8)(1, handle_types, 1, device, 0, 0, rdma << 8)


def vmm_create(size, handle_types=FD_HANDLE, **properties):
    return get("cuMemCreate", size, vmm_properties(handle_types, **properties), 0)


def vmm_reserve(size):
    return get("cuMemAddressReserve", size, 0, 0, 0)


def vmm_map(handle, size, address=None, access=READ_WRITE):
    address = address or vmm_reserve(size)
    call("cuMemMap", address, size, 0, handle, 0)
    vmm_grant(address, size, 0, access)
    return address


def vmm_grant(address, size, device, access=READ_WRITE):
    call("cuMemSetAccess", address, size, (c_int * 3)(1, device, access), 1)


def vmm_export(handle):
    return get("cuMemExportToShareableHandle", handle, FD_HANDLE, 0)


def vmm_import(fd):
    return get("cuMemImportFromShareableHandle", fd, FD_HANDLE)


class Word:
    """A 64-bit word in a registered memfd page, new or given by its fd."""

    # A page must stay mapped while it is registered, so every word is kept.
    every = []  # noqa: RUF012

    def __init__(self, fd=None):
        if fd is None:
            fd = os.memfd_create("word")
            os.ftruncate(fd, mmap.PAGESIZE)
        self.fd = fd
        self.cell = c_uint64.from_buffer(mmap.mmap(fd, mmap.PAGESIZE))
        self.host = ctypes.addressof(self.cell)
        portable_and_mapped = 3
        call("cuMemHostRegister_v2", self.host, mmap.PAGESIZE, portable_and_mapped)
        self.device = get("cuMemHostGetDevicePointer_v2", self.host, 0)
        Word.every.append(self)

    def write(self, stream, value):
        call("cuStreamWriteValue64_v2", stream, self.device, value, 0)

    def wait(self, stream, value):
        call("cuStreamWaitValue64_v2", stream, self.device, value, 0)

    def release(self):
        self.cell.value = 1 << 62
