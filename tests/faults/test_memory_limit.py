"""Under `ulimit -v`, a call that lacks memory raises, spends nothing, and works with more."""

import pytest

from harness.machine import on_host

pytestmark = on_host
LIMITS = """
import concurrent.futures, resource

def refusals(call, step):
    "Raises the limit until the call works. Returns how often it was refused, and its result."
    for count in range(1000):
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2 * MIB + count * step, hard))
        try:
            return count, call()
        except (cudashare.ResourceError, MemoryError):
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (hard, hard))

def arrives(call, step=3 * MIB):
    count, got = refusals(call, step)
    same = lambda x: [list(y) for y in x] if isinstance(x[0], numpy.ndarray) else x
    return count > 0, same(got["all"]) == same(value["all"])

hard = resource.getrlimit(resource.RLIMIT_AS)[1]
# What any first call maps is in place before the limit is.
cudashare.open(cudashare.share(numpy.ones(1)), framework="numpy")
out, frames = cudashare.Writer("limited"), cudashare.Reader("limited", framework="numpy")
out.send(1), frames.recv(5)
"""
VALUES = {
    "bytes": "[bytes(10 * MIB)]",
    "str": "['a' * 6 * MIB + '\\U0001f600']",
    "int": "[1 << 48 * MIB]",
    "many scalars": "[0.5, 'ab', b'cd', (1000,), {1: 2}] * 8000",
    "many arrays": "[numpy.full(2, n) for n in range(5000)]",
}


@pytest.fixture(params=VALUES.values(), ids=VALUES)
def limited(request, spawn):
    # With a fixed threshold, glibc gives back what is freed, so the heap has no room of its own.
    process = spawn(None, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    process(f"{LIMITS}\nvalue = {{'all': {request.param}}}")
    return process


def test_a_token_is_made_and_opened_once_there_is_memory(limited):
    assert limited("count, token = refusals(lambda: cudashare.share(value), 3 * MIB); count") > 0
    assert limited("arrives(lambda: cudashare.open(token, framework='numpy'))") == (True, True)


def test_a_frame_is_sent_and_received_once_there_is_memory(limited):
    count, seq = limited("refusals(lambda: out.send(value), 3 * MIB)")
    assert count > 0 and seq == 1
    assert limited("arrives(lambda: frames.recv(5).data)") == (True, True)


def test_a_value_travels_as_bytes_once_there_is_memory(limited):
    limited(
        """
        def carry():
            description, payload = cudashare._core._Outgoing(value, None).stage()
            incoming = cudashare._core._Incoming(None, "numpy", False)
            incoming.expect(description)[:] = payload
            return incoming.unload()
        """
    )
    assert limited("arrives(carry, 9 * MIB)") == (True, True)


@pytest.mark.parametrize("limited", [VALUES["many scalars"]], ids=["many scalars"], indirect=True)
def test_another_thread_is_refused_in_the_same_way(limited):
    limited(
        """
        pool = concurrent.futures.ThreadPoolExecutor(1)
        publish = lambda: cudashare.publish("v", value)
        count, version = pool.submit(refusals, publish, 9 * MIB).result()
        """
    )
    assert limited("count > 0, version") == (True, 1)
    assert limited("pool.submit(arrives, lambda: cudashare.open('v'), 9 * MIB).result()")[1]


@pytest.mark.parametrize("limited", ["[]"], ids=["c"], indirect=True)
def test_the_c_interface_gives_a_status(limited):
    limited(
        """
        library, size = ctypes.CDLL(cudashare._core.__file__), ctypes.c_size_t
        def call(name, *arguments):
            result = ctypes.c_void_p()
            status = getattr(library, f"cudashare_{name}")(*arguments, ctypes.byref(result))
            assert status in (0, 13), status
            if status:
                raise MemoryError
            return result

        data, token = bytes(20 * MIB), cudashare.share([bytes(20 * MIB), {1: 2}] + [0] * 50_000)
        made, blob = refusals(lambda: call("make_bytes", 7, data, size(len(data))), 3 * MIB)
        cloned, _ = refusals(lambda: call("clone", blob), 3 * MIB)
        pair = (ctypes.c_void_p * 2)(blob, blob)
        listed, _ = refusals(lambda: call("make_tree", 8, None, pair, size(2)), 3 * MIB)
        timeout = ctypes.c_double(5)
        opened, tree = refusals(lambda: call("open", token.encode(), timeout, None), 3 * MIB)
        """
    )
    assert limited("min(made, cloned, listed, opened) > 0, library.cudashare_count(tree)") == (
        True,
        50_002,
    )
