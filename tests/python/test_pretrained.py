"""`load_pretrained` gives what `from_pretrained` gives, on shared weights."""

import contextlib
import json
import os
import subprocess

import pytest

from harness import command, machine
from harness.machine import on_host, on_sim
from harness.process import Process

SETUP = "from harness.kit import *\nfrom harness.pretrained import *"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
OFFLINE = {**QUIET, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "OMP_NUM_THREADS": "1"}
KINDS = ["bert", "gpt2", "llama", "t5", "vit", "resnet", "whisper", "wav2vec2"]
FACTS = "type(net).__name__, net.training, net.dtype == torch.float32, ties(net), devices(net)"


@pytest.fixture(params=["host", "gpu"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def _pairs():
    """Importing transformers takes long, so all the tests of a backend share two processes."""
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def pair(_pairs, backend, tmp_path):
    stack, pairs = _pairs
    env = {**OFFLINE, "KIT_TORCH": "2.11", "KIT_DEVICE": "cpu" if backend == "host" else "cuda"}
    if backend not in pairs:
        pairs[backend] = [stack.enter_context(Process(backend, "2.11", env=env)) for _ in range(2)]
    for process in pairs[backend]:
        process.start(SETUP, unanswered=True, folder=str(tmp_path))
    yield pairs[backend]
    pairs[backend][0](
        "with contextlib.suppress(cudashare.NotFoundError): cudashare.unpublish('net')"
    )
    for process in pairs[backend]:
        process("clean_up(globals())")


@pytest.fixture
def trainer(pair):
    return pair[0]


@pytest.fixture
def worker(pair):
    return pair[1]


def close_to(values):
    return pytest.approx(values, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_served_model(trainer, worker, backend, tmp_path, kind):
    wanted, facts = trainer(f"net = saved(kind, folder); output(net), ({FACTS})", kind=kind)
    with command.serving(backend, "net", tmp_path, "--readonly"):
        assert worker("net, said = load(); said, private(net)") == ([], [])
    assert worker(FACTS) == facts
    assert worker("output(net)") == close_to(wanted)
    assert worker("it = cudashare.info(net); it.name, it.copied") == ("net", False)


@pytest.mark.parametrize("kind", [*KINDS, "mixtral"])
def test_a_published_model_is_live_and_can_be_followed(trainer, worker, kind):
    publish = "cudashare.publish('net', cudashare.share_memory_(net), copy=False)"
    wanted = trainer(f"net = saved(kind, folder); {publish}; output(net)", kind=kind)
    assert worker("net, said = load(); said, private(net)") == ([], [])
    assert worker(FACTS) == trainer(FACTS)
    assert worker("output(net)") == close_to(wanted)
    step = "for x in net.parameters(): x.detach().add_(torch.rand_like(x) / 8)\n"
    changed = trainer(f"{step}output(net)")
    assert worker("output(net)") == close_to(changed) != wanted
    trainer("cudashare.publish('net', net, copy=True)")
    worker("weights = cudashare.follow('net', net)")
    wanted = trainer(f"{step}cudashare.publish('net', net, copy=True); output(net)")
    assert worker("with weights: assert weights.update(10)\noutput(net)") == close_to(wanted)


@on_sim
def test_weights_stay_on_the_gpu_and_none_is_reserved(spawn, backend, tmp_path):
    worker = spawn("2.11", setup=SETUP, env=OFFLINE)
    worker("built('llama').save_pretrained(folder)", folder=str(tmp_path))
    with command.serving(backend, "net", tmp_path, "--readonly"):
        assert worker("net, said = load(); said, private(net), devices(net)") == ([], [], {"cuda"})
    # That is the rotary frequencies, and their copy.
    assert worker("torch.cuda.max_memory_allocated()") <= 1024


def test_generate_has_the_generation_config(trainer, worker, backend, tmp_path):
    wanted = trainer("net = saved('llama', folder); net.generate(ids()).tolist()")
    generate = "load()[0].generate(ids()).tolist()"
    with command.serving(backend, "net", tmp_path):
        assert worker(generate) == wanted and len(wanted[0]) <= 11
    # An older checkpoint has the settings in its config.
    (tmp_path / "generation_config.json").unlink()
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "max_length": 9}))
    with command.serving(backend, "other", tmp_path):
        assert worker("cudashare.load_pretrained('other').generation_config.max_length") == 9


