"""`docker kill`, `pause` and `restart`, of an owner and of a reader that are both pid 1."""

import pytest

# `plain` gives memory like that of torch's default allocator, which only arrives as a copy here.
SETUP = """
import warnings
warnings.simplefilter("ignore", cudashare.CopyWarning)

def plain(value):
    driver.start()
    return cudashare.from_pointer(driver.allocate(4096, value), 4096, "uint8")
"""
each_memory = pytest.mark.parametrize("make", ["filled", "plain"])


@pytest.fixture
def pair(run, volume):
    both = run(*volume), run(*volume)
    assert [container(f"{SETUP}\nos.getpid()") for container in both] == [1, 1]
    return both


def restart(container):
    container.restart()
    assert container(f"{SETUP}\nos.getpid()") == 1


def take(reader, source):
    """Opens it as `y`, and gives its byte values."""
    return reader("y = cudashare.open(source); peek(y)", source=source)


def connect(owner, reader, **options):
    owner("w = cudashare.Writer('frames', depth=2)")
    reader("r = cudashare.Reader('frames', **options)", options=options)
    owner("w.wait_for_readers(timeout=10)")


@each_memory
def test_a_killed_owner_leaves_what_was_opened_and_sent_and_ends_the_rest(pair, make):
    owner, reader = pair
    opened, unopened = owner(f"[cudashare.share({make}(n)) for n in (1, 2)]")
    owner(f"cudashare.publish('weights', {make}(3))")
    connect(owner, reader)
    assert take(reader, opened) == {1}
    assert reader("cudashare.info(y).copied") == (make == "plain")
    owner("send(w, 4); send(w, 5); peek(ours())")
    owner.kill()
    assert reader("[peek(r.recv(10).data) for _ in range(2)]") == [{4}, {5}]
    reader.refuses("r.recv(10)", "PeerDiedError", "frames")
    reader.refuses("cudashare.open(t)", "NotFoundError", "has exited", t=unopened)
    reader.refuses("cudashare.open('weights', timeout=0)", "NotFoundError", "weights")
    assert reader("peek(y)") == {1}


@each_memory
def test_a_restarted_owner_takes_its_names_back_but_not_its_tokens(pair, make):
    owner, reader = pair
    old = owner(f"cudashare.publish('weights', {make}(1)); cudashare.share({make}(1))")
    connect(owner, reader, reconnect=True)
    owner("send(w, 2); peek(ours())")
    assert take(reader, "weights") == {1}
    reader("before, frame = y, r.recv(10)")
    restart(owner)
    # The new process has the old one's pid, and may have its addresses and entries too.
    new = owner(f"cudashare.publish('weights', {make}(3)); cudashare.share({make}(4))")
    reader.refuses("cudashare.open(t)", "NotFoundError", "has exited", t=old)
    assert [take(reader, source) for source in (new, "weights")] == [{4}, {3}]
    assert reader("cudashare.info(before).version, cudashare.info(y).version") == (1, 2)
    owner("w = cudashare.Writer('frames'); send(w, 5)")
    assert reader("f = r.recv(10); peek(f.data), f.epoch > frame.epoch") == ({5}, True)
    assert reader("peek(before), peek(frame.data)") == ({1}, {2})


def test_a_paused_owner_is_not_dead_and_its_token_is_not_spent(pair):
    owner, reader = pair
    token = owner("cudashare.publish('weights', plain(1)); cudashare.share(plain(2))")
    mapped = owner("cudashare.share(filled(5), readers=2)")
    reader("kept = cudashare.open(t)", t=mapped)
    connect(owner, reader)
    owner("send(w, 3); peek(ours())")
    assert reader("peek(r.recv(10).data)") == {3}
    with owner.paused():
        assert take(reader, mapped) == {5}
        for source in token, "weights":
            reader.refuses("cudashare.open(s, timeout=0.1)", "TimeoutError", s=source)
        reader.refuses("cudashare.publish('weights', 1)", "NameTakenError")
        reader.refuses("r.recv(0.3)", "TimeoutError")
    assert [take(reader, source) for source in (token, "weights")] == [{2}, {1}]
    owner("send(w, 4)")
    assert reader("peek(r.recv(10).data)") == {4}


def test_a_paused_reader_keeps_its_holds_and_misses_no_frame(pair):
    owner, reader = pair
    assert take(reader, owner("t = cudashare.share(filled(1)); t")) == {1}
    connect(owner, reader)
    with reader.paused():
        assert not owner("cudashare.wait_released(t, timeout=0.5)")
        owner("send(w, 2); send(w, 3)")
        owner.refuses("send(w, 4, timeout=0.3)", "TimeoutError")
    assert reader("peek(y), [peek(r.recv(10).data) for _ in range(2)]") == ({1}, [{2}, {3}])
    reader("del y")
    assert owner("send(w, 4, timeout=10); cudashare.wait_released(t, timeout=10)")
    assert reader("peek(r.recv(10).data)") == {4}


@pytest.mark.parametrize("end", ["kill", "restart"])
def test_a_reader_that_is_killed_or_restarted_holds_nothing_back(pair, end):
    owner, reader = pair
    token = owner("cudashare.publish('weights', plain(1)); t = cudashare.share(filled(2)); t")
    assert [take(reader, source) for source in ("weights", token)] == [{1}, {2}]
    connect(owner, reader)
    owner("send(w, 3); send(w, 4)")
    owner.refuses("send(w, 5, timeout=0.3)", "TimeoutError")
    assert not owner("cudashare.wait_released(t, timeout=0)")
    reader.kill() if end == "kill" else restart(reader)
    assert owner("send(w, 5, timeout=10); cudashare.wait_released(t, timeout=10)")
    if end == "restart":
        reader.refuses("cudashare.open(t)", "NotFoundError", t=token)
        assert take(reader, "weights") == {1}
        reader("r = cudashare.Reader('frames')")
        assert reader("[peek(r.recv(10).data) for _ in range(2)]") == [{4}, {5}]
