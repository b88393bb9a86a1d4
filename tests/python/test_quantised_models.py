"""Quantised models give equal outputs once attached, and no layer gets bytes that it misreads."""

import contextlib

import pytest

from harness import command
from harness.packages import objects
from harness.process import Process

SETUP = "from harness.kit import *\nfrom harness.quantised import *\nimport warnings"
TORCHAO = ["int8", "int8 dynamic", "intx", "float8", "float8 dynamic", "int4"]
BNB = ["nf4", "nf4 nested", "fp4", "fp4 nested", "nf4 as floats", "8bit"]
every_kind = pytest.mark.parametrize("kind", TORCHAO + BNB)
some_kinds = pytest.mark.parametrize("kind", ["int8 dynamic", "nf4 nested", "8bit"])
PUBLISH = "net = quantised(kind); cudashare.publish('net', net); output(net)"


@pytest.fixture(scope="module", params=["host", "gpu"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def _pair(backend):
    """Importing the packages takes long, so all the tests share two processes."""
    env = {**objects(), "KIT_DEVICE": "cpu" if backend == "host" else "cuda", "KIT_TORCH": "2.11"}
    with Process(backend, "2.11", env=env) as one, Process(backend, "2.11", env=env) as other:
        yield one, other


@pytest.fixture
def pair(_pair, backend, request):
    kind = request.node.callspec.params.get("kind")
    if backend == "host" and kind in ("int4", "float8 dynamic"):
        pytest.skip(f"torchao has {kind} only for a GPU")
    for process in _pair:
        process.start(SETUP, unanswered=True, kind=kind)
    yield _pair
    _pair[0]("from harness.models import withdraw; withdraw()")
    for process in _pair:
        with contextlib.suppress(OSError, EOFError):
            process("clean_up(globals())")


@pytest.fixture
def trainer(pair):
    return pair[0]


@pytest.fixture
def worker(pair):
    return pair[1]


@every_kind
def test_outputs_are_equal_with_no_copy_however_the_worker_built_its_model(trainer, worker, kind):
    wanted = trainer(
        """
        net = cudashare.share_memory_(quantised(kind))
        cudashare.publish("net", net, copy=False)
        output(net)
        """
    )
    builds = ["hollow(kind)", "unquantised(kind, 'cpu')", "quantised(kind)"]
    for build in builds + ["quantised(kind, 'meta')"] * kind.startswith("int8"):
        assert worker(f"net = cudashare.attach('net', {build}); output(net)") == wanted, build
        facts = "cudashare.wait(net); it = cudashare.info(net); shared(net), it.copied, it.name"
        assert worker(facts) == ({True}, False, "net"), build
    # The statistics are live, as the rest is.
    changed = trainer(
        """
        scales = [x for x in pieces(net[1]) if x.is_floating_point() and x.itemsize > 1]
        scales[-3 if kind[:3] in ("nf4", "fp4") else 0].mul_(2)
        output(net)
        """
    )
    assert worker("output(net)") == changed != wanted


@every_kind
def test_copy_keeps_addresses_and_gives_a_meta_model_private_memory(trainer, worker, kind):
    worker("fresh, used = quantised(kind), quantised(kind); output(used)")
    worker("nets = fresh, used; before = [addresses(net) for net in nets]")
    for _ in range(2):
        wanted = trainer(PUBLISH)
        for net in "fresh", "used", "hollow(kind)":
            code = f"net = cudashare.attach('net', {net}, copy=True); output(net), shared(net)"
            assert worker(code) == (wanted, {False}), net
        assert worker("before == [addresses(net) for net in nets] and cudashare.info(net).copied")


@some_kinds
def test_a_new_version_replaces_all_of_the_old_one(trainer, worker, kind):
    worker("net = hollow(kind)")
    for _ in range(2):
        # Its first forward pass moves the statistics of an 8-bit layer.
        wanted, version = trainer(
            "net = quantised(kind); output(net), cudashare.publish('net', net, copy=True)"
        )
        code = "cudashare.attach('net', net); output(net), cudashare.info(net).version, shared(net)"
        assert worker(code) == (wanted, version, {True})
    assert worker("gc.collect(); eventually(lambda: cudashare.stats()['leases'] == 1)")


@some_kinds
def test_an_attached_model_can_be_published_again(trainer, worker, kind):
    wanted = trainer(PUBLISH)
    token = worker("cudashare.share(cudashare.attach('net', hollow(kind)), copy=False)")
    assert trainer("output(cudashare.attach(token, hollow(kind)))", token=token) == wanted


@some_kinds
def test_read_only_weights_run_and_refuse_a_copy_into_them(trainer, worker, kind):
    publish = PUBLISH.replace("', net)", "', net, copy=True, readonly=True)")
    wanted = trainer(publish)
    assert worker("net = cudashare.attach('net', hollow(kind)); output(net)") == wanted
    trainer(publish)
    assert "'1.weight' is attached read-only" in worker("refusal(net, copy=True)")
    assert worker("output(net)") == wanted


@pytest.mark.parametrize("kind", ["int8", "nf4", "fp4 nested", "nf4 as floats", "8bit"])
def test_a_state_dict_does_as_well_as_a_module(trainer, worker, kind):
    wanted = trainer(PUBLISH.replace("', net)", "', net.state_dict())"))
    for build, copy in ("hollow", False), ("quantised", True):
        code = (
            f"net = cudashare.attach('net', {build}(kind), copy={copy}); output(net), shared(net)"
        )
        assert worker(code) == (wanted, {not copy})


@pytest.mark.parametrize("kind", ["nf4 nested", "8bit"])
def test_a_published_module_has_the_keys_and_statistics_of_its_state_dict(trainer, worker, kind):
    # The settings are JSON, which a module has with spaces after it.
    item = "bytes(x.tolist()).rstrip() if '.quant_state.' in k else x.tolist()"
    listing = f"{{k: k.endswith('weight') or ({item}) for k, x in values.items()}}"
    wanted = trainer(f"{PUBLISH}; values = net.state_dict(); {listing}")
    assert worker(f"values = cudashare.open('net'); {listing}") == wanted


@pytest.mark.parametrize("kind", ["nf4 nested", "8bit"])
def test_a_served_checkpoint_is_attached_unless_it_was_converted(
    trainer, worker, backend, kind, tmp_path
):
    path = tmp_path / "model.safetensors"
    save = "from safetensors.torch import save_file; save_file(net.state_dict(), path)"
    wanted = trainer(f"net = quantised(kind); {save}; output(net)", path=str(path))
    with command.serving(backend, "net", path):
        assert worker("output(cudashare.attach('net', hollow(kind)))") == wanted
    with command.serving(backend, "net", path, "--dtype", "float16"):
        assert "do not convert their dtype" in worker("refusal(hollow(kind))")


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_weights_are_tied_as_the_publisher_has_them(trainer, worker, kind):
    """torchao quantises an output layer, and leaves the embedding that it was tied to."""
    wanted = trainer(PUBLISH.replace("(kind)", "(kind, tied=True)"))
    for options in "tied=True)", "tied=False)", "tied=True), copy=True":
        assert (
            worker(f"net = cudashare.attach('net', hollow(kind, {options}); output(net)") == wanted
        )
        assert worker("net[2].weight is net[1].weight") == (kind == "nf4")
    if kind == "nf4":
        trainer(PUBLISH)
        assert "is tied to '1.weight'" in worker("refusal(quantised(kind, tied=True), copy=True)")


def test_quantised_bytes_do_not_reach_a_plain_layer_through_a_tie(trainer, worker):
    trainer("state = quantised('nf4').state_dict(); del state['0.weight']")
    trainer("cudashare.publish('net', state)")
    code = "net = hollow('nf4'); net[0].weight = net[2].weight; refusal(net)"
    assert "tied to another kind of layer" in worker(code)


def test_a_copy_reaches_an_8bit_layer_that_was_moved_after_a_forward_pass(trainer, worker):
    wanted = trainer(PUBLISH, kind="8bit")
    worker("net = quantised('8bit'); output(net); net[1].state.CB = net[1].state.CB.clone()")
    assert worker("output(cudashare.attach('net', net, copy=True))") == wanted


def test_a_4bit_layer_takes_the_settings_that_were_published(trainer, worker):
    wanted = trainer(PUBLISH, kind="nf4 as floats")
    assert worker("output(cudashare.attach('net', quantised('fp4')))") == wanted


@pytest.mark.parametrize("layer", ["EmbeddingNF4", "Embedding8bit"])
def test_an_embedding_that_has_no_state_dict_is_attached(trainer, worker, layer):
    build = f"bnb.nn.{layer}(128, 128)"
    wanted = trainer(f"net = {build}.to(DEVICE); cudashare.publish('net', net); output(net)")
    assert worker(f"output(cudashare.attach('net', {build}))") == wanted


def test_layers_that_take_plain_weights_still_get_them(trainer, worker):
    worker("net = hollow('8bit unquantised')")
    for copy in True, True, False:
        wanted = trainer(PUBLISH, kind="8bit unquantised")
        assert worker(f"output(cudashare.attach('net', net, copy={copy}))") == wanted
    wanted = trainer(
        """
        net = unquantised("nf4", "cpu")
        cudashare.publish("net", net, copy=True)
        output(net.to(DEVICE))
        """
    )
    assert worker("output(cudashare.attach('net', hollow('nf4')).to(DEVICE))") == wanted


MISFITS = [
    ("nf4", "hollow('plain')", False, "make its layer a Linear4bit"),
    ("nf4 as floats", "quantised('plain')", True, "make its layer a Linear4bit"),
    ("8bit", "hollow('nf4')", False, "make its layer a Linear8bitLt"),
    ("8bit", "hollow('8bit unquantised')", False, "has_fp16_weights=False"),
    ("nf4", "quantised('fp4')", True, "has other settings"),
    ("nf4", "unquantised('nf4', 'cpu')", True, "is not quantised here yet"),
    ("nf4", "hollow('nf4', outputs=64)", False, "has shape [64, 128] here and [128, 128]"),
    ("plain", "quantised('nf4')", False, "not quantised by it as published"),
    ("plain", "quantised('8bit')", True, "not quantised by it as published"),
    ("plain", "quantised('int8')", False, "Int8Tensor here and plain"),
    ("int8", "hollow('8bit')", False, "not quantised by it as published"),
    ("int8", "quantised('plain')", True, "copy=True cannot write to it"),
    ("int8", "quantised('int8 dynamic')", True, "has other settings"),
]


@pytest.mark.parametrize(("kind", "build", "copy", "phrase"), MISFITS)
def test_a_layer_never_gets_bytes_that_it_would_misread(trainer, worker, kind, build, copy, phrase):
    for value in "net", "net.state_dict()":
        trainer(f"net = quantised(kind); cudashare.publish('net', {value})")
        assert phrase in worker(f"refusal({build}, copy={copy}, strict=False)")


@pytest.mark.parametrize("kind", ["nf4 as floats", "8bit"])
def test_quantised_bytes_without_their_statistics_are_refused(trainer, worker, kind):
    trainer("cudashare.publish('net', {'1.weight': quantised(kind)[1].weight.data})")
    assert "not quantised by it" in worker("refusal(quantised(kind), strict=False)")


@pytest.mark.parametrize("copy", [False, True])
@some_kinds
def test_nothing_changes_if_attach_fails_at_its_end(trainer, worker, kind, copy):
    trainer(PUBLISH)
    code = """
        net = quantised(kind)
        before = output(net)
        net.register_buffer("left", torch.ones(1, device="meta"))
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            message = refusal(net, copy=copy, strict=False)
        "left these on the meta device" in message, output(net) == before
    """
    assert worker(code, copy=copy) == (True, True)


def test_a_worker_without_the_package_is_told_what_to_import(trainer, spawn):
    worker = spawn("2.11")
    attach = """
        net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(128, 128, device="meta"))
        cudashare.attach("net", net, strict=False)
    """
    kinds = {"int8": "from torchao", "int8 dynamic": "from torchao", "nf4": "import bitsandbytes"}
    for kind, phrase in [*kinds.items(), ("8bit", "import bitsandbytes")]:
        trainer(PUBLISH, kind=kind)
        # This takes the one warning that there is for each class.
        assert worker("type(cudashare.open('net')['1.weight'])") is dict
        worker.refuses(attach, "InvalidArgumentError", "'1.weight'", phrase)
    trainer("cudashare.publish('net', nn.Sequential(nn.Identity(), scaled(2.0)))")
    worker.refuses(attach, "InvalidArgumentError", "Import it from harness.quantised")
    # A class whose data are its values is not needed.
    trainer(
        """
        layer = nn.Linear(128, 128)
        layer.weight = Scaled(torch.ones(128, 128))
        layer.weight.gradient = torch.zeros(1)
        cudashare.publish("net", nn.Sequential(nn.Identity(), layer))
        """
    )
    assert worker(attach.rstrip() + "[1].weight.sum().item()") == 128 * 128


def test_another_subclass_comes_with_its_scale_or_not_at_all(trainer, worker):
    trainer("cudashare.publish('net', scaled(2.0))")
    for build in "scaled(1.0, 'meta')", "scaled(1.0), copy=True", "scaled(1.0, 'meta'), copy=True":
        assert worker(f"cudashare.attach('net', {build}).weight.scale.item()") == 2
    plain = "net = scaled(1.0); net.weight = nn.Parameter(net.weight.data, False)"
    worker.refuses(f"{plain}; cudashare.attach('net', net)", "InvalidArgumentError", "class Scaled")


@pytest.mark.parametrize("backend", ["host"], indirect=True)
def test_a_4bit_weight_that_was_repacked_for_the_cpu_is_carried_as_it_is(trainer, worker):
    """A first forward pass does that where the CPU has AVX-512 for bfloat16."""
    look = "w = net[1].weight; w.tolist(), w.quant_state.absmax.tolist()"
    wanted = trainer(
        f"""
        net = quantised("nf4"); w = net[1].weight
        w.data, _ = bnb.functional._convert_weight_packed_for_cpu(w.data, w.quant_state)
        {look}
        """
    )
    assert trainer(f"cudashare.publish('net', net); {look}") == wanted
    assert worker(f"net = cudashare.attach('net', hollow('nf4')); {look}") == wanted
    assert worker("net[1].weight.quant_state.packing_format_for_cpu")


TRANSFORMERS = """
import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig
from transformers.integrations import replace_with_bnb_linear

config = transformers.LlamaConfig(
    vocab_size=128, hidden_size=128, intermediate_size=256, num_hidden_layers=1,
    num_attention_heads=2, tie_word_embeddings=True,
)
settings = {
    "int8": lambda: TorchAoConfig(TORCHAO["int8"]()),
    "nf4": lambda: BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "8bit": lambda: BitsAndBytesConfig(load_in_8bit=True),
}[kind]()

def steady(net):
    for layer in net.modules():
        layer.support_avx512bf16_for_cpu = False
    return net.eval()

def loaded():
    options = {"quantization_config": settings, "device_map": DEVICE}
    return steady(AutoModelForCausalLM.from_pretrained(folder, **options))

def empty():
    with torch.device("meta"):
        net = AutoModelForCausalLM.from_config(config)
    return steady(net if kind == "int8" else replace_with_bnb_linear(net, ["lm_head"], settings))
"""


@pytest.mark.parametrize("kind", ["int8", "nf4", "8bit"])
def test_a_model_that_transformers_has_quantised(pair, trainer, worker, kind, tmp_path):
    for process in pair:
        process.start(TRANSFORMERS, unanswered=True, folder=str(tmp_path))
    save = "AutoModelForCausalLM.from_config(config).save_pretrained(folder)"
    wanted, weight = trainer(
        f"""
        {save}; net = loaded(); cudashare.publish("net", net)
        output(net), type(net.model.layers[0].mlp.up_proj.weight).__name__
        """
    )
    assert weight == {"int8": "Int8Tensor", "nf4": "Params4bit", "8bit": "Int8Params"}[kind]
    assert trainer(f"{save}; output(loaded())") != wanted
    for build, copy in ("empty", False), ("loaded", False), ("loaded", True):
        code = f"net = cudashare.attach('net', {build}(), copy={copy}); output(net), shared(net)"
        assert worker(code) == (wanted, {not copy})
        assert worker("net.lm_head.weight is net.model.embed_tokens.weight")


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_a_sparse_buffer_is_attached_and_copied_if_it_has_room(pair, trainer, worker, layout):
    build = """
        def graph(rows):
            net = nn.Module()
            edges = torch.tensor(rows, device=DEVICE).to_sparse(layout=getattr(torch, layout))
            net.register_buffer("edges", edges)
            return net
    """
    for process in pair:
        process(build, layout=layout)
    rows = [[0.0, 2.0], [3.0, 0.0]]
    trainer("cudashare.publish('net', graph(rows))", rows=rows)
    look = "net.edges.to_dense().tolist(), cudashare.info(net).name"
    assert worker(f"net = cudashare.attach('net', graph([[1.0, 1], [1, 1]])); {look}") == (
        rows,
        "net",
    )
    worker("net = graph([[1.0, 1], [0, 0]]); before = net.edges.values().data_ptr()")
    assert worker(f"cudashare.attach('net', net, copy=True); {look}") == (rows, "net")
    assert worker("net.edges.values().data_ptr() == before")
    attach = "cudashare.attach('net', graph([[1.0, 1], [1, 1]]), copy=True)"
    worker.refuses(attach, "InvalidArgumentError", "sizes of parts")


@pytest.mark.parametrize("backend", ["host"], indirect=True)
def test_a_model_of_quantize_dynamic_is_refused_with_a_remedy(trainer, worker):
    build = "net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))"
    trainer(f"{build}; cudashare.publish('net', net)")
    attach = "cudashare.attach('net', net, strict=False)"
    worker.refuses(f"{build}; {attach}", "InvalidArgumentError", "quantise with torchao")
    assert "'0.weight'" in worker("refusal(nn.Sequential(nn.Linear(4, 4)))")


@every_kind
def test_a_follower_gets_each_version_and_dtype_leaves_the_quantised_parts(trainer, worker, kind):
    push = """
        net = quantised(kind)
        cudashare.publish('net', net, dtype=net[0].weight.dtype if kind in BNB else 'bfloat16')
        output(net)
    """
    wanted = trainer(push)
    assert worker("net = hollow(kind); f = cudashare.follow('net', net); output(net)") == wanted
    before = worker("addresses(net)")
    wanted = trainer(push)
    assert worker("f.update(timeout=10), output(net), addresses(net)") == (True, wanted, before)

    dtypes = "[str(x.dtype) for x in pieces(nn.Sequential(*net[1:])) if x.shape != (WIDTH,)]"
    for x in "net", "{'in': net.state_dict()}['in']":
        wanted = trainer(f"cudashare.publish('net', {x}, dtype='float64'); {dtypes}")
        found = worker(f"net = cudashare.attach('net', hollow(kind)); {dtypes}")
        assert found == wanted and worker("str(net[0].weight.dtype)") == "torch.float64"
