"""Trainers and workers that do not wait for each other, and every version of torch."""

import contextlib
import os
import random
import time

import pytest

from harness import command
from harness.machine import VERSIONS, on_host

ROUNDS = int(os.getenv("FOLLOW_ROUNDS", 6))
TRAIN = """
    import itertools, random
    x = {f"row{n}": ours(MIB + n) for n in random.Random(seed).sample(range(20), 20)}
    for step in itertools.count(seed):
        for row in x.values():
            fill(row, step % 251)
        cudashare.publish("w", x, copy=True, meta=step % 251, keep=step % 7 == 0)
"""
WORK = """
    f, taken = cudashare.follow("w", timeout=60), []
    while f.meta != "end":
        # The second look comes after the trainer has had time to reuse the memory.
        for pause in 0, naps * len(taken) % 0.02:
            time.sleep(pause)
            assert set().union(*map(peek, f.value.values())) == {f.meta}, f.version
        taken.append(f.version)
        with contextlib.suppress(cudashare.PeerDiedError):
            f.update(timeout=60)
    taken
"""


def test_no_worker_sees_two_versions_while_trainers_are_killed(spawn, backend, tmp_path):
    env, choices = {"CUDASHARE_DIR": str(tmp_path)}, random.Random(1)
    workers = [spawn(None, env=env) for _ in range(2)]
    with command.keeping("host", env={**os.environ, **env}):
        for worker, naps in zip(workers, [0, 0.003]):
            worker.start(WORK, naps=naps)
        for seed in range(ROUNDS):
            trainer = spawn(None, env=env)
            trainer("ours()")
            trainer.start(TRAIN, seed=seed)
            time.sleep(choices.uniform(0.3, 0.8))
            for process in trainer, *workers:
                process.raise_if_failed()
            trainer.kill()
        last = "{f'row{n}': ours(MIB + n) for n in range(20)}"
        spawn(None, env=env)(f"cudashare.publish('w', {last}, keep=True, meta='end')")
        for worker in workers:
            taken = worker.result()
            assert len(set(taken)) > 1 and taken == sorted(taken)


@on_host
@pytest.mark.parametrize("version", VERSIONS)
def test_each_torch_publishes_and_follows(borrow, version):
    trainer, worker = borrow("owner", version), borrow("reader", version)
    for process in trainer, worker:
        process.start("from harness.weights import *", unanswered=True)
    with contextlib.ExitStack() as stack:
        stack.callback(trainer, "withdraw('w')")
        trainer("cudashare.publish('w', Net(1.0), dtype=torch.float16)")
        worker("net = Net(device='meta'); f = cudashare.follow('w', net)")
        trainer("x = Net(2.0); cudashare.publish('w', x.named_parameters(), like=x, dtype='half')")
        assert worker("f.update(), set().union(*values(net).values())") == (True, {2})
