"""What a pickle is after `multiprocessing.install()`: how often it loads, and as what."""

import shutil
from pathlib import Path

import pytest

import cudashare
from harness import machine
from harness.machine import on_cuda, on_host

SETUP = """
    import io, pickle
    from multiprocessing.reduction import ForkingPickler

    cudashare.multiprocessing.install()

    def dumps(x):
        return bytes(ForkingPickler.dumps(x))

    def storages(tensors):
        return len({x.untyped_storage()._cdata for x in tensors})

    def exports():
        return cudashare.stats()["exports"]
"""
SNAPSHOTS = "cudashare.multiprocessing.install(copy=True)"
ARRAY = 'cudashare.empty(4096, dtype="uint8", device=DEVICE, framework="dlpack")'


def installed(process):
    process(SETUP)
    return process


@pytest.fixture
def sender(borrow):
    return installed(borrow("parent"))


@pytest.fixture
def receiver(reader):
    reader(SETUP.replace("cudashare.multiprocessing.install()", ""))
    return reader


@on_cuda
@pytest.mark.parametrize(
    "kept",
    [
        "filled(1)",
        "fill(ours(), 1)",
        "cudashare.open(cudashare.share(filled(1)))",
        f"fill({ARRAY}, 1)",
    ],
    ids=["torch's", "ours", "opened", "array"],
)
def test_a_pickle_loads_for_as_long_as_its_sender_keeps_the_memory(sender, receiver, kept):
    # Only the storage is kept, and not the view that is pickled.
    data = sender(f"x = {kept}; dumps(x[8:] if torch.is_tensor(x) else x)")
    for _ in range(3):
        assert receiver("peek(pickle.loads(data))", data=data) == {1}
        assert receiver("unleased()")
        sender("time.sleep(0.15)")
    assert sender("del x; settled()")
    receiver.refuses("pickle.loads(data)", "NotFoundError", "has dropped")


@on_cuda
def test_each_pickle_loads_once_after_its_sender_dropped_the_tensor(sender, receiver):
    first, second = sender("x = filled(1); dumps(x), dumps(x)")
    receiver("for _ in range(3): pickle.loads(second)", second=second)
    sender("del x; time.sleep(0.2); others = [filled(9) for _ in range(8)]")
    assert receiver("y = pickle.loads(first); peek(y)", first=first) == {1}
    assert not sender("settled(0.2)")
    receiver("del y")
    assert sender("settled()")


@on_cuda
def test_entries_do_not_pile_up_for_a_tensor_that_is_sent_again_and_again(sender):
    code = """
        x = filled(1)
        sent = [dumps(x) for _ in range(1000)]
        torch.cuda.synchronize()
        first, kept = sent[0], list(map(pickle.loads, sent))
        eventually(lambda: exports() <= 2), storages(kept)
    """
    assert sender(code) == (True, 1)
    assert sender("del kept; unleased(), peek(pickle.loads(first))") == (True, {1})
    assert sender("del x; settled()")


@on_cuda
def test_a_dropped_tensor_is_let_go_though_other_threads_made_views_as_it_was_sent(sender):
    code = """
        import threading

        def make_views():
            while rows:
                views = [x[1:] for x in rows for _ in range(3)]
                time.sleep(0)
                del views
                time.sleep(0)

        rows = [filled(1) if n % 2 else fill(ours(), 1) for n in range(20)]
        thread = threading.Thread(target=make_views)
        thread.start()
        sent = [dumps(x) for x in rows]
        kept, rows = rows, None
        thread.join()
        [pickle.loads(data) for data in sent]
        unleased(), time.sleep(0.2), [peek(pickle.loads(data)) for data in sent]
    """
    assert sender(code) == (True, None, [{1}] * 20)
    assert sender("del kept; settled()")


