"""`dumps`: any object as a pickle, with its tensors as one share."""

import pickle
import pickletools
import textwrap

import pytest

from harness import apart
from harness.machine import VERSIONS, on_cuda, on_gpu, on_host
from harness.packages import environment

SETUP = """
    import pickle, types
    from cudashare import dumps

    def exports():
        return cudashare.stats()["exports"]

    def module(code):
        '''Classes that this process can pickle by name.'''
        made = sys.modules["mine"] = types.ModuleType("mine")
        vars(made).update(torch=torch, filled=filled, fill=fill)
        exec(code, vars(made))
        return made
"""


@pytest.fixture
def pair(owner, reader):
    for process in owner, reader:
        process(SETUP)
    yield owner, reader
    for process in owner, reader:
        # What a test leaves in cycles would keep its memory during the next.
        process("sys.modules.pop('mine', None); clean_up(globals())")
        process("from harness.kit import *; gc.collect()")


def test_all_tensors_are_one_share_of_the_same_memory(pair):
    owner, reader = pair
    assert owner("settled()")
    data = owner("x = types.SimpleNamespace(a=filled(1), b={'c': [filled(2)]}, n=3); dumps(x)")
    assert type(data) is bytes and data.count(b"cudashare:1:") == 1 and len(data) < 600
    assert owner("exports(), cudashare.wait_opened(timeout=0)") == (1, False)
    reader("y = pickle.loads(data)", data=data)
    assert reader("peek(y.a), peek(fill(y.b['c'][0], 5)), y.n") == ({1}, {5}, 3)
    assert owner("peek(x.b['c'][0]), cudashare.wait_opened(timeout=10)") == ({5}, True)
    reader("del y")
    assert owner("del x; settled()")


def test_identity_views_storages_and_cycles_are_kept(pair):
    owner, reader = pair
    code = """
        base = place(torch.arange(6.0))
        x = [base, base, base.view(2, 3).t()[1:], base.untyped_storage(), base._typed_storage()]
        x += [torch.view_as_complex(base.view(3, 2)).conj(), torch.ones(2), x]
        base.home = x
        data = dumps(x, copy=copy)
        # Torch cannot collect a cycle through a view's base.
        del base.home
        data, read(x[2]), read(x[5])
    """
    for copy in None, True:
        data, *values = owner(code, copy=copy)
        reader("a, b, view, untyped, typed, conj, cpu, y = pickle.loads(data)", data=data)
        assert reader("a is b, y[-1] is y, a.home is y") == (True, True, True)
        assert reader("[read(view), read(conj)]") == values
        storages = "untyped, typed._untyped_storage, a.untyped_storage(), view.untyped_storage()"
        assert reader(f"len({{s._cdata for s in ({storages})}}), str(typed.dtype)") == (
            1,
            "torch.float32",
        )
        assert reader("cpu.tolist(), cpu.is_cpu") == ([1, 1], True)


@pytest.mark.parametrize("backend", ["host", "gpu"])
def test_a_module_arrives_with_its_ties_and_trains(pair):
    owner, reader = pair
    code = """
        nn = torch.nn
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.LSTM(4, 2))
        net.to(DEVICE)[2].weight = net[0].weight
        net[0].bias.requires_grad_(False)
        dumps((net, torch.optim.SGD(net.parameters(), lr=0.1)), copy=True)
    """
    reader("net, optimiser = pickle.loads(data)", data=owner(code))
    assert reader("net[2].weight is net[0].weight, net[0].bias.requires_grad") == (True, False)
    assert reader("{type(p) for p in net.parameters()} == {torch.nn.Parameter}")
    code = """
        net(torch.arange(12.0, device=DEVICE).view(3, 4))[0].sum().backward()
        optimiser.step()
        net[0].weight.tolist()
    """
    before = owner("optimiser = torch.optim.SGD(net.parameters(), lr=0.1); net[0].weight.tolist()")
    assert reader(code) == owner(code) != before


@on_host
def test_a_result_of_autograd_arrives_as_a_leaf_and_lazy_and_meta_tensors_as_they_were(pair):
    owner, reader = pair
    code = """
        meta = torch.nn.Parameter(torch.empty(2, 3, device="meta").t())
        dumps([torch.ones(2, requires_grad=True) * 2, meta, torch.nn.LazyLinear(2).weight])
    """
    reader("x, meta, lazy = pickle.loads(data)", data=owner(code))
    assert reader("x.tolist(), x.is_leaf, x.requires_grad") == ([2, 2], True, True)
    assert reader("meta.is_meta, meta.stride(), meta.requires_grad") == (True, (1, 3), True)
    assert reader("type(meta).__name__, type(lazy).__name__") == (
        "Parameter",
        "UninitializedParameter",
    )


