"""What `publish` makes of a trainer's tensors, and the memory that it takes."""

import pytest

from harness import command
from harness.machine import on_cuda, on_host, on_sim

FLOATS = ["float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_converted_as_torch_does_with_their_views_and_ties(trainer, worker, dtype):
    wanted = trainer(
        """
        torch.manual_seed(0)
        sources = {}
        for kind in kinds:
            x = (torch.randn(70, 999, dtype=torch.float64) * 1e3).to(getattr(torch, kind))
            x[0, :3] = torch.tensor([float('inf'), -0.0, 1e-7])
            sources[kind] = x
        moved = {key: on_device(x) for key, x in sources.items()}

        def views(tensors):
            return {key: [x, x.t(), x[3:, 1::2], x[0, 0]] for key, x in tensors.items()}

        others = [on_device(torch.arange(3)), on_device(torch.tensor([1j])), 0.1]
        cudashare.publish('w', [views(moved), others], dtype=dtype)
        to = getattr(torch, dtype)
        converted = {key: x if x.dtype == to else x.float().to(to) for key, x in sources.items()}
        {key: [x.tolist() for x in all] for key, all in views(converted).items()}
        """,
        kinds=FLOATS,
        dtype=dtype,
    )
    worker("tree, others = cudashare.open('w')")
    assert worker("{key: [read(x) for x in all] for key, all in tree.items()}") == wanted
    assert worker("{str(x.dtype) for all in tree.values() for x in all}") == {f"torch.{dtype}"}
    assert worker("{len({x.untyped_storage().data_ptr() for x in v}) for v in tree.values()}") == {
        1
    }
    assert worker("read(others[0]), read(others[1]), others[2]") == ([0, 1, 2], [1j], 0.1)


@pytest.mark.parametrize("x", ["{'in': [net]}", "pairs"])
def test_a_modules_buffers_keep_their_dtype(trainer, worker, backend, x):
    if (backend, x) == ("sim", "pairs"):
        pytest.skip("torch converts the pairs, by a kernel")
    trainer("net = Net(1.001); pairs = net.named_parameters()")
    trainer(
        f"cudashare.publish('w', {x}, dtype=torch.bfloat16, like=net if {x} is pairs else None)"
    )
    found = worker("s = cudashare.open('w'); s = s['in'][0] if 'in' in s else s; s.keys() | set()")
    halves = {"weight", "tied", "bias", "__dict__.row"}
    assert found == halves | {"mean", "mask", "__dict__.table"}
    assert worker("{k for k, x in s.items() if x.dtype == torch.bfloat16}") == halves
    assert worker("read(s['__dict__.row'])[0], round(read(s['mask'])[0], 5)") == (1, 1.001)


@pytest.mark.parametrize("kind", ["str", "int"])
def test_a_remembered_plan_is_not_used_for_other_addresses_layouts_or_scalars(
    trainer, worker, kind
):
    """A flat dict with str keys is recognised in a way of its own."""
    trainer(
        f"k = {kind}; x = {{k(n): on_device(torch.arange(4.0).view(2, 2) + n) for n in range(40)}}"
    )
    changes = [
        "pass",
        "write(x[k(7)], [[9, 8], [7, 6]])",
        "x[k(7)] = on_device(torch.ones(2, 2))",
        "x[k(8)].data = x[k(8)].t()",
        "x[k(9)] = x[k(9)].view(torch.int32)",
        "x[k(1)], x[k(2)] = x[k(2)], x[k(1)]",
        "x[k(3)] = x[k(4)]",
        "x[k(5)] = x[k(5)][0]",
        "x[k(5)] = x[k(5)].as_strided((2,), (1,), 2)",
        "x[k(77)] = x.pop(k(39))",
        "del x[k(77)]",
        "x['s'] = 0.0",
        "x['s'] = -0.0",
    ]
    told = "{key: repr(it) if key == 's' else facts(it) for key, it in x.items()}"
    for change in changes:
        wanted = trainer(f"{change}; cudashare.publish('w', x, copy=True); {told}")
        assert worker(f"x = cudashare.open('w'); {told}") == wanted


@on_sim
@pytest.mark.parametrize(("env", "counts"), [({}, (1, 0)), ({"CUDASIM_NO_JIT": "1"}, (0, 500))])
def test_many_tensors_take_one_launch_or_without_a_compiler_a_call_each(start, worker, env, counts):
    trainer = start(env=env)
    trainer("x = rows(1, 500, 100); before = driver.counts(); cudashare.publish('w', x, copy=True)")
    assert worker("seen(cudashare.open('w'))") == {1}
    assert trainer("tuple(b - a for a, b in zip(before, driver.counts()))") == counts


@on_cuda
def test_sources_outlive_the_copy_and_the_copy_follows_their_work(trainer, worker, gate):
    trainer("x = rows(1, 40, 4096); cudashare.publish('w', x, copy=True); peek(filled(0))")
    trainer("""
        with torch.cuda.stream(side := torch.cuda.Stream()):
            hold()
            cudashare.publish('w', refill(x, 2), copy=True)
        del x
        others = rows(9, 40, 4096)
    """)
    worker("tree = cudashare.open('w')")
    assert gate.peek(worker, "tree['row39']") == {2}


SIZE = 32 << 20


def test_a_trainer_has_two_snapshots_while_it_pushes_and_one_at_rest(start, worker):
    trainer = start()
    trainer("x = {'a': filled(1, size)}; cudashare.publish('w', x, copy=True)", size=SIZE)
    own = trainer("snapshots(size)") - 1
    worker("f = cudashare.follow('w')")
    for _ in range(5):
        assert trainer("cudashare.publish('w', x, copy=True); snapshots(size)") == own + 2
        assert worker("f.update(timeout=10)")
        while any(hold["kind"] == "old_values" for hold in command.ls()["holds"]):
            pass
    assert trainer("eventually(lambda: snapshots(size) == own + 1)", own=own)


@on_cuda
def test_a_host_that_runs_ahead_waits_and_takes_no_more_memory(start, gate):
    trainer = start()
    trainer("x = [filled(1, size)]; hold(); cudashare.publish('w', x, copy=True)", size=SIZE)
    ahead = "max((cudashare.publish('w', x, copy=True), snapshots(size))[1] for _ in range(20))"
    assert gate.blocks(trainer, ahead) == 2


@on_host
def test_random_views_arrive_equal_and_lie_alike_in_any_order_and_at_any_offset(trainer, worker):
    trainer("""
        def build(seed, variant):
            same, other, tree = random.Random(seed), random.Random(seed + variant), {}
            for group in range(same.randint(1, 5)):
                dtype = same.choice([torch.uint8, torch.int16, torch.float32, torch.float64])
                base = (torch.rand(other.randint(200, 300)) * 100).to(dtype)[other.randint(0, 99) :]
                for view in range(same.randint(1, 3)):
                    shape = [same.randint(0, 4) for _ in range(same.randint(0, 3))]
                    strides = [same.randint(0, 6) for _ in shape]
                    x = base.as_strided(shape, strides, base.storage_offset() + same.randint(0, 30))
                    tree[same.choice([f'{group}.{view}', (group, view), 9 * group + view])] = x
            return dict(other.sample(list(tree.items()), len(tree)))
    """)
    push = """
        tree = build(seed, variant)
        cudashare.publish('w', tree, copy=True, dtype=dtype)
        {k: (x.half() if dtype and x.is_floating_point() else x).tolist() for k, x in tree.items()}
    """
    for seed in range(100):
        for variant in range(3):
            wanted = trainer(push, seed=seed, variant=variant, dtype="half" if seed % 2 else None)
            worker("assert f.update()" if variant else "f = cudashare.follow('w'); first = f.value")
            for tree in "first", "f.value", "cudashare.open('w')":
                assert worker(f"{{k: x.tolist() for k, x in {tree}.items()}}") == wanted, seed


@on_host
def test_many_small_names_do_not_take_a_descriptor_each(start, worker):
    trainer = start()
    trainer("""
        limit_descriptors(200)
        for n in range(1000):
            cudashare.publish(f'n{n}', torch.tensor([n]), copy=True)
        cudashare.publish('w', rows(1), copy=True)
    """)
    assert worker("cudashare.open('n999').item(), cudashare.follow('n0').value.item()") == (999, 0)
    assert worker("seen(cudashare.follow('w').value)") == {1}
    worker.refuses("cudashare.follow('n999')", "NotShareableError", "1 MiB")


PAIRS = """
    import weakref
    alive = []

    def pairs(value):
        for key in ['bias', 'tied']:
            assert not any(ref() is not None for ref in alive)
            box = [on_device(torch.full(getattr(like, key).shape, value))]
            alive.append(weakref.ref(box[0]))
            yield key, box.pop()
"""


def test_pairs_are_held_one_at_a_time_and_lie_as_the_module_would(trainer, worker):
    trainer(PAIRS)
    trainer("like = Net(1.0); cudashare.publish('w', like, copy=True)")
    worker("net = Net(device='meta'); f = cudashare.follow('w', net)")
    trainer("cudashare.publish('w', pairs(2.0), like=like, meta=2)")
    assert worker("f.update(timeout=10), f.meta") == (True, 2)
    found = worker("values(net)")
    assert found == {key: {1 if key in ["mean", "mask", "table"] else 2} for key in found}


def test_like_may_be_shapes_and_dtypes_and_the_pairs_say_where_they_lie(trainer, worker):
    trainer("""
        like = {'a': ((2,), torch.int64), 'b': torch.empty((), device='meta'), 'note': 'text'}
        pairs = {'b': on_device(torch.tensor(1.5)), 'a': on_device(torch.arange(2))}
        cudashare.publish('w', pairs.items(), like=like)
    """)
    found = "x = cudashare.open('w'); read(x['a']), read(x['b']), x['note'], x['a'].device.type"
    assert worker(found) == ([0, 1], 1.5, "text", worker("DEVICE"))


@on_host
@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("iter([])", "needs like="),
        ("iter([]), like=like", "ended without 'a', 'b'"),
        ("[('c', one)], like=like", "no tensor 'c'"),
        ("[('a', torch.ones(2))], like=like", "shape [2]"),
        ("[('a', one.int())], like=like", "torch.int32"),
        ("[('a', 1)], like=like", "no dense torch tensor"),
        ("[one], like=like", "pairs"),
        ("[('a', one), ('b', one * 2)], like=like", "tied"),
        ("[], like=like, copy=False", "leave `copy`"),
        ("one, dtype=torch.int8", "float16, bfloat16"),
        ("one, dtype='half', copy=False", "copy=False forbids"),
        ("one, meta=[one]", "holds a tensor"),
        ("one, meta=bytes(5 << 20)", "4 MiB"),
    ],
)
def test_bad_input_is_named_and_the_last_version_stays(trainer, arguments, phrase):
    version = trainer("one = torch.ones(1); like = dict(a=one, b=one); cudashare.publish('w', 5)")
    trainer.refuses(f"cudashare.publish('w', {arguments})", "InvalidArgumentError", phrase)
    assert trainer("cudashare.open('w'), cudashare.wait_published('w')") == (5, version)


