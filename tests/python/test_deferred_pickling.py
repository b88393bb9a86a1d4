"""After `install()`, routes that pickle on a thread of their own act as if they did at the call."""

import pytest

from harness.machine import on_cuda

pytestmark = on_cuda
SETUP = """
    import concurrent.futures, functools, multiprocessing, queue as queues, threading, types

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.children"])
    cudashare.multiprocessing.install()
    pool, executor = context.Pool(1), concurrent.futures.ProcessPoolExecutor(1, context)
    plain, joinable = context.Queue(), context.JoinableQueue()

    class Jam:
        '''Stops the threads that pickle, until `go` is set.'''

        def __init__(self):
            self.go = threading.Event()
            pool.apply_async(id, (self,)), executor.submit(id, self)
            plain.put(self), joinable.put(self)

        def __reduce__(self):
            if threading.current_thread() is not threading.main_thread():
                self.go.wait(60)
            return int, ()

    def hooked(route, name):
        return getattr(route, name)

    def bare(route, name):
        return functools.partial(getattr(type(route), name).__wrapped__, route)

    def received(queue):
        while (item := queue.get(timeout=60)) == 0:
            pass
        return peek(item.row)

    def send(route, x, call=hooked):
        '''Returns a function that waits for the bytes that the receiver saw.'''
        if route in ("plain", "joinable"):
            call(globals()[route], "put")(types.SimpleNamespace(row=x))
            return lambda: received(globals()[route])
        if route == "submit":
            return call(executor, "submit")(peek, x=x).result
        if route == "apply_async":
            return call(pool, route)(peek, (x,)).get
        if route == "function":
            result = call(pool, "map_async")(functools.partial(peek, x), [None] * 3, 1)
            return lambda: set.union(*result.get())
        if route in ("map_async", "starmap_async"):
            result = call(pool, route)(peek, [(x,) if "star" in route else x] * 3)
            return lambda: set.union(*result.get())
        results = call(pool, route)(peek, [x] * 3, 2)
        return lambda: set.union(*results)
"""
ROUTES = ["plain", "joinable", "submit", "apply_async", "function"]
ROUTES += ["map_async", "starmap_async", "imap", "imap_unordered"]
SNAPSHOTS = "cudashare.multiprocessing.install(copy=True)"


@pytest.fixture
def parent(borrow):
    process = borrow("parent")
    process(SETUP)
    yield process
    process(
        "pool.terminate(); executor.shutdown(cancel_futures=True); plain.close(); joinable.close()"
    )


def test_a_snapshot_is_taken_at_the_call(parent):
    parent(SNAPSHOTS)
    code = """
        x, jam = filled(1), Jam()
        results = {route: send(route, x, call) for route in routes}
        peek(fill(x, 2)), jam.go.set()
        {route: result() for route, result in results.items()}
    """
    parent("call = hooked")
    assert parent(code, routes=ROUTES) == {route: {1} for route in ROUTES}
    # The control.
    parent("call = bare")
    assert parent(code) == {route: {2} for route in ROUTES}
    assert parent("del x, results; settled(10)")


def test_a_storage_may_be_resized_right_after_the_call(parent):
    code = """
        x, jam = filled(1), Jam()
        results = {route: send(route, x) for route in routes}
        x.untyped_storage().resize_(0), peek(other := filled(2)), jam.go.set()
        {route: result() for route, result in results.items()}
    """
    assert parent(code, routes=ROUTES) == {route: {1} for route in ROUTES}
    # The control: this is what a later thread would find.
    parent.refuses("plain.put(x)", "NotShareableError", "resized")


def test_a_queue_that_reports_its_own_errors_takes_snapshots_too(parent):
    parent(SNAPSHOTS)
    code = """
        class Loud(multiprocessing.queues.Queue):
            _on_queue_feeder_error = staticmethod(print)

        loud, x, jam = Loud(ctx=context), filled(1), Jam()
        loud.put(jam), loud.put(types.SimpleNamespace(row=x)), peek(fill(x, 2)), jam.go.set()
        received(loud)
    """
    assert parent(code) == {1}


def test_items_that_are_drawn_from_one_buffer_are_each_a_snapshot(parent):
    parent(SNAPSHOTS)
    code = """
        x = filled(0)
        calls = functools.partial(executor.map, chunksize=3), pool.map
        calls += (functools.partial(pool.imap, chunksize=3),)
        [list(call(peek, (fill(x, n) for n in range(4)))) for call in calls]
    """
    assert parent(code) == [[{0}, {1}, {2}, {3}]] * 3


