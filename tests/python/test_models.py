"""Publishing a module, attaching to it, and waiting for its versions."""

import pytest

from harness.machine import on_cuda, on_gpu, on_host, on_sim

MODELS = "from harness.models import *"


@pytest.fixture
def trainer(owner):
    owner(f"{MODELS}; net = real()")
    yield owner
    owner("withdraw()")


@pytest.fixture
def worker(reader):
    reader(MODELS)
    yield reader
    # A module that keeps the error that it raises also keeps that call's frames, in a cycle.
    reader("net = None; __import__('gc').collect()")


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("tied", [True, False], ids=["tied here", "tied there alone"])
def test_an_attached_model_is_whole_and_keeps_its_tie(trainer, worker, backend, copy, tied):
    trainer("cudashare.publish('net', net, copy=copy)", copy=copy)
    assert worker("net = hollow(tied=tied); cudashare.attach('net', net) is net", tied=tied)
    assert worker("contents(net)") == trainer("contents(net)")
    assert worker("net.head.weight is net.embed.weight")
    kinds = "[(type(x).__name__, x.requires_grad) for x in tensors(net).values()]"
    assert worker(kinds) == trainer(kinds)
    assert worker("list(net.state_dict())") == trainer("list(net.state_dict())")
    if backend != "sim":
        assert worker("output(net)") == trainer("output(net)")


@pytest.mark.parametrize("versions", [("2.16", "2.1"), ("2.1", "2.16")], ids="-".join)
@on_sim
def test_a_model_goes_between_torch_versions(spawn, borrow, versions):
    trainer, worker = borrow("owner", versions[0]), borrow("reader", versions[1])
    trainer(f"{MODELS}; net = real(); cudashare.publish('net', net)")
    seen = worker(f"{MODELS}; contents(cudashare.attach('net', hollow()))")
    assert seen == trainer("withdraw(); contents(net)")


@pytest.mark.parametrize("copy", [None, True], ids=["in place", "control: a snapshot"])
@on_cuda
def test_weights_that_are_updated_in_place_keep_their_addresses(trainer, worker, copy):
    trainer("cudashare.publish('net', net, copy=copy)", copy=copy)
    before = worker("net = cudashare.attach('net', hollow()); addresses(net)")
    trainer("write(net.head.bias.data, [7] * 6); torch.cuda.synchronize()")
    assert (worker("read(net.head.bias.data)") == [7] * 6) == (copy is None)
    trainer("cudashare.publish('net', net, copy=copy)")
    assert (worker("addresses(cudashare.attach('net', net))") == before) == (copy is None)


def test_copy_fills_the_present_tensors_and_holds_nothing(trainer, worker):
    trainer("cudashare.publish('net', net, copy=True)")
    before = worker("net = real(); addresses(net)")
    assert worker("addresses(cudashare.attach('net', net, copy=True))") == before
    worker("private = cudashare.attach('net', hollow(), copy=True)")
    assert worker("contents(private)") == trainer("contents(net)")
    assert worker("{**contents(net), 'shift': 0}") == trainer("{**contents(net), 'shift': 0}")
    assert worker("eventually(lambda: cudashare.stats()['leases'] == 0)")


@pytest.mark.parametrize("how", ["in place", "copy", "control: bound anew"])
@on_gpu
def test_a_captured_graph_replays_with_the_new_weights(trainer, worker, how):
    trainer("cudashare.publish('net', net, copy=copy)", copy=None if how == "in place" else True)
    worker(
        """
        net = cudashare.attach("net", hollow(), copy=how == "copy"); first = tensors(net)
        ids, graph = torch.arange(6, device="cuda"), torch.cuda.CUDAGraph()
        with torch.no_grad():
            net(ids)
            with torch.cuda.graph(graph):
                out = net(ids)
        """,
        how=how,
    )
    new = trainer("net.embed.weight.data.mul_(3); output(net)")
    if how != "in place":
        trainer("cudashare.publish('net', net, copy=True)")
        worker("cudashare.attach('net', net, copy=how == 'copy'); None")
    assert (worker("graph.replay(); out.tolist()") == new) == ("control" not in how)


def test_a_state_dict_may_lack_a_tied_key_and_what_the_module_has_made_itself(trainer, worker):
    trainer("state = net.state_dict(); del state['head.weight']; cudashare.publish('net', state)")
    worker.refuses(
        "cudashare.attach('net', hollow())", "InvalidArgumentError", "meta device: 'scale', "
    )
    worker("net = hollow(); net.scale = net.shift = torch.ones(4); net.shift = net.shift + 1")
    seen, wanted = worker("contents(cudashare.attach('net', net))"), trainer("contents(net)")
    assert seen.pop("scale") == (wanted.pop("scale")[0], [1] * 4)
    assert seen == {**wanted, "shift": ("cpu", [2] * 4)}


