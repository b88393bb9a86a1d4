"""`share_memory_` gives storages our memory in place, or refuses and changes nothing."""

import pytest

from harness.machine import VERSIONS, on_cuda, on_host

# `plain` is torch's own memory. `is_reused` takes the next block of ours, and overwrites it.
START = """
    move = cudashare.share_memory_
    def plain(value=1, size=4096):
        return torch.full([size], value, dtype=torch.uint8).to(DEVICE)
    def addresses(*xs):
        return [x.data_ptr() for x in xs]
    def is_reused(address, size):
        return fill(ours(size), 9).data_ptr() == address
"""
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}


@pytest.fixture
def owner(owner):
    owner(START)
    return owner


def moves_and_is_shared_in_place(owner, reader):
    owner(f"{START}    x = plain(); tail = x[100:]; old = x.data_ptr(); assert move(x) is x")
    assert owner("x.data_ptr() != old, tail.data_ptr() - x.data_ptr()") == (True, 100)
    assert owner("old = x.data_ptr(); move([x, tail]); x.data_ptr() == old")
    reader("y = cudashare.open(token)", token=owner("cudashare.share(x, copy=False)"))
    assert reader("peek(y)") == {1}
    reader("peek(fill(y, 2)); del y")
    assert owner("peek(tail)") == {2}
    assert owner("del x, tail; settled(10)")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_storage_moves_once_and_its_views_follow(borrow, model, version):
    moves_and_is_shared_in_place(borrow("owner", version), model)


@on_cuda
def test_it_needs_no_shim(without_shim, model):
    owner = without_shim()
    moves_and_is_shared_in_place(owner, model)
    owner("x = plain(); token = cudashare.share(x); y = cudashare.open(cudashare.share(ours()))")
    owner.refuses("move(x)", "NotShareableError", "shared in place already")
    assert owner("move(y) is y and not loaded_shims()")


@pytest.mark.parametrize("version", ["2.1", "default"])
@on_cuda
def test_moved_memory_crosses_equal_pids_in_place(spawn, version):
    owner, reader = spawn(version, container=True), spawn(None, container=True)
    assert owner("os.getpid()") == reader("os.getpid()")
    token = owner(f"{START}    kept = plain(); cudashare.share(kept, copy=False)")
    assert "NotShareableError" in reader.error("cudashare.open(token)", token=token).kinds
    owner("cudashare.revoke(token); del kept", token=token)
    moves_and_is_shared_in_place(owner, reader)


@on_host
def test_a_module_trains_on_with_its_optimiser_and_its_graph(owner):
    owner(
        """
        import copy
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        net[1].weight = net[0].weight
        net.register_buffer("hidden", torch.ones(2), persistent=False)
        twin = copy.deepcopy(net)
        nets = [(n, torch.optim.SGD(n.parameters(), 0.1, momentum=0.9)) for n in (net, twin)]
        for step in range(3):
            losses = [n(torch.ones(3)).square().sum() for n, _ in nets]
            assert step != 1 or move(net) is net
            for loss, (_, optimiser) in zip(losses, nets):
                optimiser.zero_grad(); loss.backward(); optimiser.step()
        same = lambda a, b: a.keys() == b.keys() and all(torch.equal(a[k], b[k]) for k in a)
        """
    )
    assert owner("same(net.state_dict(), twin.state_dict()) and net[1].weight is net[0].weight")
    owner("cudashare.revoke(cudashare.share(net, copy=False))")
    owner.refuses("cudashare.share(twin, copy=False)", "NotShareableError")


def test_a_moved_tensor_is_saved_and_copied_as_ever_but_not_resized(owner):
    owner("import copy, io; x, _ = move([plain(3), plain(4)]); file = io.BytesIO()")
    owner("torch.save(x, file); file.seek(0); loaded, clone = torch.load(file), copy.deepcopy(x)")
    assert owner("fill(x, 5); peek(loaded), peek(clone)") == ({3}, {3})
    assert owner("loaded.untyped_storage().nbytes()") == 4096
    assert "not resizable" in owner.error("x.untyped_storage().resize_(0)").message
    assert owner("peek(x)") == {5}