@on_host
def test_meta_is_that_of_each_version_and_ls_shows_it_safely(trainer, worker):
    meta = {"text": "\x1b[2J", 3: (1.5, None, b"\x01"), "big": "x" * 100_000, "nan": float("inf")}
    trainer("cudashare.publish('w', filled(1), meta=meta)", meta=meta)
    assert worker("cudashare.info(cudashare.open('w')).meta") == meta
    (row,) = command.ls()["names"]
    shown = {"text": "\x1b[2J", "3": [1.5, None, "01"], "big": meta["big"], "nan": "inf"}
    assert (row["meta"], row["kept"]) == (shown, False)
    trainer("cudashare.publish('w', filled(1), meta='\\x1b[2J' * 99)")
    table = command.run("host", "ls").stdout
    assert 0 < table.count("[2J") < 10 and "\x1b" not in table
    trainer("cudashare.publish('w', filled(1), meta={'config.json': 'x' * 99, 'step': 7})")
    assert '"step":7' in command.run("host", "ls").stdout
    trainer("cudashare.publish('w', filled(1))")
    assert worker("cudashare.info(cudashare.open('w')).meta") is None
    assert command.ls()["names"][0]["meta"] is None


@on_host
def test_an_ordinary_module_is_walked_to_the_same_state_as_one_with_a_hook(trainer):
    code = """
        from cudashare._models.modules import state_of
        net = nn.Sequential(Net(), nn.LSTM(2, 2), nn.BatchNorm1d(2), nn.Linear(1, 1, bias=False))
        net.again, net.absent = net[0], None
        net.tables = {'a': torch.ones(1), 'b': (torch.ones(1),)}
        listed = lambda: [(key, id(x)) for key, x in state_of(net).items()]
        before = listed()
        net[3]._register_state_dict_hook(lambda *_: None)
        len(before), listed() == before
    """
    assert trainer(code) == (25, True)


