"""Handles of torch's own sharing. The side that is "unmodified" makes no call of cudashare."""

import struct
import subprocess
from pathlib import Path

import pytest

from harness import machine
from harness.machine import VERSIONS, on_cuda, on_host, on_sim

EXPORT = """
    import pickle

    def export(x):
        storage = x._typed_storage()
        names = (
            "storage_device storage_handle storage_size_bytes storage_offset_bytes "
            "ref_counter_handle ref_counter_offset event_handle event_sync_required"
        )
        info = dict(zip(names.split(), storage._share_cuda_()), storage_cls=type(storage))
        info.update(tensor_size=x.size(), tensor_stride=x.stride(), dtype=x.dtype)
        info.update(tensor_offset=x.storage_offset(), requires_grad=x.requires_grad)
        return pickle.dumps(info)
"""
IMPORT = """
    import pickle
    from torch.multiprocessing import reductions

    def ours(message, kind=torch.Tensor, **changes):
        return cudashare.compat.rebuild_cuda_tensor(kind, **{**pickle.loads(message), **changes})

    def theirs(message):
        return reductions.rebuild_cuda_tensor(torch.Tensor, **pickle.loads(message))

    def count(message):
        info = pickle.loads(message)
        path = "/dev/shm" + info["ref_counter_handle"].decode()
        return int(numpy.fromfile(path, "int64")[8 + info["ref_counter_offset"]])
"""
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.fixture(scope="module")
def prepare():
    """Readies processes, and at last removes the counter files that a killed torch would leave."""
    pids = {}

    def prepare(process):
        process(EXPORT)
        pids[process(IMPORT + "\n    os.getpid()")] = process
        return process

    yield prepare
    for pid, process in pids.items():
        # A live torch aborts when it finds its file gone.
        process.kill()
        for file in Path("/dev/shm").glob(f"torch_{pid}_*"):
            file.unlink(missing_ok=True)


@pytest.fixture
def pair(borrow, prepare):
    def pair(first="default", second="default"):
        return prepare(borrow("owner", first)), prepare(borrow("reader", second))

    return pair


@on_cuda
@pytest.mark.parametrize(("first", "second"), [(a, b) for a in VERSIONS for b in VERSIONS])
def test_either_side_alone_makes_any_two_versions_agree(pair, first, second):
    producer, consumer = pair(first, second)
    message = producer("x = place(torch.arange(12.0)); v = x.view(3, 4).t()[1:]; export(v)")
    assert consumer("y = ours(message); facts(y)", message=message) == producer("facts(v)")
    consumer("write(y[0, :1], [50]); read(y)")
    assert producer("read(x)[1]") == 50
    assert consumer("count(message)") == 1
    assert consumer("del y; eventually(lambda: count(message) == 0)")

    code = "pickle.dumps(cudashare.compat.convert(pickle.loads(export(v)), to=version))"
    converted = producer(code, version=second)
    assert consumer("facts(theirs(message))", message=converted) == producer("facts(v)")
    assert consumer("count(message)") == 0


@on_sim
def test_torch_alone_cannot_open_a_later_handle(pair):
    producer, consumer = pair("2.5", "2.1")
    message = producer("export(filled(1))")
    assert "incorrect handle size" in consumer.error("theirs(message)", message=message).message
    assert consumer("peek(ours(message))") == {1}


@on_cuda
def test_one_dict_opens_a_thousand_times_and_its_counter_ends_at_zero(pair):
    producer, consumer = pair()
    consumer("peek(ours(message)); before = usage()", message=producer("x = filled(3); export(x)"))
    assert consumer("{value for _ in range(1000) for value in peek(ours(message))}") == {3}
    assert consumer("held = [ours(message) for _ in range(10)]; del held[1:]; count(message)") == 1
    assert consumer("del held; settled(), count(message)") == (True, 0)
    assert consumer("usage()['fds'] <= before['fds']")


REUSE = """
    del x
    torch.cuda.ipc_collect()
    others += [filled(9, 3 * MIB) for _ in range(8)]
    address in [other.data_ptr() for other in others]
"""


