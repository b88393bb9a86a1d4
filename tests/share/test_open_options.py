"""`open(copy=, device=)` and `info`, where the reader can map the memory."""

import pytest

from harness.apart import SETUP
from harness.machine import on_cuda, on_host, on_sim


@pytest.fixture
def pair(spawn):
    pair = spawn(None, setup=SETUP), spawn(None, setup=SETUP)
    pair[1].start("warnings.simplefilter('error')", unanswered=True)
    return pair


def test_a_value_in_place_is_no_copy(pair, backend):
    owner, reader = pair
    owner("x = filled(1); cudashare.publish('near', x)")
    reader("y = cudashare.open('near', copy=False, device=DEVICE); peek(fill(y, 2))")
    route = "host" if backend == "host" else "vmm"
    assert reader("told(y)") == (False, None, route, "near", 1)
    assert owner("cudashare.unpublish('near'); peek(x)") == {2}


def test_copy_true_gives_private_memory_and_lets_the_owner_go(pair):
    owner, reader = pair
    reader("y = cudashare.open(t, copy=True)", t=owner("t = cudashare.share(x := filled(1)); t"))
    assert owner("cudashare.wait_released(t, timeout=3), peek(fill(x, 2))") == (True, {2})
    assert reader("peek(y), peek(fill(y, 3)), told(y)[:2]") == ({1}, {3}, (True, "asked"))
    assert owner("peek(x)") == {2}


@on_cuda
def test_a_private_copy_follows_the_fence_and_holds_the_owner_until_it_has_run(pair, gate):
    owner, reader = pair
    reader("peek(cudashare.open(t, copy=True))", t=owner("cudashare.share(x := filled(1))"))
    reader("hold(openings=2)")
    token = owner("hold(); t = cudashare.share(fill(x, 2)); t")
    reader("y = cudashare.open(t, copy=True)", t=token)
    gate.open()
    assert owner("peek(x), cudashare.wait_released(t, timeout=0.3)") == ({2}, False)
    assert gate.peek(reader, "y") == {2}


@on_cuda
@pytest.mark.parametrize("has_context", [False, True])
def test_device_cpu_gives_finished_bytes_and_no_warning(pair, gate, has_context):
    owner, reader = pair
    if has_context:
        reader("filled(0)")
    token = owner("x = legacy(1); hold(); cudashare.share(fill(x, 2))")
    reader.refuses("cudashare.open(t, device='cpu', timeout=0)", "TimeoutError", "spent", t=token)
    found = "y = cudashare.open(t, device='cpu', framework='numpy'); set(y), told(y)[:3]"
    assert gate.blocks(reader, found) == ({2}, (True, "asked", "ipc" if has_context else "host"))
    assert reader("cudashare.stats()['ipc_mappings']") <= has_context


@on_cuda
def test_device_cuda_uploads_cpu_memory(pair):
    owner, reader = pair
    token = owner("cudashare.share([numpy.full(9, 3, 'uint8'), filled(4), numpy.zeros(0)])")
    reader.refuses("cudashare.open(t, device='cuda', copy=False)", "NotShareableError", t=token)
    reader("a, b, c = y = cudashare.open(t, device='cuda')")
    assert reader("{x.device for x in y}, peek(a), peek(b)") == ({"cuda:0"}, {3}, {4})
    assert reader("[told(x)[::2][:2] for x in (a, y)]") == [
        (True, "host"),
        (True, "vmm+host"),
    ]


@on_sim
def test_device_moves_a_value_to_another_gpu(pair):
    owner, reader = pair
    reader("y = cudashare.open(t, device=1)", t=owner("cudashare.share(legacy(1))"))
    assert reader("y.device, values(y), cudashare.info(y).copied") == ("cuda:1", {1}, True)


def test_an_owners_copy_false_binds_a_reader_who_asks_for_a_copy(pair):
    owner, reader = pair
    token = owner("cudashare.share(filled(1), copy=False)")
    reader.refuses("cudashare.open(t, copy=True)", "NotShareableError", "owner", "spent", t=token)
    assert reader("peek(cudashare.open(t))") == {1}


@on_host
def test_ordinary_cpu_memory_is_a_quiet_copy(pair):
    owner, reader = pair
    token, said = owner("warned(lambda: cudashare.share(numpy.ones(3)))")
    assert said == []
    found = reader("told(cudashare.open(t, copy=False))[:3]", t=token)
    assert found == (True, "CPU memory", "host")


@on_host
def test_bad_arguments_spend_nothing(pair):
    owner, reader = pair
    token = owner("cudashare.share(filled(1))")
    reader.refuses("cudashare.open(t, device='tpu')", "InvalidArgumentError", "tpu", t=token)
    assert reader.error("cudashare.open(t, copy='yes')").kinds[0] == "TypeError"
    for value in ["numpy.ones(2)", "{'a': 1}"]:
        reader.refuses(f"cudashare.info({value})", "InvalidArgumentError", "opened")
    assert reader("peek(cudashare.open(t))") == {1}


@on_cuda
def test_a_readers_own_copy_in_a_block_follows_the_earlier_blocks(pair, gate):
    owner, reader = pair
    token = owner("x = filled(1); t = cudashare.share(x, readers=None); peek(x); t")
    reader("peek(y := cudashare.open(t)); side = driver.get('cuStreamCreate', 1)", t=token)
    copy = "z = cudashare.open(t, device='cpu', stream=side)"
    reader(f"s = cudashare.SharedStream('own'); {copy}; kept = [z]")
    owner("with cudashare.SharedStream('own'): hold(); fill(x, 2)")
    assert reader(f"{copy}; kept.append(z); values(z)") == {1}
    assert gate.blocks(reader, f"with s: {copy}\nvalues(z)") == {2}
