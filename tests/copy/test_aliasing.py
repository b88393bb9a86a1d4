"""Arrays that overlap still do in a copy, whichever way it travels."""

import pytest

from harness.machine import on_host
from harness.ranks import Job

pytestmark = on_host
# NumPy gives each view an extent of its own, so nothing but their addresses says that they overlap.
VIEWS = """
    def views(size):
        whole = numpy.arange(size, dtype=numpy.int32)
        return {
            "front": whole[: size // 2 + 2],
            "back": whole[size // 2 :],
            "bytes": whole.view(numpy.uint8)[4 * (size // 2) - 3 :][:11],
            "apart": whole.copy(),
            "none": whole[:0],
        }

    def after_a_write(x, size):
        assert all(numpy.array_equal(x[key], sent) for key, sent in views(size).items())
        x["back"][0] = -1
        return int(x["front"][-2]), x["bytes"][3:7].tolist(), int(x["apart"][size // 2])
"""
SMALL, LARGE = 64, 1 << 18


def _aliased(size):
    return -1, [255] * 4, size // 2


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_in_a_snapshot_and_in_a_frame(camera, model, size):
    camera(VIEWS), model(VIEWS)
    token = camera("w = cudashare.Writer('views'); cudashare.share(views(n), copy=True)", n=size)
    model("r = cudashare.Reader('views', framework='numpy')", n=size)
    camera("w.send(views(n))")
    for source in "cudashare.open(token, framework='numpy')", "r.recv(10).data":
        assert model(f"after_a_write({source}, n)", token=token) == _aliased(size)


@pytest.fixture(scope="module")
def job():
    """Rank 2 has another directory, so it gets a large value as bytes, and rank 1 by a token."""
    job = Job("host", "openmpi", count=3)
    job(
        """
        import os
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
        os.environ["CUDASHARE_DIR"] += "-far" if rank == 2 else ""
        import numpy
        from cudashare import mpi
        """
    )
    job(VIEWS)
    yield job
    assert job.exit() == 0


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_through_mpi(backend, job, size, framework):
    job("as_numpy = lambda x: {key: numpy.asarray(view) for key, view in x.items()}")
    receive = "after_a_write(as_numpy(mpi.recv(0, framework=kind)), n)"
    send = "mpi.send(views(n), 1); mpi.send(views(n), 2)"
    seen = job.each({0: send, 1: receive, 2: receive}, n=size, kind=framework)
    assert seen[1:] == [_aliased(size)] * 2
    seen = job("after_a_write(as_numpy(mpi.bcast(views(n), framework=kind)), n)")
    assert seen == [_aliased(size)] * 3


def test_columns_that_share_no_element_go_through_mpi_without_their_gaps(backend, job):
    job("big = numpy.zeros((1000, 10_000)); big[:, 1] = 3")
    seen = job("[(x.strides, x.sum()) for x in mpi.bcast([*big.T[:2]], framework='numpy')]")
    assert seen[1:] == [[((8,), 0), ((8,), 3000)]] * 2
