"""Objects arrive as what they were, or else as their plain parts."""

import json
import os

import pytest

from harness import machine
from harness.machine import on_host

OBJECTS = "from harness.objects import *\nimport collections, dataclasses, threading"
LAYOUTS = """
    dense = torch.tensor([[0, 1.0, 0, 0], [2, 0, 0, 3]])
    def moved(x):
        if x.layout == torch.sparse_coo:
            parts = place(x._indices()), place(x._values())
            return torch.sparse_coo_tensor(*parts, x.shape, is_coalesced=x.is_coalesced())
        by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
        parts = (x.crow_indices, x.col_indices) if by_row else (x.ccol_indices, x.row_indices)
        parts = [place(one().contiguous()) for one in (*parts, x.values)]
        return torch.sparse_compressed_tensor(*parts, x.shape, layout=x.layout, device=DEVICE)
    def nested(sizes, offsets):
        tables = [torch.tensor(t) for t in (sizes, [[1]] * len(sizes), offsets)]
        return torch._nested_view_from_buffer(place(torch.arange(5.0)), *tables)
    def jagged(offsets, lengths=None):
        from torch.nested._internal.nested_tensor import NestedTensor
        offsets, lengths = (t and place(torch.tensor(t)) for t in (offsets, lengths))
        return NestedTensor(place(torch.arange(10.0).view(5, 2)), offsets, lengths=lengths)
"""
KINDS = {
    "containers": """[
        Batch(t, Frozen(t[1:], [Slotted(t, 2)])), Pair(t), collections.OrderedDict(b=t, a=1),
        collections.deque([t], 3), {Color.RED: 1, Pair(1, 2): 2, torch.int8: 3},
    ]""",
    "scalars": "[ENUMS, NUMBERS, torch.bfloat16, torch.device('cuda:3'), torch.Size([2, 0])]",
    "subclasses": """[
        marked(t), marked(t, size_hint=(1, Color.RED), names_={'a': b'b'}), marked(t, mask=t[:1]),
        Scaled(Scaled(t, None), Frozen(torch.int8)),
    ]""",
    "sparse": """[moved(one) for one in (
        dense.to_sparse(), torch.sparse_coo_tensor([[1, 1]], [2.0, 3], [4]), dense.to_sparse_csr(),
        dense.to_sparse_csc(), dense.to_sparse_bsr((1, 2)), dense.to_sparse_bsc((2, 2)),
    )]""",
    "nested": "[nested([[2], [3]], [3, 0]), jagged([0, 2, 5]), jagged([0, 3, 5], [1, 2])]",
}
QUANTISED = """[
    torch.quantize_per_tensor(dense.to(DEVICE), 0.5, 3, torch.quint8)[:, 1:].t(),
    torch.quantize_per_channel(
        *(t.to(DEVICE) for t in (dense, dense[1, ::3], torch.tensor([0, 1]))), 0, torch.qint8
    ),
]"""


@pytest.fixture
def pair(owner, reader):
    for process in owner, reader:
        process(OBJECTS)
    owner(LAYOUTS)
    owner("t = place(torch.arange(4.0))")
    return owner, reader


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_arrives_whole_by_token_name_and_channel(pair, kind):
    owner, reader = pair
    expected = owner(f"x = {KINDS[kind]}; picture(x)")
    reader("calls.clear(); r = cudashare.Reader('kinds*')")
    token = owner("cudashare.publish('kinds', x); cudashare.share(x, copy=False)")
    owner("w = cudashare.Writer('kinds'); w.wait_for_readers(timeout=10); w.send(x)")
    for call in "cudashare.open(t)", "cudashare.open('kinds')", "r.recv(10).data":
        assert reader(f"said(lambda: picture({call}))", t=token) == (expected, [])
    assert reader("picture(cudashare.open('kinds', copy=True)), calls") == (expected, [])
    owner("cudashare.unpublish('kinds')")