def test_tensors_that_exist_only_during_the_pickle_each_arrive(pair):
    owner, reader = pair
    code = """
        class Made:
            def __init__(self, value):
                self.value = value

            def __reduce__(self):
                kept.data = filled(9)
                return list, ([filled(self.value)],)

        kept = filled(7)
        dumps([[kept], *map(Made, range(5))])
    """
    found = reader("[peek(x) for (x,) in pickle.loads(data)]", data=owner(code))
    assert found == [{7}, {0}, {1}, {2}, {3}, {4}]


def test_arrays_stay_arrays_with_torch_or_without_and_numpys_go_by_value(pair, camera):
    owner, reader = pair
    owner("a = fill(cudashare.empty(8, dtype='uint8', device=DEVICE, framework='dlpack'), 1)")
    alone = owner("dumps([a, numpy.arange(3)])")
    mixed = owner("dumps([a, numpy.arange(3), filled(1)])")
    load = "import pickle; y = pickle.loads(data); [type(x).__name__ for x in y], peek(y[0])"
    camera.refuses(load, "UnsupportedError", "needs torch", data=mixed)
    assert camera(load, data=alone) == (["Array", "ndarray"], {1})
    assert reader(load, data=mixed) == (["Array", "ndarray", "Tensor"], {1})
    assert reader("y[1][:] = 4; peek(fill(y[0], 2))") == owner("peek(a)") == {2}


@on_gpu
@pytest.mark.parametrize("other", ["None", "filled(1)"])
def test_a_cupy_array_arrives_as_one_in_the_same_memory(spawn, other):
    owner, reader = (spawn(env=environment("cupy", "cupy")) for _ in range(2))
    data = owner(f"import cupy; x = cupy.arange(4); cudashare.dumps([x[1:], {other}])")
    reader("import pickle; y, _ = pickle.loads(data); y += 1", data=data)
    assert reader("type(y).__module__, y.tolist()") == ("cupy", [2, 3, 4])
    assert owner("x.tolist()") == [0, 2, 3, 4]


@on_host
def test_an_object_with_no_tensor_is_an_ordinary_pickle(camera):
    data = camera("cudashare.dumps({'a': [1, numpy.arange(3)]})")
    assert b"cudashare" not in data
    assert [pickle.loads(data)["a"][1].tolist() for _ in range(2)] == [[0, 1, 2]] * 2


@on_host
def test_a_pickle_that_fails_shares_nothing(pair):
    owner, _ = pair
    assert owner("settled()")
    assert "lambda" in owner.error("dumps([filled(1), lambda: 0])").message
    owner.refuses("dumps([filled(1), torch.ones(2)], copy=False)", "NotShareableError")
    owner.refuses("dumps(filled(1), readers=0)", "InvalidArgumentError", "readers")
    assert owner("exports()") == 0


@on_host
def test_a_missing_class_spends_no_open_and_a_failed_load_holds_nothing(pair):
    owner, reader = pair
    source = "class Box(torch.Tensor):\n def __setstate__(self, state): assert state['is_fine']"
    code = "x = filled(1).as_subclass(module(source).Box); x.is_fine = fine; dumps(x)"
    good, bad = (owner(code, source=source, fine=fine) for fine in (True, False))
    assert reader.error("pickle.loads(data)", data=good).kinds[0] == "ModuleNotFoundError"
    assert reader("module(source); type(pickle.loads(data)).__name__", source=source) == "Box"
    assert reader.error("pickle.loads(data)", data=bad).kinds[0] == "AssertionError"
    assert owner("del x; settled()")


@on_host
def test_the_options_are_those_of_share(pair):
    owner, reader = pair
    load = "peek(pickle.loads(data))"
    twice = owner("x = filled(1); dumps(x, readers=2)")
    snapshot, readonly = owner("dumps(x, copy=True), dumps(x, readonly=True)")
    late = owner("data = dumps(fill(x, 2), ttl=0.01); time.sleep(0.02); data")
    assert [reader(load, data=data) for data in (twice, twice, snapshot)] == [{2}, {2}, {1}]
    assert reader("cudashare._core._is_readonly(pickle.loads(data))", data=readonly)
    for data in twice, snapshot, late:
        reader.refuses(load, "NotFoundError", "`readers`", "`ttl`", data=data)


