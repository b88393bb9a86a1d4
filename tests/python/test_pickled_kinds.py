"""Each kind of object, from the real packages, through `dumps` and through an installed queue."""

import contextlib
import os
import re

import pytest

from harness.packages import objects
from harness.process import Process

SETUP = """
    import multiprocessing, pickle, warnings
    from harness.kit import *
    from harness.pickled import *

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", cudashare.CopyWarning)
    cudashare.multiprocessing.install()
    # Torch's own way for CPU tensors is between the processes of one family.
    multiprocessing.current_process().authkey = key
    queue = multiprocessing.get_context("fork").Queue()

    def queued(x, copy=False):
        '''What `get` would load.'''
        cudashare.multiprocessing.install(copy=copy)
        queue.put(x)
        assert queue._reader.poll(10)
        return queue._reader.recv_bytes()

    ways = {"dumps": cudashare.dumps, "queue": queued, "snapshots": lambda x: queued(x, True)}
"""
each_way = pytest.mark.parametrize("way", ["dumps", "queue"])


@pytest.fixture(scope="module", params=["host", "sim", "gpu"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def pair(backend):
    """Importing the packages takes many seconds, so these two serve every test."""
    env = {**objects(), "KIT_DEVICE": "cpu" if backend == "host" else "cuda", "KIT_TORCH": "2.11"}
    key, maker = os.urandom(16), "cuda" if backend == "gpu" else "cpu"
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(Process(backend, "2.11", env=env)) for _ in range(2)]
        for process in both:
            process.start(SETUP, unanswered=True, key=key, maker=maker)
        # The reader must import the rest as it loads. This only lets the two overlap.
        both[1].start("import torchao, transformers.modeling_outputs", unanswered=True)
        yield both


@pytest.mark.parametrize("way", ["dumps", "queue", "snapshots"])
def test_each_kind_arrives_whole_and_from_a_gpu_in_the_same_memory(pair, backend, way):
    sender, reader = pair
    sender("kinds = {**of_torch(), **of_packages(maker)}")
    sent = sender("{name: ways[way](x) for name, x in kinds.items()}", way=way)
    reader("kinds = {name: pickle.loads(data) for name, data in sent.items()}", sent=sent)
    expected, got = (process("{n: anatomy(x) for n, x in kinds.items()}") for process in pair)
    for name in sent:
        assert got[name] == expected[name], name
    assert reader("(four := kinds['Params4bit']).weight.module is four")
    assert not [name for name, data in sent.items() if b"rebuild_cuda_tensor" in data]
    if way != "dumps":
        # An earlier release has this module alone.
        assert set(re.findall(rb"cudashare\.\w+", b" ".join(sent.values()))) <= {
            b"cudashare._reduction"
        }
    assert sender("scribbled(kinds)") == set()
    reader("scribble(kinds)")
    if backend != "host":
        assert sender("scribbled(kinds)") == (set() if way == "snapshots" else set(sent))


@each_way
def test_a_quantised_layer_computes_what_it_did(pair, backend, way):
    if backend == "sim":
        pytest.skip("the simulator runs no kernel")
    sender, reader = pair
    run = "{n: f(torch.ones(2, 64, device=DEVICE)).tolist() for n, f in kinds.items()}"
    # Before its first call and after, since bitsandbytes then moves a layer's scales.
    sender("kinds = layers(maker)")
    for _ in range(2):
        reader("kinds = pickle.loads(data)", data=sender("ways[way](kinds)", way=way))
        assert reader(run) == sender(run)


@each_way
def test_a_dtensor_arrives_as_one_with_its_shard_through_us(pair, backend, way):
    sender, reader = pair
    reader("shard(); None")
    data = sender("kinds = {'x': shard()}; ways[way](kinds)", way=way)
    reader("kinds = pickle.loads(data)", data=data)
    look = "x = kinds['x']; type(x).__name__, str(x.placements), facts(x._local_tensor)"
    assert reader(look) == sender(look)
    if backend != "host":
        assert reader("cudashare.info(x._local_tensor).route") == "ipc"
        reader("scribble(kinds)")
        assert sender("scribbled(kinds)") == {"x"}
