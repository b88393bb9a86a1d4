"""What is shared keeps its bytes whatever its owner does to the storage."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness.machine import VERSIONS, on_cuda, on_host, on_sim

# `is_reused` takes every block of that size which the allocator will give, and overwrites it.
START = """
    SIZE = 23 * MIB
    def resize(x, size=0):
        x.untyped_storage().resize_(size)
    def is_reused(address):
        idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        others = [filled(9, SIZE) for _ in range(max(idle // SIZE, 1))]
        return address in [other.data_ptr() for other in others]
    def has_torchs_deleter(x):
        return torch._C._has_Standard_Deleter.__wrapped__(x.untyped_storage()._cdata)
    gc.collect(); torch.cuda.empty_cache()
    x = filled(1, SIZE); address = x.data_ptr()
"""
RELEASED = "assert cudashare.wait_released(token, timeout=10)"
CHANGES = {
    "to nothing": "resize(x)",
    "and back": "resize(x); resize(x, SIZE); peek(fill(x, 9))",
    "grown": "x.resize_(2 * SIZE); peek(fill(x, 9))",
    "set_": "old = x.untyped_storage(); x.set_(filled(9)); old.resize_(0)",
    "swapped": "other = filled(9); torch.utils.swap_tensors(x, other); resize(other)",
    "lazily cloned": "clone = x._lazy_clone(); resize(x); del clone",
    "shared by torch": "share_by_torch(x); resize(x)",
}
# Nothing opens torch's export, so this gives its count back.
BY_TORCH = """
    def share_by_torch(x):
        *_, counter, offset, _, _ = x.untyped_storage()._share_cuda_()
        torch.UntypedStorage._release_ipc_counter_cuda(counter, offset)
"""


def keeps_its_bytes(owner, reader, change="resize(x)", calls="cudashare", opened_first=False):
    token = owner(f"token = {calls}.share(x); token")
    if opened_first:
        reader("y = cudashare.open(token)", token=token)
    assert not owner(f"{change}; is_reused(address)")
    if not opened_first:
        reader("y = cudashare.open(token)", token=token)
    assert reader("peek(y)") == {1}
    reader("del y")
    assert owner(f"{RELEASED}; eventually(lambda: is_reused(address))")


@on_cuda
def test_control_a_reference_to_the_storage_keeps_nothing(owner):
    owner(START)
    assert owner("kept = x.untyped_storage(); resize(x); is_reused(address)")


@pytest.mark.parametrize("opened_first", [True, False], ids=["opened", "unopened"])
@pytest.mark.parametrize("change", CHANGES)
@on_cuda
def test_a_reader_keeps_its_bytes_until_it_is_done(owner, reader, change, opened_first):
    owner(START + BY_TORCH)
    keeps_its_bytes(owner, reader, CHANGES[change], opened_first=opened_first)


@pytest.mark.parametrize(
    "before", ["share_by_torch(x)", "x._lazy_clone()", "cudashare.revoke(cudashare.share(x))"]
)
@on_cuda
def test_it_does_so_whatever_came_before_the_share(owner, reader, before):
    owner(f"{START}{BY_TORCH}    {before}; None")
    keeps_its_bytes(owner, reader)


@pytest.mark.parametrize("calls", ["cudashare", "torch.ops.cudashare"])
@pytest.mark.parametrize("version", VERSIONS)
@on_cuda
def test_it_does_so_in_every_torch(borrow, model, version, calls):
    owner = borrow("owner", version)
    owner(START)
    keeps_its_bytes(owner, model, calls=calls)


@on_cuda
def test_it_does_so_in_an_expandable_segment(spawn, model):
    owner = spawn(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    owner(START)
    keeps_its_bytes(owner, model, "resize(x); torch.cuda.empty_cache()")


@on_cuda
def test_bytes_that_are_shared_twice_last_until_the_second_is_released(owner, model):
    owner(START)
    second = owner("token, second = cudashare.share(x), cudashare.share(x[1:]); second")
    assert not owner(f"resize(x); cudashare.revoke(token); {RELEASED}; is_reused(address)")
    assert model("peek(cudashare.open(token))", token=second) == {1}


SIDE = "side = torch.cuda.Stream(); hold(side.cuda_stream)"


def keeps_record_stream(owner, gate, steps):
    """Whether the block stays out of use until the side stream has passed, and no longer."""
    owner(START)
    owner(f"is_reused(address); {SIDE}")
    record, share = "x.record_stream(side)", "token = cudashare.share(x)"
    end = f"cudashare.revoke(token); {RELEASED}"
    owner(steps.format(record=record, share=share, end=end))
    is_kept = not owner("time.sleep(0.1); is_reused(address)")
    gate.open()
    assert owner("side.synchronize(); eventually(lambda: is_reused(address))")
    return is_kept


@pytest.mark.parametrize(
    "steps",
    [
        "{record}; {share}; resize(x); {end}",
        "{share}; {record}; resize(x); {end}",
        "{share}; {record}; {end}; del x",
        "{share}; {end}; {record}; del x",
        "{share}; resize(x); {end}",
    ],
    ids=["before", "during", "during, and freed later", "after", "control"],
)
@on_cuda
def test_the_owner_keeps_the_protection_of_record_stream(owner, gate, steps):
    assert keeps_record_stream(owner, gate, steps) == ("{record}" in steps)


@pytest.mark.parametrize("version", VERSIONS)
@on_cuda
def test_it_keeps_that_in_every_torch(borrow, gate, version):
    steps = "{share}; {record}; resize(x); {end}"
    assert keeps_record_stream(borrow("owner", version), gate, steps)


@on_cuda
def test_both_hold_with_no_shim(without_shim, model, gate):
    owner = without_shim()
    assert keeps_record_stream(owner, gate, "{share}; {record}; resize(x); {end}")
    owner(START)
    keeps_its_bytes(owner, model)
    assert not owner("loaded_shims()")


@pytest.mark.parametrize(
    ("give", "take"),
    [
        ("token = cudashare.share(x, copy=True)", "cudashare.open(token)"),
        ("writer.send(x)", "frames.recv(10).data"),
        ("copy.copy_(x); token = cudashare.share(copy)", "cudashare.open(token)"),
    ],
    ids=["snapshot", "frame", "control"],
)
@on_cuda
def test_a_copy_in_flight_keeps_its_source(owner, model, gate, give, take):
    owner(START)
    owner("writer, token, copy = cudashare.Writer('cam'), None, filled(0, SIZE)")
    model("frames = cudashare.Reader('cam')")
    owner(f"is_reused(address); {SIDE}\nwith torch.cuda.stream(side): {give}")
    token = owner("resize(x); is_reused(address); token")
    gate.open()
    assert model(f"peek({take})", token=token) == ({9} if "copy_" in give else {1})


@on_cuda
def test_a_storage_is_as_it_was_once_it_is_shared_no_more(owner):
    owner(START)
    owner(f"token = cudashare.share(x); cudashare.revoke(token); {RELEASED}")
    assert owner("eventually(lambda: has_torchs_deleter(x))")
    assert owner("del x; is_reused(address)")


@on_cuda
def test_a_compiled_graph_can_take_back_an_output_that_was_just_sent(owner):
    owner(START)
    owner("token = cudashare.share(x); assert not has_torchs_deleter(x)")
    assert owner("torch._C._has_Standard_Deleter(x.untyped_storage()._cdata)")
    assert owner("torch._C._free_And_Remove_DeleterFn(x.untyped_storage()._cdata)") is None
    assert owner(f"cudashare.revoke(token); {RELEASED}; del x; is_reused(address)")


@pytest.mark.parametrize("change", ["x.untyped_storage().resize_(0)", "x.share_memory_()"])
@pytest.mark.parametrize("is_lent", [True, False], ids=["lent", "control"])
@on_host
def test_cpu_memory_that_is_lent_outlasts_its_storage(owner, change, is_lent):
    owner(
        """
        def is_mapped():
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "/torch_" not in line]
            return any(int(start, 16) <= address < int(end, 16) for start, end in spans)
        # So large that malloc unmaps it when it is freed.
        x = torch.ones(40 * MIB, dtype=torch.uint8); address = x.data_ptr()
        """
    )
    owner(f"lent = cudashare.unsafe_buffer(x) if {is_lent} else None")
    assert owner(f"{change}; is_mapped()") == is_lent
    assert not owner("del lent; is_mapped()")


@on_host
def test_torch_still_knows_its_own_shared_memory_while_that_is_lent(owner):
    assert owner(
        "x = torch.ones(9).share_memory_(); lent = cudashare.unsafe_buffer(x); x.is_shared()"
    )


def test_memory_of_ours_refuses_a_resize_and_keeps_its_bytes(owner, reader):
    reader("x = cudashare.open(token)", token=owner("x = fill(ours(), 1); cudashare.share(x)"))
    for process in owner, reader:
        assert "not resizable" in process.error("x.untyped_storage().resize_(0)").message
        assert process("peek(x)") == {1}


@on_sim
def test_a_stripped_torch_refuses_the_resize_for_as_long_as_it_is_shared(
    spawn, owner, model, tmp_path, gate
):
    if not shutil.which("strip"):
        pytest.skip("there is no strip command")
    library, stripped = Path(owner("torch.__path__[0]")) / "lib", tmp_path / "libc10_cuda.so"
    subprocess.check_call(["strip", "-o", stripped, library / stripped.name])
    files = [f"{library}/libtorch_global_deps.so", f"{library}/libc10.so", str(stripped)]
    load = f"import ctypes; list(map(ctypes.CDLL, {files}))"
    owner = spawn(setup=f"{load}\nfrom harness.kit import *")
    assert keeps_record_stream(owner, gate, "{share}; {record}; {end}; del x")
    owner(START)
    token = owner("token = cudashare.share(x); token")
    assert "not resizable" in owner.error("resize(x)").message
    assert model("peek(cudashare.open(token))", token=token) == {1}
    assert owner(f"{RELEASED}; assert eventually(x.untyped_storage().resizable); resize(x); 1")
    owner("import warnings; warnings.simplefilter('error')")
    assert "record_stream" in owner.error("cudashare.share_memory_(filled(1))").message
