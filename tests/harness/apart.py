"""An owner and a reader that cannot map its memory, for each of the causes."""

import pytest

HELPERS = """
from harness.kit import *
import warnings

def legacy(value, size=4096, gpu=0):
    '''A finished row of bytes from cudaMalloc, as torch's default allocator has them.'''
    driver.enter(gpu)
    driver.fill(address := driver.allocate(size), value, size)
    return cudashare.from_pointer(address, size, 'uint8')

def values(x):
    '''Like `peek`, wherever it has landed.'''
    if str(x.device) == 'cpu':
        return set(ctypes.string_at(x.data_ptr(), x.shape[0]))
    driver.enter(int(str(x.device)[5:]))
    driver.call('cuCtxSynchronize')
    return {driver.read(end)[0] for end in (x.data_ptr(), x.data_ptr() + x.shape[0] - 1)}

def warned(call):
    '''Its result, and the text of each CopyWarning.'''
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter('always')
        result = call()
    return result, [str(w.message) for w in seen if w.category is cudashare.CopyWarning]
"""
SETUP = HELPERS + "warnings.simplefilter('ignore', cudashare.CopyWarning)"

# The owner's and the reader's options, and the copy's device, route and reason.
WAYS = {
    "equal pids": ({"container": True}, {"container": True}, ("cuda:0", "vmm", "equal pids")),
    "no GPU": ({}, {"env": {"CUDA_VISIBLE_DEVICES": ""}}, ("cpu", "host", "invisible GPU")),
    "another GPU": (
        {"env": {"CUDA_VISIBLE_DEVICES": "0"}},
        {"env": {"CUDA_VISIBLE_DEVICES": "1"}},
        ("cuda:0", "host", "invisible GPU"),
    ),
    "a GPU in common": (
        {},
        {"env": {"CUDA_VISIBLE_DEVICES": "1"}},
        ("cuda:0", "vmm", "invisible GPU"),
    ),
}
ONE_GPU = ["equal pids", "no GPU"]


def ways(*names):
    """Those that need two GPUs run on the simulator alone."""
    backends = [("sim", name) for name in names or WAYS]
    backends += [("gpu", name) for _, name in backends if name in ONE_GPU]
    return pytest.mark.parametrize(("backend", "way"), backends)


def start(spawn, way, version=None, env=None):
    """Returns the owner and the reader."""
    return [
        spawn(version, setup=SETUP, **{**options, "env": {**options.get("env", {}), **(env or {})}})
        for options in WAYS[way][:2]
    ]


def check_copied_at_share(owner, reader, reason, *phrases, options=""):
    """The owner's `x` is shared as a copy unless either side refuses one. Returns its bytes."""
    owner(HELPERS)
    owner.refuses(f"cudashare.share(x, copy=False, {options})", "NotShareableError", *phrases)
    token, said = owner(f"warned(lambda: cudashare.share(x, {options}))")
    assert len(said) == 1 and "To share it in place" in said[0]
    assert owner(f"warned(lambda: cudashare.revoke(cudashare.share(x, {options})))[1]") == []
    reader.refuses("cudashare.open(t, copy=False)", "NotShareableError", "not spent", t=token)
    found = reader("y = cudashare.open(t); told(y)[:3], peek(y)")
    assert found[0] == (True, reason, "vmm")
    return found[1]
