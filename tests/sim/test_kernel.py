"""Our kernel, launched by hand. `src/copy/moves.rs` tests it as the core launches it."""

import runpy
from contextlib import closing

import pytest

from harness import machine
from harness.process import Process

from .lab import Lab

KERNEL = machine.ROOT / "cpp/kernel"

LAUNCHER = f"""
import ctypes, struct
from sim.driver import *

TILE = 32 << 10
start()
module = get("cuModuleLoadData", open({str(KERNEL / "moves.ptx")!r}, "rb").read())
function, table = get("cuModuleGetFunction", module, b"cudashare_moves"), allocate(MIB)

def launch(source, target, count, types=(0, 0), tiles=1, first_tile=0):
    row = struct.pack("QQQIHH", source, 0, count, first_tile, *types)
    call("cuMemcpyHtoD_v2", table, row, len(row))
    values = [ctypes.c_uint64(value) for value in (target, table, table + len(row))]
    arguments = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    call("cuLaunchKernel", function, tiles, 1, 1, 256, 1, 1, 0, 0, arguments, None)
"""

CONVERSIONS = """
import itertools, torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
every = torch.arange(-1 << 15, 1 << 15)
lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001])
singles = (every[:, None] << 16 | lows).int().view(torch.float32).flatten()
# Just off each tie, where rounding once and rounding twice differ.
doubles = torch.cat([singles.double() * by for by in (1 + 2**-40, 1 - 2**-40, 1 + 2**-24, 3)])
values = [every.short().view(FLOATS[0]), every.short().view(FLOATS[1]), singles, doubles]

wrong = []
for a, b in itertools.permutations(range(4), 2):
    # Torch 2.16 would round a float64 only once. Earlier ones go through float32 by themselves.
    wanted = (values[a].float() if torch.__version__ >= "2.12" else values[a]).to(FLOATS[b])
    source, target = values[a].cuda(), torch.empty_like(wanted, device="cuda")
    tiles = -(-max(source.nbytes, target.nbytes) // TILE)
    launch(source.data_ptr(), target.data_ptr(), len(source), (a, b), tiles)
    found, nan = target.cpu(), wanted.isnan()
    same = found[~nan].view(torch.uint8).equal(wanted[~nan].view(torch.uint8))
    wrong += [] if same and found[nan].isnan().all() else [(a, b)]
wrong
"""


@pytest.fixture
def lab():
    with closing(Lab("sim")) as lab:
        yield lab


def test_the_ptx_is_fresh_and_suits_every_cuda_12_driver():
    text = (KERNEL / "moves.ptx").read_text()
    stamp = runpy.run_path(str(KERNEL / "compile.py"))["stamp"]()
    assert text.startswith(stamp), "run `make kernel`"
    assert "\n.version 8.0\n.target sm_50\n" in text


@pytest.mark.parametrize("backend", ["sim", "gpu"])
def test_every_conversion_gives_torchs_bits(backend):
    with Process(backend, machine.default_version()) as process:
        process(LAUNCHER)
        assert process(CONVERSIONS) == []


def test_a_tile_may_lie_beyond_4_gib_of_its_tensor(lab):
    child = lab.spawn()
    child(LAUNCHER)
    # The one block's number wraps around to that of the tile at 20 GiB.
    found = child(
        """
        far, source, target = 20 << 30, allocate(MIB, 7), allocate(MIB)
        launch(source - far, target - far, far + 3, first_tile=2**32 - far // TILE)
        read(target, 4)
        """
    )
    assert found == b"\7\7\7\0"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("launch(a, b, 64, (2, 0))", "SUCCESS"),
        ("launch(a + 2, b, 64, (2, 0))", "MISALIGNED_ADDRESS"),
        ("launch(a, b + 2 * MIB - 8, 64)", "ILLEGAL_ADDRESS"),
        ("call('cuMemFree_v2', a); launch(a, b, 64)", "ILLEGAL_ADDRESS"),
        ("launch(a, vmm_map(vmm_create(2 * MIB), 2 * MIB, access=READ), 64)", "ILLEGAL_ADDRESS"),
    ],
)
def test_a_bad_access_faults(lab, code, status):
    child = lab.spawn()
    child(f"{LAUNCHER}\na, b = allocate(2 * MIB), allocate(2 * MIB)\n{code}")
    assert child("status('cuCtxSynchronize'), counts()") == (status, (1, 0))


def test_no_other_module_loads(lab):
    assert lab.spawn()("outcome(get, 'cuModuleLoadData', PTX)") == "NOT_SUPPORTED"
