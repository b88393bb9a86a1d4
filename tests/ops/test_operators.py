"""torch.ops.cudashare, in eager mode and in TorchScript."""

import pytest

from harness import apart, machine
from harness.machine import VERSIONS, on_cuda, on_host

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
    documented = (
        (machine.ROOT / "docs/operators.md").read_text().split("## Schemas")[1].split("```")[1]
    )
    assert {f"cudashare::{line}" for line in documented.splitlines() if line} == set(schemas)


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


MODEL = """
def forward(self, x: Tensor) -> List[Tensor]:
    torch.ops.NAMESPACE.recv_copy("in", [1], torch.float32, x.device)
    a = torch.ops.NAMESPACE.recv_copy("in", [1], torch.float32, x.device)
    b = torch.ops.NAMESPACE.recv_copy("in", [1], torch.float32, x.device)
    torch.ops.NAMESPACE.send("out", self.weight)
    torch.ops.NAMESPACE.send("out", a)
    torch.ops.NAMESPACE.send("out", a)
    torch.ops.cudashare.recv_dict("dicts")
    c, _, _ = torch.ops.cudashare.recv_dict("dicts")
    torch.ops.cudashare.send_dict("dicts", {"x": self.weight})
    torch.ops.cudashare.send_dict("dicts", {"x": b})
    token = torch.ops.cudashare.share_dict({"x": self.weight}, 2)
    torch.ops.cudashare.open_dict(token)
    self.token = token
    return [a, b, c["x"].clone(), torch.ops.cudashare.open_dict(token)["x"]]
""".replace("torch.float32", "6")
FROZEN = """
    from harness import twins

    model = type(name, (torch.jit.ScriptModule,), {})()
    model._c._register_attribute("weight", torch._C.TensorType.get(), torch.tensor([0.5]))
    model._c._register_attribute("token", torch._C.StringType.get(), "")
    model.define(source)
    feed, out, dicts = (cudashare.Writer(name, depth=16) for name in ["in", "out", "dicts"])
    answers = cudashare.Reader("out")
    for _ in "ab":
        dicts.send({"x": torch.tensor([-1.0])})
    frozen = torch.jit.optimize_for_inference(torch.jit.freeze(model.eval()))

    def run(start):
        for value in range(start, start + 3):
            feed.send(torch.tensor([float(value)]))
        results, sent = [x.item() for x in frozen(torch.ones(1))], []
        with contextlib.suppress(cudashare.TimeoutError):
            while True:
                sent.append(answers.recv(0).data.item())
        return results, sent
"""


# Torch 2.16 freezes only from C++, as tests/native/test_service.py does.
@pytest.mark.parametrize("version", VERSIONS[:-1])
@on_host
def test_freezing_and_repeated_runs_leave_every_call_in_place(spawn, version):
    process = spawn(version)
    expected = [
        ([s + 1, s + 2, s - 8 if s else -1, 0.5], [0.5, s + 1, s + 1]) for s in range(0, 50, 10)
    ]
    process(FROZEN, name="Model", source=MODEL.replace("NAMESPACE", "cudashare"))
    assert process("[run(start) for start in range(0, 50, 10)]") == expected
    assert "NotFoundError" in process.error("cudashare.open(frozen.token)").kinds
    # The control: operators that are defined the default way lose calls.
    process("[torch.ops.cudashare.close(name) for name in ['in', 'out', 'dicts']]")
    control = "".join(line for line in MODEL.splitlines(True) if "recv_copy" not in line)
    control = control.replace("NAMESPACE", "twin").replace(":\n", ":\n    a, b = x, x\n", 1)
    process(FROZEN, name="Control", source=control)
    assert process("[run(start) for start in range(0, 50, 10)][-1][1]") != [0.5, 1, 1]


@every_version
def test_a_dict_keeps_its_order_and_its_shared_storage(borrow, version):
    owner, reader = borrow("owner", version), borrow("reader")
    owner("x = place(torch.arange(6.0)); d = {'z': x, 'é': x.view(2, 3).t(), 'a': x[:0]}")
    describe = """
        storages = {v.untyped_storage()._cdata for v in d.values()}
        [(key, read(value), value.stride()) for key, value in d.items()], len(storages)
    """
    expected = owner(describe)
    reader("ops = torch.ops.cudashare")
    reader("d = ops.open_dict(t)", t=owner("ops = torch.ops.cudashare; ops.share_dict(d)"))
    assert reader(describe) == expected
    assert owner("[ops.send_dict('dict/a', value) for value in ({}, d)]") == [0, 1]
    assert reader("ops.recv_dict('dict/*', 10.0)") == ({}, "dict/a", 0)
    assert reader("d, *rest = ops.recv_dict('dict/*', 10.0); rest") == ["dict/a", 1]
    assert reader(describe) == expected
    owner(
        "d = ops.open_dict(t); ops.close('dict/a')",
        t=reader("ops.close('dict/*'); cudashare.share(d)"),
    )
    assert owner(describe) == expected


@on_host
@pytest.mark.parametrize("value", ["x", "[x]", "{1: x}", "{'a': 1}", "{'a': {'b': x}}"])
def test_open_dict_refuses_any_other_value_without_spending_the_token(owner, value):
    owner(f"x = filled(1); token = cudashare.share({value})")
    message = owner.error("torch.ops.cudashare.open_dict(token)").message
    assert message.startswith("UnsupportedError: ") and "not a dict from str to tensors" in message
    owner("cudashare.open(token); None")