def test_the_dtype_is_the_published_one(trainer, worker, backend, tmp_path):
    facts = "net, said = load(); str(net.dtype), said, private(net), len(output(net))"
    trainer("net = saved('llama', folder); cudashare.publish('net', net, dtype=torch.bfloat16)")
    assert worker(facts) == ("torch.bfloat16", [], [], 512)
    assert worker("str(net.model.rotary_emb.inv_freq.dtype)") == "torch.float32"
    trainer("cudashare.unpublish('net')")
    with command.serving(backend, "net", tmp_path, "--dtype", "float16"):
        assert worker(facts) == ("torch.float16", [], [], 512)


@pytest.mark.parametrize(
    ("kind", "flags", "options", "key"),
    [
        ("t5", ["--dtype=float16"], "", "DenseReluDense.wo.weight"),
        ("mixtral", [], "", "experts.gate_up_proj"),
        ("gpt2", [], "dtype=torch.float64", "wte.weight"),
    ],
)
def test_one_warning_names_what_is_copied(
    trainer, worker, backend, tmp_path, kind, flags, options, key
):
    trainer("net = saved(kind, folder)", kind=kind)
    with command.serving(backend, "net", tmp_path, *flags):
        (said,), private = worker(f"net, said = load({options}); said, private(net)")
    assert said.startswith("CopyWarning") and key in said
    assert said.count("'") == 2 + 2 * len(set(private) - {"lm_head.weight"})
    assert worker("devices(net)") == trainer("devices(net)")
    assert worker("it = cudashare.info(net); it.copied, it.name") == (True, "net")


def test_the_class_and_the_options(trainer, worker):
    trainer("net = saved('llama', folder); cudashare.publish('net', net, copy=True)")
    for cls, name in ("AutoModelForCausalLM", "LlamaForCausalLM"), ("LlamaModel", "LlamaModel"):
        code = f"net, said = load(transformers.{cls}); type(net).__name__, private(net)"
        assert worker(code) == (name, [])
    assert worker("said") == ["LlamaModel does not use these weights of 'net': 'lm_head.weight'."]
    options = "attn_implementation='eager', use_cache=False, output_loading_info=True"
    code = "net.config._attn_implementation, net.config.use_cache, report['unexpected_keys']"
    assert worker(f"(net, report), _ = load({options}); {code}") == ("eager", False, set())
    assert worker("with torch.device('meta'): net, _ = load()\nprivate(net)") == []
    worker.refuses("load(torch.nn.Linear)", "InvalidArgumentError", "not Linear")
    worker.refuses("load(transformers.AutoModelForCTC)", "InvalidArgumentError", "LlamaConfig")
    worker.refuses("load(state_dict={})", "InvalidArgumentError", "state_dict=")
    trainer("publish_with(net, architectures=None)")
    assert worker("type(load()[0]).__name__") == "LlamaModel"


@on_host
def test_no_weight_is_left_random(trainer, worker):
    trainer("cudashare.publish('net', built('bert'))")
    code = "load(transformers.AutoModelForTokenClassification)"
    worker.refuses(code, "InvalidArgumentError", "Not published: 'classifier.bias'")
    worker.refuses("load(intermediate_size=8)", "InvalidArgumentError", "[8] here and [32] as")


@on_host
def test_a_name_with_no_usable_config(trainer, worker):
    wanted = trainer(
        "net = saved('gpt2', folder); cudashare.publish('net', net.state_dict())\noutput(net)"
    )
    worker.refuses("load()", "InvalidArgumentError", "no config.json", "config=")
    for config in "folder", "transformers.AutoConfig.from_pretrained(folder)":
        assert worker(f"output(load(config={config})[0])") == close_to(wanted)
    for text in "{", "[]", 3:
        trainer("cudashare.publish('net', net, meta={'config.json': text})", text=text)
        worker.refuses("load()", "InvalidArgumentError", "cannot be read")
    trainer("publish_with(net, architectures=None, model_type='novel')")
    worker.refuses("load()", "InvalidArgumentError", "'novel'", "cls")
    worker.refuses("cudashare.load_pretrained('absent', timeout=0)", "NotFoundError")