def test_many_storages_take_few_segments(owner):
    owner("assert settled(10); xs = [plain(n, n * 9 + 1) for n in range(200)]")
    owner("xs += [plain(n, MIB + 1) for n in range(200, 240)]; assert move(xs)")
    assert owner("cudashare.stats()['segments']") == 2
    assert owner("[peek(x) for x in xs]") == [{n} for n in range(240)]
    assert owner("all(x.data_ptr() % 512 == 0 for x in xs)")


@on_cuda
def test_torchs_memory_goes_back_to_the_gpu_as_it_moves(owner):
    owner(
        """
        import threading
        assert settled(10); gc.collect(); torch.cuda.empty_cache()
        xs = [torch.empty(40 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(8)]
        # Torch's falls and ours rises, so this order never counts a storage twice.
        total = lambda: cudashare.stats()["segment_bytes"] + torch.cuda.memory_reserved()
        totals, mover = [total()], threading.Thread(target=move, args=[xs])
        mover.start()
        while mover.is_alive():
            totals.append(total())
        """
    )
    assert owner("max(totals) - totals[0] <= 40 * MIB, total() - totals[0]") == (True, 0)
    assert owner("cudashare.stats()['segment_bytes'] // MIB") == 320


@on_cuda
def test_it_follows_the_current_stream_and_is_finished_when_it_returns(owner, gate):
    owner("x, side = plain(), torch.cuda.Stream(); peek(x); move(plain()); assert calm()")
    owner("torch.cuda.set_stream(side); hold(); fill(x, 2)")
    owner.start("move(x); idle = not pending()")
    assert not owner.channel.poll(0.5)
    gate.open()
    owner.result()
    assert owner("idle, peek(x, torch.cuda.default_stream().cuda_stream or 1)") == (True, {2})


@on_cuda
def test_a_signal_ends_the_wait_and_leaves_the_storage_as_it_was(owner, gate):
    owner("x = plain(); old = x.data_ptr(); move(plain()); assert calm(); hold()")
    owner("import signal; before = signal.signal(signal.SIGALRM, lambda *_: move(x))")
    owner.refuses(
        "signal.setitimer(signal.ITIMER_REAL, 0.3); move(x)", "UnsupportedError", "within itself"
    )
    gate.open()
    assert owner("signal.signal(signal.SIGALRM, before); x.data_ptr() == old")
    assert owner("move(x).data_ptr() != old and peek(x)") == {1}


def keeps_record_stream(owner, gate, record):
    owner(f"{START}    SIZE = 7 * MIB; x = move(plain(1, SIZE)); address = x.data_ptr()")
    owner(f"side = torch.cuda.Stream(); hold(side.cuda_stream); {record}; del x")
    is_kept = not owner("time.sleep(0.1); is_reused(address, SIZE)")
    gate.open()
    owner("side.synchronize(); assert settled(10)")
    return is_kept


@pytest.mark.parametrize("record", ["x.record_stream(side)", "None"], ids=["recorded", "control"])
@pytest.mark.parametrize("version", ["2.1", "default", "2.16"])
@on_cuda
def test_torchs_record_stream_goes_on_protecting_it(borrow, gate, version, record):
    assert keeps_record_stream(borrow("owner", version), gate, record) == (record != "None")


@on_cuda
def test_memory_of_cuda_malloc_async_moves_and_keeps_record_stream(spawn, model, gate):
    owner = spawn(env=ASYNC)
    assert keeps_record_stream(owner, gate, "x.record_stream(side)")
    moves_and_is_shared_in_place(owner, model)


