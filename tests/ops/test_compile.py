"""The operators under torch.compile. Each control is a twin that lacks the operator's guards."""

import os

import pytest

from harness import machine
from harness.machine import VERSIONS
from harness.process import Process

SETUP = """
    from harness.kit import *
    from harness import twins

    ops = torch.ops.cudashare

    def row(value):
        return torch.full([64], float(value), device=DEVICE)

    def first(x):
        return x.flatten()[0].item()

    def compiled(function, **options):
        torch._dynamo.reset()
        return torch.compile(function, backend=backend, **options)

    def sent(reader):
        values = []
        with contextlib.suppress(cudashare.TimeoutError):
            while True:
                values.append(first(reader.recv(0).data))
        return values
"""
STEP = """
    def step(x):
        calls.recv_copy("in", [64], torch.float32, x.device)
        a = calls.recv_copy("in", [64], torch.float32, x.device)
        b = calls.recv_copy("in", [64], torch.float32, x.device)
        y = a * 2 + 1
        calls.send("out", y)
        calls.send("out", y)
        y += x
        calls.send("out", torch.tensor(0.5))
        calls.send("out", y)
        return b * 2 + 1

    def run(step, start):
        for value in range(start, start + 3):
            feed.send(row(value))
        return first(step(row(100))), sent(answers), sent(witness)
"""


@pytest.fixture(scope="module", params=["host", "gpu"])
def backend(request):
    """The simulator runs no kernel."""
    return request.param


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def compiler(backend, version, tmp_path_factory):
    """One process for each version, since importing the compiler takes seconds."""
    settings = {"KIT_DEVICE": "cpu" if backend == "host" else "cuda", "KIT_TORCH": version}
    settings["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))
    settings["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Inductor compiles C++ for the CPU. The other back end has its earlier passes alone.
    inductor = backend == "gpu" or version == machine.default_version() or "TEST_DIST" in os.environ
    with Process(backend, version, env=settings) as process:
        process.inductor = inductor
        process(SETUP, backend="inductor" if inductor else "aot_eager")
        # This spares it the search for vector instructions, which compiles a program for each.
        process("import torch._inductor.config as config; config.cpp.vec_isa_ok = False")
        yield process


def _slowly(process, code, **names):
    process.start(code, **names)
    return process.result(timeout=280)


@pytest.fixture
def channels(compiler):
    compiler(
        """
        feed, out = cudashare.Writer("in", depth=8), cudashare.Writer("out", depth=8)
        answers, witness = cudashare.Reader("out"), cudashare.Reader("in")
        """
    )
    compiler(STEP)
    yield
    compiler("ops.close('in'); [end.close() for end in (out, answers, witness)]")


def _expected(start):
    """The result, the frames that were sent, and the frames that another reader still sees."""
    y = (start + 1) * 2 + 1
    return (start + 2) * 2 + 1, [y, y, 0.5, y + 100], [start, start + 1, start + 2]


def test_send_and_recv_copy_run_once_each_and_in_order(compiler, channels, version):
    whole = version not in ("2.1", "2.3")
    compiler("calls = ops; fast = compiled(step, fullgraph=whole)", whole=whole)
    for start in 0, 10, 20:
        assert _slowly(compiler, "run(fast, start)", start=start) == _expected(start)
    if whole and compiler.inductor:
        frozen = "with torch.no_grad(), config.patch(freezing=True): got = run(fast, start)\ngot"
        for start in 30, 50:
            assert _slowly(compiler, frozen, start=start) == _expected(start)
    control = "calls = torch.ops.twin; run(compiled(step, fullgraph=True), 40)"
    assert _slowly(compiler, control)[1] != _expected(40)[1]


def test_inductor_s_scheduler_knows_their_order(compiler, channels, version):
    """So no pass can reorder them, such as the one that makes fewer CUDA graphs."""
    if not compiler.inductor or version in ("2.1", "2.3"):
        pytest.skip("the operators are in no graph of Inductor here")
    scene = """
        def note(nodes):
            ours = [n for n in nodes if "cudashare" in str(getattr(n.node, "op_overload", ""))]
            chained.extend(a.get_name() in b.ancestors for a, b in zip(ours, ours[1:]))
            return nodes

        calls, chained = ops, []
        with config.patch(_pre_fusion_custom_pass=note, force_disable_caches=True):
            run(compiled(step, fullgraph=True), 0)
        chained
    """
    assert _slowly(compiler, scene) == [True] * 6


def test_cuda_graphs_do_not_swallow_them(compiler, channels, backend):
    if backend != "gpu":
        pytest.skip("CUDA graphs need a GPU")
    compiler("calls = ops; fast = compiled(step, fullgraph=True, mode='reduce-overhead')")
    for start in range(0, 50, 10):
        assert _slowly(compiler, "run(fast, start)", start=start) == _expected(start)


def test_an_opened_tensor_is_not_scratch_and_tracing_spends_no_token(compiler, version):
    scene = """
        x = place(torch.ones(64))
        token = cudashare.share(x)
        y = compiled(lambda: calls.open(token) * 2 + 1)()
        first(y), first(x)
    """
    for calls in "ops", "cudashare":
        compiler(f"calls = {calls}")
        assert _slowly(compiler, scene) == (3, 1)
    # Earlier versions cannot trace the twin at all.
    if compiler.inductor and version not in ("2.1", "2.3"):
        compiler("calls = torch.ops.twin")
        assert _slowly(compiler, scene) == (3, 3)


def test_a_published_intermediate_is_not_scratch(compiler):
    scene = """
        def work(x):
            y = x * 2
            version = ops.publish("middle", y)
            return y * 2 + 1, version

        result, version = compiled(work)(row(1))
        kept = first(cudashare.open("middle"))
        first(result), kept, version, ops.unpublish("middle")
    """
    assert _slowly(compiler, scene) == (5, 2, 1, None)


def test_every_other_operator_breaks_the_graph_without_running(compiler):
    unbroken = compiler(
        """
        x, cpu = torch.ones(1), torch.device("cpu")
        calls = {
            "share": (x,), "share_dict": ({"x": x},), "open": ("a", 0.0), "open_dict": ("a", 0.0),
            "publish": ("a", x), "unpublish": ("a",), "empty": ([1], torch.int8, cpu),
            "from_pointer": (8, [1], torch.int8), "open_ipc_handle": (x, 0, [1], torch.int8),
            "open_writer": ("a",), "open_reader": ("a", "all", True), "recv": ("a", 0.0),
            "send_dict": ("a", {"x": x}), "recv_dict": ("a", 0.0), "close": ("a",),
            "is_copy": (x,), "share_memory_": (x,),
        }
        assert {*calls, "send", "recv_copy"} == {*cudashare._frameworks.pytorch.OPERATORS}

        def breaks(operator, arguments, **options):
            try:
                compiled(lambda: operator(*arguments, **options), fullgraph=True)()
            except torch._dynamo.exc.Unsupported as error:
                return "unsupported operator" in str(error).lower() or "fake" in str(error)

        assert breaks(ops.open, ("a", 0.0), copy=True) and breaks(ops.open_dict, "a", device=cpu)
        [name for name, arguments in calls.items() if not breaks(getattr(ops, name), arguments)]
        """
    )
    assert unbroken == []
    for call in "Reader", "open":
        compiler.refuses(f"cudashare.{call}('a', timeout=0)", "NotFoundError")