@on_host
def test_a_mismatch_lists_the_keys_and_changes_nothing(trainer, worker):
    trainer("net.extra = nn.Linear(1, 1); del net.norm; cudashare.publish('net', net)")
    missing, unexpected = "Not published: 'norm.weight', ", "module: 'extra.weight', 'extra.bias'."
    worker("net = hollow()")
    worker.refuses("cudashare.attach('net', net)", "InvalidArgumentError", missing, unexpected)
    assert worker("all(x.is_meta for x in tensors(net).values())")
    worker.refuses(
        "cudashare.attach('net', hollow(width=5), strict=False)",
        "InvalidArgumentError",
        "'embed.weight' has shape [6, 5] here and [6, 4] as published",
    )
    warning = worker(
        """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always"); cudashare.attach("net", net, strict=False)
        str(caught[0].message)
        """
    )
    assert "'norm.weight'" in warning and "embed" not in warning
    assert worker("net.head.bias.tolist()") == trainer("net.head.bias.tolist()")


copy_modes = pytest.mark.parametrize("copy", [False, True], ids=["bound", "copied"])


@copy_modes
@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
def test_nothing_changes_if_the_last_set_extra_state_raises(trainer, worker, copy, error):
    trainer("net = stateful(2); cudashare.publish('net', net)")
    before = worker(f"net = stateful(1, {error}('refused')); everything(net)")
    code = f"""
        try:
            cudashare.attach("net", net, copy=copy)
        except {error} as error:
            said = str(error)
        said, everything(net)
    """
    assert worker(code, copy=copy) == ("refused", before)
    worker("net[2].error = None; cudashare.attach('net', net, copy=copy); None")
    assert worker("net[1].state, net[1].log, net[1].seen") == (
        {"nested": {"number": 2}},
        ["set"],
        trainer("net[1].weight.detach().cpu().tolist()"),
    )


@on_host
def test_extra_state_that_cannot_be_taken_back_is_named(trainer, worker):
    trainer("cudashare.publish('net', stateful(2))")
    code = """
        def attach():
            with contextlib.suppress(ValueError):
                cudashare.attach("net", net)

        net = stateful(1, ValueError())
        net[1].get_extra_state = dict
        warned(attach)
    """
    assert worker(code) == ["attach may have left a part changed: KeyError('nested')"]


@copy_modes
@on_host
def test_nothing_changes_if_a_later_tensor_or_a_warning_raises(trainer, worker, copy):
    trainer("cudashare.publish('net', nn.Sequential(nn.LSTM(2, 2), nn.Linear(2, 2)))")
    code = """
        class Frozen(nn.Parameter):
            def copy_(self, source):
                raise OSError("frozen")

        def attach(net):
            before = everything(net)[0]
            try:
                cudashare.attach("net", net, copy=copy, strict=False)
            except (OSError, UserWarning) as error:
                is_whole = net[0]._flat_weights[0] is net[0].weight_ih_l0
                return type(error).__name__, is_whole and everything(net)[0] == before

        a, b = (nn.Sequential(nn.LSTM(2, 2), nn.Linear(2, 2)) for _ in range(2))
        a[1].bias = Frozen(a[1].bias.data)
        a[1].register_parameter = lambda _, x: Frozen.copy_(x, x)
        b.append(nn.Linear(2, 2, device="meta"))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            results = attach(a), attach(b)
        results
    """
    assert worker(code, copy=copy) == (("OSError", True), ("UserWarning", True))


@copy_modes
def test_an_interrupt_at_any_line_leaves_the_old_module_or_the_new_one(trainer, worker, copy):
    trainer("net = nn.Linear(2, 2).to(DEVICE); cudashare.publish('net', net)")
    code = """
        def values(net):
            return [x.detach().cpu().tolist() for x in net.parameters()]

        def outcome(lines):
            def trace(frame, event, _):
                nonlocal lines
                if frame.f_code.co_filename.endswith(("/attach.py", "/change.py")):
                    lines -= event == "line"
                    if lines < 0:
                        raise KeyboardInterrupt
                    return trace

            net = nn.Linear(2, 2).to(DEVICE)
            old = values(net)
            sys.settrace(trace)
            try:
                # A trace function can also raise just before the end of a `no_grad` block.
                with torch.enable_grad():
                    cudashare.attach("net", net, copy=copy)
            except KeyboardInterrupt:
                return "old" if values(net) == old else "new" if values(net) == new else "mixed"
            finally:
                sys.settrace(None)

        import itertools
        set(itertools.takewhile(bool, map(outcome, itertools.count())))
    """
    new = trainer("[x.detach().cpu().tolist() for x in net.parameters()]")
    assert worker(code, copy=copy, new=new) == {"old", "new"}
    assert worker("torch.is_grad_enabled() and not torch.is_inference_mode_enabled()")


