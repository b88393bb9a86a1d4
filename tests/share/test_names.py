"""Published names."""

import os
from pathlib import Path

import pytest

from harness.machine import on_host


def test_publishing_again_replaces_the_value_and_holders_keep_the_old_one(owner, reader):
    first = owner("cudashare.publish('weights', filled(1))")
    reader("old = [cudashare.open('weights') for _ in range(3)]")
    assert owner("cudashare.publish('weights', filled(2))") == first + 1
    owner("others = [filled(9) for _ in range(8)]")
    assert reader("peek(old[0]), peek(cudashare.open('weights'))") == ({1}, {2})

    owner("cudashare.unpublish('weights')")
    reader.refuses(
        "cudashare.open('weights', timeout=0)", "NotFoundError", '"weights"', "CUDASHARE_DIR"
    )
    owner.refuses("cudashare.unpublish('weights')", "NotFoundError", "has not published")
    assert reader("peek(old[2])") == {1}
    assert (
        owner("v = cudashare.publish('weights', 0); cudashare.unpublish('weights'); v") == first + 2
    )


@pytest.mark.parametrize(("copy", "seen"), [(None, 2), (True, 1)])
def test_only_a_copy_is_a_snapshot(owner, reader, copy, seen):
    owner("x = filled(1); cudashare.publish('live', x, copy=copy); peek(fill(x, 2))", copy=copy)
    assert reader("peek(cudashare.open('live'))") == {seen}
    owner("cudashare.unpublish('live')")


@on_host
def test_a_name_is_never_missing_while_it_is_replaced(owner, reader):
    owner("cudashare.publish('count', 0)")
    reader("cudashare.open('count')")
    owner.start("for i in range(1, 5001): cudashare.publish('count', i)")
    seen = reader(
        "seen = [0]\nwhile seen[-1] < 5000: seen.append(cudashare.open('count', timeout=0))\nseen"
    )
    owner.result()
    assert seen == sorted(seen)
    owner("cudashare.unpublish('count')")


@on_host
def test_open_waits_for_a_name_to_appear(owner, reader):
    reader.start("cudashare.open('late', timeout=None)")
    owner("time.sleep(0.3); cudashare.publish('late', 5)")
    assert reader.result() == 5
    owner("cudashare.unpublish('late')")


@on_host
def test_a_name_has_one_live_publisher_and_ends_with_it(spawn, reader):
    first, second = spawn(None), spawn(None)
    version = first("cudashare.publish('model', 'first')")
    first.stop()
    second.refuses("cudashare.publish('model', 'second')", "NameTakenError", '"model"')
    assert second("cudashare.stats()['exports']") == 0
    first.kill()
    reader.refuses("cudashare.open('model', timeout=0.1)", "NotFoundError")
    assert second("cudashare.publish('model', 'second')") == version + 1
    assert reader("cudashare.open('model')") == "second"


@on_host
def test_one_of_many_racing_publishers_takes_over_a_dead_ones_name(spawn):
    dead = spawn(None)
    dead("[cudashare.publish(f'race/{i}', 0) for i in range(200)]")
    racers = [spawn(None) for _ in range(4)]
    for racer in racers:
        racer("cudashare.share(0)")
    dead.kill()
    for racer in racers:
        racer.start(
            """
            won = []
            for i in range(200):
                try:
                    won.append(cudashare.publish(f"race/{i}", 1) and i)
                except cudashare.NameTakenError:
                    pass
            won
            """
        )
    assert sorted(i for racer in racers for i in racer.result()) == list(range(200))


@on_host
def test_any_printable_name_stays_text_and_a_clean_exit_leaves_nothing(spawn, tmp_path):
    # A path too long for a socket's address.
    directory = tmp_path / ("deep" * 30) / "with space"
    owner, reader = (spawn(None, env={"CUDASHARE_DIR": str(directory)}) for _ in range(2))
    names = [
        "camera/left",
        "../../up",
        ".",
        "a b",
        "A B",
        "$(x) `y` %s \\ \"'",
        "é" * 100,
        "相机📷",
    ]
    owner("for name in names: cudashare.publish(name, name)", names=names)
    assert reader("[cudashare.open(name.encode()) for name in names]", names=names) == names
    assert len(os.listdir(directory)) == len(names) + 2 and os.listdir(directory.parent) == [
        "with space"
    ]
    assert owner.exit() == reader.exit() == 0
    assert list(Path(directory).iterdir()) == []


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("", "empty"),
        ("é" * 101, "202 bytes"),
        ("cam*", "'*'"),
        ("a\nb", "\\n"),
        ("cudashare:x", "token"),
    ],
    ids=lambda value: ascii(value)[:12],
)
@on_host
def test_a_bad_name_is_refused(owner, name, phrase):
    owner.refuses("cudashare.publish(name, 1)", "InvalidArgumentError", phrase, name=name)
