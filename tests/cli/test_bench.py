"""`cudashare bench` runs, and its ratios are those of its figures. No speed is asserted."""

import json
import subprocess

from harness import command, machine

QUICK = ["--rounds=1", "--frames=4", "--max-mb=1", "--max-peers=2"]


def bench(*arguments, version="default"):
    python = machine.python(machine.default_version() if version else None)
    line = [*machine.prefix("host"), python, *command.MAIN[1:], "bench", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=280)


def test_without_a_gpu_it_runs_the_cpu_parts_and_says_why_it_leaves_out_the_others():
    done = bench("--json", *QUICK)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {table["part"] for table in report["tables"]} == {
        "channels",
        "sizes",
        "peers",
        "importing",
    }
    assert list(report["skipped"]) == ["tokens", "queues", "mpi", "models"]
    assert all("needs a GPU" in why for why in report["skipped"].values())
    tables = {table["title"]: table for table in report["tables"]}
    assert {"A token for 1 MB", "1 writer and 2 reading", "2 writing and 1 reader"} < set(tables)
    rows, (ratio, *_) = (tables["A token for 1 KB"][key] for key in ("rows", "ratios"))
    assert ratio["ratio"] == rows[ratio["against"]]["median"] / rows[ratio["of"]]["median"]
    assert all(0 < row["median"] <= row["p99"] for row in rows.values())


def test_bad_arguments_are_clear_errors():
    assert "Choose from tokens," in bench("tokes", version=None).stderr
    assert "above 0" in bench("--rounds=0", version=None).stderr
    assert "--max-peers" in bench("--help", version=None).stdout