@pytest.mark.parametrize(
    ("theirs", "ours", "phrases"),
    [
        ("model", "", ["prefix 'model.' of the published keys, 9 would", "removeprefix('model.')"]),
        ("", "module", ["prefix 'module.' of the module's", "rename=lambda key: 'module.' + key"]),
        ("module.a.net", "_orig_mod.b.net", ["'a.' of the pub", "'b.' of the mod"]),
    ],
)
@on_host
def test_keys_that_a_prefix_keeps_from_matching_are_told_of_it(
    trainer, worker, theirs, ours, phrases
):
    wrap = """
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
        for name in filter(None, reversed(path.split("."))):
            net = nn.ModuleDict({name: net})
    """
    trainer(wrap, path=theirs)
    worker(wrap, path=ours)
    trainer("cudashare.publish('net', net)")
    worker.refuses("cudashare.attach('net', net)", "InvalidArgumentError", *phrases)
    (warning,) = worker("warned(lambda: cudashare.attach('net', net, strict=False))")
    assert all(phrase in warning for phrase in ["no key of 'net' matches", *phrases]), warning
    advised = warning.partition("pass ")[2].removesuffix(".")
    assert not worker(f"warned(lambda: cudashare.attach('net', net, {advised}))")


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        (["0.bias"], None),
        (["0.bias", "other.1.bias"], None),
        (["0.bias", "model.1.bias", "model.2.bias"], "prefix 'model.' of the published keys, 2"),
        (["gain", 3], "no key of 'net' matches the module.\nPublished: 'gain', 3.\nIn the module"),
        ([], "no key of 'net' matches"),
    ],
)
@on_host
def test_a_partial_attach_warns_only_if_it_misses_what_was_meant(trainer, worker, keys, phrase):
    trainer("cudashare.publish('net', {key: torch.ones(2) for key in keys})", keys=keys)
    worker("net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))")
    said = worker("warned(lambda: cudashare.attach('net', net, strict=False))")
    assert phrase in said[0] if phrase else not said


@pytest.mark.parametrize(
    ("published", "module", "phrase"),
    [
        ("real(tied=False)", "hollow()", "'head.weight' is tied to 'embed.weight' here"),
        ("{'weight': 3}", "nn.PReLU()", "'weight' is published as a int"),
        ("{'weight': torch.tensor([1])}", "nn.PReLU()", "torch.int64 as published"),
        ("nn.Linear(2, 2)", "nn.LazyLinear(2)", "'weight' is lazy"),
        ("torch.ones(2)", "hollow()", "published as a Tensor"),
        ("net", "hollow().state_dict()", "takes a torch module"),
    ],
)
@on_host
def test_what_cannot_be_bound_is_refused_by_key(trainer, worker, published, module, phrase):
    trainer(f"cudashare.publish('net', {published})")
    worker.refuses(f"cudashare.attach('net', {module})", "InvalidArgumentError", phrase)


def test_copy_refuses_to_write_to_weights_that_are_attached_read_only(trainer, worker):
    trainer("cudashare.publish('net', net, copy=True, readonly=True)")
    worker("net = cudashare.attach('net', hollow())")
    trainer("cudashare.publish('net', real(), copy=True)")
    worker.refuses("cudashare.attach('net', net, copy=True)", "InvalidArgumentError", "read-only")


@on_host
def test_recurrent_scripted_and_stateful_modules_attach(trainer, worker):
    for process in trainer, worker:
        process(
            """
            class Counted(nn.LSTM):
                def get_extra_state(self): return {"steps": getattr(self, "steps", 0)}
                def set_extra_state(self, state): self.steps = state["steps"]
            x = torch.ones(3, 2)
            """
        )
    trainer("a, b = Counted(2, 2), nn.Linear(2, 2); a.steps = 9")
    trainer("cudashare.publish('net', a); cudashare.publish('other', b)")
    worker("a = cudashare.attach('net', Counted(2, 2, device='meta'))")
    worker("b = cudashare.attach('other', torch.jit.script(nn.Linear(2, 2)))")
    result = "a.steps, a(x)[0].tolist(), b(x).tolist()"
    assert worker(result) == trainer(result)


@on_gpu
def test_an_attached_lstm_stays_in_the_shared_memory(trainer, worker):
    trainer("net = nn.LSTM(2, 2).cuda(); cudashare.publish('net', net)")
    worker("net = cudashare.attach('net', nn.LSTM(2, 2, device='meta'))")
    result = "net(torch.ones(3, 2, device='cuda'))[0].tolist()"
    before = worker(result)
    assert trainer(f"net.weight_ih_l0.data.mul_(3); {result}") == worker(result) != before


