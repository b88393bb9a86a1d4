"""An opened tensor, shared onward or back."""

import pytest

from harness.apart import check_copied_at_share
from harness.machine import on_cuda

both_kinds = pytest.mark.parametrize(
    "make", ["filled(1, 3 * MIB)", "fill(ours(3 * MIB), 1)"], ids=["torch's", "ours"]
)
FORWARD = "cudashare.share(cudashare.open(token))"


@both_kinds
def test_the_last_reader_holds_the_memory_after_the_middle_one_dies(owner, spawn, reader, make):
    middle = spawn(None)
    token = middle(FORWARD, token=owner(f"x = {make}; t = cudashare.share(x); t"))
    reader("y = cudashare.open(token); peek(fill(y, 2))", token=token)
    assert owner("peek(x)") == {2}
    middle.kill()
    assert not owner("del x; cudashare.wait_released(t, timeout=0.6)")
    owner(f"others = [{make} for _ in range(3)]")
    assert reader("peek(y)") == {2}
    reader("del y")
    assert owner("cudashare.wait_released(t, timeout=10)")


@both_kinds
def test_passing_a_tensor_to_and_fro_keeps_one_memory_and_builds_no_chain(spawn, make):
    first, second = spawn(), spawn()
    token = first(f"x = {make}; cudashare.share(x)")
    for _ in range(100):
        token = first(FORWARD, token=second(FORWARD, token=token))
    assert first("y = cudashare.open(token); y.data_ptr() == x.data_ptr()", token=token)
    # What is left is the first token and the last.
    assert first("eventually(lambda: cudashare.stats()['exports'] == 2)")
    assert second("eventually(lambda: cudashare.stats()['exports'] == 0)")


def test_a_tree_may_mix_the_memory_of_several_owners(owner, spawn, reader):
    other, middle = spawn(None), spawn(None)
    tokens = [process(f"cudashare.share(filled({n}))") for n, process in enumerate([owner, other])]
    token = middle("cudashare.share([*map(cudashare.open, tokens), filled(2)])", tokens=tokens)
    assert reader("[peek(y) for y in cudashare.open(token)]", token=token) == [{0}, {1}, {2}]


def test_our_memory_is_passed_on_after_its_first_owner_dies(spawn, reader):
    first, middle = spawn(None), spawn(None)
    middle("y = cudashare.open(token)", token=first("cudashare.share(filled(5))"))
    first.kill()
    assert reader("peek(cudashare.open(token))", token=middle("cudashare.share(y)")) == {5}


@on_cuda
def test_torchs_memory_needs_a_copy_after_its_first_owner_dies(spawn, reader):
    first, middle = spawn(), spawn(None)
    early = middle(
        "y = cudashare.open(token); cudashare.share(y)", token=first("cudashare.share(filled(5))")
    )
    first.kill()
    reader.refuses("cudashare.open(t, copy=False)", "NotFoundError", "has exited", t=early)
    assert reader("y = cudashare.open(t); peek(y), cudashare.info(y).copied") == ({5}, True)
    middle("time.sleep(0.1); x = y")
    assert check_copied_at_share(middle, reader, "owner exited", "copy=True") == {5}


@pytest.mark.parametrize(
    ("forward", "dies"),
    [
        (FORWARD, False),
        (FORWARD, True),
        ("cudashare.share(cudashare.open(token, stream=side))", False),
        ("cudashare.share(cudashare.open(token, stream=side), copy=True)", False),
    ],
    ids=["plain", "the middle dies", "opened on another stream", "and copied"],
)
@on_cuda
def test_the_last_reader_follows_the_first_owners_work(owner, spawn, reader, forward, dies, gate):
    middle = spawn(None)
    middle("driver.start(); side = driver.get('cuStreamCreate', 1)")
    token = middle(FORWARD, token=owner("x = filled(1); cudashare.share(x)"))
    reader("first, seen = cudashare.open(token), filled(0); peek(first)", token=token)
    token = middle(forward, token=owner("hold(); cudashare.share(fill(x, 2))"))
    assert reader(
        "before = peek(first); seen.copy_(cudashare.open(token)); before", token=token
    ) == {1}
    if dies:
        middle.kill()
    assert gate.blocks(reader, "peek(seen)") == {2}


@pytest.mark.parametrize("opened_first", [True, False])
@on_cuda
def test_the_last_reader_is_told_if_the_first_owner_died_too_early(
    spawn, reader, opened_first, gate
):
    first, middle = spawn(None), spawn(None)
    middle("ours()")
    token = middle(FORWARD, token=first("x = filled(1); hold(); cudashare.share(fill(x, 2))"))
    reader(
        "opened_first and (y := cudashare.open(token)) is None",
        token=token,
        opened_first=opened_first,
    )
    first.kill()
    reader.refuses(
        f"cudashare.wait({'y' if opened_first else 'cudashare.open(token)'})", "PeerDiedError"
    )
