"""`cudashare doctor`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import machine
from harness.machine import on_cuda, on_host, on_sim


@pytest.fixture
def doctor(backend):
    started = []

    def start(*arguments, version="default", container=False, **env):
        python = machine.python(machine.default_version() if version == "default" else version)
        command = [
            *machine.prefix(backend, container),
            python,
            "-m",
            "cudashare",
            "doctor",
            *arguments,
        ]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **env})
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def _report(process):
    report = json.loads(process.communicate(timeout=120)[0])
    assert report["ok"] == (process.returncode == 0) and process.returncode in (0, 1)
    return report["ok"], {
        check["name"]: (check["status"], check["detail"]) for check in report["checks"]
    }


def _statuses(checks, *names):
    return [checks[name][0] for name in names]


def test_a_healthy_machine_passes_a_round_trip_on_each_route(doctor, backend):
    ok, checks = _report(doctor("--json"))
    assert ok and set(
        _statuses(checks, "torch", "shim", "allocator", "directory", "namespaces", "host")
    ) == {"ok"}
    assert set(_statuses(checks, "driver", "vmm", "ipc")) == {
        "warning" if backend == "host" else "ok"
    }
    assert backend == "host" or ("GPU-" in checks["GPUs"][1] and checks["fence"][0] == "ok")


@on_sim
def test_a_driver_that_silently_gives_zeros_is_found_out(doctor):
    ok, checks = _report(doctor("--json", version=None, CUDASIM_IMPORT_ZEROS="1"))
    assert not ok and _statuses(checks, "host", "vmm", "ipc") == ["ok", "failed", "failed"]
    assert "holds zeros" in checks["vmm"][1] and "update the driver" in checks["vmm"][1]


@on_cuda
def test_two_containers_test_their_pair(doctor):
    for process in [doctor("--json", "--peer", "a b/c", container=True) for _ in range(2)]:
        ok, checks = _report(process)
        assert ok and _statuses(checks, "host", "vmm", "ipc") == ["ok", "ok", "warning"]
        assert "--pid=host" in checks["ipc"][1] and "pid 1 in" in checks["namespaces"][1]
        assert "one copy, with a CopyWarning. cudashare.share_memory_" in checks["ipc"][1]


@pytest.mark.parametrize(("visible", "phrase"), [("1", "cannot see"), ("", "--gpus")])
@on_sim
def test_a_pair_with_no_gpu_in_common_is_told_of_the_copy(doctor, visible, phrase):
    pair = [
        doctor("--json", "--peer", "x", version=None, CUDA_VISIBLE_DEVICES=v)
        for v in ("0", visible)
    ]
    for process in pair:
        ok, checks = _report(process)
        assert ok and _statuses(checks, "host", "vmm", "ipc") == ["ok", "warning", "warning"]
        assert phrase in checks["vmm"][1] and "CopyWarning" in checks["vmm"][1]


CAPABILITIES = {
    "vmm": ("vmm-api", "vmm"),
    "ipc": ("ipc-api", "legacy_ipc"),
    "registration": ("pinning", "host_registration"),
    "stream_ops": ("stream-ops", "stream_operations"),
    "rdma": ("rdma", "gpudirect_rdma"),
}


@on_sim
@pytest.mark.parametrize("claims", ["0", "1"])
@pytest.mark.parametrize("lacks", ["peers", *CAPABILITIES, "vmm,ipc"])
def test_what_a_driver_lacks_is_reported_and_no_check_fails(doctor, lacks, claims):
    process = doctor("--json", version=None, CUDASIM_LACKS=lacks, CUDASIM_CLAIMS_ALL=claims)
    report = json.loads(process.communicate(timeout=120)[0])
    checks = {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}
    gpu, lacking = report["gpus"][0], lacks.split(",")
    assert report["ok"] and gpu["peers"] == ([] if lacks == "peers" else [1])
    for switch, (name, field) in CAPABILITIES.items():
        is_lacking = switch in lacking
        assert (gpu[field], "cuda:0" in checks[name][1]) == (not is_lacking, is_lacking)
    copies = ["CopyWarning" in checks[route][1] for route in ("host", "vmm", "ipc")]
    assert copies == [False, lacks == "vmm,ipc", "ipc" in lacking]


@on_sim
@pytest.mark.parametrize(
    ("env", "status", "phrase"),
    [
        ({}, "ok", "a known pattern went both ways"),
        ({"CUDASIM_BROKEN_PEERS": "1"}, "warning", "bytes are lost"),
        ({"CUDASHARE_PEERS": "0"}, "ok", "switched off"),
    ],
)
def test_bytes_are_moved_between_peers(doctor, env, status, phrase):
    found, detail = _report(doctor("--json", version=None, **env))[1]["peers"]
    assert found == status and phrase in detail


@on_sim
def test_the_text_names_what_is_lacking_and_spells_a_mig_instance(doctor):
    process = doctor(version=None, CUDASIM_LACKS="stream_ops", CUDASIM_MIG="1")
    output = process.communicate(timeout=120)[0]
    assert "warning stream-ops no 64-bit stream operations on cuda:0, cuda:1." in output
    assert "cuda:1 (MIG-b1b2b3b4-" in output and process.returncode == 0


@on_host
def test_a_peer_that_never_comes_is_explained(doctor):
    ok, checks = _report(doctor("--json", "--peer", "alone", "--timeout", "1", version=None))
    assert (
        not ok
        and os.environ["CUDASHARE_DIR"] in checks["peer"][1]
        and "--ipc=host" in checks["peer"][1]
    )


@on_host
def test_a_directory_that_cannot_be_used_fails_and_stays_text(doctor):
    process = doctor(version=None, CUDASHARE_DIR="/dev/null/\x1b[2J")
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "FAILED  directory" in output and "CUDASHARE_DIR" in output
    assert "\x1b" not in output


@on_host
def test_an_allocator_that_cannot_be_shared_in_place_gets_its_remedy(doctor):
    _, checks = _report(doctor("--json", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"))
    assert checks["allocator"][0] == "warning"
    assert all(word in checks["allocator"][1] for word in ["CopyWarning", "share_memory_"])


@on_host
def test_build_shim_fails_only_where_there_can_be_none(doctor, tmp_path):
    assert list(_report(doctor("--json", "--build-shim"))[1]) == ["shim"]
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert not _report(doctor("--json", "--build-shim", PYTHONPATH=path))[0]


def test_the_command_is_installed_and_explains_itself(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(machine.python(None)).parent}:{os.environ['PATH']}")
    assert "--peer <NAME>" in subprocess.check_output(["cudashare", "doctor", "--help"], text=True)
    done = subprocess.run(["cudashare", "doctor", "--peer", "*"], capture_output=True, text=True)
    assert done.returncode == 2 and "not a valid name" in done.stderr
