"""Packages that `make test` sets apart, since others would import them if they could."""

import importlib.util
import os

import pytest

from . import machine


def environment(folder, *libraries):
    """The variables with which a child finds them, in that folder of `.venvs` or in our Python."""
    folders = [str(path) for path in machine.ROOT.glob(f".venvs/{folder}/lib/*/site-packages")]
    for name in libraries:
        is_apart = any(os.path.isdir(f"{path}/{name}") for path in folders)
        if not is_apart and not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed here")
    path = [str(machine.ROOT / "tests"), os.getenv("PYTHONPATH"), *folders]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def objects():
    """For torchao, bitsandbytes and tensordict, beside the transformers and torchvision of 2.11."""
    machine.python("2.11")
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    return {**environment("objects", "torchao", "bitsandbytes", "tensordict"), **quiet}
