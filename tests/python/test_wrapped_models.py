"""Attaching through torch.compile, DDP and activation checkpointing, and with `rename`."""

import contextlib
import json
import re
import struct

import pytest

from harness import command, machine
from harness.machine import on_host
from harness.packages import environment, objects
from harness.process import Process

SETUP = """
    from harness.models import *
    import torch._dynamo
    from torch import distributed
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def compiled(net):
        return torch.compile(net, backend="eager")

    def ddp(net):
        if not distributed.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
        return nn.parallel.DistributedDataParallel(net)

    def blocks(net):
        for name, block in list(net.named_children()):
            setattr(net, name, checkpoint_wrapper(compiled(checkpoint_wrapper(block))))
        return net

    def nested(net):
        return compiled(ddp(blocks(net)))

    def holding(**children):
        return nn.ModuleDict(children)

    def weights(net):
        return [x.tolist() for x in net.parameters()]

    plain, parallel, checkpointed = lambda net: net, nn.DataParallel, checkpoint_wrapper
"""
LEAVE = "withdraw(); distributed.is_initialized() and distributed.destroy_process_group()"
WRAPPERS = ["plain", "compiled", "ddp", "parallel", "checkpointed", "blocks", "nested"]


@pytest.fixture
def pair(borrow, tmp_path, request):
    version = getattr(request, "param", "default")
    processes = borrow("owner", version), borrow("reader", version)
    for number, process in enumerate(processes):
        process.start(SETUP, unanswered=True, store=str(tmp_path / f"store-{number}"))
    yield processes
    for process in processes:
        process(LEAVE)


@pytest.fixture
def trainer(pair):
    return pair[0]


@pytest.fixture
def worker(pair):
    return pair[1]


@pytest.mark.parametrize("pair", ["2.1", "2.11", "2.16"], indirect=True)
@on_host
def test_every_wrapper_attaches_to_every_other(trainer, worker):
    build = """
        def build(number, wrapper):
            net = stateful(number)
            parts = list(net)
            return eval(wrapper)(net), parts

        def seen(parts):
            return contents(parts[0]), weights(parts[1]), parts[1].state, parts[2].state
    """
    attach = """
        def attached(wrapper, copy):
            net, parts = build(1, wrapper)
            # A plain attribute is taken only where it is on the meta device.
            parts[0].shift = parts[0].shift.to("meta")
            said = warned(lambda: cudashare.attach("net", net, copy=copy))
            return said, seen(parts), parts[0].head.weight is parts[0].embed.weight
    """
    trainer(build)
    worker(build)
    worker(attach)
    for theirs in WRAPPERS:
        wanted = trainer(
            "net, parts = build(2, it); cudashare.publish('net', net); seen(parts)", it=theirs
        )
        for ours in WRAPPERS:
            for copy in False, True:
                found = worker("attached(it, copy)", it=ours, copy=copy)
                assert found == ([], wanted, True), (theirs, ours, copy)


@on_host
def test_wrapped_models_compute_alike_and_open_gives_the_keys_as_they_are(trainer, worker):
    wanted = trainer("net = ddp(blocks(real())); cudashare.publish('net', net); output(net)")
    assert worker("output(cudashare.attach('net', compiled(hollow())))") == wanted
    assert worker("net = cudashare.attach('net', ddp(real())); net.module.scale.tolist()") == (
        trainer("net.module.scale.tolist()")
    )
    assert worker("any(x is net.module.scale for x in net.modules_buffers)")
    assert {"module.scale", "module.head._orig_mod.bias"} <= worker("set(cudashare.open('net'))")


@pytest.mark.parametrize("state", ["net.state_dict()", "{**net.state_dict(), 'step': 3}"])
@on_host
def test_a_state_dict_of_a_wrapped_model_attaches(trainer, worker, state):
    wanted = trainer(f"net = nested(real()); cudashare.publish('net', {state}); weights(net)")
    worker("net = real(); strict = 'step' not in state", state=state)
    assert not worker("warned(lambda: cudashare.attach('net', net, strict=strict))")
    assert worker("weights(net)") == wanted


