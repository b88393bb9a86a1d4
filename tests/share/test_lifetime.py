"""Memory lives as long as someone holds it, and no longer."""

import os

import pytest

from harness.machine import on_cuda, on_host

# The size is unusual, so that the allocator's next block of it is the one that was just freed.
REFILL = "del x; time.sleep(0.15); others = [filled(9, 3 * MIB) for _ in range(4)]"


@pytest.mark.parametrize("held", [True, False], ids=["held", "control"])
def test_reader_keeps_its_values_when_the_owner_drops_and_allocates_again(owner, reader, held):
    token = owner("x = filled(1, 3 * MIB); t = cudashare.share(x); t")
    # The alias has the address and no lease. The cache keeps the segment mapped for a second.
    reader(
        """
        from types import SimpleNamespace
        y = cudashare.open(token)[1:]
        alias = SimpleNamespace(data_ptr=lambda address=y.data_ptr(): address, shape=y.shape)
        """,
        token=token,
    )
    if not held:
        reader("del y")
        owner("assert cudashare.wait_released(t, timeout=10)")
    owner(REFILL)
    assert reader("peek(alias)") == ({1} if held else {9})


def test_a_token_keeps_the_memory_of_a_dropped_tensor(owner, reader):
    token = owner("x = filled(1, 3 * MIB); cudashare.share(x)")
    owner(REFILL)
    assert reader("peek(cudashare.open(token))", token=token) == {1}


@pytest.mark.parametrize("origin", ["filled(1)", "fill(ours(), 1)"])
def test_a_token_opened_where_it_was_made_gives_the_same_memory(owner, origin):
    owner(f"x = {origin}; t = cudashare.share(x); y = cudashare.open(t)")
    assert owner("y.data_ptr() == x.data_ptr() and peek(y)") == {1}
    assert not owner("cudashare.wait_released(t, timeout=0.05)")
    assert owner("del y; cudashare.wait_released(t, timeout=10)")


@on_cuda
def test_the_owner_gets_its_memory_back_from_a_token_that_is_never_opened(owner):
    owner("cudashare.share(filled(1, 32 * MIB), ttl=0.5); held = torch.cuda.memory_allocated()")
    assert not owner("time.sleep(0.1); torch.cuda.memory_allocated() <= held - 32 * MIB")
    assert owner("eventually(lambda: torch.cuda.memory_allocated() <= held - 32 * MIB)")


def test_every_count_falls_to_zero_after_the_last_use(spawn):
    owner, reader = spawn(), spawn()
    token = owner("cudashare.share([filled(1), ours(), torch.ones(2), 'long' * 200])")
    reader("y = cudashare.open(token)", token=token)
    reader("time.sleep(1.3)")
    held, shared = reader("cudashare.stats()"), owner("cudashare.stats()")
    assert (held["leases"], shared["exports"]) == (1, 1)
    assert held["mappings"] and held["mapped_bytes"] and shared["segments"]
    assert reader("peek(y[0])") == {1}
    reader.start("del y; settled()")
    assert owner("settled()") and reader.result()


@on_host
def test_ordinary_cpu_memory_is_copied_once_unless_that_is_forbidden(owner, reader):
    token = owner("x = torch.ones(3); t = cudashare.share(x); x.zero_(); t")
    assert reader("read(cudashare.open(token))", token=token) == [1, 1, 1]
    owner.refuses("cudashare.share(x, copy=False)", "NotShareableError", "cudashare.empty")
    assert owner(
        "x = ours(); cudashare.open(cudashare.share(x, copy=False)).data_ptr() == x.data_ptr()"
    )


def test_small_allocations_share_segments_and_do_not_overlap(owner):
    owner(
        "before = cudashare.stats()['segments']\n"
        "xs = [fill(ours(1000), i % 256) for i in range(1000)]"
    )
    assert owner("[peek(x) for x in xs]") == [{i % 256} for i in range(1000)]
    assert owner("cudashare.stats()['segments'] - before") <= 1


@on_cuda
def test_running_out_of_gpu_memory_is_an_error_that_passes(owner):
    owner.refuses("ours(1 << 40)", "CudaError", "out of memory")
    assert owner("peek(fill(ours(), 3))") == {3}


LOOP = """
    def run(count):
        x = filled(1)
        for i in range(count):
            if i % 2 and DEVICE == "cuda":
                fill(x, 1)
            size = os.write(out, cudashare.share(x, copy=i % 100 == 0 or None).encode())
            cudashare.open(os.read(source, size))
            # Memory grows with the most entries at one time, which a starved thread would decide.
            assert i % 100 or eventually(lambda: cudashare.stats()["exports"] < 300, 30)
        del x
        assert settled(5), cudashare.stats()
        gc.collect()
        return usage()

    source, out = (os.open(path, os.O_RDWR) for path in pipes)
"""


def test_nothing_grows_over_100_000_shares_and_opens(spawn, tmp_path):
    pipes = [str(tmp_path / name) for name in "ab"]
    for pipe in pipes:
        os.mkfifo(pipe)
    pair = spawn(), spawn()
    for process, ends in zip(pair, [pipes, pipes[::-1]]):
        process(LOOP, pipes=ends)

    def run(count):
        for process in pair:
            process.start("run(count)", count=count)
        return [process.result(240) for process in pair]

    for early, late in zip(run(1000), run(99_000)):
        # One leaked allocation of 16 bytes a share would be 1.5 MiB.
        assert late["kib"] - early["kib"] < 1024
        # The real driver's descriptors of /dev/nvidiactl come and go.
        assert late["fds"] <= early["fds"] + 2
        # The table keeps the chunks of its busiest moment, each twice as large as the last.
        assert late["shared_maps"] - early["shared_maps"] <= 8