@on_host
def test_a_config_cannot_ask_for_code(trainer, worker):
    wanted = trainer("net = built('llama'); output(net)")
    for fields in (
        {"auto_map": {"AutoConfig": "a/b--c.D", "AutoModelForCausalLM": "a/b--c.E"}},
        {"attn_implementation": "a/b", "_attn_implementation": "a/b"},
        {"attribute_map": {"x": "_attn_implementation"}, "x": "a/b"},
    ):
        trainer("publish_with(net, **fields)", fields=fields)
        code = "net, _ = load(transformers.AutoModelForCausalLM); net.config._attn_implementation"
        assert worker(code) == "sdpa" and worker("output(net)") == close_to(wanted)
    for fields, phrase in (
        ({"architectures": ["pipeline"]}, "never loaded"),
        ({"backbone": "a/b"}, "backbone='a/b'"),
        ({"vision_config": {"architecture": "hf-hub:a/b"}}, "hf-hub:a/b"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
    ):
        trainer("publish_with(net, **fields)", fields=fields)
        worker.refuses("load()", "InvalidArgumentError", phrase)
    if not worker("'bitsandbytes' in sys.modules"):
        trainer("publish_with(net, quantization_config={'load_in_8bit': True})")
        worker.refuses("load()", "InvalidArgumentError", "not imported")


@pytest.mark.parametrize(
    "arguments",
    [
        "torch.compile(net, backend='eager')",
        "torch.nn.DataParallel(torch.compile(net, backend='eager'))",
        "iter(net.state_dict().items()), like=net",
    ],
)
def test_wrappers_and_extra_keys_make_no_noise(trainer, worker, arguments):
    trainer("net = saved('llama', folder); net.model.mask = torch.ones(2, device=DEVICE)")
    trainer(
        "net.model.rotary_emb.inv_freq.mul_(2); net.lm_head.weight = net.model.embed_tokens.weight"
    )
    wanted = trainer(f"cudashare.publish('net', {arguments}); output(net)")
    assert worker("net, said = load(); said, private(net), ties(net)") == (
        [],
        [],
        trainer("ties(net)"),
    )
    assert worker("output(net)") == close_to(wanted)
    assert worker("net.generation_config.max_new_tokens") == 3


@on_host
def test_publish_adds_the_configs_to_meta(trainer):
    publish = "cudashare.publish('net', net, meta=given); meta()"
    files = {"config.json", "generation_config.json"}
    trainer("net = built('gpt2'); net.config.architectures = ['Other']")
    first = trainer(publish, given=None)
    assert set(first) == files
    assert json.loads(first["config.json"])["architectures"] == ["GPT2LMHeadModel"]
    assert trainer("net.config.architectures") == ["Other"]
    own = {"step": 1, "config.json": "mine"}
    assert trainer(publish, given=own) == {**first, **own} and trainer("given") == own
    assert trainer(publish, given=[1]) == [1]
    # The texts are made again only after a change, however deep that lies.
    trainer("type(net.config).to_json_string = None")
    again = trainer(publish, given=None)
    trainer("del type(net.config).to_json_string")
    assert again == first
    trainer("net.config.id2label[0] = 'cat'; net.generation_config.top_k = 7")
    assert "cat" in trainer(publish)["config.json"]
    assert '"top_k": 7' in trainer(publish)["generation_config.json"]


@on_host
def test_a_config_never_makes_publish_fail(trainer):
    publish = "cudashare.publish('net', net, meta=given); meta()"
    trainer("net = built('gpt2')")
    for value in "object()", "sys.stdin", "torch.ones(2)", "'x' * (4 << 20)":
        for _ in range(2):
            assert trainer(f"net.config.extra = {value}; {publish}", given={"a": 1}) == {"a": 1}
    trainer("net.config.extra = 'x' * (3 << 20); given = {'a': 'y' * (3 << 20)}")
    assert trainer(f"{publish} == given")


@on_host
def test_transformers_is_imported_only_when_needed(spawn):
    process = spawn()
    process("cudashare.publish('plain', torch.nn.Linear(1, 1)); cudashare.unpublish('plain')")
    assert not process("{'transformers', 'huggingface_hub'} & set(sys.modules)")
    process("sys.modules['transformers'] = None")
    process.refuses("cudashare.load_pretrained('net')", "UnsupportedError", "pip install")


@contextlib.contextmanager
def serve(*arguments, cwd, **env):
    """The command, in the Python that has huggingface_hub. `line` is its first, or its error."""
    line = [*machine.prefix("host"), machine.python("2.11"), *command.MAIN[1:], "serve", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=cwd, env={**os.environ, **QUIET, **env}, **pipes) as server:
        try:
            server.line = server.stdout.readline() or server.stderr.read()
            if server.line.startswith("Serving"):
                yield server
                server.terminate()
                assert server.wait(10) == 0
            else:
                assert server.wait(10) == 1 and "Traceback" not in server.line, server.line
                yield server
        finally:
            server.kill()


@on_host
def test_serve_takes_a_hub_id(worker, tmp_path):
    repository = "distilbert/distilgpt2"
    with serve("--device", "cpu", "net", "--readonly", repository, cwd=tmp_path) as server:
        if "did not give" in server.line or "HF_HUB_OFFLINE" in server.line:
            pytest.skip(f"{repository} cannot be downloaded here: {server.line[-200:]}")
        assert server.line.startswith("Serving"), server.line
        assert worker("net, said = load(); said, private(net)") == ([], [])
    usual = "output(type(net).from_pretrained(repository))[-100:]"
    assert worker("output(net)[-100:]") == close_to(worker(usual, repository=repository))
    with serve("net", repository, cwd=tmp_path, HF_HUB_OFFLINE="1") as server:
        assert server.line.startswith("Serving"), server.line


# A hub with one repository, `a/b`, which is the folder that FAKE_HUB names.
HUB = """
import fnmatch, os, shutil, sys, types
class RepositoryNotFoundError(OSError): ...
class GatedRepoError(RepositoryNotFoundError): ...
HFValidationError, ROOT = ValueError, os.environ["FAKE_HUB"]
sys.modules["huggingface_hub.utils"] = sys.modules[__name__]
def model_info(repository, timeout):
    if repository != "a/b":
        raise RepositoryNotFoundError
    files = [types.SimpleNamespace(rfilename=name) for name in os.listdir(ROOT)]
    return types.SimpleNamespace(siblings=files)
def hf_hub_download(repository, name):
    return shutil.copy(f"{ROOT}/{name}", "got")
def snapshot_download(repository, allow_patterns, local_files_only=False):
    for pattern in allow_patterns:
        for name in fnmatch.filter(os.listdir(ROOT), pattern):
            hf_hub_download(repository, name)
    return "got"
"""


@on_host
def test_serve_downloads_only_what_it_loads(trainer, tmp_path):
    remote, got = tmp_path / "remote", tmp_path / "got"
    trainer("built('gpt2').save_pretrained(folder + '/remote', max_shard_size='50KB')")
    needed = sorted(os.listdir(remote))
    for name in "model.fp16.safetensors", "consolidated.safetensors", "pytorch_model.bin":
        (remote / name).touch()
    got.mkdir()
    (tmp_path / "huggingface_hub.py").write_text(HUB)

    def said(*arguments):
        with serve(*arguments, cwd=tmp_path, FAKE_HUB=str(remote)) as server:
            return server.line

    assert "nor a model on the Hugging Face hub" in said("net", "a/c")
    assert said("--dtype=float16", "--", "net", "a/b").startswith("Serving")
    assert sorted(os.listdir(got)) == needed and len(needed) > 4
    for name in needed:
        (remote / name).unlink()
    assert "consolidated.safetensors" in said("net", "a/b")
    for path in remote.glob("*.safetensors"):
        path.unlink()
    assert "'a/b' has no .safetensors file" in said("net", "a/b")
    (tmp_path / "huggingface_hub.py").write_text("raise ImportError")
    assert "pip install huggingface_hub" in said("net", "a/b")
    for path in "./a", "got/typo", "a/b/c", "typo.safetensors":
        assert path in (line := said("net", path)) and "Hugging Face hub" not in line


def test_serve_says_that_it_is_offline(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    with serve("net", "a/b", cwd=tmp_path, **env) as server:
        assert "'a/b' is no file or folder" in server.line and "HF_HUB_OFFLINE" in server.line
