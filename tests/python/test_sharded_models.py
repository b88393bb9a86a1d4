"""Attaching to DTensors, as FSDP2 and tensor parallelism make them."""

import pytest

from harness import machine
from harness.machine import on_host

SETUP = """
    from harness.models import *
    from torch import distributed
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard
"""
# One process plays each of four ranks in turn. No data passes through this kind of group.
AS_EACH_RANK = """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def as_each_rank(work):
        results = []
        for rank in range(4):
            distributed.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
            try:
                results.append(work())
            finally:
                distributed.destroy_process_group()
        return results

    def holding(x):
        return nn.ParameterDict({"w": nn.Parameter(x)})

    def split(x, ranks, placements):
        # Torch's caches would take another rank's mesh for this one, if they had the same names.
        names = tuple(f"{axis} of {distributed.get_rank()}" for axis in range(len(placements)))
        mesh = distributed.DeviceMesh(DEVICE, ranks, mesh_dim_names=names)
        return distribute_tensor(x, mesh, placements, src_data_rank=None)
"""
LAYOUTS = [
    "[0, 1, 2, 3], [Shard(0)]",
    "[3, 1, 2, 0], [Shard(1)]",
    "[0, 1, 2, 3], [Replicate()]",
    "[0, 1], [Shard(0)]",
    "[[0, 1], [2, 3]], [Replicate(), Shard(0)]",
    "[[0, 1], [2, 3]], [Shard(1), Shard(0)]",
    "[[0, 1], [2, 3]], [Shard(0), Shard(0)]",
    "[[0, 1], [2, 3]], [_StridedShard(0, split_factor=2), Shard(0)]",
    "[0, 1, 2, 3], [_StridedShard(0, split_factor=3)]",
    "[[0, 1], [2, 3]], [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)]",
]


@pytest.fixture(autouse=True)
def _torch():
    if tuple(map(int, machine.default_version().split(".")[:2])) < (2, 11):
        pytest.skip("these tests make their DTensors with the calls of torch 2.11")


@pytest.mark.parametrize("backend", ["host", "gpu"])
def test_each_rank_copies_the_shard_that_torch_would_give_it(borrow):
    worker = borrow("sharded")
    worker(SETUP)
    worker(AS_EACH_RANK)
    code = """
        def check():
            wanted, wrong = split(whole, *layout), []
            for device in DEVICE, "meta":
                net = holding(split(torch.zeros_like(whole, device=device), *layout))
                old = net["w"]
                new = cudashare.attach("net", net, copy=True)["w"]
                assert (new is old) != old.is_meta and new.placements == wanted.placements
                assert isinstance(new, nn.Parameter)
                # Torch gives a rank outside the mesh an empty tensor on the CPU.
                assert new.device.type == DEVICE or new.device_mesh.get_coordinate() is None
                if new.to_local().flatten().tolist() != wanted.to_local().flatten().tolist():
                    wrong.append(device)
            return wrong

        whole, layout = torch.arange(1.0, rows * 5 + 1).view(rows, 5).to(DEVICE), eval(layout)
        cudashare.publish("net", {"w": whole})
        as_each_rank(check)
    """
    for layout in LAYOUTS:
        for rows in 24, 13, 2:
            assert worker(code, layout=layout, rows=rows) == [[]] * 4, (layout, rows)
    worker("withdraw()")


@pytest.mark.parametrize(
    ("placement", "rows", "copy", "phrase"),
    [
        ("Shard(0)", 2, False, "'w' is a DTensor, which cannot become shared memory: copy=True"),
        ("Partial()", 8, True, "'w' is placed as Partial"),
        ("Shard(0)", 3, True, "'w' has a shard of shape [3] here, where its placements give [2]"),
    ],
)
@on_host
def test_a_dtensor_that_cannot_be_filled_is_refused(borrow, placement, rows, copy, phrase):
    worker = borrow("sharded")
    worker(SETUP)
    worker(AS_EACH_RANK)
    code = f"""
        def attach():
            mesh, local = distributed.init_device_mesh("cpu", (4,)), torch.zeros({rows})
            x = DTensor.from_local(local, mesh, [{placement}], shape=(8,), stride=(1,))
            cudashare.attach("net", holding(x), copy={copy})

        cudashare.publish("net", dict(w=torch.ones(8)))
        as_each_rank(attach)
    """
    worker.refuses(code, "InvalidArgumentError", phrase)
    worker("withdraw()")


@on_host
def test_a_model_under_fsdp_computes_with_what_its_ranks_took_one_at_a_time(borrow, tmp_path):
    ranks = borrow("sharded"), borrow("reader")

    def on_both(code, **names):
        for rank, process in enumerate(ranks):
            process.start(code, rank=rank, **names)
        return [process.result() for process in ranks]

    on_both(SETUP)
    on_both(
        """
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        net = fully_shard(hollow(width=3), mesh=distributed.init_device_mesh("cpu", (2,)))
        """,
        store=str(tmp_path / "store"),
    )
    try:
        # On the meta device at first, and then with the gathered parameters of a forward pass.
        for _ in range(3):
            wanted = ranks[0](
                "whole = real(width=3); whole.shift.zero_(); cudashare.publish('net', whole)\n"
                "output(whole)"
            )
            for process in ranks:
                process("cudashare.attach('net', net, copy=True); None")
            assert on_both("with torch.no_grad(): y = output(net)\ny") == [wanted] * 2
        ranks[0].refuses("cudashare.attach('net', net)", "InvalidArgumentError", "DTensor")
    finally:
        on_both("withdraw(); distributed.destroy_process_group()")