@on_cuda
@pytest.mark.parametrize("again", [False, True], ids=["first open", "after a release"])
def test_the_producer_reuses_the_memory_only_when_the_readers_stream_is_done(pair, again, gate):
    producer, consumer = pair()
    message = producer("x = filled(3, 3 * MIB); address = x.data_ptr(); export(x)")
    if again:
        assert consumer("ours(m); eventually(lambda: count(m) == 0)", m=message)
    consumer("y = ours(message)", message=message)
    assert not producer(REUSE, others=[])
    consumer("copy = filled(0, 3 * MIB); hold(); copy.copy_(y); del y")
    assert consumer("pending(), count(message)") == (True, 1)
    assert gate.peek(consumer, "copy") == {3}
    assert consumer("eventually(lambda: count(message) == 0)")
    assert producer(REUSE, x=None)


@on_cuda
def test_the_stream_waits_for_the_producers_event_and_the_call_does_not(pair, gate):
    producer, consumer = pair()
    consumer("first = ours(message); peek(first)", message=producer("x = filled(1); export(x)"))
    message = producer("hold(); export(fill(x, 2))")
    assert consumer("peek(ours(message, event_sync_required=False))", message=message) == {1}
    assert gate.peek(consumer, "ours(message)") == {2}


@on_cuda
def test_parameters_empty_tensors_and_positional_arguments_arrive_as_in_torch(pair):
    producer, consumer = pair()
    message = producer("x = torch.nn.Parameter(place(torch.ones(2))); export(x)")
    code = "[(type(y).__name__, y.requires_grad) for y in (ours(m), ours(m, torch.nn.Parameter))]"
    assert consumer(code, m=message) == [("Tensor", True), ("Parameter", True)]
    message = producer("export(torch.empty(0, 3, dtype=torch.int16, device='cuda'))")
    assert consumer("facts(ours(m))", m=message) == consumer("facts(theirs(m))")
    message = producer("pickle.dumps(reductions.reduce_tensor(filled(4))[1])")
    code = "peek(cudashare.compat.rebuild_cuda_tensor(*pickle.loads(m)))"
    assert consumer(code, m=message) == {4}


@on_cuda
def test_a_rebuilt_tensor_is_shared_onward_only_as_a_copy(pair):
    producer, consumer = pair()
    consumer("y = ours(message)", message=producer("x = filled(4); export(x)"))
    consumer.refuses("cudashare.share(y, copy=False)", "NotShareableError", "copy=True")
    found = "y = cudashare.open(t); peek(y), cudashare.info(y).reason"
    assert producer(found, t=consumer("cudashare.share(y)")) == ({4}, "imported memory")


@on_cuda
def test_what_cannot_be_opened_says_why_and_leaves_the_counter(pair):
    producer, consumer = pair()
    message = producer("x = filled(1); message = export(x); message")
    consumer("handle = pickle.loads(message)['storage_handle']", message=message)
    for change, kind, phrase in [
        ("storage_handle=handle[:30]", "BadTokenError", "30 bytes"),
        ("storage_handle=bytes(range(64))", "BadTokenError", "driver"),
        ("storage_handle='text'", "BadTokenError", "bytes"),
        ("storage_handle=b'\\x09c' + handle[-64:]", "ProtocolError", "version 9"),
        ("event_handle=b'short'", "BadTokenError", "event_handle"),
        ("ref_counter_handle=b'/../x'", "BadTokenError", "counter"),
        ("ref_counter_offset=10000", "BadTokenError", "counter"),
        ("tensor_size=(4097,)", "InvalidArgumentError", "tensor_size"),
        ("tensor_offset=-1", "InvalidArgumentError", "tensor_offset"),
        ("storage_offset_bytes=1 << 40", "InvalidArgumentError", "outside"),
        ("storage_device='cpu'", "InvalidArgumentError", "storage_device"),
        ("dtype=torch.qint8", "UnsupportedError", "qint8"),
    ]:
        consumer.refuses(f"ours(message, {change})", kind, phrase)
    producer.refuses("ours(message)", "NotShareableError", "this process")
    assert consumer("settled(), count(message), peek(ours(message))") == (True, 1, {1})


