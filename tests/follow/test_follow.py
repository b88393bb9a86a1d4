"""`follow` and `update`: one set of addresses, and never half a version."""

import signal

import pytest

from harness.machine import on_cuda, on_gpu, on_host, on_sim

PUSH = "v = cudashare.publish('w', rows(n), copy=True); peek(filled(0)); v"
FOLLOW = "f = cudashare.follow('w'); tree = f.value"


def test_an_update_shows_the_new_version_at_the_same_addresses(trainer, worker):
    first = trainer("cudashare.publish('w', rows(1), copy=True, meta={'step': 1})")
    worker(f"{FOLLOW}; before = addresses(tree); opened = cudashare.open('w')")
    assert worker("f.version, f.meta, seen(tree), f.update()") == (first, {"step": 1}, {1}, False)
    for n in range(2, 7):
        trainer("cudashare.publish('w', rows(n, shuffled=True), copy=True, meta=n)", n=n)
        assert worker("seen(tree)") == {n - 1}
        assert worker("f.update(timeout=30), f.version, f.meta") == (True, first + n - 1, n)
        assert worker("seen(tree), addresses(f.value) == before") == ({n}, True)
    assert worker("i = cudashare.info(tree); i.name, i.version, i.meta") == ("w", first + 5, 6)
    assert worker("seen(opened), cudashare.info(opened).meta") == ({1}, {"step": 1})


def test_update_sees_what_was_finished_before_it_and_takes_only_the_latest(trainer, worker):
    trainer(PUSH, n=1)
    worker(FOLLOW)
    for n in range(3, 60, 2):
        trainer(PUSH, n=n - 1)
        version = trainer(PUSH, n=n)
        assert worker("f.update(), f.version, seen(tree), f.update()") == (
            True,
            version,
            {n},
            False,
        )


def test_tensors_keep_their_version_once_the_follower_is_gone(trainer, worker):
    trainer(PUSH, n=1)
    worker(f"{FOLLOW}; f.close()")
    worker.refuses("f.update()", "ClosedError", "closed")
    worker("del f")
    for n in range(2, 7):
        trainer(PUSH, n=n)
    assert worker("seen(tree)") == {1}
    assert worker("del tree; settled()")
    assert trainer("cudashare.unpublish('w'); settled()")


@on_cuda
def test_an_unfinished_snapshot_is_not_taken(trainer, worker, gate):
    trainer("x = rows(1); cudashare.publish('w', x, copy=True)")
    worker(FOLLOW)
    version = trainer("hold(); cudashare.publish('w', refill(x, 2), copy=True)")
    assert worker("cudashare.wait_published('w', after=f.version, timeout=5)") == version
    assert worker("f.update(timeout=0.2), seen(tree), pending()") == (False, {1}, False)
    assert gate.blocks(worker, "f.update(timeout=None), seen(tree)") == (True, {2})


@on_cuda
@pytest.mark.parametrize("copy", [False, True])
def test_update_waits_for_the_work_on_every_stream(trainer, worker, gate, copy):
    trainer(PUSH, n=1)
    worker("tree = rows(0); f = cudashare.follow('w', tree, copy=copy)", copy=copy)
    trainer(PUSH, n=2)
    worker("""
        with torch.cuda.stream(side := torch.cuda.Stream()):
            hold()
            queued = Peek(tree['row0'])
    """)
    assert gate.blocks(worker, "f.update(timeout=5)")
    assert worker("queued.result(), seen(tree)") == ({1}, {2})


@on_cuda
def test_control_a_copy_on_the_current_stream_overtakes_another_streams_work(trainer, worker, gate):
    trainer(PUSH, n=2)
    worker("""
        tree, new = rows(1), cudashare.open('w')
        with torch.cuda.stream(side := torch.cuda.Stream()):
            hold()
            queued = Peek(tree['row0'])
        peek(tree['row0'].copy_(new['row0']))
    """)
    gate.open()
    assert worker("queued.result()") == {2}


@on_cuda
@pytest.mark.parametrize("copy", [False, True])
def test_a_trainer_that_dies_in_a_snapshot_is_reported_once_and_may_restart(
    start, worker, gate, copy
):
    first, second = start(), start()
    version = first("x = rows(1); cudashare.publish('w', x, copy=True)")
    worker("tree = rows(0); f = cudashare.follow('w', tree, copy=copy)", copy=copy)
    first("hold(); cudashare.publish('w', refill(x, 2), copy=True)")
    first.kill()
    worker.refuses("f.update(timeout=10)", "PeerDiedError", f"version {version + 1}")
    assert worker("f.update(timeout=0.1), f.version, seen(tree)") == (False, version, {1})
    later = second("cudashare.publish('w', rows(3, shuffled=True), copy=True)")
    assert later > version
    assert worker("f.update(timeout=10), f.version, seen(tree)") == (True, later, {3})


