"""Names that outlive their publisher."""

import os
import signal
from pathlib import Path

import pytest

from harness import command
from harness.machine import on_cuda, on_host

KEEP = "cudashare.publish('w', rows(n), keep=True, meta=n)"


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def test_a_kept_value_outlives_its_publisher_and_a_later_one_goes_on(keeper, start, worker):
    first, second = start(), start()
    version = first(KEEP, n=1)
    first.kill()
    worker("opened, f = cudashare.open('w', timeout=0), cudashare.follow('w')")
    assert worker("seen(opened), seen(f.value), f.version, f.meta") == ({1}, {1}, version, 1)
    (row,) = command.ls()["names"]
    assert (row["kept"], row["meta"], row["publisher"]["pid"]) == (True, 1, keeper.pid)
    assert row["bytes"] > 3 << 20 and " kept " in command.run("host", "ls").stdout
    assert "libcuda" not in Path(f"/proc/{keeper.pid}/maps").read_text() or worker.backend == "sim"

    # With and without `keep` in turn, so that the name changes hands both ways.
    for n, keep in enumerate([True, False, False, True, False], 2):
        push = "cudashare.publish('w', rows(n), copy=True, keep=keep)"
        assert second(push, n=n, keep=keep) == version + n - 1
        assert worker("f.update(timeout=10), seen(f.value), seen(opened)") == (True, {n}, {1})
        assert command.ls()["names"][0]["kept"] == keep
    second("cudashare.unpublish('w')")
    worker.refuses("cudashare.open('w', timeout=1.5)", "NotFoundError")


@on_cuda
def test_a_keeper_in_a_container_with_no_gpu_serves_two_others(start, tmp_path):
    env = {"CUDASHARE_DIR": str(tmp_path)}
    trainer, worker = start(container=True, env=env), start(container=True, env=env)
    with command.keeping("host", container=True, env={**os.environ, **env}):
        trainer(KEEP, n=1)
        assert trainer.exit() == 0
        assert worker("seen(cudashare.follow('w').value)") == {1}


@on_cuda
def test_it_returns_once_the_snapshot_is_finished(keeper, trainer, worker, gate):
    trainer("x = rows(1)")
    gate.blocks(trainer, "hold(); cudashare.publish('w', refill(x, 2), keep=True)")
    assert worker("x = cudashare.open('w'); pending(), seen(x)") == (False, {2})


def test_the_publisher_never_uses_that_memory_again(keeper, start, worker):
    trainer = start()
    trainer(KEEP, n=1)
    trainer("""
        for n in range(2, 6):
            cudashare.publish('other', rows(n), copy=True)
            blocks = [fill(ours(4 * MIB), 9) for _ in range(3)]
        del blocks
        cudashare.unpublish('other')
    """)
    assert worker("seen(cudashare.open('w'))") == {1}
    assert trainer("settled()")


def test_holders_keep_their_weights_when_the_keeper_is_killed(backend, trainer, worker):
    with command.keeping(backend) as keeper:
        version = trainer(KEEP, n=1)
        worker("opened, f = cudashare.open('w'), cudashare.follow('w')")
        keeper.kill()
        keeper.wait()
    assert worker("f.update(), seen(opened), seen(f.value)") == (False, {1}, {1})
    trainer.refuses(KEEP, "NotFoundError", "`cudashare keep`", n=2)
    with command.keeping(backend):
        assert trainer(KEEP, n=3) == version + 1
        assert worker("f.update(timeout=10), seen(f.value)") == (True, {3})


@on_cuda
def test_a_reader_copies_a_kept_value_by_itself_or_is_told_why_it_cannot(keeper, trainer, start):
    trainer(KEEP, n=1)
    assert start()("cudashare.open('w', device='cpu')['row0'].max().item()") == 1
    start(on="host").refuses("cudashare.open('w')", "CudaError", "keeper")


@on_host
@pytest.mark.parametrize("way", ["unpublish", "rm"])
def test_any_process_frees_it(keeper, trainer, worker, way):
    trainer(KEEP, n=0)
    worker("cudashare.open('w'); cudashare.unpublish('w')")
    before = descriptors(keeper)
    for n in range(20):
        trainer(KEEP, n=n)
    assert descriptors(keeper) <= before + 2
    if way == "rm":
        assert command.run("host", "rm", "w").returncode == 0
    else:
        worker("cudashare.unpublish('w')")
    assert not command.ls()["names"] and descriptors(keeper) <= before
    again = command.run("host", "rm", "w")
    assert again.returncode == 1 and "no keeper" in again.stderr


@on_host
def test_a_live_publishers_name_is_neither_taken_nor_removed(keeper, trainer, worker):
    trainer("cudashare.publish('w', 1)")
    worker.refuses(KEEP, "NameTakenError", n=2)
    assert command.run("host", "rm", "w").returncode == 1
    assert worker("cudashare.open('w')") == 1


@on_host
def test_a_name_is_never_missing_or_older_while_it_changes_hands(keeper, trainer, worker):
    trainer("cudashare.publish('w', 0, keep=True)")
    trainer.start("for n in range(1, 301): cudashare.publish('w', n, keep=n % 3 == 0)")
    seen = worker(
        "seen = [0]\nwhile seen[-1] < 300: seen.append(cudashare.open('w', timeout=0))\nseen"
    )
    trainer.result()
    assert seen == sorted(seen)


@on_host
def test_there_is_one_keeper_and_sigterm_ends_it_with_its_names(keeper, trainer):
    second = command.run("host", "keep")
    assert second.returncode == 1 and "another keeper" in second.stderr
    trainer(KEEP, n=1)
    keeper.send_signal(signal.SIGTERM)
    assert keeper.wait(10) == 0
    trainer.refuses("cudashare.open('w', timeout=0)", "NotFoundError")


@on_host
def test_kept_names_outlast_a_cleaning(keeper, trainer, worker):
    trainer(KEEP, n=1)
    for link in Path(os.environ["CUDASHARE_DIR"]).iterdir():
        link.unlink()
    assert worker("seen(cudashare.open('w'))") == {1}
    assert trainer("eventually(lambda: os.path.lexists(os.environ['CUDASHARE_DIR'] + '/keeper'))")
    trainer(KEEP, n=2)
    assert worker("seen(cudashare.open('w'))") == {2}