def refuses_and_moves_nothing(owner, phrase, kind="NotShareableError"):
    owner("first, last = plain(), plain(); before = addresses(first, last)")
    owner.refuses("move([first, x, last])", kind, phrase)
    assert owner("addresses(first, last) == before")


@pytest.mark.parametrize(
    ("share", "end"),
    [
        ("token = cudashare.share(x[1:])", "cudashare.revoke(token)"),
        ("cudashare.publish('moved', x)", "cudashare.unpublish('moved')"),
        ("y = cudashare.open(cudashare.share(x))", "del y"),
    ],
)
@on_cuda
def test_a_storage_is_refused_for_as_long_as_it_is_shared_in_place(owner, share, end):
    owner(f"x = plain(); old = x.data_ptr(); {share}; None")
    refuses_and_moves_nothing(owner, "shared in place already")
    assert owner(f"{end}; move(x).data_ptr() != old")


@pytest.mark.parametrize("give", ["cudashare.share(x, copy=True)", "writer.send(x)"])
@on_cuda
def test_a_storage_that_was_only_copied_from_moves(owner, give):
    owner(f"x, writer = plain(), cudashare.Writer('cam'); busy(50); sent = {give}; move(x); None")
    owner("cudashare.revoke(sent) if isinstance(sent, str) else None")


@on_cuda
def test_a_storage_that_has_gone_through_a_queue_is_refused(spawn):
    owner = spawn()
    owner(f"{START}    from multiprocessing.reduction import ForkingPickler as P")
    owner("cudashare.multiprocessing.install(); x = plain(); P.loads(P.dumps(x)); None")
    refuses_and_moves_nothing(owner, "queue")
    assert owner("x = move(plain()); P.loads(P.dumps(x)).data_ptr() == move(x).data_ptr()")


def test_what_was_opened_from_another_process_is_refused(owner, camera):
    owner("x = cudashare.open(token)", token=camera("cudashare.share(ours())"))
    refuses_and_moves_nothing(owner, "opened from another process")


@pytest.mark.parametrize("version", VERSIONS)
@on_cuda
def test_what_torch_has_sent_received_or_pinned_is_refused(borrow, version):
    owner, reader = borrow("owner", version), borrow("reader")
    fields = owner(f"{START}    x = plain(); x.untyped_storage()._share_cuda_()")
    refuses_and_moves_nothing(owner, "torch's own sharing")
    owner("torch.UntypedStorage._release_ipc_counter_cuda(*fields[4:6])", fields=fields)
    owner("x = torch.ones(3).pin_memory()")
    refuses_and_moves_nothing(owner, "pinned")
    if version == "2.1":
        fields = owner("x = plain(); x.untyped_storage()._share_cuda_()")
        reader(f"{START}    x = plain()")
        reader("x.set_(torch.UntypedStorage._new_shared_cuda(*fields)); None", fields=fields)
        refuses_and_moves_nothing(reader, "opened from another process")


@pytest.mark.parametrize(
    ("x", "phrase"),
    [
        ("torch.ones(3).share_memory_()", "torch's shared memory"),
        ("numpy.ones(3)", "numpy.ndarray"),
        ("torch.ones(3, device='meta')", "meta"),
        ("torch.ones(3); x = x, torch.from_dlpack(x[1:])", "overlaps"),
    ],
)
@on_host
def test_what_cannot_follow_is_refused(owner, x, phrase):
    owner(f"x = {x}")
    refuses_and_moves_nothing(owner, phrase)


@on_cuda
def test_a_wrapped_pointer_is_refused(owner):
    owner("base = plain(); x = cudashare.from_pointer(base.data_ptr(), 9, 'uint8')")
    refuses_and_moves_nothing(owner, "copy=True")


@on_cuda
def test_a_graph_capture_is_refused_and_survives(owner):
    owner("x, side = plain(), torch.cuda.Stream(); old = x.data_ptr(); torch.cuda.set_stream(side)")
    owner("driver.enter(0); driver.call('cuStreamBeginCapture_v2', side.cuda_stream, 0)")
    owner.refuses("move(x)", "UnsupportedError", "CUDA graph")
    owner("driver.call('cuStreamEndCapture', side.cuda_stream, ctypes.byref(ctypes.c_void_p()))")
    assert owner("x.data_ptr() == old")


