"""`cudashare bench` runs, and its ratios are those of its figures. No speed is asserted."""

import json
import os
import subprocess

import pytest

from harness import command, machine

QUICK = ["--rounds=1", "--frames=4", "--max-mb=1", "--max-peers=2"]


def bench(*arguments, version="default", on="host", env=None):
    python = machine.python(machine.default_version() if version else None)
    line = [*machine.prefix(on), python, *command.MAIN[1:], "bench", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=280, env=env)


def test_without_a_gpu_it_runs_the_cpu_parts_and_says_why_it_leaves_out_the_others():
    done = bench("--json", *QUICK)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {table["part"] for table in report["tables"]} == {
        "tokens",
        "channels",
        "sizes",
        "peers",
        "importing",
    }
    assert list(report["skipped"]) == ["tokens", "copies", "queues", "mpi", "models"]
    assert all("needs a GPU" in why for why in report["skipped"].values())
    tables = {table["title"]: table for table in report["tables"]}
    assert {"A token for 1 MB", "1 writer and 2 reading", "2 writing and 1 reader"} < set(tables)
    rows, (ratio, *_) = (tables["A token for 1 KB"][key] for key in ("rows", "ratios"))
    assert ratio["ratio"] == rows[ratio["against"]]["median"] / rows[ratio["of"]]["median"]
    assert all(0 < row["median"] <= row["p99"] for row in rows.values())
    # The part fails unless a dataclass arrives, with the values that were sent.
    (ratio,) = tables["A token for four tensors"]["ratios"]
    assert (ratio["of"], ratio["against"], ratio["target"]) == ("a dataclass", "a dict", 1 / 1.5)


def copies(backend, env=None):
    """The part checks each value's route and bytes itself, and fails if they are wrong."""
    done = bench("copies", "--json", *QUICK, on=backend, env=env)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    report = json.loads(done.stdout)
    targets = {t["title"]: [r["target"] for r in t["ratios"]] for t in report["tables"]}
    return targets, report["skipped"]


@machine.on_cuda
def test_copies_are_timed_between_equal_pids_and_to_a_reader_with_no_gpu(backend):
    if not machine.has_containers():
        pytest.skip("this user may not create namespaces with unshare")
    targets = {
        "A frame between equal pids, until it is held": [1, 100, None],
        "A frame between equal pids, until it is finished": [None] * 3,
        "A frame to a reader with no GPU": [0.8, 0.8],
    }
    assert copies(backend) == (targets, {})


@machine.on_sim
def test_where_unshare_is_refused_equal_pids_are_left_out_with_the_reason(backend, tmp_path):
    (tmp_path / "unshare").symlink_to("/bin/false")
    targets, skipped = copies(backend, {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert list(targets) == ["A frame to a reader with no GPU"]
    assert "pid namespaces" in skipped["copies"]


def test_bad_arguments_are_clear_errors():
    assert "Choose from tokens," in bench("tokes", version=None).stderr
    assert "above 0" in bench("--rounds=0", version=None).stderr
    assert "--max-peers" in bench("--help", version=None).stdout
