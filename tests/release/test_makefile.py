"""What the Makefile installs is whole and fresh, whatever an earlier run left behind.

The real rules run on a copy of the sources. In place of cargo and uv are scripts, whose "wheel" is
a list of what went into it.
"""

import os
import re
import shutil
import subprocess
import time

import pytest

from harness import machine, native

# Like the real tool, it holds the shim's source from the time when it was built.
CARGO = r"""#!/bin/sh -e
mkdir -p target/shim/debug
cat >target/shim/debug/build-shim <<END
#!/bin/sh -e
version=\${1#.venvs/torch-}
mkdir -p \$2
echo $(cat cpp/shim/* src/torch/compile.rs | cksum) >\$2/shim-torch\${version%%/*}-abi0.so
END
chmod +x target/shim/debug/build-shim
"""
UV = r"""#!/bin/sh -e
for word; do
  if [ "$previous" = --python ]; then environment=$word; fi
  previous=$word
done
case "$*" in
  venv*) mkdir -p $word ;;
  build*)
    mkdir -p $word
    { grep -r . $CUDASHARE_SHIMS; find python src -type f; } >$word/cudashare.whl ;;
  *.whl) cp $word $environment/wheel ;;
esac
"""
DEMO = "TORCH=2.5 2.1"


class Checkout:
    def __init__(self, root):
        self.root = root
        for folder in "cpp", "python", "src":
            shutil.copytree(machine.ROOT / folder, root / folder)
        files = ["Makefile", "Cargo.*", "build.rs", "pyproject.toml", "setup.py", "tests/*.mk"]
        for folder in "tests", "examples", "benches":
            (root / folder).mkdir()
        for file in (file for pattern in files for file in machine.ROOT.glob(pattern)):
            shutil.copy(file, root / file.relative_to(machine.ROOT))
        for script, text in (root / "bin/cargo", CARGO), (root / ".venvs/uv/bin/uv", UV):
            script.parent.mkdir(parents=True)
            script.write_text(text)
            script.chmod(0o755)

    def run(self, *arguments):
        # Nothing of the `make test` around this run may reach it.
        settings = {"PATH": f"{self.root}/bin:{os.environ['PATH']}"}
        done = subprocess.run(
            ["make", *arguments], cwd=self.root, env=settings, capture_output=True, text=True
        )
        # File times are as coarse as the kernel's tick.
        time.sleep(0.02)
        return done

    def make(self, *arguments):
        done = self.run("venvs", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def installed(self, version="2.5"):
        return (self.root / f".venvs/torch-{version}/wheel").read_text().splitlines()

    def shims(self, version="2.5"):
        """The checksum of each installed shim's source, by its torch version."""
        lines = [line for line in self.installed(version) if "/shim-torch" in line]
        return dict(line.split("/shim-torch")[1].split("-abi0.so:") for line in lines)


@pytest.fixture
def checkout(tmp_path):
    if not shutil.which("make"):
        pytest.skip("this machine has no make")
    return Checkout(tmp_path)


@pytest.mark.parametrize("version", machine.VERSIONS)
def test_the_installed_package_has_a_shim_for_each_torch_under_test(version):
    shims = native.installation(version).package / "shims"
    for wanted in machine.interpreters():
        if wanted in machine.VERSIONS:
            abi = native.installation(wanted).cxx11_abi
            assert (shims / f"shim-torch{wanted}-abi{abi}.so").exists()


@pytest.mark.parametrize("jobs", ["--jobs=1", "--jobs=3"])
@pytest.mark.parametrize("narrow", [DEMO, "TORCH=2.11"])
def test_more_versions_get_a_wheel_with_more_shims(checkout, narrow, jobs):
    checkout.make(narrow, jobs)
    first = narrow.removeprefix("TORCH=").split()
    assert set(checkout.shims(first[0])) == set(first)
    checkout.make(jobs)
    for version in machine.VERSIONS:
        assert set(checkout.shims(version)) == set(machine.VERSIONS)


def test_control_stamps_that_are_secondary_and_trusted_keep_the_demo_s_wheel(checkout):
    makefile = checkout.root / "Makefile"
    makefile.write_text(re.sub(r"(?m)^\.SECONDARY:.*", ".SECONDARY:", makefile.read_text()))
    checkout.make(DEMO, "unless-found=")
    checkout.make("unless-found=")
    assert set(checkout.shims("2.11")) == {"2.1", "2.5"}


def test_a_second_run_does_nothing_also_with_fewer_versions(checkout):
    checkout.make()
    shutil.rmtree(checkout.root / "target")
    assert "Nothing to be done" in checkout.make()
    assert "Nothing to be done" in checkout.make(DEMO)


@pytest.mark.parametrize(
    "gone",
    [
        "build",
        "build/shims",
        "build/shims/shim-torch2.3-*",
        "build/shim-2.3.built",
        "build/shim-sources.seen",
        "build/wheel",
        "build/wheel/*.whl",
        ".venvs/torch-2.3",
    ],
)
def test_what_was_deleted_is_made_again(checkout, gone):
    checkout.make()
    whole = checkout.shims()
    (path,) = checkout.root.glob(gone)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    checkout.make()
    assert path.exists()
    assert checkout.shims() == checkout.shims("2.3") == whole


@pytest.mark.parametrize("source", ["cpp/shim/shim.cpp", "src/torch/compile.rs"])
def test_no_stale_shim_is_shipped_after_its_source_has_changed(checkout, source):
    checkout.make()
    before = checkout.shims()["2.5"]
    (path,) = checkout.root.glob(source)
    path.write_text(path.read_text() + "\n")
    checkout.make(DEMO)
    after = checkout.shims()["2.5"]
    assert after != before and checkout.shims() == {"2.1": after, "2.5": after}
    checkout.make()
    assert checkout.shims() == dict.fromkeys(machine.VERSIONS, after)


@pytest.mark.parametrize("source", ["python/cudashare/errors.py", "src/error.rs"])
def test_a_file_that_was_only_moved_makes_a_new_wheel(checkout, source):
    checkout.make(DEMO)
    assert source in checkout.installed()
    moved = source.replace("error", "fault")
    (checkout.root / source).rename(checkout.root / moved)
    checkout.make(DEMO)
    assert moved in checkout.installed() and source not in checkout.installed()


def test_an_unknown_version_is_refused(checkout):
    done = checkout.run("venvs", "TORCH=1.13")
    assert done.returncode != 0 and "TORCH has 1.13, but takes only" in done.stderr


def test_a_clone_without_the_release_s_commit_is_told_so(checkout):
    done = checkout.run("test-release")
    assert done.returncode != 0 and "is not in this clone" in done.stderr