@on_host
def test_dtype_converts_the_parameters_that_a_hook_has_replaced(trainer, worker):
    trainer("""
        def cloning(module, state, *_):
            state.update({key: x.detach().clone() for key, x in state.items()})
        (net := nn.BatchNorm1d(2))._register_state_dict_hook(cloning)
        cudashare.publish('w', net, dtype='half')
    """)
    halves = "[k for k, x in cudashare.open('w').items() if x.dtype == torch.half]"
    assert worker(halves) == ["weight", "bias"]


@on_host
def test_a_kept_offset_does_not_give_two_storages_one_address(trainer, worker):
    trainer("cudashare.publish('w', [torch.ones(64), torch.arange(64)[32:]], copy=True)")
    saved = "import io; torch.save(x := cudashare.open('w'), io.BytesIO()); x[1].tolist()"
    assert worker(saved) == [*range(32, 64)]


@on_host
def test_a_long_key_over_many_leaves_takes_no_more_memory(start):
    trainer = start()
    code = """
        before = usage()['kib']
        x = {'k' * 500_000 + end: [torch.tensor(n) for n in range(2000)] for end in 'ab'}
        cudashare.publish('w', x, copy=True)
        last = [items[-1].item() for items in cudashare.follow('w').value.values()]
        last, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < before + 1_000_000
    """
    assert trainer(code) == ([1999, 1999], True)