@on_cuda
def test_a_storage_that_got_other_memory_is_sent_as_that(sender, receiver):
    receiver("y = pickle.loads(data)", data=sender("x = filled(1); dumps(x)"))
    data = sender("x.untyped_storage().resize_(1 << 20); dumps(fill(x, 2))")
    code = "[(peek(z), storages([y, z])) for z in map(pickle.loads, [data] * 2)]"
    assert receiver(code, data=data) == [({2}, 2)] * 2


@on_cuda
def test_a_tensor_that_gets_another_storage_during_the_pickle_goes_as_it_was(sender):
    code = """
        x = filled(1)
        before = x[:]

        class Mover:
            def __reduce__(self):
                x.data = filled(2)
                return int, ()

        data = dumps([x, Mover()])
        [peek(pickle.loads(data)[0]) for _ in range(2)]
    """
    assert sender(code) == [{1}, {1}]


@on_cuda
def test_every_load_is_ordered_behind_the_work_before_its_pickle(sender, receiver, gate):
    old = sender("x = filled(1); dumps(x)")
    receiver("y = pickle.loads(old); side = torch.cuda.Stream()", old=old)
    new = sender("hold(); dumps(fill(x, 2))")
    receiver("first = pickle.loads(new); torch.cuda.set_stream(side)", new=new)
    sender("time.sleep(0.15)")
    receiver("second = pickle.loads(new)")
    for name in "first", "second":
        receiver.refuses(f"cudashare.wait({name}, timeout=0)", "TimeoutError")
    assert gate.peek(receiver, "second") == {2}
    # The control: the earlier pickle knows nothing of later work.
    sender("torch.cuda.synchronize(); hold(); x = fill(x, 3)")
    assert gate.peek(receiver, "pickle.loads(old)", waits=False) == {2}


@on_cuda
def test_a_storage_that_is_used_again_is_held_until_the_later_loads_stream_has_passed(
    sender, receiver, gate
):
    first, second = sender("x = filled(1); sent = dumps(x), dumps(x); peek(x); del x; sent")
    code = """
        y = pickle.loads(first)
        with torch.cuda.stream(torch.cuda.Stream()):
            z = pickle.loads(second)
            time.sleep(0.1)
            hold()
        count = storages([y, z])
        del y, z
        count
    """
    assert receiver(code, first=first, second=second) == 1
    assert not sender("settled(0.5)")
    gate.open()
    assert sender("settled()")


@on_cuda
@pytest.mark.parametrize("mode", ["", SNAPSHOTS], ids=["in place", "snapshot"])
def test_views_of_one_storage_arrive_on_one_storage(sender, receiver, mode):
    sender(mode)
    code = """
        base = place(torch.arange(24.0))
        views = [base[4:8], base.view(4, 6).t(), base.view(torch.int16)[1:], base[:0]]
        views += [torch.view_as_complex(base.view(12, 2)).conj(), torch._neg_view(base[3:])]
        views.append(torch.nn.Parameter(base[20:]))
        dumps({"views": views, "other": base.new_empty(3)}), [read(x.detach()) for x in views]
    """
    data, values = sender(code)
    code = "got = pickle.loads(data); views = got['views']; [read(x.detach()) for x in views]"
    # A second load makes its views by itself.
    for _ in range(1 if mode else 2):
        assert receiver(code, data=data) == values
        assert receiver("storages(views), storages([*views, got['other']])") == (1, 2)


@on_cuda
def test_views_in_separate_items_arrive_on_one_storage_unless_they_are_snapshots(sender, receiver):
    code = "s = list(map(dumps, place(torch.arange(4.0)))); torch.cuda.synchronize(); s"
    load = "rows = [pickle.loads(data) for data in sent]; storages(rows), list(map(read, rows))"
    assert receiver(load, sent=sender(code)) == (1, [0, 1, 2, 3])
    sender(SNAPSHOTS)
    assert receiver(load, sent=sender(code)) == (4, [0, 1, 2, 3])


@on_cuda
def test_a_snapshot_holds_only_what_its_views_reach_and_loads_once(sender, receiver):
    sender(SNAPSHOTS)
    data = sender("x = filled(1, 8 * MIB); dumps([x[:10], x[20:30]])")
    assert receiver("pickle.loads(data)[0].untyped_storage().nbytes()", data=data) < 4096
    receiver.refuses("pickle.loads(data)", "NotFoundError", "snapshot")