@pytest.mark.parametrize("backend", ["host", "gpu"])
def test_torchs_quantised_tensors_arrive_whole(pair):
    owner, reader = pair
    expected, token = owner(f"x = {QUANTISED}; picture(x), cudashare.share(x)")
    assert reader("picture(cudashare.open(t))", t=token) == expected


def test_the_parts_are_the_same_memory(pair):
    owner, reader = pair
    token = owner("""
        x = [marked(t, n=1), Scaled(t, 1), moved(dense.to_sparse_csr()), jagged([0, 5])]
        x.append(nested([[5]], [0]))
        cudashare.share(Batch(x))
    """)
    first = "[x[0], x[1].inner[1:], x[2].values(), x[3]._values[0], x[4].unbind()[0]]"
    reader(f"y = cudashare.open(t); x = y.first; [write(one[:1], [9]) for one in {first}]", t=token)
    assert reader("cudashare.wait(y); cudashare.info(y).copied") is False
    assert owner(f"[read(one[:1]) for one in {first}]") == [[9]] * 5


@on_host
@pytest.mark.parametrize(("giver", "taker"), [("2.3", "2.16"), ("2.16", "2.3"), ("2.11", "2.1")])
def test_the_kinds_cross_torch_versions(borrow, giver, taker):
    owner, reader = borrow("owner", giver), borrow("reader", taker)
    reader(OBJECTS)
    owner(OBJECTS)
    owner(LAYOUTS)
    kinds = [KINDS["containers"], KINDS["sparse"], QUANTISED]
    if taker == "2.1":
        # It has neither nested views, nor a deque in its pytree registry.
        kinds[0] = "Batch(t, Pair(t))"
    else:
        kinds.append(KINDS["nested"])
    expected = owner(f"t = torch.arange(4.0); x = [{', '.join(kinds)}]; picture(x)")
    assert reader("picture(cudashare.open(t))", t=owner("cudashare.share(x)")) == expected


@on_host
def test_a_typed_frame_is_not_taken_for_the_plain_one_before_it(pair):
    owner, reader = pair
    reader("r = cudashare.Reader('turns*')")
    owner("w = cudashare.Writer('turns', depth=2); w.wait_for_readers(timeout=10)")
    found = []
    for value, meta in [("t", None), ("t", None), ("marked(t)", None), ("t", "Level.HIGH")] * 3:
        owner(f"w.send({value}, meta={meta})")
        found.append(reader("with r.recv(10) as f: n = type(f.data).__name__, repr(f.meta)\nn"))
    plain, high = ("Tensor", "None"), ("Tensor", "<Level.HIGH: 2>")
    assert found == [plain, plain, ("Marked", "None"), high] * 3
    owner("with w.loan(4, dtype='float32', meta=numpy.int8(1)): pass")
    assert reader("type(r.recv(10).meta).__name__") == "int8"


@on_host
def test_subclasses_of_containers_are_plain_and_quiet_unless_the_reader_asks(pair):
    owner, reader = pair
    expected, token = owner("""
        x = [Tagged(a=Pair(t)), Rows([1]), Row([2]), collections.Counter('aab'), t.max(0)]
        x += [collections.defaultdict(list, a=[1])]
        x[0].note = 'kept'
        picture(x), cudashare.share([x, Lookup(a=1), torch.nn.Parameter(t)], readers=2)
    """)
    names = "[type(one).__name__ for one in x + others]"
    reader("(x, *others), heard = said(lambda: cudashare.open(t))", t=token)
    plain = ["dict", "list", "tuple", "dict", "tuple", "dict", "dict", "Tensor"]
    assert reader(names) == plain
    assert reader("heard, type(x[0]['a']).__name__, others[1].requires_grad") == ([], "Pair", False)
    assert reader("x, d, _ = cudashare.open(t, types=True); picture(x), d") == (expected, {"a": 1})
    assert reader("x[-1].default_factory is list")