@on_cuda
def test_memory_of_ours_stays_where_it_is(spawn):
    owner = spawn()
    owner(f"{START}    with cudashare.pool(): pooled = plain()")
    owner("xs = [pooled, ours(), plain()[:0].clone(), cudashare.empty(2, framework='dlpack')]")
    assert owner(
        "cudashare.share(xs); addresses(*xs) == addresses(*move({'xs': xs, 'n': 1})['xs'])"
    )


@pytest.mark.parametrize("version", VERSIONS)
@on_host
def test_a_numpy_array_keeps_the_old_bytes_with_a_warning(borrow, version):
    owner = borrow("owner", version)
    owner(
        f"""{START}
    import warnings
    def warnings_of(x):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            move(x)
        return [w.category.__name__ for w in caught if "NumPy" in str(w.message)]
    def is_mapped(address):
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "cudashare" not in line]
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)
    # So large that malloc unmaps it when it is freed.
    x, y = plain(1, 40 * MIB), plain(1, 40 * MIB); old = addresses(x, y)
    """
    )
    owner("array = x.numpy(); y.numpy(); None")
    assert owner("warnings_of(x), warnings_of([y, y[1:]])") == (["RuntimeWarning"], [])
    assert owner("list(map(is_mapped, old)), int(array[0])") == ([True, False], 1)
    assert owner("del x, array; eventually(lambda: not is_mapped(old[0]))")


@on_host
def test_a_forked_child_has_the_same_memory(spawn):
    owner = spawn()
    owner(f"{START}    x = move(plain())\n    if not os.fork(): fill(x, 2); os._exit(0)")
    assert owner("os.wait(); peek(x)") == {2}


@on_host
def test_a_forked_child_keeps_its_bytes_after_the_parent_drops_the_tensor(spawn):
    owner = spawn()
    owner(f"{START}    assert is_reused(move(plain()).data_ptr(), 4096)")
    owner(
        """
        xs, (wait, go) = [move(plain()), filled(1)], os.pipe()
        if not os.fork():
            os.read(wait, 1); os._exit(max(peek(xs[0]) | peek(xs[1])))
        del xs; others = [filled(9) for _ in range(4)]; os.write(go, b".")
        """
    )
    assert owner("os.waitstatus_to_exitcode(os.wait()[1])") == 1


@on_host
def test_a_parent_that_forks_often_piles_up_no_segments(spawn):
    code = """
        counts, kept = [], ours()
        for _ in range(40):
            xs = ours(3 * MIB), ours()
            os.fork() or os._exit(0)
            os.wait(); del xs; counts.append(cudashare.stats()["segments"])
        max(counts)
    """
    assert spawn(None)(code) == 2


@on_host
def test_a_forked_child_is_told_why_it_cannot_share_in_place(spawn):
    code = """
        x = cudashare.share_memory_(torch.ones(3))
        if not os.fork():
            try:
                cudashare.share(x, copy=False)
            finally:
                os._exit("inherited through fork" in str(sys.exc_info()[1]))
        os.waitstatus_to_exitcode(os.wait()[1])
    """
    assert spawn()(code) == 1