def test_a_version_that_was_imported_outlives_its_trainer(start, worker):
    trainer = start()
    trainer(PUSH, n=1)
    worker(FOLLOW)
    trainer(PUSH, n=2)
    # This much of an update waits for the import, and takes nothing.
    assert worker("f._core.next(10, False), f._core.end(False), seen(tree)")[2] == {1}
    trainer.kill()
    assert worker("f.update(), seen(tree)") == (True, {2})


@on_host
def test_a_stopped_trainer_delays_one_update_at_most(start, worker):
    trainer = start()
    trainer(PUSH, n=1)
    worker(FOLLOW)
    worker.stop()
    trainer(PUSH, n=2)
    trainer.stop()
    worker.signal(signal.SIGCONT)
    assert worker("[f.update() for _ in range(1000)].count(False), seen(tree)") == (1000, {1})
    worker.refuses("cudashare.follow('w', timeout=0)", "TimeoutError", "stopped")
    trainer.signal(signal.SIGCONT)
    assert worker("f.update(timeout=10), seen(tree)") == (True, {2})


BASE = "a, b = (on_device(torch.full((4, 4), float(n))) for _ in 'ab')"


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        ("{'a': a}", 'x["b"] is missing'),
        ("{'a': a, 'b': b, 'c': 1}", 'x["c"] is new'),
        ("{'a': a, 'b': b.view(16)}", "has shape [16] in place of [4, 4]"),
        ("{'a': a, 'b': b.view(torch.int32)}", "is int32 in place of float32"),
        ("{'a': a, 'b': b.t()}", "has strides [1, 4] in place of [4, 1]"),
        ("{'a': a, 'b': a}", "ties differ"),
        ("{'a': a, 'b': None}", "no longer a tensor"),
    ],
)
def test_other_tensors_are_refused_and_the_worker_keeps_its_version(trainer, worker, other, phrase):
    same = f"{BASE}; cudashare.publish('w', {{'b': b, 'a': a}}, copy=True)"
    version = trainer(same, n=1)
    worker(FOLLOW)
    trainer(f"{BASE}; cudashare.publish('w', {other}, copy=True)", n=2)
    worker.refuses("f.update(timeout=10)", "InvalidArgumentError", phrase, f"version {version}:")
    assert worker("f.update(), f.version, read(tree['b'])[3][3]") == (False, version, 1)
    trainer(same, n=3)
    assert worker("f.update(timeout=10), read(tree['b'])[3][3]") == (True, 3)


def test_a_views_offset_is_kept_and_makes_no_difference_to_a_follower(trainer, worker):
    trainer("big = on_device(torch.arange(1 << 21).view(-1, 4))")
    push = "cudashare.publish('w', [big[n], big.new_empty(0)], copy=True)"
    trainer(push, n=5)
    worker(FOLLOW)
    for n in [0, 7, 60_000, 500_000, 0]:
        trainer(push, n=n)
        assert worker("f.update(timeout=10), read(tree[0])") == (True, [*range(4 * n, 4 * n + 4)])
        offset = 4 * n if n < 65_536 else 0
        assert worker("x = cudashare.open('w')[0]; x.storage_offset(), read(x)[0]") == (
            offset,
            4 * n,
        )


def test_a_module_gets_every_version_with_its_private_copies(trainer, worker, backend):
    trainer("cudashare.publish('w', Net(0.0), copy=True)")
    # Converting the mask takes a kernel.
    mask, flags = ("float32", {2}) if backend == "sim" else ("bool", {True})
    worker(f"net = Net(device='meta', mask=torch.{mask}); f = cudashare.follow('w', net)")
    before = worker("[id(net.weight), net.weight.data_ptr(), net.table.data_ptr()]")
    version = trainer("cudashare.publish('w', Net(2.0), copy=True, meta='two')")
    assert worker("f.update(timeout=10)")
    found = worker("values(net)")
    assert found == {key: flags if key == "mask" else {2} for key in found}
    assert worker("[id(net.weight), net.weight.data_ptr(), net.table.data_ptr()]") == before
    assert worker("net.tied is net.weight and f.value is net")
    assert worker("i = cudashare.info(net); i.version, i.meta") == (version, "two")


