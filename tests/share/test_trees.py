"""Dicts, lists and tuples of tensors and scalars."""

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from harness.machine import on_cuda, on_host

scalars = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary())
trees = st.recursive(
    scalars,
    lambda items: st.one_of(
        st.lists(items),
        st.lists(items).map(tuple),
        st.dictionaries(scalars.filter(lambda key: key == key) | st.tuples(st.integers()), items),
    ),
)


@on_host
def test_any_tree_of_scalars_arrives_unchanged(borrow):
    owner, reader = borrow("owner", None), borrow("reader", None)

    @seed(2)
    @settings(
        max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(trees)
    def check(tree):
        token = owner("cudashare.share(tree)", tree=tree)
        assert reader("repr(cudashare.open(token))", token=token) == repr(tree)

    check()


@pytest.mark.parametrize("copy", [None, True])
def test_leaves_that_shared_storage_still_do(owner, reader, copy):
    token = owner(
        """
        base, other = place(torch.arange(6.0)), torch.tensor([7, 8])
        tree = {"all": base, "parts": [base[2:], (base[::2], 2**70)], 3: other}
        cudashare.share(tree, copy=copy)
        """,
        copy=copy,
    )
    reader("t = cudashare.open(token); write(t['all'], [5, 4, 3, 2, 1, 0])", token=token)
    assert reader("tail, (even, big) = t['parts']; read(tail), read(even), big") == (
        [3, 2, 1, 0],
        [5, 3, 1],
        2**70,
    )
    assert reader("tail.untyped_storage()._cdata == even.untyped_storage()._cdata")
    assert reader("t[3].device.type, read(t[3])") == ("cpu", [7, 8])
    assert owner("read(base)") == ([0, 1, 2, 3, 4, 5] if copy else [5, 4, 3, 2, 1, 0])


@on_host
def test_overlapping_arrays_still_overlap_in_their_copy(owner, reader):
    token = owner("a = numpy.arange(10); cudashare.share([a[:6], a[4:], a[::-1]])")
    reader("head, tail, back = cudashare.open(token, framework='numpy'); head[5] = -1", token=token)
    assert reader("tail.tolist(), back.tolist()") == (
        [4, -1, 6, 7, 8, 9],
        [9, 8, 7, 6, -1, 4, 3, 2, 1, 0],
    )


def test_a_snapshot_of_many_tensors_takes_one_segment(owner, reader):
    token = owner("cudashare.share([place(torch.full((999,), i)) for i in range(300)], copy=True)")
    reader(
        "assert eventually(lambda: not cudashare.stats()['leases']); xs = cudashare.open(token)",
        token=token,
    )
    assert reader("[set(read(x)) for x in xs]") == [{i} for i in range(300)]
    assert reader("xs[-1].data_ptr() - xs[0].data_ptr()") in range(-300 * 8448, 300 * 8448)


@on_host
def test_an_ordered_dict_keeps_its_order(owner):
    owner("import collections; d = collections.OrderedDict(a=1, b=2); d.move_to_end('a')")
    assert owner("list(cudashare.open(cudashare.share(d)))") == ["b", "a"]


@on_host
def test_a_tree_at_the_limits_arrives(owner, reader):
    token = owner(
        "deep = 1\nfor _ in range(31): deep = [deep]\ncudashare.share([deep] + [0] * 999_999)"
    )
    assert reader("t = cudashare.open(token); len(t), str(t[0]).count('[')", token=token) == (
        10**6,
        31,
    )


@pytest.mark.parametrize(
    ("setup", "phrase"),
    [
        ("x = {1, 2}", "'set'"),
        ("x = numpy.void(2)", "'numpy.void'"),
        ("x = {torch.ones(1): 1}", "dict key"),
        ("x = '\\ud800'", "surrogate"),
        ("x = []; x.append(x)", "contains itself"),
        ("x = []\nfor _ in range(32): x = [x]", "32 levels"),
        ("x = [0] * 1_000_001", "1,000,000"),
        ("x = 0\nfor _ in range(30): x = [x, x]", "1,000,000"),
        ("x = [torch.ones([1] * 64)] * 125_001", "dimensions in all"),
        ("x = bytes(64 * MIB)", "64 MiB"),
        ("x = [bytes(MIB)] * 100_000", "64 MiB"),
        ("x = numpy.array(['a'])", "dtype str"),
        ("x = numpy.array([None])", "dtype object"),
        ("x = numpy.ones(2, '>f4')", ">f4"),
        ("x = numpy.ma.ones(2)", "masked"),
    ],
)
@on_host
def test_a_tree_that_cannot_be_carried_is_refused(owner, setup, phrase):
    owner(setup)
    owner.refuses("cudashare.share(x)", "NotShareableError", phrase)


@on_cuda
def test_a_refused_tree_keeps_none_of_its_tensors(owner):
    owner("x = filled(1, 8 * MIB); before = torch.cuda.memory_allocated()")
    owner.refuses("cudashare.share([x, torch.ones(2)], copy=False)", "NotShareableError")
    assert owner("del x; gc.collect(); before - torch.cuda.memory_allocated()") >= 8 << 20
