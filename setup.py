"""Builds the crate twice: as the Python extension, and as libcudashare.so with no Python."""

import os
import shutil
from pathlib import Path

from setuptools import setup
from setuptools_rust import Binding, RustExtension, build_rust

CMAKE = "share/cmake/cudashare"
# `make` prebuilds shims. Without them, the first import builds the one that it needs.
SHIMS = os.environ.get("CUDASHARE_SHIMS", "build/shims")
FOLDERS = {"shims": SHIMS, "include": "cpp/include", CMAKE: "cpp/cmake"}


class BuildRust(build_rust):
    def run(self) -> None:
        super().run()
        plain = Path(self.get_dylib_ext_path(LIBRARY, "cudashare.libcudashare"))
        plain.replace(plain.with_name("libcudashare.so"))
        for name, source in FOLDERS.items():
            shutil.rmtree(plain.parent / name, ignore_errors=True)
            if Path(source).is_dir():
                shutil.copytree(source, plain.parent / name)
        version = plain.parent / CMAKE / "cudashareConfigVersion.cmake"
        version.write_text(
            version.read_text().replace("@VERSION@", self.distribution.get_version())
        )


LIBRARY = RustExtension("cudashare.libcudashare", binding=Binding.NoBinding, debug=False)
# A directory of its own, since both builds name their output libcudashare.so.
TARGET = f"{os.environ.get('CARGO_TARGET_DIR', 'target')}/python"
EXTENSION = RustExtension(
    "cudashare._core", features=["python"], args=["--target-dir", TARGET], debug=False
)

setup(
    rust_extensions=[EXTENSION, LIBRARY],
    cmdclass={"build_rust": BuildRust},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