@on_host
def test_extra_state_follows_and_one_that_is_refused_changes_nothing(trainer, worker):
    define = """
        class Counted(Net):
            step = 0
            def get_extra_state(self):
                return {'step': self.step}
            def set_extra_state(self, state):
                if state['step'] == 13:
                    raise KeyError('unlucky')
                self.step = state['step']
    """
    push = "net = Counted(float(n)); net.step = n; cudashare.publish('w', net, copy=True)"
    trainer(define)
    worker(define)
    trainer(push, n=1)
    worker("net = Counted(device='meta'); f = cudashare.follow('w', net)")
    version = trainer(push, n=2)
    assert worker("f.update(), net.step") == (True, 2)
    trainer(push, n=13)
    assert worker.error("f.update()").kinds[0] == "KeyError"
    assert worker("f.version, net.step, set().union(*values(net).values())") == (version, 2, {2})
    assert worker("f.update(), cudashare.info(net).version") == (False, version)


@on_host
def test_a_tie_of_the_workers_that_the_published_values_break_is_refused(trainer, worker):
    push = (
        "s = Net(1.0).state_dict(); s['tied'] = s['tied'] * n; cudashare.publish('w', s, copy=True)"
    )
    trainer(push, n=1)
    worker("net = Net(); f = cudashare.follow('w', net)")
    trainer(push, n=2)
    worker.refuses("f.update()", "InvalidArgumentError", "'tied' is tied")
    assert worker("values(net)['tied']") == {1}


@pytest.mark.parametrize("copy", [False, True])
def test_a_tree_keeps_its_tensor_objects_and_gets_the_scalars(trainer, worker, copy):
    push = "cudashare.publish('w', {'step': n, 'in': [filled(n), (filled(n),)]}, copy=True)"
    trainer(push, n=1)
    worker("a, b = filled(0), filled(0); tree = {'in': [a, (b,)], 'step': 0}; at = a.data_ptr()")
    worker("f = cudashare.follow('w', tree, copy=copy)", copy=copy)
    trainer(push, n=2)
    assert worker("f.update(timeout=10), peek(a), peek(b), tree['step']") == (True, {2}, {2}, 2)
    assert worker("f.value is tree, tree['in'][0] is a, a.data_ptr() == at") == (True, True, copy)


@on_host
def test_a_bare_tensor_a_dataclass_and_numpy_arrays_are_followed(trainer, worker):
    trainer("cudashare.publish('w', torch.ones(3), copy=True)")
    worker("""
        x, y = torch.zeros(3), numpy.zeros(3)
        every = [
            cudashare.follow('w', x),
            cudashare.follow('w', y, copy=True),
            cudashare.follow('w', framework='numpy'),
        ]
    """)
    trainer("cudashare.publish('w', torch.full((3,), 2.0), copy=True)")
    assert worker("[f.update() and f.value.tolist() for f in every]") == [[2, 2, 2]] * 3
    worker.refuses("cudashare.follow('w', y)", "InvalidArgumentError", "copy=True")
    trainer("cudashare.publish('w', {'a': torch.ones(1), 'n': 1}, copy=True)")
    worker("Pair = dataclasses.make_dataclass('Pair', ['a', 'n']); pair = Pair(torch.zeros(1), 1)")
    assert worker("f = cudashare.follow('w', pair); pair.a.item()") == 1
    trainer("cudashare.publish('w', {'a': torch.zeros(1), 'n': 2}, copy=True)")
    worker.refuses("f.update()", "InvalidArgumentError", "'n' has to be replaced")
    assert worker("pair.a.item()") == 1


def test_copy_follows_a_name_that_is_no_snapshot(trainer, worker):
    trainer("x = rows(1); cudashare.publish('w', x)")
    worker.refuses("cudashare.follow('w')", "NotShareableError", "not a snapshot", "copy=True")
    worker("tree = rows(0); f = cudashare.follow('w', tree, copy=True)")
    trainer("seen(refill(x, 2))")
    assert worker("f.update(), seen(tree)") == (False, {1})
    trainer("cudashare.publish('w', x)")
    assert worker("f.update(timeout=10), seen(tree)") == (True, {2})


@on_host
def test_copy_converts_into_the_workers_dtype_through_a_wrapper_and_a_rename(trainer, worker):
    push = "cudashare.publish('w', nn.ModuleDict({'actor': Net(n)}), dtype='bfloat16', meta=n)"
    trainer(push, n=1.0)
    worker("""
        net = Net().double()
        rename = lambda key: key.removeprefix('actor.')
        f = cudashare.follow('w', nn.DataParallel(net), copy=True, rename=rename)
    """)
    trainer(push, n=2.0)
    assert worker("f.update(), values(net)['bias'], str(net.bias.dtype)")[1:] == (
        {2},
        "torch.float64",
    )
    assert worker("cudashare.info(f.value).meta") == 2.0