@on_host
def test_a_missing_class_gives_plain_parts_and_one_warning_and_imports_nothing(owner, spawn):
    reader = spawn()
    owner(OBJECTS)
    token = owner("""
        t, levels = torch.ones(2), torch.ones(2, dtype=torch.int8)
        x = [Frozen(1), Frozen(2), Pair(3), Color.RED, Color.TUPLE, marked(t, n=1), Scaled(t, 2)]
        cudashare.share(x + [marked(levels, scale=0.5), marked(levels, scales=t)], readers=None)
    """)
    reader("""
        import warnings
        def opened():
            with warnings.catch_warnings(record=True) as heard:
                warnings.simplefilter('always')
                return cudashare.open(t), [str(one.message) for one in heard]
    """)
    plain, heard = reader("y, heard = opened(); y[:5], heard", t=token)
    assert plain == [*({"first": n, "second": None} for n in (1, 2)), (3, None), 1, "TUPLE"]
    assert [text.split()[0].split(".")[-1] for text in heard] == [
        *("Frozen", "Pair", "Color", "Marked", "Scaled")
    ]
    assert "Import it from harness.objects" in heard[0]
    assert reader("type(y[5]).__name__, [list(one) for one in y[6:]]") == (
        "Tensor",
        [["inner", "__context__"], ["data", "scale"], ["data", "scales"]],
    )
    assert reader("opened()[1], 'harness.objects' in sys.modules") == ([], False)
    assert reader("import harness.objects; type(opened()[0][0]).__name__") == "Frozen"


@on_host
@pytest.mark.parametrize(
    ("sent", "here", "phrase"),
    [
        (
            "dataclasses.make_dataclass('K', 'a')(1)",
            "dataclasses.make_dataclass('K', 'ab')",
            "fields",
        ),
        (
            "collections.namedtuple('K', 'a b')(1, 2)",
            "collections.namedtuple('K', 'b a')",
            "fields",
        ),
        ("enum.Enum('K', 'A B').B", "enum.Enum('K', 'B A')", "another value"),
        ("dataclasses.make_dataclass('K', 'a')(1)", "Handle", "another kind"),
    ],
)
def test_a_class_that_differs_in_the_reader_is_not_made(camera, model, sent, here, phrase):
    name = f"K{abs(hash(sent + here))}"
    for process in camera, model:
        process(f"{OBJECTS}\nimport harness.objects as home")
    camera(f"x = {sent}; type(x).__module__, type(x).__qualname__ = home.__name__, n", n=name)
    model(f"setattr(home, n, {here}); calls.clear()", n=name)
    code = "y, heard = said(lambda: cudashare.open(t)); type(y).__module__, calls, heard"
    module, calls, (heard,) = model(code, t=camera("cudashare.share(x)"))
    assert (module, calls, phrase in heard) == ("builtins", [], True)


@on_host
def test_other_frameworks_get_containers_whole_and_tensors_as_their_parts(pair, model):
    owner, _ = pair
    model(OBJECTS)
    token = owner(f"cudashare.share(Pair(marked(t, n=1), {QUANTISED}[0]))")
    model("y, heard = said(lambda: cudashare.open(t, framework='numpy'))", t=token)
    assert model("heard, y.first.tolist(), sorted(y.second)") == (
        [],
        [0, 1, 2, 3],
        ["int_repr", "scale", "zero_point"],
    )


@on_host
def test_a_subclass_whose_attributes_cannot_go_is_a_plain_tensor_unless_they_give_it_meaning(pair):
    owner, reader = pair
    token = owner("cudashare.share(marked(t, loader=print))")
    name, (heard,) = reader("said(lambda: type(cudashare.open(t)).__name__)", t=token)
    assert name == "Tensor" and "builtin_function_or_method" in heard
    code = "cudashare.share(marked(t.to(torch.int8), scales=t, loader=print))"
    owner.refuses(code, "NotShareableError", "at x.loader")