def test_recv_copy_gives_memory_of_its_own_and_holds_no_frame(owner, reader):
    owner("w = cudashare.Writer('copies', depth=2)")
    reader("ops = torch.ops.cudashare; ops.open_reader('copies'); kept = []")
    for value, device in enumerate(["DEVICE", "'cpu'", "DEVICE", "'cpu'", "DEVICE"]):
        owner("x = torch.full([2], value); w.send(x.to(DEVICE) if value < 3 else x)", value=value)
        reader(f"kept.append(ops.recv_copy('copies', [2], torch.int64, {device}))")
        assert reader(f"kept[-1].device.type == {device}")
    assert reader("[read(x) for x in kept]") == [[value] * 2 for value in range(5)]
    for wanted in "[3], torch.int64", "[2], torch.float64":
        owner("w.send(x)")
        message = reader.error(f"ops.recv_copy('copies', {wanted}, 'cpu')").message
        assert message.startswith("InvalidArgumentError: ") and "int64 of shape [2]" in message
    reader("ops.close('copies')")


@on_cuda
def test_recv_copy_follows_the_writers_work(owner, reader, gate):
    owner("w = cudashare.Writer('late'); x = filled(1); w.send(x)")
    copy = "torch.ops.cudashare.recv_copy('late', [4096], torch.uint8, 'cuda')"
    assert reader(f"x = cudashare.open(t); peek({copy})", t=owner("cudashare.share(x)")) == {1}
    owner("hold(); w.send(fill(x, 2))")
    assert reader("peek(x)") == {1}
    assert gate.peek(reader, copy) == {2}
    reader("torch.ops.cudashare.close('late')")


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
        ("share(torch.ones(1, device='meta'))", "NotShareableError: a tensor on device meta"),
        ("share_dict({'a': torch.eye(2).to_sparse()})", "NotShareableError: a sparse"),
        ("open('nobody', 0., device='meta')", "InvalidArgumentError: device"),
        ("is_copy(torch.ones(1))", "InvalidArgumentError: no tensor"),
        ("share_memory_(torch.ones(1).share_memory_())", "NotShareableError: share_memory_"),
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


PLACED = '''
placed = torch.jit.CompilationUnit("""
def give(x: Tensor) -> Tuple[str, str]:
    torch.ops.cudashare.share_memory_(x)
    return torch.ops.cudashare.share(x, 2), torch.ops.cudashare.share_dict({"x": x})

def take(token: str, of_dict: str) -> List[Tuple[Tensor, bool]]:
    all = [
        torch.ops.cudashare.open(token, copy=False),
        torch.ops.cudashare.open(token, 5., copy=True),
        torch.ops.cudashare.open_dict(of_dict, device=torch.device("cpu"))["x"],
    ]
    return [(x, torch.ops.cudashare.is_copy(x)) for x in all]
""")
'''


@every_version
@on_cuda
def test_torchscript_moves_a_storage_and_chooses_a_copy_and_a_device(borrow, version):
    owner, reader = borrow("owner", version), borrow("reader", version)
    for process in owner, reader:
        process(PLACED)
    for _ in range(4):
        tokens = owner("x = filled(1); placed.give(x)")
        reader("taken = placed.take(*tokens); torch.cuda.synchronize()", tokens=tokens)
        owner("peek(fill(x, 2))")
        found = reader("[(read(y)[0], y.is_cuda, is_copy) for y, is_copy in taken]")
        assert found == [(2, True, False), (1, True, True), (1, False, True)]
        assert reader("cudashare.info(taken[0][0]).route") == "vmm"


@pytest.mark.parametrize("version", ["2.1", "2.11"])
@on_host
def test_a_saved_model_keeps_the_overload_and_its_arguments(borrow, version):
    process = borrow("owner", version)
    process(
        '''
        import io
        module = torch.jit.script(torch.nn.Identity())
        module.define("""
            def both(self, token: str):
                return torch.ops.cudashare.open(token), torch.ops.cudashare.open(token, copy=True)
        """)
        torch.jit.save(module, file := io.BytesIO()); file.seek(0)
        x = ours(); opened = torch.jit.load(file).both(cudashare.share(x, readers=2))
        '''
    )
    assert process("[y.data_ptr() == x.data_ptr() for y in opened]") == [True, False]


@on_cuda
def test_between_equal_pids_an_operator_copies_with_one_warning_or_refuses(spawn):
    owner, reader = (spawn(v, setup=apart.SETUP, container=True) for v in (None, "default"))
    token = owner("x = legacy(1); cudashare.share(x, readers=2)")
    reader("ops = torch.ops.cudashare", token=token)
    assert reader.error("ops.open(token, copy=False)").message.startswith("NotShareableError: ")
    reader("warnings.simplefilter('error', cudashare.CopyWarning)")
    assert "same pid" in reader.error("ops.open(token)").message
    reader("opens = [warned(lambda: ops.open(token)) for _ in range(2)]")
    found = reader("[(peek(y), ops.is_copy(y), len(said)) for y, said in opens]")
    assert found == [({1}, True, 1), ({1}, True, 0)]
