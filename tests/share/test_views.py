"""Shape, strides, offset and values arrive as they were."""

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from harness import machine

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@st.composite
def layouts(draw):
    """Any strides at all, which covers transposed, sliced, expanded and overlapping views."""
    shape = draw(st.lists(st.integers(0, 4), max_size=5))
    strides = [draw(st.integers(0, 20)) for _ in shape]
    offset = draw(st.integers(0, 40))
    reach = offset + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides)) + 1
    return (
        draw(st.sampled_from(DTYPES.split())),
        shape,
        strides,
        offset,
        reach + draw(st.integers(0, 9)),
    )


MAKE = """
    def make(dtype, shape, strides, offset, elements, ordinary):
        x = torch.empty(0, dtype=getattr(torch, dtype), device=DEVICE)
        noise = torch.randint(256, (elements * x.element_size(),), dtype=torch.uint8)
        whole = noise.to(DEVICE) if ordinary else ours(len(noise)).copy_(noise)
        return x.set_(whole.untyped_storage(), offset, shape, strides)

    torch.manual_seed(0) and None
"""


@pytest.mark.parametrize("newest_first", [True, False])
def test_any_view_arrives_unchanged(borrow, newest_first):
    versions = list(machine.interpreters()) or [machine.default_version()]
    first, second = (versions[-1], versions[0]) if newest_first else (versions[0], versions[-1])
    owner, reader = borrow("owner", first), borrow("reader", second)
    owner(MAKE)
    calls = st.sampled_from(["cudashare", "torch.ops.cudashare"])

    @seed(2)
    @settings(
        max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(layouts(), st.booleans(), st.sampled_from([None, True]), calls, calls)
    def check(layout, ordinary, copy, sharing, opening):
        code = f"x = make(*layout); {sharing}.share(x, copy=copy), facts(x)"
        token, expected = owner(code, layout=(*layout, ordinary), copy=copy)
        assert reader(f"facts({opening}.open(token))", token=token) == expected

    check()


@pytest.mark.parametrize(
    "view",
    [
        "base.t()",
        "base[1:, ::2]",
        "base[:1].expand(5, 4)",
        "base.view(-1).unfold(0, 4, 1)",
        "base[1, 2]",
        "base[:0]",
        "torch.empty(0, 3, device=DEVICE)",
        "base.view([1] * 62 + [3, 4])",
        "torch.nn.Parameter(base)",
        "torch.nn.Parameter(base)[1]",
        "torch.inference_mode()(lambda: place(torch.ones(3)))()",
        "base.view(torch.complex64).conj()",
        "base.view(torch.complex64).conj().imag",
    ],
)
@pytest.mark.parametrize("copy", [None, True])
def test_a_familiar_view_arrives_detached_with_its_values(owner, reader, view, copy):
    owner(f"base = place(torch.arange(12.0).view(3, 4)); x = {view}")
    token, expected = owner("cudashare.share(x, copy=copy), (facts(x), read(x))", copy=copy)
    assert reader("y = cudashare.open(token); facts(y), read(y)", token=token) == expected
    assert reader("type(y) is torch.Tensor and not y.requires_grad and not y.is_inference()")


@machine.on_cuda
def test_a_copy_of_a_far_slice_does_not_pay_for_what_lies_before_it(owner, reader):
    token = owner("x = filled(3, 64 * MIB); cudashare.share(fill(x[-100:], 9), copy=True)")
    assert reader("y = cudashare.open(token); read(y)", token=token) == [9] * 100
    assert reader("y.untyped_storage().nbytes()") < 512


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        ("torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint4x2)", "quantized"),
        ("torch.empty(2, device='meta')", "meta"),
        ("torch._efficientzerotensor(2)", "no storage"),
        ("torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2))", "subclass"),
        ("x = torch.ones(8); x.untyped_storage().resize_(4); x", "reaches bytes"),
        ("torch.ones([1] * 65)", "65 dimensions"),
    ],
)
@machine.on_host
def test_what_cannot_be_carried_is_refused_by_name(owner, value, phrase):
    *setup, value = value.split("; ")
    owner("; ".join([*setup, f"x = {value}"]))
    owner.refuses("cudashare.share(x)", "NotShareableError", phrase)
