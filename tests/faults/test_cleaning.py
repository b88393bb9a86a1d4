"""The directory is emptied or removed under processes that run, or are stopped."""

import os
import signal
import stat
import tempfile
from pathlib import Path

import pytest

from harness import cleaning, rogue
from harness.machine import on_cuda, on_host

both_ways = pytest.mark.parametrize("clean", [cleaning.empty, cleaning.remove])
JOIN = "s = cudashare.SharedStream('work', timeout=0.2)"


@pytest.fixture
def directory():
    # Short enough for the address of a rogue's socket.
    with tempfile.TemporaryDirectory() as root:
        yield Path(root, "parent", "meeting")


@pytest.fixture
def start(spawn, directory):
    return lambda: spawn(None, env={"CUDASHARE_DIR": str(directory)})


@on_host
@both_ways
def test_tokens_names_channels_and_followers_come_back(start, directory, clean):
    directory.mkdir(parents=True)
    directory.chmod(0o770)
    owner, follower, reader = start(), start(), start()
    token = owner("x = filled(1); cudashare.publish('name', x); cudashare.share(x)")
    owner("w = cudashare.Writer('cam/old'); send(w, 2); " + JOIN)
    follower("r = cudashare.Reader('new/*'); cudashare.wait_published('name')")
    reader.refuses("cudashare.open('none', timeout=0)", "NotFoundError")
    before = set(os.listdir(directory))
    clean(directory)
    # The token is opened before anything is back, and its owner is not taken for dead.
    assert reader("peek(cudashare.open(token))", token=token) == {1}
    is_back = "eventually(lambda: before <= set(os.listdir(os.environ['CUDASHARE_DIR'])), 10)"
    assert reader(is_back, before=before)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o770
    assert reader("peek(cudashare.open('name', timeout=0))") == {1}
    assert reader("peek(cudashare.Reader('cam/old', timeout=0).recv(0).data)") == {2}
    reader("w = cudashare.Writer('new/0'); send(w, 3)")
    assert follower("peek(r.recv(10).data)") == {3}
    assert [process.exit() for process in [owner, follower, reader]] == [0] * 3
    assert os.listdir(directory) == []


@on_host
@pytest.mark.parametrize("missing", ["follower", "channel"])
def test_a_writer_that_came_while_a_file_was_missing_is_joined(start, directory, missing):
    camera, model = start(), start()
    first, second = (model, camera) if missing == "follower" else (camera, model)
    code = {
        camera: "w = cudashare.Writer('cam/0'); send(w, 1)",
        model: "r = cudashare.Reader('c*')",
    }
    first(code[first])
    first.stop()
    cleaning.empty(directory, missing)
    second(code[second])
    first.signal(signal.SIGCONT)
    assert model("peek(r.recv(10).data)") == {1}


@on_host
@both_ways
def test_a_stopped_owner_with_no_socket_is_late_and_a_killed_one_is_gone(start, directory, clean):
    owner, reader = start(), start()
    token = owner("cudashare.share(filled(1))")
    owner.stop()
    clean(directory)
    reader.refuses("cudashare.open(token, timeout=0)", "TimeoutError", "was removed", token=token)
    owner.kill()
    reader.refuses("cudashare.open(token, timeout=30)", "NotFoundError")


@on_host
def test_a_name_stays_taken_while_only_its_owner_s_socket_is_missing(start, directory):
    owner, rival = start(), start()
    owner("cudashare.publish('name', 1); w = cudashare.Writer('cam')")
    owner.stop()
    cleaning.empty(directory, "peer")
    rival.refuses("cudashare.publish('name', 2)", "NameTakenError")
    rival.refuses("cudashare.Writer('cam')", "NameTakenError")
    owner.kill()
    assert rival("cudashare.Writer('cam').close(); cudashare.publish('name', 2)") == 2


@on_host
def test_a_name_that_another_took_meanwhile_is_neither_overwritten_nor_removed(start, directory):
    old, new = start(), start()
    old("for name in 'ab': cudashare.publish(name, 'old')\nw = cudashare.Writer('cam')")
    old.stop()
    cleaning.empty(directory)
    new("for name in 'ab': cudashare.publish(name, 'new')\nw = cudashare.Writer('cam'); w.send(7)")
    old.signal(signal.SIGCONT)
    old.refuses("cudashare.publish('a', 'again')", "NameTakenError")
    old("cudashare.unpublish('b'); w.close()")
    assert old("[cudashare.open(name, timeout=0) for name in 'ab']") == ["new", "new"]
    assert old("cudashare.Reader('cam', timeout=0).recv(0).data") == 7
    new.kill()
    # Its service thread may learn of that death a moment after we do.
    assert old("eventually(lambda: cudashare.open('a') == 'old')")