@on_host
def test_plain_attributes_are_a_worker_s_own_unless_they_are_views_of_weights(trainer, worker):
    build = """
        def build(length=4):
            net = nn.Linear(2, 2)
            net.state, net.anchors = torch.zeros(2), (1, torch.ones(2))
            net.turned, net.named = net.weight.data.t(), {"weight": net.weight}
            net.register_buffer("cache", torch.ones(length), persistent=False)
            net.register_buffer("rows", torch.rand(3).expand(4, 3))
            return net
    """
    trainer(build)
    worker(build)
    trainer("net = build(); cudashare.publish('net', net, copy=True)")
    worker("with torch.device('meta'): a, b = build(), build()")
    worker("a, b = cudashare.attach('net', a), cudashare.attach('net', b); a.state += 1")
    assert worker("b.state.tolist(), b.anchors[1].tolist(), b.named['weight'] is b.weight") == (
        [0, 0],
        [1, 1],
        True,
    )
    worker("with torch.inference_mode(): c = build(length=8)")
    trainer("net = build(); cudashare.publish('net', net, copy=True)")
    worker("cudashare.attach('net', a); cudashare.attach('net', c, copy=True); None")
    seen = "[[x.tolist() for x in (m.weight, m.turned, m.rows)] for m in ({}, {})]"
    assert worker(seen.format("a", "c")) == trainer(seen.format("net", "net"))
    assert worker("a.state.tolist(), len(c.cache)") == ([1, 1], 8)


def test_a_snapshot_of_a_large_tree_is_one_segment(spawn, trainer, capfd):
    worker = spawn(None, env={"CUDASHARE_LOG": "debug"})
    trainer("cudashare.publish('net', [filled(n % 256, 3000 + n) for n in range(500)], copy=True)")
    assert worker("xs = cudashare.open('net'); [peek(x) for x in xs[::99]]") == [
        {n % 256} for n in range(0, 500, 99)
    ]
    # Only the log has both for certain: the description's mapping is idle, so it soon goes.
    assert capfd.readouterr().err.count("maps a segment") == 2, "the memory, and its description"
    assert worker("eventually(lambda: cudashare.stats()['mappings'] == 1, 10)")


@on_cuda
def test_a_publisher_that_dies_before_its_weights_are_finished_changes_nothing(spawn, worker, gate):
    trainer = spawn(None)
    trainer(
        "x = cudashare.empty(1, dtype='float32', device='cuda')\n"
        "hold(); cudashare.publish('net', {'weight': x})"
    )
    worker("net = nn.PReLU(init=0.5)")
    worker.start(
        """
        import threading
        def kill_once_opened():
            if eventually(lambda: cudashare.stats()["leases"], 20):
                os.kill(pid, 9)

        threading.Thread(target=kill_once_opened).start()
        cudashare.attach("net", net, copy=True)
        """,
        pid=trainer.child.pid,
    )
    with pytest.raises(Exception, match="PeerDiedError"):
        worker.result()
    assert worker("net.weight.tolist()") == [0.5]


@on_host
def test_wait_published_returns_a_later_version_of_a_live_publisher(spawn, model):
    trainer = spawn(None)
    model.refuses("cudashare.wait_published('a b', timeout=0.05)", "TimeoutError", '"a b"')
    model.start("cudashare.wait_published('a b', after=1)")
    trainer("cudashare.publish('a b', 1); time.sleep(0.1)")
    assert trainer("cudashare.publish('a b', 2)") == model.result() == 2
    assert model("cudashare.wait_published('a b', timeout=0), cudashare.open('a b')") == (2, 2)
    model.refuses("cudashare.wait_published('a b', after=2, timeout=0)", "TimeoutError")
    model.refuses("cudashare.wait_published('a b', after=-1)", "InvalidArgumentError", "after")
    trainer.kill()
    model.refuses("cudashare.wait_published('a b', timeout=0.05)", "TimeoutError")


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "control"])
@on_host
def test_versions_go_on_rising_after_a_restart_while_a_worker_follows_them(
    spawn, tmp_path, watched
):
    first, second, worker = (spawn(None, env={"CUDASHARE_DIR": str(tmp_path)}) for _ in range(3))
    first("for n in range(5): cudashare.publish('net', n)")
    assert worker("cudashare.wait_published('net')") == 5
    assert first.exit() == 0 and (watched or worker.exit() == 0)
    assert second("cudashare.publish('net', 0)") == (6 if watched else 1)
    assert second.exit() == 0 and (not watched or worker.exit() == 0)
    assert not list(tmp_path.iterdir())
