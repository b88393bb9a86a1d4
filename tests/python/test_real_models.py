"""Real models give the same outputs attached as loaded the usual way."""

import pytest

from harness import command, machine
from harness.machine import on_gpu, on_host

GPT = """
from transformers import AutoConfig, AutoModelForCausalLM
def usual():
    return AutoModelForCausalLM.from_pretrained(folder).to(DEVICE).eval()
def hollow():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
@torch.no_grad()
def output(net):
    return net(torch.arange(100, 116, device=DEVICE)[None]).logits[0, -1].tolist()
"""
RESNET = """
import timm
def usual():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
def hollow():
    with torch.device("meta"):
        return timm.create_model("resnet18").eval()
@torch.no_grad()
def output(net):
    return net(torch.linspace(-2, 2, 3 * 96 * 96).view(1, 3, 96, 96))[0].tolist()
"""
PRETRAINED = {"distilbert/distilgpt2": GPT, "timm/resnet18.a1_in1k": RESNET}


@pytest.fixture(autouse=True)
def _libraries():
    if machine.default_version() != "2.11":
        pytest.skip("`make venvs` installs transformers and timm beside torch 2.11 alone")


@pytest.mark.parametrize("repository", PRETRAINED)
@on_host
def test_a_pretrained_model_by_publish_and_by_serve(owner, reader, backend, repository):
    try:
        folder = owner(
            "import huggingface_hub\nhuggingface_hub.snapshot_download(name, allow_patterns=files)",
            name=repository,
            files=["config.json", "model.safetensors"],
        )
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded here: {str(error)[-200:]}")
    for process in owner, reader:
        process.start(PRETRAINED[repository], unanswered=True, folder=folder)
    wanted = owner("net = usual(); cudashare.publish('net', net); output(net)")
    assert len(set(wanted)) > 900
    assert reader("output(cudashare.attach('net', hollow()))") == wanted
    owner("cudashare.unpublish('net')")
    with command.serving(backend, "net", folder, "--readonly"):
        stored = "import safetensors.torch as s; sorted(s.load_file(folder + '/model.safetensors'))"
        assert reader("sorted(cudashare.open('net'))") == owner(stored)
        assert reader("output(cudashare.attach('net', hollow()))") == wanted


@pytest.mark.alone
@on_gpu
def test_four_workers_use_one_copy_of_a_model_of_several_gb(spawn, backend, tmp_path):
    trainer, *workers = everyone = [spawn() for _ in range(5)]
    for process in everyone:
        process.start(GPT, unanswered=True, folder=str(tmp_path))
    for worker in workers:
        worker.start("x = torch.ones(8, 8, device='cuda'); x @ x; None", unanswered=True)
    wanted, size = trainer(
        """
        from transformers import GPT2Config
        with torch.device("cuda"):
            net = AutoModelForCausalLM.from_config(GPT2Config(n_embd=2048, n_layer=18, n_head=16))
        net.eval().save_pretrained(folder, max_shard_size="1GB")
        net = usual(); torch.cuda.empty_cache(); cudashare.publish("net", net)
        output(net), sum(x.nbytes for x in net.parameters())
        """
    )
    assert size > 4e9 and len(list(tmp_path.glob("*.safetensors"))) > 1

    def used_by(statement):
        for worker in workers:
            worker("net = None; gc.collect(); torch.cuda.empty_cache(); assert settled(10)")
        before = trainer("torch.cuda.mem_get_info()[0]")
        for worker in workers:
            worker.start(f"net = {statement}; output(net)")
        assert all(worker.result() == wanted for worker in workers)
        return before - trainer("torch.cuda.mem_get_info()[0]")

    used = {"publish": used_by("cudashare.attach('net', hollow())")}
    trainer("cudashare.unpublish('net')")
    with command.serving(backend, "net", tmp_path, "--readonly"):
        used["control: copy"] = used_by("cudashare.attach('net', hollow(), copy=True)")
        used["serve"] = used_by("cudashare.attach('net', hollow())")
    print(f"bytes that four workers add to a model of {size}: {used}")
    assert max(used["publish"], used["serve"]) < size / 4 and used["control: copy"] >= 4 * size
    assert all(worker("output(net)") == wanted for worker in workers), "the server is killed"