@on_host
@pytest.mark.parametrize("pair_of_arguments", [False, True])
def test_register_describes_any_class(spawn, pair_of_arguments):
    owner, reader = (spawn(None, setup=f"from harness.kit import *\n{OBJECTS}") for _ in range(2))
    owner.refuses("cudashare.share(Handle(1))", "NotShareableError", "cudashare.register")
    ways = ["lambda h: {'inner': h.inner}, lambda parts: Handle(**parts)"]
    ways.append("lambda h: ([h.inner], None), lambda children, _: Handle(*children)")
    register = f"cudashare.register(Handle, {ways[pair_of_arguments]})"
    token = owner(f"{register}; cudashare.share(Handle(Pair(filled(7))), readers=2)")
    (heard,) = reader("said(lambda: cudashare.open(t))[1]", t=token)
    assert "Call cudashare.register" in heard
    assert reader(f"{register}; peek(cudashare.open(t).inner.first)") == {7}
    owner("cudashare.register(Handle, lambda h: h, Handle)")
    owner.refuses("cudashare.share(Handle(1))", "NotShareableError", "parts are itself")
    for arguments in "1, id, id", "Handle, None, id", "dict, id, id":
        owner.refuses(f"cudashare.register({arguments})", "InvalidArgumentError")


@on_host
@pytest.mark.parametrize(
    ("value", "path"),
    [
        ("{'batch': [0, 1, 2, Frozen(0, threading.Lock())]}", 'x["batch"][3].second:'),
        ("Pair({7: {'a\\x1b[0m': {1}}})", 'x[0][7]["a\\u{1b}[0m"]:'),
        ("[torch.empty(1, device='meta')]", "x[0]:"),
    ],
)
def test_a_refusal_gives_the_path_and_the_remedy(pair, value, path):
    pair[0].refuses(f"cudashare.share({value})", "NotShareableError", path, "register", "dumps")


@on_host
def test_a_dtensor_is_refused_with_its_remedies(spawn):
    owner = spawn()
    owner("""
        import torch.distributed as dist
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group('fake', store=FakeStore(), rank=0, world_size=2)
        x = DTensor.from_local(torch.ones(2), init_device_mesh('cpu', (2,)), [Shard(0)])
    """)
    phrases = 'x["w"]', "DTensor", "to_local()", "full_tensor()"
    owner.refuses("cudashare.share({'w': x})", "NotShareableError", *phrases)
    assert owner("cudashare.open(cudashare.share(x.to_local())).tolist()") == [1, 1]


@pytest.mark.parametrize(
    ("value", "table", "wrong"),
    [
        ("moved(dense.to_sparse())", "x._indices()[1]", 4),
        ("moved(dense.to_sparse())", "x._indices()[0]", -1),
        ("moved(dense.to_sparse_csr())", "x.col_indices()", 4),
        ("moved(dense.to_sparse_csc())", "x.ccol_indices()", 9),
        ("jagged([0, 2, 5])", "x._offsets", 6),
        ("jagged([0, 2, 5])", "x._offsets", 1),
        ("jagged([0, 2, 5], [2, 3])", "x._lengths", 4),
    ],
)
def test_indices_that_are_out_of_range_are_refused(pair, value, table, wrong):
    owner, reader = pair
    token = owner(f"x = {value}; cudashare.share(x, readers=2)")
    reader("cudashare.open(t); None", t=token)
    owner(f"write({table}[-1:], [{wrong}]); read({table})")
    reader.refuses("cudashare.open(t)", "ProtocolError", "indices")


@on_host
@pytest.mark.parametrize("lie", ["sizes=[[6]]", "offsets=[-1]", "strides=[[2]]", "offsets=[0, 0]"])
def test_a_nested_tensor_that_leaves_its_buffer_is_refused(pair, lie):
    owner, reader = pair
    token = owner(f"""
        from unittest import mock
        from cudashare._types import layouts, tags
        flat = layouts.LAYOUT.flatten(x := nested([[5]], [0]))
        flat.parts.update({lie})
        lying = layouts.LAYOUT._replace(flatten=lambda _: flat)
        with mock.patch.object(tags, 'kind_of', lambda _: lying):
            token = cudashare.share(x)
        token
    """)
    reader.refuses("cudashare.open(t)", "ProtocolError", "nested", t=token)


