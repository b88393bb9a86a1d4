"""A wait for a name is woken by its publisher."""

import os
import shutil

import pytest

from harness.machine import on_host

LOOKS = """
    def switches():
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw

    before = switches()
    with contextlib.suppress(cudashare.TimeoutError):
        cudashare.wait_published('absent', timeout=1)
    switches() - before
"""


@on_host
def test_a_wait_wakes_only_to_look_for_signals(spawn):
    assert spawn(None)(LOOKS) < 80


@on_host
def test_control_with_no_inotify_it_polls_and_still_sees_a_version(spawn, camera):
    waiter = spawn(None)
    waiter("cudashare.publish('own', 1); taken = take_descriptors()")
    assert waiter(LOOKS) > 80
    waiter.start("cudashare.wait_published('late', timeout=20)")
    version = camera("time.sleep(0.2); cudashare.publish('late', 1)")
    assert waiter.result() == version
    camera("cudashare.unpublish('late')")


@on_host
@pytest.mark.parametrize("call", ["wait_published('w')", "open('w', timeout=None)"])
def test_a_wait_outlasts_the_removal_of_the_directory(spawn, tmp_path, call):
    env = {"CUDASHARE_DIR": str(tmp_path / "meet")}
    waiter, publisher = spawn(None, env=env), spawn(None, env=env)
    waiter("with contextlib.suppress(cudashare.Error): cudashare.wait_published('w', timeout=0.2)")
    waiter.start(f"cudashare.{call}")
    shutil.rmtree(env["CUDASHARE_DIR"])
    publisher("cudashare.publish('w', 1)")
    assert waiter.result(20) == 1


@on_host
def test_the_watch_ends_once_no_one_waits(spawn):
    waiter = spawn(None)
    waiter(LOOKS)

    def has_watch():
        folder = f"/proc/{waiter.child.pid}/fd"
        return any("inotify" in os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder))

    assert has_watch()
    waiter("time.sleep(3.5)")
    assert not has_watch()