@on_cuda
@pytest.mark.parametrize("version", ["2.5", "2.11", "2.16"])
def test_expandable_segments_open_in_any_torch_until_the_producer_exits(
    borrow, spawn, prepare, backend, version
):
    producer = prepare(spawn(version, env=EXPANDABLE))
    consumer = prepare(borrow("reader", "2.1" if backend == "sim" else version))
    messages = producer("[export(x) for x in (filled(1), filled(2, 50 * MIB), filled(3, 2 * MIB))]")
    opened = consumer("[peek(ours(m)) for m in messages]", messages=messages)
    assert opened == [{1}, {2}, {3}]
    assert consumer("eventually(lambda: not any(map(count, messages)))")

    convert = "pickle.dumps(cudashare.compat.convert(pickle.loads(export(filled(4))), to=version))"
    producer.refuses(convert, "UnsupportedError", "expandable_segments:False", version="2.3")
    for other in ["2.5", "2.16"] if backend == "sim" else [version]:
        message = producer(convert, version=other)
        assert prepare(borrow("owner", other))("peek(theirs(m))", m=message) == {4}
    producer.exit()
    consumer.refuses("ours(messages[1])", "NotFoundError", "exited")


@on_sim
def test_the_gpu_is_found_under_another_order_and_exit_releases_the_counter(pair, spawn):
    producer, _ = pair()
    message = producer("x = filled(6); list(reductions.reduce_tensor(x)[1][7:])")
    code = """
        size, rest = (4096,), (0, *message[:3], False, *message[4:])
        y = cudashare.compat.rebuild_cuda_tensor(None, size, (1,), 0, None, "uint8", *rest)
        y.device, peek(y)
    """
    blind = spawn(None, env={"CUDA_VISIBLE_DEVICES": "1"})
    blind.refuses(code, "CudaError", "CUDA_VISIBLE_DEVICES", message=message)
    swapped = spawn(None, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    assert swapped(code, message=message) == ("cuda:1", {6})
    counter = Path("/dev/shm" + message[4].decode())

    def count():
        return struct.unpack_from("q", counter.read_bytes(), 64 + 8 * message[5])[0]

    swapped("ctypes.pythonapi.Py_IncRef(ctypes.py_object(y))")
    assert (count(), swapped.exit(), count()) == (1, 0, 0)


@on_sim
def test_a_reader_with_another_dev_shm_is_told_the_remedy(pair, spawn):
    producer, _ = pair()
    message = producer("x = filled(6); list(reductions.reduce_tensor(x)[1][6:])")
    own_shm = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    code = "cudashare.compat.rebuild_cuda_tensor(None, (4096,), (1,), 0, None, 'uint8', *message)"
    reader = spawn(None, container=True, wrapper=own_shm)
    reader.refuses(code, "NotShareableError", "--ipc=host", message=message)


@on_host
def test_convert_needs_no_torch_and_changes_only_a_copys_handle(borrow):
    bare, raw = borrow("owner", None), bytes(range(64))
    info = {"storage_handle": b"\x03c" + raw, "dtype": "torch.float32", "mine": 1}
    convert = "cudashare.compat.convert(info, to)"
    for to, prefix in [("2.1", b""), ("2.5.1+cu124", b"\x01c"), ("2.11", b"\x02c")]:
        assert bare(convert, info=info, to=to) == {**info, "storage_handle": prefix + raw}
    assert bare("info") == info
    assert bare(convert, info=(0, raw, *[0] * 6), to="2.16") == (0, b"\x03c" + raw, *[0] * 6)
    bare.refuses(convert, "InvalidArgumentError", "version", info=info, to=2.1)
    bare.refuses(convert, "InvalidArgumentError", "storage_handle", info={}, to="2.1")
    bare.refuses(convert, "UnsupportedError", "uint16", info={**info, "dtype": "uint16"})


@on_cuda
def test_the_example_works_after_changing_one_import(backend):
    have = machine.interpreters()
    producer, consumer = (
        have.get(v) or machine.python(machine.default_version()) for v in ("2.5", "2.1")
    )
    command = [
        *machine.prefix(backend),
        producer,
        machine.ROOT / "examples/torch_handles.py",
        consumer,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    # Torch warns at exit if a counter was not released.
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("opened [0.0, 1.0, 2.0, 3.0]\n")