@on_host
def test_jagged_tensors_that_had_one_shape_still_do(pair):
    owner, reader = pair
    token = owner("a = jagged([0, 2, 5]); cudashare.share([a, a * 2])")
    assert reader("a, b = cudashare.open(t); (a + b).values()[-1].tolist()", t=token) == [24, 27]


@on_host
def test_random_nests_of_the_kinds_arrive_equal(pair):
    owner, reader = pair
    owner("""
        import random
        chance = random.Random(16)
        tensors = [t, t[1:], marked(t, n=Level.HIGH), moved(dense.to_sparse()), jagged([0, 5])]
        leaves = [*ENUMS, *NUMBERS, *tensors * 4, None, 'text', 2**70, torch.half, t.shape]
        makers = [
            Batch, Frozen, Slotted, Pair, lambda a, b: [a, b], lambda a, b: Row([a, b]),
            lambda a, b: collections.OrderedDict(z=a, y=b), lambda a, b: Tagged(k=Rows([a, b])),
            lambda a, b: {chance.choice(ENUMS): a, 'b': b}, lambda a, b: Scaled(t, [a, b]),
            lambda a, b: marked(t, left=a, right=b), lambda a, b: collections.deque([a, b]),
        ]
        def nest(depth):
            if depth == 0 or chance.random() < 0.2:
                return chance.choice(leaves)
            return chance.choice(makers)(nest(depth - 1), nest(depth - 1))
    """)
    for _ in range(300):
        expected, token = owner("x = nest(4); picture(x), cudashare.share(x)")
        found = reader("said(lambda: picture(cudashare.open(t, types=True)))", t=token)
        assert found == (expected, [])


@on_host
def test_a_damaged_tag_gives_plain_parts_or_our_error_and_runs_nothing(pair):
    rounds = int(os.environ.get("TAG_ROUNDS", "5000"))
    pair[0](f"x = [{', '.join([*KINDS.values(), QUANTISED])}, Tagged(a=1), t.max(0)]")
    pair[0].start(f"from harness import tag_fuzz; tag_fuzz.run(x, {rounds})")
    made, plain, refused = pair[0].result(timeout=60 + rounds / 100)
    assert min(made, plain, refused) > 0


@on_host
def test_the_tags_of_earlier_releases_keep_their_meaning(pair):
    golden = json.loads((machine.ROOT / "tests/golden/tags-1.json").read_text())
    for value, tags in golden.items():
        code = f"""
            from cudashare import _types
            _, parts, _ = _types.flatten(x := {value})
            y, is_whole = _types.rebuild(tag, parts, True, True, True)
            is_whole, picture(y) == picture(x), list(parts) if type(parts) is dict else None
        """
        assert pair[0](code, tag=tags["tag"]) == (True, True, tags["keys"]), value


@on_host
def test_what_was_shared_before_it_had_a_kind_still_is(pair):
    owner, _ = pair
    found = owner("""
        from pathlib import Path
        root = Tagged(a=Tagged(), b=Tagged())
        root['a'].parent = root['b'].parent = root
        root.large, root.huge = bytes(70 * MIB), 10**5000
        @dataclasses.dataclass(eq=False)
        class Net(torch.nn.Module):
            def __post_init__(self):
                super().__init__()
                self.register_buffer('b', t)
        video = marked(t.to(torch.uint8), fps=2.5, path=Path())
        scan, loop = marked(t, affine=torch.eye(2), spacing=numpy.ones(2)), marked(t)
        loop.me = loop
        token = cudashare.share([root, Net(), video, scan, loop], readers=2)
        root, net, *arrays = cudashare.open(token, framework='numpy')
        root, list(net), [one.tolist() for one in arrays]
    """)
    assert found == ({"a": {}, "b": {}}, ["b"], [[0, 1, 2, 3]] * 3)
    assert owner("picture(cudashare.open(token)[3]) == picture(scan)")