@on_sim
@pytest.mark.parametrize(
    ("env", "kind"),
    [({"CUDA_VISIBLE_DEVICES": "1"}, "CudaError"), ({"CUDASIM_LACKS": "vmm"}, "UnsupportedError")],
)
def test_copy_is_the_way_for_another_gpu_and_without_vmm(trainer, start, env, kind):
    worker = start(env=env)
    trainer(PUSH, n=1)
    worker.refuses("cudashare.follow('w')", kind, "copy=True")
    worker("tree = rows(0); f = cudashare.follow('w', tree, copy=True)")
    trainer(PUSH, n=2)
    assert worker("f.update(timeout=10), seen(tree)") == (True, {2})


@on_cuda
def test_a_snapshot_may_span_the_cpu_and_a_gpu_between_equal_pids(start):
    trainer, worker = start(container=True), start(container=True)
    push = "cudashare.publish('w', [filled(n), torch.tensor(n)], copy=True, readonly=True)"
    trainer(push, n=1)
    worker(FOLLOW)
    trainer(push, n=2)
    assert worker("f.update(timeout=10), peek(tree[0]), tree[1].item()") == (True, {2}, 2)
    # A container's process outlives the one that started it for a moment.
    trainer("cudashare.unpublish('w')")


ONWARD = {
    "share": "cudashare.open(cudashare.share(x))",
    "dumps": "pickle.loads(cudashare.dumps(x))",
    "install": "pickle.loads(ForkingPickler.dumps(x))",
}


@pytest.mark.parametrize("way", ONWARD)
def test_followed_tensors_go_onward_only_as_copies(trainer, start, way):
    worker = start()
    trainer(PUSH, n=1)
    worker(f"""
        import pickle, warnings
        from multiprocessing.reduction import ForkingPickler
        cudashare.multiprocessing.install()
        {FOLLOW}; x = tree['row1']
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            onward = {ONWARD[way]}
    """)
    assert "followed" in worker("str(caught[0].message)")
    worker.refuses("cudashare.share(x, copy=False)", "NotShareableError", "followed")
    worker.refuses("cudashare.share_memory_(x)", "NotShareableError", "opened from another")
    trainer(PUSH, n=2)
    assert worker("f.update(timeout=10), peek(x), peek(onward)") == (True, {2}, {1})


@on_gpu
def test_a_captured_graph_goes_on_with_the_new_weights(trainer, worker):
    push = "cudashare.publish('w', Net(n), dtype='float16')"
    trainer(push, n=1.0)
    worker("""
        net = Net(device='meta').requires_grad_(False)
        f = cudashare.follow('w', net)
        forward = lambda: net.weight.sum() + net.table.sum()
        forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = forward()
    """)
    for n in [2.0, 3.0, 4.0]:
        trainer(push, n=n)
        assert worker("f.update(timeout=10), graph.replay(), total.item()") == (True, None, 17 * n)


@on_host
def test_compiled_code_goes_on_with_the_new_weights_and_is_not_compiled_again(trainer, start):
    worker = start()
    push = (
        "net = nn.Linear(4, 1); cudashare.publish('w', net, copy=True); net(torch.ones(4)).item()"
    )
    wanted = trainer(push)
    worker("""
        graphs = []
        net = torch.compile(nn.Linear(4, 1), backend=lambda graph, _: graphs.append(0) or graph)
        f = cudashare.follow('w', net)
    """)
    assert worker("net(torch.ones(4)).item()") == wanted
    wanted = trainer(push)
    assert worker("f.update(), net(torch.ones(4)).item(), len(graphs)") == (True, wanted, 1)


@on_cuda
def test_an_update_during_a_capture_is_refused_and_loses_nothing(trainer, worker):
    trainer(PUSH, n=1)
    worker(FOLLOW)
    trainer(PUSH, n=2)
    worker("""
        torch.cuda.set_stream(side := torch.cuda.Stream())
        driver.call('cuStreamBeginCapture_v2', side.cuda_stream, driver.GLOBAL)
    """)
    worker.refuses("f.update(timeout=10)", "UnsupportedError", "captured")
    worker("driver.call('cuStreamEndCapture', side.cuda_stream, ctypes.byref(ctypes.c_void_p()))")
    assert worker("f.update(), seen(tree)") == (True, {2})