@on_host
def test_a_served_checkpoint_of_a_wrapped_model_attaches(worker, tmp_path):
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = json.dumps({"_orig_mod.module.weight": entry}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<f", 3))
    with command.serving("host", "served", path):
        assert worker("weights(cudashare.attach('served', nn.PReLU(device='meta')))") == [[3]]


@on_host
def test_an_attribute_of_a_wrapper_is_not_that_of_its_module(trainer, worker):
    wanted = trainer(
        """
        net = ddp(real()); net.shift = torch.zeros(4); cudashare.publish("net", net)
        contents(net.module)
        """
    )
    assert worker("contents(cudashare.attach('net', hollow()))") == wanted


@pytest.mark.parametrize(
    "model",
    [
        "holding(module=nn.PReLU(), head=nn.PReLU())",
        "holding(module=nn.PReLU())",
        "holding(a=holding(module=holding(module=nn.PReLU(), b=nn.PReLU())))",
    ],
)
@on_host
def test_an_ordinary_submodule_may_be_called_module(trainer, worker, model):
    for theirs in "plain", "ddp", "nested":
        wanted = trainer(
            f"""
            net = {theirs}({model}); [nn.init.normal_(x) for x in net.parameters()]
            cudashare.publish("net", net); weights(net)
            """
        )
        for ours in "plain", "ddp", "nested":
            for rename in "None", "lambda key: key":
                code = f"weights(cudashare.attach('net', {ours}({model}), rename={rename}))"
                assert worker(code) == wanted, (theirs, ours, rename)


@pytest.mark.parametrize("other", ["module.weight", "_orig_mod.weight"])
@on_host
def test_an_exact_match_wins(trainer, worker, other):
    trainer("cudashare.publish('net', {k: torch.zeros(1), 'weight': torch.ones(1)})", k=other)
    assert worker("weights(cudashare.attach('net', nn.PReLU(), strict=False))") == [[1]]
    unexpected = f"Not in the module: {other!r}."
    worker.refuses("cudashare.attach('net', nn.PReLU())", "InvalidArgumentError", unexpected)


@on_host
def test_a_submodule_called_module_is_no_wrapper_if_it_has_a_sibling(trainer, worker):
    trainer("cudashare.publish('net', holding(module=nn.PReLU(init=1), head=nn.PReLU(init=2)))")
    worker("net = nn.PReLU(init=0); net.head = nn.PReLU()")
    assert worker("weights(cudashare.attach('net', net, strict=False))") == [[0], [2]]
    worker("rename = lambda key: key.removeprefix('module.')")
    assert worker("weights(cudashare.attach('net', net, rename=rename))") == [[1], [2]]


@on_host
def test_a_submodule_called_module_is_no_wrapper_if_the_worker_has_it_too(trainer, worker):
    trainer("cudashare.publish('net', holding(module=nn.Linear(1, 1)))")
    worker("net = nn.Module(); net.module = nn.Linear(1, 1, bias=False)")
    worker("net.bias = bias = nn.Parameter(torch.ones(1))")
    assert worker("cudashare.attach('net', net, strict=False).bias is bias")


@on_host
def test_keys_that_would_become_one_are_both_named(trainer, worker):
    def refuses(*phrases):
        code = "cudashare.attach('net', net, strict=False)"
        worker.refuses(code, "InvalidArgumentError", *phrases)

    keys = ["_orig_mod.a.weight", "a._orig_mod.weight"]
    trainer("cudashare.publish('net', {key: torch.ones(1) for key in keys})", keys=keys)
    worker("net = holding(a=nn.PReLU())")
    refuses(*map(repr, keys), "become 'a.weight'")
    trainer("cudashare.publish('net', holding(a=nn.PReLU()))")
    worker("net = holding(a=compiled(nn.PReLU()), _orig_mod=net)")
    refuses(*map(repr, keys))
    # DDP's "module." makes one key of this model look like its other one.
    build = "net = nn.PReLU(init=number); net.module = nn.PReLU(init=number + 1)"
    trainer(f"{build}; cudashare.publish('net', ddp(net))", number=1)
    worker(build, number=5)
    refuses("'module.weight' and 'module.module.weight'")
    assert worker("weights(cudashare.attach('net', net, rename=lambda key: key))") == [[1], [2]]


@pytest.mark.parametrize(
    ("theirs", "ours", "result"),
    [
        ("ddp(net)", "net", "key.removeprefix('module.')"),
        ("nested(holding(model=net))", "net", "key.removeprefix('model.')"),
        ("net", "nested(holding(model=net))", "'model.' + key"),
        ("net", "ddp(holding(model=net))", "'module.model.' + key"),
        ("net", "nested(holding(model=net))", "'module.model.' + key"),
    ],
)
@on_host
def test_rename_works_whatever_the_wrappers(trainer, worker, theirs, ours, result):
    seen = "weights(net), net.scale.tolist()"
    wanted = trainer(f"net = real(); cudashare.publish('net', {theirs}); {seen}")
    worker(f"net = real(); cudashare.attach('net', {ours}, rename=lambda key: {result}); None")
    assert worker(seen) == wanted


@on_host
def test_rename_gets_plain_keys_and_may_leave_values_out(trainer, worker):
    trainer("net = holding(a=nn.PReLU(init=1), b=nn.PReLU(init=2))")
    trainer("cudashare.publish('net', nested(net))")
    code = """
        def rename(key):
            given.append(key)
            return {"b.weight": "weight"}.get(key)

        given = []
        given, weights(cudashare.attach("net", ddp(nn.PReLU()), rename=rename))
    """
    assert worker(code) == (["a.weight", "b.weight"], [[2]])


@pytest.mark.parametrize(
    ("rename", "phrase"),
    [
        ("{}", "rename takes a function of a key, not 'dict'"),
        ("lambda key: key if 'weight' in key else 0", "rename gave 'int' for 'bias'"),
        ("lambda key: 'bias'", "'module.weight' and 'module.bias' would both become 'bias'"),
        ("lambda key: 'other'", "would both become 'other'"),
        ("lambda key: None", "Not published: 'weight', 'bias'."),
        ("str.upper", "Not in the module: 'module.weight' (renamed to 'WEIGHT')"),
        ("{'weight': 'bias'}.get", "'bias' (from 'module.weight') has shape [2] here"),
        ("lambda key: 'a.' + key", "'a.' of the renamed keys, 2 would match: where rename returns"),
    ],
)
@on_host
def test_a_wrong_rename_is_refused_and_changes_nothing(trainer, worker, rename, phrase):
    trainer("cudashare.publish('net', parallel(nn.Linear(2, 2)))")
    before = worker("net = nn.Linear(2, 2); everything(net)")
    code = f"cudashare.attach('net', net, rename={rename})"
    worker.refuses(code, "InvalidArgumentError", phrase)
    assert worker("everything(net)") == before


@on_host
def test_a_warning_points_at_the_caller(trainer, worker):
    trainer("cudashare.publish('net', {})")
    code = """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always"); cudashare.attach("net", nn.PReLU(), strict=False)
        caught[0].filename == sys._getframe().f_code.co_filename
    """
    assert worker(code)


@on_host
def test_obsolete_keys_are_ignored_under_wrappers(trainer, worker):
    trainer("net = nn.PReLU(init=1); net.old = nn.PReLU(); cudashare.publish('net', ddp(net))")
    worker("net = nn.PReLU(); net._keys_to_ignore_on_load_unexpected = ['^old']")
    assert worker("weights(cudashare.attach('net', nested(net)))") == [[1]]


@pytest.fixture(scope="module")
def _with_packages():
    """Importing the packages takes long, so these tests share two processes."""
    env = {**objects(), **environment("objects", "peft"), "KIT_DEVICE": "cpu", "KIT_TORCH": "2.11"}
    with Process("host", "2.11", env=env) as one, Process("host", "2.11", env=env) as other:
        yield one, other


@pytest.fixture
def with_packages(_with_packages):
    for process in _with_packages:
        process.start("from harness.kit import *", unanswered=True)
        process.start(SETUP, unanswered=True)
    yield _with_packages
    for process in _with_packages:
        with contextlib.suppress(OSError, EOFError):
            process("withdraw(); clean_up(globals())")


@pytest.mark.parametrize("kind", ["nf4 nested", "8bit", "int8"])
def test_quantised_weights_keep_their_statistics(with_packages, kind):
    trainer, worker = with_packages
    for process in with_packages:
        process.start("from harness import quantised as q", unanswered=True, kind=kind)
    wanted = trainer(
        """
        net = q.quantised(kind); y = q.output(net)
        cudashare.publish("net", parallel(holding(model=blocks(net))).state_dict())
        cudashare.publish("other", parallel(holding(model=net)))
        y
        """
    )
    code = """
        def rename(key):
            assert not any(part in key for part in ("absmax", "quant_", "SCB")), key
            return key.removeprefix("model.")

        net = q.quantised(kind)
        outer = parallel(checkpointed(net if renames else holding(model=net)))
        cudashare.attach(name, outer, rename=rename if renames else None)
        q.output(net)
    """
    for name in "net", "other":
        for renames in False, True:
            assert worker(code, name=name, renames=renames) == wanted


def test_a_lora_adapter_is_published_alone_as_the_manual_says(with_packages):
    trainer, worker = with_packages
    page = (machine.ROOT / "docs/models.md").read_text()
    (recipe,) = re.findall(r"^### LoRA.*?^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    publishing, attaching = recipe.split("\n\n", 1)
    build = """
        import re
        from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, vocab_size=16)
        base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
        model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).eval()
        ids = torch.arange(6)[None]

        def base_weights():
            named = model.named_parameters()
            return [(id(x), x.data_ptr(), x.tolist()) for key, x in named if "lora_" not in key]
    """
    for process in with_packages:
        process.start(build, unanswered=True)
    logits = "model(ids).logits.tolist()"
    before = worker("base_weights()")
    for step in attaching, "assert adapter.update()":
        trainer("model(ids, labels=ids).loss.backward()")
        trainer("torch.optim.SGD(model.parameters(), lr=10).step()")
        trainer(publishing)
        assert worker(logits) != trainer(logits)
        assert not worker("warned(lambda: exec(text, globals()))", text=step)
        assert worker(logits) == trainer(logits)
    assert worker("base_weights()") == before
    assert worker("['lora_' in key for key in cudashare.open('adapter')]") == [True] * 8
    trainer("cudashare.unpublish('adapter')")