@on_host
@pytest.mark.parametrize(
    "attributes", ["s=numpy.float32(0.5)", "q={'s': 1e-05}", "zero_point=3", "table=numpy.ones(2)"]
)
def test_a_subclass_that_may_be_quantised_is_never_a_bare_array(pair, attributes):
    owner, _ = pair
    owner(f"token = cudashare.share(x := marked(t.to(torch.int8), {attributes}), readers=2)")
    assert owner(
        "type(cudashare.open(token, framework='numpy')), type(cudashare.open(token)) == Marked"
    ) == (dict, True)
    code = "cudashare.share(marked(t.to(torch.float8_e5m2), factors=t, hook=print))"
    owner.refuses(code, "NotShareableError", "x.hook")


@on_host
def test_attributes_of_containers_arrive_and_those_that_are_items_stay_so(pair):
    owner, reader = pair
    token = owner("""
        own, mirror, pair = Tagged(a=t), Tagged(a=t), NotedPair(1)
        own.__dict__, mirror.a, pair.note = own, t, 'kept'
        cudashare.share([own, mirror, pair])
    """)
    reader("own, mirror, pair = cudashare.open(t, types=True); own['b'] = 2", t=token)
    assert reader("own.b, mirror.a is mirror['a'], pair.note") == (2, True, "kept")
    reader("del own; gc.collect()")


@on_host
def test_what_torch_itself_makes_opens_and_behaves_alike(pair):
    owner, reader = pair
    uses = "x[0].to_dense().tolist(), x[1].to_dense().tolist(), [*x[2].to_padded_tensor(0).shape]"
    token, expected = owner(f"""
        torch.manual_seed(0)
        a = (torch.rand(20, 20) > 0.8).float().to_sparse_csr()
        rows = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
        x = [a @ a, torch.ones(2, 4, 6, 3).to_sparse_bsc((2, 3), dense_dim=1), rows]
        cudashare.share(x), ({uses})
    """)
    assert reader(f"x = cudashare.open(t); {uses}", t=token) == expected


@on_host
def test_a_dataclass_that_was_sent_before_follows_a_new_definition_or_registration(spawn):
    process = spawn(None)
    process(OBJECTS)
    process("""
        import harness.objects as home
        def trip(x):
            return cudashare.open(cudashare.share(x))
        old = Frozen(1)
        assert [trip(old) for _ in range(3)] == [old] * 3
        home.Frozen = dataclasses.make_dataclass('Frozen', ['first', 'second'])
    """)
    assert process("type(trip(old)) is home.Frozen")
    process("[trip(Batch(1)) for _ in range(3)]; cudashare.register(Batch, lambda _: 7, Batch)")
    assert process("trip(Batch(1)).first") == 7


def test_what_is_not_python_sees_the_plain_parts(pair):
    owner, reader = pair
    token = owner("cudashare.share(Frozen(t, marked(t[2:], n=1)))")
    found = "{k: (type(x).__name__, read(x)) for k, x in torch.ops.cudashare.open_dict(t).items()}"
    expected = {"first": ("Tensor", [0, 1, 2, 3]), "second": ("Tensor", [2, 3])}
    assert reader(found, t=token) == expected


@machine.on_cuda
def test_indices_are_checked_once_they_are_finished_whatever_the_stream(pair, gate):
    owner, reader = pair
    owner("x = moved(dense.to_sparse()); whole = x._indices().view(-1).view(torch.uint8)")
    reader("side = torch.cuda.Stream(); y = cudashare.open(t)", t=owner("cudashare.share(x)"))
    owner("peek(fill(whole, 255)); hold(); fill(whole, 0); x._coalesced_(False); None")
    # The control: until that work has run, the indices are out of range.
    assert reader("read(y._indices())[0][0]") == -1
    opening = "read(cudashare.open(t, stream=side)._indices())"
    assert gate.blocks(reader, opening, t=owner("cudashare.share(x)")) == [[0] * 3] * 2