@on_host
@pytest.mark.parametrize("mode", ["all", "queue"])
def test_a_writer_that_lost_its_name_for_a_while_hides_none_and_is_joined_once(
    start, directory, mode
):
    old, new, model = start(), start(), start()
    old("w = cudashare.Writer('cam', depth=2)")
    model("r = cudashare.Reader('cam', mode=mode, reconnect=True)", mode=mode)
    old.stop()
    cleaning.empty(directory, "channel")
    new("w = cudashare.Writer('cam'); w.wait_for_readers(1, 10); w.send('new')")
    old.signal(signal.SIGCONT)
    assert model("r.recv(10).data") == "new"
    new("w.close()")
    new("cudashare.Reader('cam').close(); time.sleep(0.3)")
    for number in range(5):
        old("w.send(number, timeout=5)", number=number)
        assert model("r.recv(10).data") == number
    model.refuses("r.recv(0)", "TimeoutError")
    assert old("w.wait_for_readers(0)") == 1


@pytest.mark.parametrize("keeps", [True, False], ids=["held", "control"])
def test_an_onward_value_is_held_at_a_first_owner_that_had_no_socket(start, directory, keeps):
    first, middle, last = start(), start(), start()
    last("cudashare.open(token)", token=middle("cudashare.share(1)"))
    origin = first("token = cudashare.share(filled(7)); token")
    token = middle("x = cudashare.open(token); cudashare.share(x)", token=origin)
    first.stop()
    cleaning.empty(directory)
    last.refuses("cudashare.open(token, timeout=0)", "TimeoutError", token=token)
    first.signal(signal.SIGCONT)
    assert last("x = cudashare.open(token); peek(x)") == {7}
    middle.kill()
    last("if not keeps: del x", keeps=keeps)
    assert first("cudashare.wait_released(token, timeout=t)", t=0.5 if keeps else 10) != keeps


@on_host
def test_only_the_middle_s_word_proves_that_a_first_owner_with_no_beacon_is_dead(
    start, directory, monkeypatch
):
    directory.parent.mkdir()
    monkeypatch.setenv("CUDASHARE_DIR", str(directory))
    first, middle, last = rogue.Owner(), start(), start()
    try:
        code = "cudashare.share(cudashare.open(token))"
        token = middle(code, token=first.token(first.manifest()))
        os.unlink(first.path)
        last.refuses("cudashare.open(token, timeout=0)", "TimeoutError", "is alive", token=token)
    finally:
        open(first.path, "w").close()
        first.close()
    assert last("peek(cudashare.open(token))") == {7}


@on_host
@pytest.mark.parametrize("what", ["emptied", "removed", "control"])
def test_no_one_enters_a_stream_while_a_block_on_its_removed_file_is_open(start, directory, what):
    holder, old, new = start(), start(), start()
    old(JOIN)
    holder(f"{JOIN}; s.__enter__()")
    old.stop()
    holder.stop()
    (cleaning.empty if what == "emptied" else cleaning.remove)(directory)
    if what == "control":
        # With the parent gone too, the two have nothing in common.
        directory.parent.rmdir()
        new(f"{JOIN}\nwith s: pass")
        return
    old.signal(signal.SIGCONT)
    new(JOIN)
    for member in new, old:
        member.refuses("with s: pass", "TimeoutError", "did not leave")
    holder.signal(signal.SIGCONT)
    holder("s.__exit__(None, None, None)")
    members = [holder, old, new]
    for inside in members:
        inside("s = cudashare.SharedStream('work', timeout=10); s.__enter__()")
        for other in set(members) - {inside}:
            other.refuses(f"{JOIN}\nwith s: pass", "TimeoutError")
        inside("s.__exit__(None, None, None)")


@on_host
def test_a_stopped_idle_member_delays_no_one_and_hears_of_a_death_on_either_file(start, directory):
    idle, before, after = start(), start(), start()
    idle(JOIN)
    before(f"{JOIN}; s.__enter__()")
    before.kill()
    idle.stop()
    cleaning.empty(directory)
    after(f"{JOIN}\nwith s: pass")
    idle.signal(signal.SIGCONT)
    idle("s = cudashare.SharedStream('work', timeout=10)")
    idle.refuses("with s: pass", "PeerDiedError")
    idle("with s: pass")
    after("s.__enter__()")
    after.kill()
    idle.refuses("with s: pass", "PeerDiedError")


@on_cuda
@pytest.mark.parametrize("name", ["work", "other"], ids=["one name", "control"])
def test_a_block_follows_unfinished_work_from_before_the_cleaning(start, directory, gate, name):
    old, new = start(), start()
    token = old(f"{JOIN}; x = filled(1); cudashare.share(x)")
    new("x = cudashare.open(token); peek(x)", token=token)
    old("with s: hold(s.cuda_stream); fill(x, 2, s.cuda_stream)")
    cleaning.empty(directory)
    look = "s = cudashare.SharedStream(name)\nwith s: seen = peek(x, s.cuda_stream)\nseen"
    new("pass", name=name)
    assert (gate.blocks(new, look) if name == "work" else new(look)) == {2 if name == "work" else 1}


@on_host
def test_a_tilde_in_the_directory_is_the_home_or_is_refused(spawn, tmp_path):
    spawn(None, env={"HOME": str(tmp_path), "CUDASHARE_DIR": "~/x"})("cudashare.share(1)")
    assert (tmp_path / "x").is_dir()
    other = spawn(None, env={"CUDASHARE_DIR": "~someone/x"})
    other.refuses("cudashare.share(1)", "InvalidArgumentError", "whole path")