@pytest.mark.parametrize("version", ["2.1", "default"])
@on_cuda
def test_a_storage_that_another_thread_resizes_meanwhile_is_refused(borrow, gate, version):
    owner = borrow("owner", version)
    owner(f"{START}    x, y = plain(1), plain(2); old = addresses(x, y); move(plain())")
    owner(
        """
        import threading
        def resize():
            global is_kept
            # The copy is queued once the source is pinned.
            eventually(lambda: cudashare._core._Pin.is_on(x.untyped_storage()._cdata))
            x.untyped_storage().resize_(0)
            is_kept = torch.empty_like(y).data_ptr() != old[0] and torch.cuda.memory_allocated()
            open_gate()
        assert calm(); gc.collect(); before = torch.cuda.memory_allocated()
        hold(); thread = threading.Thread(target=resize); thread.start()
        """
    )
    owner.refuses("move([x, y])", "NotShareableError", "another thread")
    assert owner("thread.join(); is_kept - before, torch.cuda.memory_allocated() - before") == (
        0,
        -4096,
    )
    assert owner("x.untyped_storage().nbytes(), y.data_ptr() == old[1], peek(y)") == (0, True, {2})


@on_host
def test_a_storage_on_its_way_into_a_torch_queue_stays_whole(spawn):
    code = f"""{START}
    import contextlib
    queue, seen = torch.multiprocessing.Queue(), []
    for step in range(8):
        # So large that malloc unmaps it when it is freed.
        x = plain(1, 40 * MIB); queue.put(x); time.sleep(step / 1000)
        with contextlib.suppress(cudashare.Error):
            move(x)
        queue.get()[0] = 3
        seen.append((int(x[0]), int(x[1:].min()), int(x[1:].max())))
    seen
    """
    assert spawn()(code) == [(3, 1, 1)] * 8


@pytest.mark.parametrize("version", VERSIONS)
@on_host
def test_only_an_array_warns_and_it_does_so_before_anything_moves(borrow, version, tmp_path):
    owner = borrow("owner", version)
    owner(
        f"""{START}
    import warnings
    def strictly(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            move(x)
    net = torch.nn.Linear(4, 4); torch.save(net.state_dict(), path)
    state = torch.load(path, weights_only=True); net.load_state_dict(state, assign=True)
    strictly(net), strictly(torch.from_numpy(numpy.ones(6)).view(2, 3))
    """,
        path=str(tmp_path / "state.pt"),
    )
    assert owner("cudashare.info(state).route") == "host"
    for source in "plain()", "torch.load(path, weights_only=True)['bias']":
        owner(f"x, y = {source}, plain(); array = x.numpy(); old = addresses(x, y)")
        assert "RuntimeWarning" in owner.error("strictly([y, x])").kinds
        assert owner("addresses(x, y) == old")


@on_host
def test_kept_bytes_go_with_their_own_storage(owner):
    owner(
        """
        import warnings, weakref
        source = numpy.ones(9); x, y = torch.from_numpy(source), plain()
        array, source = x.numpy(), weakref.ref(source)
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always"); move([x, y])
        """
    )
    assert owner("del x; time.sleep(0.1); source() is not None")
    assert owner("del array; eventually(lambda: source() is None)")


@on_host
def test_a_mapped_file_moves_only_if_it_is_private(owner, tmp_path):
    (tmp_path / "file").write_bytes(bytes([7] * 64))
    mapped = "torch.from_file(path, {}, 64, dtype=torch.uint8)"
    owner(f"x = {mapped.format(True)}", path=str(tmp_path / "file"))
    refuses_and_moves_nothing(owner, "shared file")
    assert owner(f"x = move({mapped.format(False)}); peek(x), cudashare.info(x).route") == (
        {7},
        "host",
    )


@on_cuda
def test_registered_memory_is_refused_and_asking_starts_no_cuda(spawn):
    owner = spawn()
    owner(START)
    owner("count = lambda: driver.status('cuDeviceGetCount', ctypes.byref(ctypes.c_int()))")
    assert owner("count(); move(torch.ones(3)); count()") == "NOT_INITIALIZED"
    owner("x = torch.ones(MIB); driver.enter(0)")
    owner("driver.call('cuMemHostRegister_v2', x.data_ptr(), 4 * MIB, 0)")
    refuses_and_moves_nothing(owner, "pinned")
    owner("driver.call('cuMemHostUnregister', x.data_ptr()); move(x); None")