KINDS = """
    dense, make = torch.arange(16.0).view(4, 4).triu(), torch.nested.nested_tensor
    kinds = {"csr": dense.to_sparse_csr(), "csc": dense.to_sparse_csc()}
    kinds |= {"bsr": dense.to_sparse_bsr((2, 2)), "bsc": dense.to_sparse_bsc((2, 2))}
    kinds |= {"coo": dense.to_sparse(), "nested": make([dense[0], dense[1, 1:]])}
    kinds["uncoalesced"] = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [3])

    def summary(x):
        x, head = x.detach(), (type(x).__name__, str(x.layout), x.requires_grad)
        if x.is_nested:
            return head, [row.tolist() for row in x.cpu().unbind()]
        return head, x.is_sparse and x.is_coalesced(), x.cpu().to_dense().tolist()
"""


@on_cuda
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["", SNAPSHOTS], ids=["in place", "snapshot"])
def test_sparse_and_nested_tensors_go_by_tokens(sender, receiver, mode):
    for process in sender, receiver:
        process(KINDS)
    sender(mode)
    code = """
        values, offsets = place(torch.arange(5.0)[:, None]), place(torch.tensor([0, 2, 5]))
        kinds = {name: x.cuda() for name, x in kinds.items()}
        kinds["jagged"] = torch.nested.nested_tensor_from_jagged(values, offsets)
        kinds["parameter"] = torch.nn.Parameter(kinds["coo"])
        kinds["leaf"] = kinds["nested"].detach().requires_grad_()
        {name: dumps(x) for name, x in kinds.items()}, {n: summary(x) for n, x in kinds.items()}
    """
    sent, expected = sender(code)
    assert not any(b"torch.multiprocessing" in data for data in sent.values())
    for _ in range(1 if mode else 2):
        code = "{name: summary(pickle.loads(data)) for name, data in sent.items()}"
        assert receiver(code, sent=sent) == expected
    assert sender("del kinds, values, offsets; settled()")


@on_cuda
def test_subclasses_keep_their_memory(sender):
    code = """
        import types

        module = sys.modules["kinds"] = types.ModuleType("kinds")
        bases = {"Plain": torch.Tensor, "Known": torch.Tensor, "Weight": torch.nn.Parameter}
        for name, base in bases.items():
            setattr(module, name, type(name, (base,), {"__module__": "kinds"}))
        ForkingPickler.register(module.Known, torch.multiprocessing.reductions.reduce_tensor)
        x = place(torch.arange(4.0))[1:]
        data = dumps([x.as_subclass(module.Plain), x.as_subclass(module.Known), module.Weight(x)])
        got = pickle.loads(data)
        [(type(y).__name__, y.data_ptr() == x.data_ptr()) for y in got], storages(got)
    """
    # The second loses its class in torch's own pickles too.
    assert sender(code) == ([("Plain", True), ("Tensor", True), ("Weight", True)], 1)


@on_cuda
def test_a_later_init_reductions_changes_nothing(sender, receiver):
    sender("torch.multiprocessing.reductions.init_reductions()")
    data = sender("x = place(torch.ones(2)); dumps([x, torch.nn.Parameter(x.clone())])")
    assert b"rebuild_cuda_tensor" not in data
    assert receiver("[read(y.detach()) for y in pickle.loads(data)]", data=data) == [[1, 1]] * 2


@on_cuda
def test_a_pickle_that_fails_shares_nothing(sender):
    assert sender("settled()")
    assert "lambda" in sender.error("dumps([filled(1), lambda: 0])").message
    code = """
        class Full:
            def write(self, data):
                raise OSError("no room")

        ForkingPickler(Full()).dump(filled(1))
    """
    assert sender.error(code).message == "no room"
    assert sender("gc.collect(); settled()")


