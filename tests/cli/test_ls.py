"""`cudashare ls`, and `CUDASHARE_LOG`."""

import contextlib
import json
import os
import signal
import tempfile
import time

import pytest

from harness import command, rogue
from harness.machine import on_cuda, on_host


@pytest.fixture(autouse=True)
def directory(monkeypatch):
    with tempfile.TemporaryDirectory() as short_enough_for_a_socket:
        monkeypatch.setenv("CUDASHARE_DIR", short_enough_for_a_socket)
        yield short_enough_for_a_socket


def holds(listing):
    rows = listing["holds"]
    return {(row["holder"]["pid"], row["kind"], row["name"], row["bytes"]) for row in rows}


def test_it_lists_processes_and_names_and_who_keeps_memory_alive(spawn, backend):
    owner, old, new = spawn(None), spawn(None), spawn(None)
    owner("cudashare.publish('my model', [ours(1000), ours(24)])")
    old("x = cudashare.open('my model')")
    token = owner("cudashare.publish('my model', ours(5000)); cudashare.share(ours(70))")
    new("x, y = cudashare.open('my model'), cudashare.open(token)", token=token)
    listing, (owner_pid, old_pid, new_pid) = command.ls(), (p.child.pid for p in (owner, old, new))
    processes = {row["pid"]: row for row in listing["processes"]}
    assert set(processes) == {owner_pid, old_pid, new_pid}
    assert (processes[owner_pid]["shared_bytes"], processes[owner_pid]["tokens"]) == (6094, 1)
    assert processes[new_pid]["leases"] == 2 and "worker.py" in processes[new_pid]["command"]
    (name,) = listing["names"]
    seen = [name[key] for key in ["name", "version", "bytes", "readers"]]
    assert seen == ["my model", 2, 5000, 1] and name["publisher"]["pid"] == owner_pid
    assert [gpu[:4] for gpu in name["gpus"]] == ["GPU-"] * (backend != "host")
    assert holds(listing) == {
        (old_pid, "old_values", "my model", 1024),
        (new_pid, "value", "my model", 5000),
        (new_pid, "tokens", None, 70),
    }
    assert "old versions of my model" in command.run("host", "ls").stdout
    owner.kill()
    old.kill()
    listing = command.ls()
    assert not listing["names"] and [row["pid"] for row in listing["processes"]] == [new_pid]
    assert holds(listing) == {(new_pid, "orphaned", None, new("cudashare.stats()['mapped_bytes']"))}


@on_host
def test_a_channel_has_its_rate_readers_and_drops_and_stopped_peers_do_not_hang_it(spawn):
    camera, model, recorder = spawn(None), spawn(None), spawn(None)
    camera("w = cudashare.Writer('cam', depth=3); cudashare.publish('map', 1)")
    model("r = cudashare.Reader('cam')")
    recorder("r = cudashare.Reader('cam', mode='queue')")
    camera("send(w, 0)")
    recorder("f = r.recv()")
    recorder.stop()
    model.start("for _ in range(21): r.recv()")
    seconds = camera("timed(lambda: [time.sleep(0.02) or send(w, 1) for _ in range(20)])[1]")
    model.result()
    camera.start("while True: time.sleep(0.02); send(w, 1)")
    model.start("for f in r: pass")
    listing = command.ls()
    (channel,) = listing["channels"]
    assert (channel["name"], channel["depth"]) == ("cam", 3) and channel["bytes"] >= 4 * 4096
    assert 20 / seconds / 5 < channel["frames_per_second"] <= 50
    drops = {(r["process"]["pid"], r["mode"]): r["dropped"] for r in channel["readers"]}
    lost = channel["frames"] - 3 - 1
    assert drops == {(model.child.pid, "all"): 0, (recorder.child.pid, "queue"): lost}
    assert channel["dropped"] == lost and (recorder.child.pid, "frames", "cam", 4096) in holds(
        listing
    )
    camera.stop()
    listing = command.ls()
    silent = {row["pid"] for row in listing["processes"] if row["status"] == "no_answer"}
    assert silent == {camera.child.pid, recorder.child.pid}
    rows = listing["names"] + listing["channels"]
    assert [(row["name"], row["bytes"]) for row in rows] == [("map", None), ("cam", None)]


@on_host
def test_a_process_in_a_container_is_listed_by_the_pid_that_it_has_here(spawn):
    spawn(None, container=True)("cudashare.publish('x', 1)")
    (process,) = command.ls()["processes"]
    assert process["own_pid"] == 1 and process["pid"] > 1
    with command.started("host", "ls", container=True) as inside:
        assert f"@{process['id'][:8]}" in inside.stdout.read()


@on_host
def test_control_characters_stay_text_and_an_earlier_release_is_listed(spawn, directory):
    odd = 'a\u202eb "é" \\'
    spawn(None)("cudashare.publish(name, 1); w = cudashare.Writer(name)", name=odd)
    with contextlib.closing(rogue.Owner()) as liar:
        os.symlink(f"{liar.id.hex()} 1 token \x1b[2J\x9b\n\x7f", f"{directory}/value-{'0' * 32}")
        table, text = (command.run("host", "ls", *flag).stdout for flag in ([], ["--json"]))
    assert not set("\x1b\x9b\x7f\u202e") & set(table + text)
    assert "\\u{1b}[2J\\u{9b}\\n\\u{7f}" in table and 'a\\u{202e}b "é" \\' in table
    listing = json.loads(text)
    assert [row["name"] for row in listing["names"]] == ["\x1b[2J\x9b\n\x7f", odd]
    assert sorted(row["status"] for row in listing["processes"]) == ["no_report", "running"]


@on_host
def test_watch_prints_again_until_ctrl_c(spawn):
    assert command.run("host", "ls").stdout.startswith("No process uses")
    owner = spawn(None)
    with command.started("host", "ls", "--watch", "--json") as watch:
        assert json.loads(watch.stdout.readline())["names"] == []
        owner("cudashare.publish('late', 1)")
        deadline = time.monotonic() + 20
        while not json.loads(watch.stdout.readline())["names"]:
            assert time.monotonic() < deadline
        watch.send_signal(signal.SIGINT)
        assert watch.wait(10) == 0


@on_cuda
def test_the_log_explains_routes_and_the_shim_and_is_silent_by_default(spawn, capfd):
    owner, reader = (
        spawn(env={"CUDASHARE_LOG": "debug"}),
        spawn(None, env={"CUDASHARE_LOG": "DEBUG"}),
    )
    token = owner("cudashare.share([filled(1, 100), ours(200), torch.ones(75)])")
    reader("cudashare.open(token); None", token=token)
    owner("cudashare.Writer('cam').send(ours())")
    log = capfd.readouterr().err
    for phrase in [
        "100 bytes by route ipc, since",
        "200 bytes by route vmm, since",
        "300 bytes by route host, since",
        "with a copy of 1, since",
        f"cudashare[{reader.child.pid}]: maps a segment",
        '"cam" gets a slot',
        "is shipped",
    ]:
        assert phrase in log
    spawn(None)("cudashare.open(cudashare.share(ours())); None")
    assert capfd.readouterr().err == ""
