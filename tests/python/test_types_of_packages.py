"""The objects of transformers, tensordict, torchvision, torchao and bitsandbytes."""

import contextlib

import pytest

from harness import packages
from harness.process import Process

SETUP = """
    from harness.kit import *
    from harness.objects import *
    import bitsandbytes as bnb, tensordict, transformers
    from tensordict import TensorDict, lazy_stack, tensorclass
    from torchao import quantization as ao
    from torchvision import tv_tensors
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    def rand(*shape):
        return place(torch.rand(shape))

    def quantised(config):
        layer = torch.nn.Linear(64, 32, device=DEVICE, dtype=torch.bfloat16)
        ao.quantize_(layer, config)
        return layer.weight

    fields = {'__annotations__': {'image': 'Any', 'note': 'Any'}, '__module__': '__main__'}
    sys.modules['__main__'].Step = Step = tensorclass(type('Step', (), fields))
"""
OBJECTS = {
    "ModelOutput": "GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=5))"
    ".to(DEVICE)(torch.tensor([[1, 2]], device=DEVICE))",
    "BatchEncoding": "BatchEncoding({'input_ids': rand(1, 3)}, n_sequences=1)",
    "TensorDict": "TensorDict(a=rand(2, 3), b={'c': rand(2)}, note='text', batch_size=[2],"
    " names=['rows'], device=DEVICE).lock_()",
    "a stack of TensorDicts": "lazy_stack([TensorDict(a=rand(n), note=str(n)) for n in (1, 1)])",
    "entries that are no tensors": "torch.stack([TensorDict(a=rand(1)).set_non_tensor('n', [n, 0])"
    ".set('z', rand(1)) for n in (1, 2)])",
    "BatchFeature": "transformers.BatchFeature({'pixel_values': rand(1, 3)})",
    "tensorclass": "Step(image=rand(2, 3), note='text', batch_size=[2])",
    "Image": "tv_tensors.Image(rand(3, 2, 2))",
    "BoundingBoxes": "tv_tensors.BoundingBoxes(rand(1, 4), format='XYWH', canvas_size=(8, 9))",
    "int8 weights": "quantised(ao.Int8WeightOnlyConfig())",
    "int8 activations": "quantised(ao.Int8DynamicActivationInt8WeightConfig())",
    "Params4bit": "bnb.nn.Linear4bit(64, 32, quant_type='nf4').to(DEVICE).weight",
    "Int8Params": "bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False).to(DEVICE).weight",
}
# What each must still be able to do.
USES = {
    "ModelOutput": "x.logits.sum().item(), x.past_key_values.get_seq_length()",
    "BatchEncoding": "x.input_ids.tolist(), x.n_sequences",
    "TensorDict": "x[1]['b', 'c'].item(), x['note'], x.device.type",
    "a stack of TensorDicts": "x['a'].tolist(), x[1]['note']",
    "entries that are no tensors": "list(x.keys()), x[1]['n'], x.get('n').batch_size[:1] == (2,)",
    "BatchFeature": "x.to(DEVICE).pixel_values.tolist()",
    "tensorclass": "x[1].image.tolist(), x.note",
    "Image": "x.sum().item()",
    "BoundingBoxes": "x.clone().format.name, x.canvas_size",
    "int8 weights": "torch.nn.functional.linear(x.dequantize(), x).tolist()",
    "int8 activations": "torch.nn.functional.linear(x.dequantize(), x).tolist()",
    "Params4bit": "bnb.functional.dequantize_4bit(x.data, x.quant_state).tolist()",
    "Int8Params": "bnb.functional.int8_vectorwise_dequant(x.data, x.SCB).tolist()",
}
pytestmark = pytest.mark.parametrize("backend", ["host", "gpu"], scope="module")


@pytest.fixture(scope="module")
def pair(backend):
    env = {
        **packages.objects(),
        "KIT_TORCH": "2.11",
        "KIT_DEVICE": "cuda" if backend == "gpu" else "cpu",
    }
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(Process(backend, "2.11", env=env)) for _ in range(2)]
        for process in pair:
            process.start(SETUP)
        for process in pair:
            process.result(timeout=240)
        pair[1]("r = cudashare.Reader('objects*', types=True)")
        pair[0]("w = cudashare.Writer('objects'); w.wait_for_readers(timeout=30)")
        yield pair


@pytest.mark.parametrize("name", OBJECTS)
def test_it_arrives_whole_and_works(pair, backend, name):
    owner, reader = pair
    expected = owner(f"x = {OBJECTS[name]}; picture(x), ({USES[name]})")
    token = owner("cudashare.publish('object', x); w.send(x); cudashare.share(x)")
    for call in (
        "r.recv(10).data",
        "cudashare.open('object', types=True)",
        "cudashare.open(t, types=True)",
    ):
        code = f"x, heard = said(lambda: {call}); heard, (picture(x), ({USES[name]}))"
        assert reader(code, t=token) == ([], expected)
    if backend == "gpu":
        assert reader("cudashare.info(x).reason") in (None, "CPU memory")


def test_a_models_output_is_a_dict_unless_the_reader_asks(pair):
    owner, reader = pair
    token = owner(f"cudashare.share({OBJECTS['ModelOutput']})")
    found = "x, heard = said(lambda: cudashare.open(t)); type(x), heard, x.pop('logits').shape"
    assert reader(found + "[1]", t=token) == (dict, [], 2)


@pytest.mark.parametrize("name", ["int8 weights", "Params4bit", "Int8Params"])
def test_without_its_package_a_quantised_weight_is_no_tensor(pair, reader, name):
    token = pair[0](f"cudashare.share({OBJECTS[name]})")
    reader("from harness.objects import said; x, heard = said(lambda: cudashare.open(t))", t=token)
    assert reader("type(x), {'torchao', 'bitsandbytes'} & set(sys.modules)") == (dict, set())
    assert any("Import it from" in text for text in reader("heard"))