@on_cuda
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickler_can_be_used_again_and_with_any_protocol(sender, protocol):
    code = """
        file, large = io.BytesIO(), numpy.arange(100_000)
        pickler = ForkingPickler(file, protocol)
        for value in 1, 2:
            pickler.dump([large + value, filled(value), large - value, filled(value + 2)])
            pickler.clear_memo()
        file.seek(0)
        items = pickle.load(file), pickle.load(file)
        [(int(a[-1]), peek(x), int(b[-1]), peek(y)) for a, x, b, y in items]
    """
    assert sender(code, protocol=protocol) == [
        (100_000, {1}, 99_998, {3}),
        (100_001, {2}, 99_997, {4}),
    ]


@on_cuda
def test_wait_opened_waits_for_a_pickles_first_load(sender, receiver):
    data = sender("x = filled(1); dumps(x)")
    assert not sender("cudashare.wait_opened(timeout=0.1)")
    receiver("y = pickle.loads(data)", data=data)
    assert sender("cudashare.wait_opened(timeout=10)")


@on_cuda
@pytest.mark.parametrize("version", ["2.1", "2.5", "2.16", "with no shim"])
def test_each_torch_sees_when_its_tensor_is_dropped_and_unites_views(spawn, tmp_path, version):
    if version in machine.VERSIONS:
        process = installed(spawn(version))
    else:
        package, bare = Path(cudashare.__file__).parent, tmp_path / "cudashare"
        shutil.copytree(package, bare, ignore=shutil.ignore_patterns("shims"))
        env = {"PYTHONPATH": f"{tmp_path}:{machine.ROOT}/tests", "XDG_CACHE_HOME": str(tmp_path)}
        process = installed(spawn(env={**env, "CXX": "/no/such/compiler"}))
        assert process("loaded_shims()") == []
    code = """
        kept = filled(1), fill(ours(), 2)
        sent = [dumps(x[n:]) for x in kept for n in (1, 2)]
        [pickle.loads(data) for data in sent]
        unleased(), time.sleep(0.2)
        got = [pickle.loads(data) for data in sent]
        [peek(y) for y in got], storages(got)
    """
    assert process(code) == ([{1}, {1}, {2}, {2}], 2)
    code = """
        nested = torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)]).cuda()
        [row.tolist() for row in pickle.loads(dumps(nested)).cpu().unbind()]
    """
    assert process(code) == [[1], [0, 0]]
    assert process("del kept, got, nested; settled()")


@on_host
@pytest.mark.parametrize(
    ("version", "copy"), [("2.1", False), ("default", False), ("default", True)]
)
def test_a_cpu_tensor_in_our_memory_stays_there_and_arrives_as_it(spawn, receiver, version, copy):
    sender = installed(spawn(version))
    sender(f"cudashare.multiprocessing.install(copy={copy})")
    sender("net = cudashare.share_memory_(torch.nn.Linear(2, 2)); plain = torch.ones(2)")
    receiver("early = cudashare.open(token)", token=sender("cudashare.share(net, copy=False)"))
    data = sender("dumps([net, net.bias.data[1:]])")
    receiver("net, tail = pickle.loads(data)", data=data)
    sender("net.bias.data.fill_(5); pickle.loads(dumps(plain)).fill_(6); None")
    seen = receiver("[x.tolist() for x in (early['bias'], net.bias, tail)]")
    assert seen == [[5, 5], [5, 5], [5]]
    assert receiver("net.bias.requires_grad, storages([net.bias, tail])") == (True, 1)
    assert sender("plain.tolist(), plain.is_shared(), net.bias.is_shared()") == (
        [6, 6],
        True,
        False,
    )
    # What was opened goes on as the same memory too.
    sender("pickle.loads(data).fill_(7); None", data=sender("dumps(net.bias.data)"))
    sender("y = cudashare.open(token)", token=receiver("x = filled(1); cudashare.share(x)"))
    sender("fill(pickle.loads(dumps(y)), 2); None")
    assert receiver("tail.tolist(), peek(x)") == ([7], {2})
