"""torch.ops.cudashare, in eager mode and in TorchScript."""

import pytest

from harness.machine import VERSIONS, on_host

every_version = pytest.mark.parametrize("version", VERSIONS)
# Torch 2.16 has no torch.jit.script, but every version compiles source text.
SCRIPT = '''
script = torch.jit.CompilationUnit("""
def make(like: Tensor) -> Tuple[Tensor, str, str]:
    x = torch.ops.cudashare.empty([2], like.dtype, like.device)
    x.copy_(like)
    return x, torch.ops.cudashare.share(x), torch.ops.cudashare.share(x)

def take(token: str) -> Tensor:
    return torch.ops.cudashare.open(token)

def announce(x: Tensor) -> None:
    torch.ops.cudashare.publish("scripted", x)

def withdraw() -> None:
    torch.ops.cudashare.unpublish("scripted")

def latest() -> Tensor:
    return torch.ops.cudashare.open("scripted", 0.)

def send_twice(x: Tensor) -> None:
    torch.ops.cudashare.open_writer("scripted", 2)
    torch.ops.cudashare.send("scripted", x)
    torch.ops.cudashare.send("scripted", x)

def skip_one() -> Tensor:
    torch.ops.cudashare.open_reader("scripted")
    torch.ops.cudashare.recv("scripted", 5.)
    return torch.ops.cudashare.recv("scripted", 5.)

def hang_up() -> None:
    torch.ops.cudashare.close("scripted")
""")
'''


@every_version
@on_host
def test_the_schemas_are_the_documented_ones(borrow, version):
    schemas = borrow("owner", version)(
        "[str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith('cudashare::')]"
    )
    assert {
        "cudashare::share(Tensor x, int? readers=1, float? ttl=300., bool? copy=None) -> str",
        "cudashare::open(str source, float? timeout=10.) -> Tensor",
        "cudashare::publish(str name, Tensor x, bool? copy=None) -> int",
        "cudashare::unpublish(str name) -> ()",
        "cudashare::empty(int[] size, ScalarType dtype, Device device) -> Tensor",
        "cudashare::from_pointer(int ptr, int[] size, ScalarType dtype, bool copy=False) -> Tensor",
        "cudashare::open_ipc_handle(Tensor handle, int offset, int[] size, ScalarType dtype, "
        "int device=0) -> Tensor",
        "cudashare::open_writer(str channel, int depth=4) -> ()",
        'cudashare::open_reader(str channel, str mode="all", bool reconnect=False) -> ()',
        "cudashare::send(str channel, Tensor x) -> ()",
        "cudashare::recv(str channel, float? timeout=None) -> Tensor",
        "cudashare::close(str channel) -> ()",
    } <= set(schemas)


@every_version
def test_torchscript_neither_merges_nor_drops_nor_pre_runs_an_operator(borrow, version):
    owner, reader = borrow("owner", version), borrow("reader", version)
    for process in owner, reader:
        process(SCRIPT)
    addresses = set()
    owner("kept = []")
    # The executor optimises a function after a few runs.
    for turn in range(5):
        tokens, address = owner(
            """
            x, *tokens = script.make(torch.tensor([turn, 7]).to(DEVICE))
            script.announce(x); kept.append(x)
            tokens, x.data_ptr()
            """,
            turn=turn,
        )
        addresses.add(address)
        assert reader("[read(script.take(t)) for t in tokens]", tokens=tokens) == [[turn, 7]] * 2
        assert reader("read(script.latest())") == [turn, 7]
        owner("script.withdraw(); script.send_twice(x)")
        assert reader("read(script.skip_one())") == [turn, 7]
        assert "NotFoundError: " in reader.error("script.latest()").message
    assert len(addresses) == 5
    owner("script.hang_up()")
    assert "ClosedError: " in reader.error("script.skip_one()").message
    reader("script.hang_up()")


def test_operators_and_python_calls_act_on_one_state(owner, reader):
    token = owner("t = torch.ops.cudashare.share(filled(1), readers=None, ttl=None); t")
    assert reader("peek(cudashare.open(token))", token=token) == {1}
    owner("cudashare.revoke(t)")
    assert reader.error("torch.ops.cudashare.open(token)").message.startswith("NotFoundError: ")
    version = owner("cudashare.publish('both', filled(2))")
    assert owner("torch.ops.cudashare.publish('both', filled(3), copy=True)") == version + 1
    assert reader("peek(torch.ops.cudashare.open('both'))") == {3}
    owner("torch.ops.cudashare.unpublish('both')")


def test_the_channel_operators_and_the_python_classes_act_on_one_state(owner, reader):
    owner(
        "ops = torch.ops.cudashare; w = cudashare.Writer('a'); ops.send('a', filled(1)); w.send([])"
    )
    assert owner("ops.send('b', filled(2)); w.send(filled(3)), drain(cudashare.Reader('b'))") == (
        2,
        [(0, 0, 2)],
    )
    assert reader("ops = torch.ops.cudashare; peek(ops.recv('a'))") == {1}
    assert "not a single tensor" in reader.error("ops.recv('a')").message
    assert reader("peek(ops.recv('a'))") == {3}
    assert reader.error("ops.recv('a', 0.01)").message.startswith("TimeoutError: ")
    assert reader("ops.open_reader('*', 'latest'); [peek(ops.recv('*')) for _ in 'ab']") == [
        {3},
        {2},
    ]
    for process, call in (owner, "open_writer('a', 8)"), (reader, "open_reader('a', 'queue')"):
        assert "open already" in process.error(f"ops.{call}").message
    for process in owner, reader:
        process("[ops.close(name) for name in 'ab*']")
    owner.refuses("w.send(1)", "ClosedError")


@on_host
def test_the_operator_refuses_a_tree_without_spending_the_token(owner, reader):
    token = owner("cudashare.share({'a': filled(1)})")
    message = reader.error("torch.ops.cudashare.open(token)", token=token).message
    assert message.startswith("UnsupportedError: ") and "not a single tensor" in message
    assert reader("list(cudashare.open(token))") == ["a"]


@pytest.mark.parametrize(
    ("call", "start"),
    [
        ("share(torch.ones(1), 0)", "InvalidArgumentError: readers"),
        ("share(torch.ones(1), copy=False)", "NotShareableError: "),
        ("share(torch.eye(2).to_sparse())", "NotShareableError: a sparse"),
        ("publish('*', torch.ones(1))", "InvalidArgumentError: "),
        ("unpublish('nobody')", "NotFoundError: "),
        ("open_writer('a', 1)", "InvalidArgumentError: depth"),
        ("open_reader('a', 'some')", "InvalidArgumentError: mode"),
        ("recv('nobody', 0.01)", "NotFoundError: "),
        ("empty([1], torch.qint8, 'cpu')", "NotShareableError: a tensor of dtype QInt8"),
        ("empty([1], torch.int8, 'cuda')", "CudaError: "),
    ],
)
@on_host
def test_an_error_starts_with_its_class(owner, call, start):
    assert owner.error(f"torch.ops.cudashare.{call}").message.startswith(start)