@on_host
def test_ctrl_c_and_close_end_a_wait_and_a_forked_child_is_told(trainer, worker):
    trainer(PUSH, n=1)
    worker(f"import signal, threading\n{FOLLOW}")
    worker("threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()\n" + INTERRUPTED)
    assert (
        worker("""
        if not (child := os.fork()):
            try:
                f.update()
            except cudashare.UnsupportedError:
                os._exit(seen(tree) != {1})
            os._exit(2)
        os.waitpid(child, 0)[1]
    """)
        == 0
    )
    closing = "threading.Timer(0.2, f.close).start(); f.update(timeout=None)"
    worker.refuses(closing, "ClosedError")


INTERRUPTED = """
try:
    f.update(timeout=None)
    raise AssertionError
except KeyboardInterrupt:
    pass
"""


@on_host
@pytest.mark.parametrize(
    ("call", "kind", "phrase"),
    [
        ("follow('absent', timeout=0.05)", "NotFoundError", "CUDASHARE_DIR"),
        ("follow('a*')", "InvalidArgumentError", "not a valid name"),
        ("follow('w', 5)", "InvalidArgumentError", "module or a tree"),
        ("follow('w', copy=True)", "InvalidArgumentError", "to fill"),
        ("follow('w', Net())", "InvalidArgumentError", "Not published"),
        ("follow('w', {'m': Net()})", "InvalidArgumentError", "ModuleDict"),
        ("follow('w', rows(0), rename=1)", "InvalidArgumentError", "function"),
        ("follow('w', rows(0, size=9))", "InvalidArgumentError", "has shape"),
        ("follow('w').update(timeout=-1)", "InvalidArgumentError", "timeout"),
    ],
)
def test_bad_arguments_are_named(trainer, worker, call, kind, phrase):
    trainer(PUSH, n=1)
    worker.refuses(f"cudashare.{call}", kind, phrase)


@on_host
@pytest.mark.parametrize("copy", [False, True])
def test_autocast_does_not_keep_the_old_weights(trainer, worker, copy):
    push = "cudashare.publish('w', {'weight': torch.full((1, 1), n)}, copy=True)"
    trainer(push, n=1.0)
    worker(
        "net = nn.Linear(1, 1, bias=False); f = cudashare.follow('w', net, copy=copy)", copy=copy
    )
    trainer(push, n=2.0)
    code = """
        with torch.no_grad(), torch.autocast('cpu'):
            found = net(torch.ones(1)).item(), f.update(), net(torch.ones(1)).item()
        found
    """
    assert worker(code) == (1, True, 2)


def test_copy_refreshes_an_attribute_that_it_gave_its_first_value(trainer, worker):
    trainer("cudashare.publish('w', Net(1.0), copy=True)")
    worker("net = Net(device='meta'); f = cudashare.follow('w', net, copy=True)")
    trainer("cudashare.publish('w', Net(2.0), copy=True)")
    assert worker("f.update(timeout=10), set().union(*values(net).values())") == (True, {2})


@on_host
@pytest.mark.parametrize("move", ["net.double()", "net.bias.data = net.bias.data.clone()"])
def test_a_module_that_has_moved_is_refused_and_can_follow_again(trainer, worker, move):
    version = trainer("cudashare.publish('w', Net(1.0), copy=True)")
    worker(f"net = Net(); f = cudashare.follow('w', net); {move}; None")
    trainer("cudashare.publish('w', Net(2.0), copy=True)")
    for _ in range(2):
        worker.refuses("f.update()", "InvalidArgumentError", "'bias'", "other memory")
    assert worker("f.version") == version
    assert worker("cudashare.follow('w', net); values(net)['bias']") == {2}


@on_host
def test_a_forked_child_keeps_its_version_and_its_exit_frees_that(trainer, start):
    worker = start()
    trainer(PUSH, n=1)
    worker(f"""
        {FOLLOW}
        theirs, ours = os.pipe()
        if not (child := os.fork()):
            os.read(theirs, 1)
            os._exit(min(seen(tree)))
    """)
    for n in range(2, 8):
        trainer(PUSH, n=n)
        assert worker("f.update(), time.sleep(0.05)")[0]
    assert worker("os.write(ours, b'.'); os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 1
    assert trainer("eventually(lambda: cudashare.stats()['exports'] == 1)")


@on_sim
def test_update_waits_for_the_callers_own_context_too(trainer, start, gate):
    worker = start()
    trainer(PUSH, n=1)
    worker("f = cudashare.follow('w', framework='dlpack')")
    trainer(PUSH, n=2)
    worker("""
        context = driver.get('cuCtxCreate_v2', 0, 0)
        hold(driver.get('cuStreamCreate', 1))
    """)
    assert gate.blocks(worker, "f.update(timeout=5)")