def test_each_route_follows_the_stream_that_was_current_for_the_call(parent, gate):
    parent("x, side = filled(1), torch.cuda.Stream()")
    # The receivers keep their mappings, which they could not close behind the gate.
    parent(
        "pool.apply(setattr, (peek, 'kept', x)); executor.submit(setattr, peek, 'kept', x).result()"
    )
    late = """
        with torch.cuda.stream(side):
            peek(fill(x, 1)), hold(), fill(x, 2)
            result = {}
        result()
    """
    for route in ROUTES:
        assert gate.blocks(parent, late.format("send(route, x)"), route=route) == {2}, route
    assert gate.blocks(parent, late.format("pool.imap(peek, iter([x])).next")) == {2}
    # The control.
    assert parent(late.format("send('apply_async', x, bare)")) == {1}
    gate.open()


def test_an_executors_result_is_finished_for_any_stream(parent, gate):
    parent("from harness import children; side = torch.cuda.Stream()")
    code = "x = executor.submit(children.slowly, 2).result(); peek(x, side.cuda_stream)"
    assert gate.blocks(parent, code) == {2}
    # The control.
    parent("y = cudashare.open(executor.submit(children.late_token).result())")
    parent.refuses("cudashare.wait(y, timeout=0)", "TimeoutError")


def test_an_item_that_does_not_pickle_is_reported_as_ever_and_holds_nothing(parent):
    parent(SNAPSHOTS)
    parent("bad = [filled(1), threading.Lock()]")
    for code in "executor.submit(id, bad).result()", "pool.apply(id, [bad])", "pool.map(id, bad)":
        assert "lock" in parent.error(code).message
    code = """
        import io
        with contextlib.redirect_stderr(io.StringIO()) as said:
            plain.put(bad), plain.put(5)
            got = plain.get(timeout=10)
        got, "lock" in said.getvalue()
    """
    assert parent(code) == (5, True)
    assert parent("del bad; settled()")


def test_put_raises_if_it_cannot_take_the_snapshot(parent):
    parent(SNAPSHOTS)
    parent("x = filled(1); x.untyped_storage().resize_(16); 0")
    parent.refuses("plain.put(x)", "NotShareableError")
    assert parent("plain.put(5); plain.get(timeout=10)") == 5


def test_what_finds_no_room_or_is_cancelled_holds_nothing(parent):
    parent(SNAPSHOTS)
    code = """
        small, x, jam = context.Queue(1), filled(1), Jam()
        small.put(0)
        futures = [executor.submit(peek, x) for _ in range(5)]
        futures[-1].cancel()
        shared = torch.ones(1).share_memory_()
        time.sleep(0.1)
        before = usage()["fds"]
        for _ in range(50):
            with contextlib.suppress(queues.Full):
                small.put_nowait([x, shared])
        grown = usage()["fds"] - before
        jam.go.set()
        grown < 25, [future.result() for future in futures[:-1]], settled(10)
    """
    assert parent(code) == (True, [{1}] * 4, True)


def test_a_put_that_waits_for_room_takes_its_snapshot_before_it_returns(parent):
    parent(SNAPSHOTS)
    code = """
        small, x, got = context.Queue(1), filled(0), []
        items = (small.get(timeout=60) for _ in range(20))
        thread = threading.Thread(target=got.extend, args=[items])
        thread.start()
        for n in range(20):
            small.put(fill(x, n))
        fill(x, 99), thread.join()
        [peek(y) for y in got]
    """
    assert parent(code) == [{n} for n in range(20)]


def test_items_with_no_gpu_tensor_and_thread_pools_are_left_alone(parent):
    parent(SNAPSHOTS)
    code = """
        jam, item, x = Jam(), [torch.ones(2)], filled(1)
        plain.put(item)
        was_moved = item[0].is_shared()
        jam.go.set()
        with multiprocessing.pool.ThreadPool(1) as threads:
            is_same = threads.apply(id, (x,)) == id(x) and threads.map(id, [x]) == [id(x)]
        was_moved, plain.get(timeout=10), plain.get(timeout=10)[0].tolist(), is_same
    """
    assert parent(code) == (False, 0, [1, 1], True)