@on_cuda
def test_a_load_follows_the_stream_and_what_a_reducer_enqueued(pair, gate):
    owner, reader = pair
    code = """
        class Late:
            def __reduce__(self):
                return list, ([fill(x, 2)],)

        x, side = filled(1), torch.cuda.Stream()
        first = dumps(x)
    """
    reader("kept = pickle.loads(data)", data=owner(f"{code}\n        first"))
    data = owner("hold(side.cuda_stream); dumps(Late(), stream=side)")
    # The control: without `stream` nothing waits, and the reducer's work has not run.
    assert reader("peek(pickle.loads(other))", other=owner("dumps(x)")) == {1}
    assert gate.peek(reader, "pickle.loads(data)[0]", data=data) == {2}


@apart.ways("no GPU")
def test_a_copy_warns_as_open_does_and_a_warning_that_raises_spends_nothing(spawn, way):
    owner, reader = apart.start(spawn, way)
    data = owner("cudashare.dumps([legacy(1)])")
    reader("import pickle; warnings.simplefilter('error')")
    assert reader.error("pickle.loads(data)", data=data).kinds[0] == "CopyWarning"
    assert reader("(y,), said = warned(lambda: pickle.loads(data)); values(y), len(said)") == (
        {1},
        1,
    )


def strings(data):
    for _, argument, _ in pickletools.genops(data):
        if type(argument) is bytes and argument.startswith(b"\x80\x05"):
            yield from strings(argument)
        elif type(argument) is str:
            yield argument


@pytest.mark.parametrize("first", VERSIONS)
def test_every_torch_loads_what_each_other_dumped(borrow, first):
    start = "import pickle; from harness.pickled import *"
    owner = borrow("owner", first)
    code = """
        kinds = {**of_torch(), "module": torch.nn.Linear(2, 2).to(DEVICE)}
        cudashare.dumps(kinds, readers=count), anatomy(kinds)
    """
    owner(start)
    readers = [borrow("reader", version) for version in VERSIONS]
    data, expected = owner(code, count=len(readers))
    public = {"torch", "torch.nn.parameter", "torch.nn.modules.linear"}
    assert {text for text in strings(data) if text.startswith("torch")} == public
    for reader in readers:
        assert reader(f"{start}; anatomy(pickle.loads(data))", data=data) == expected


@on_host
@pytest.mark.parametrize(("first", "second"), [("2.3", "2.16"), ("2.16", "2.3")])
def test_a_jagged_tensor_crosses_versions_and_2_1_refuses_it_unspent(borrow, first, second):
    owner, reader, old = borrow("owner", first), borrow("reader", second), borrow("reader", "2.1")
    for process in owner, reader, old:
        process("import pickle; from harness.pickled import *")
    data = owner("x = jagged(); cudashare.dumps([x, x._values])")
    assert not [text for text in strings(data) if text.startswith("torch._")]
    assert "jagged" in old.error("pickle.loads(data)", data=data).message
    look = "x.is_nested, [row.tolist() for row in x.unbind()]"
    assert reader(f"x, _ = pickle.loads(data); {look}", data=data) == owner(look)


@on_cuda
def test_a_wrapper_takes_the_device_on_which_its_tensors_land(owner, spawn):
    reader = spawn(env={"CUDA_VISIBLE_DEVICES": ""})
    code = """
        class Wrapper(torch.Tensor):
            def __tensor_flatten__(self):
                return ["inner"], None

            @classmethod
            def __torch_dispatch__(cls, *_):
                raise NotImplementedError
    """
    for process in owner, reader:
        process(SETUP)
        process("Wrapper = module(source).Wrapper; None", source=textwrap.dedent(code))
    make = "x = torch.Tensor._make_wrapper_subclass(Wrapper, [8], device='cuda:0')"
    data = owner(f"{make}; x.inner = filled(3, 8); data = dumps(x); del sys.modules['mine']; data")
    reader("import warnings; warnings.simplefilter('ignore'); y = pickle.loads(data)", data=data)
    assert reader("type(y) is Wrapper, str(y.device), y.inner.tolist()") == (True, "cpu", [3] * 8)
