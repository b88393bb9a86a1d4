import shutil
from pathlib import Path

import pytest

from harness import machine


@pytest.fixture
def unshipped(borrow, tmp_path):
    """The settings of an installation that has no shims, and an empty cache."""
    package = Path(borrow("owner", None)("cudashare.__file__")).parent
    shutil.copytree(package, tmp_path / "site/cudashare", ignore=shutil.ignore_patterns("shims"))
    path = f"{tmp_path}/site:{machine.ROOT}/tests"
    return {"PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def without_shim(spawn, unshipped):
    return lambda version="default": spawn(version, env={**unshipped, "CXX": "/no/such/compiler"})
