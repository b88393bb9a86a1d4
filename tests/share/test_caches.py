"""Idle segments and mappings are bounded, and go before a call fails or when they are asked to."""

import signal

import pytest

from harness.machine import on_host, on_sim


@on_host
def test_idle_mappings_take_a_bounded_part_of_the_descriptors(spawn):
    owner, reader = spawn(None), spawn(None)
    tokens = owner("[cudashare.share(ours(2 * MIB)) for _ in range(600)]")
    code = "max((cudashare.open(t), usage()['fds'])[1] for t in tokens)"
    reader("limit_descriptors(256); before = usage()['fds']")
    assert reader(f"{code} - before", tokens=tokens) < 100


@on_host
@pytest.mark.parametrize(
    "call",
    [
        "cudashare.open(tokens[-1])",
        "ours(5 * MIB)",
        "cudashare.Writer('new')",
        "cudashare.Reader('cam')",
        "cudashare.SharedStream('new')",
        "r.recv(5)",
    ],
)
def test_idle_mappings_go_before_a_call_fails_for_want_of_descriptors(spawn, call):
    camera, reader = spawn(None), spawn(None)
    tokens = camera("[cudashare.share(ours(2 * MIB)) for _ in range(31)]")
    camera("w = cudashare.Writer('cam'); send(w, 1, 7 * MIB)")
    reader("limit_descriptors(256); r = cudashare.Reader('cam')")
    reader("held = [cudashare.open(t) for t in tokens[:-1]]", tokens=tokens)
    reader("taken = take_descriptors()")
    reader.refuses(call, "ResourceError", "ulimit -n")
    reader(f"del held; _ = {call}")


def release(owner, reader, making):
    """Leaves the reader with an idle mapping of memory that the owner has dropped."""
    reader("x = cudashare.open(t); peek(x)", t=owner(f"t = cudashare.share({making}); t"))
    assert reader("del x; cudashare.stats()['mappings']") == 1
    assert owner("cudashare.wait_released(t, timeout=10)")


def test_empty_cache_frees_idle_segments_and_readers_mappings_and_no_others(spawn):
    owner, reader, other = spawn(None), spawn(None), spawn(None)
    reader("kept = cudashare.open(t)", t=other("cudashare.share(filled(1))"))
    owner("w = cudashare.Writer('cam'); w.loan(9 * MIB, dtype='uint8', device=DEVICE); None")
    token = owner("held = filled(2); t = cudashare.share(ours(3 * MIB)); t")
    assert reader("cudashare.open(t); cudashare.stats()['mappings']", t=token) == 2
    assert owner("cudashare.wait_released(t, timeout=10); cudashare.stats()['segments']") == 3
    assert owner("cudashare.empty_cache(); cudashare.stats()['segments'], peek(held)") == (1, {2})
    assert reader("cudashare.stats()['mappings'], peek(kept)") == (1, {1})


@on_host
def test_empty_cache_gives_a_stopped_reader_a_second_and_then_returns(spawn):
    owner, reader = spawn(None), spawn(None)
    release(owner, reader, "ours()")
    reader.stop()
    assert owner("timed(cudashare.empty_cache)[1]") >= 1
    reader.signal(signal.SIGCONT)


@on_sim
@pytest.mark.parametrize("cache", ["reader", "torch", "control"])
def test_every_cache_is_emptied_before_the_gpu_is_reported_full(spawn, tmp_path, cache):
    env = {"CUDASIM_DIR": str(tmp_path), "CUDASIM_MEMORY_MIB": "4096"}
    owner, reader = spawn("default" if cache == "torch" else None, env=env), spawn(None, env=env)
    if cache == "torch":
        owner("torch.empty(2000 * MIB, dtype=torch.uint8, device='cuda'); None")
    else:
        release(owner, reader, "ours(2000 * MIB)")
    if cache == "control":
        reader.stop()
        owner.refuses("ours(2600 * MIB)", "CudaError", "out of memory")
    else:
        owner("ours(2600 * MIB)")
