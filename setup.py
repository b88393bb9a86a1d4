"""Builds the crate twice: as the Python extension, and as libcudashare.so with no Python."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools_rust import Binding, RustExtension, build_rust


class BuildRust(build_rust):
    def run(self) -> None:
        super().run()
        plain = Path(self.get_dylib_ext_path(LIBRARY, "cudashare.libcudashare"))
        plain.replace(plain.with_name("libcudashare.so"))
        # `make` prebuilds shims. Without them, the first import builds the one that it needs.
        for source, name in [(Path("build/shims"), "shims"), (Path("cpp/include"), "include")]:
            shutil.rmtree(plain.with_name(name), ignore_errors=True)
            if source.is_dir():
                shutil.copytree(source, plain.with_name(name))


LIBRARY = RustExtension("cudashare.libcudashare", binding=Binding.NoBinding, debug=False)
# A directory of its own, since both builds name their output libcudashare.so.
EXTENSION = RustExtension(
    "cudashare._core", features=["python"], args=["--target-dir", "target/python"], debug=False
)

setup(
    rust_extensions=[EXTENSION, LIBRARY],
    cmdclass={"build_rust": BuildRust},
    options={"bdist_wheel": {"py_limited_api": "cp39"}},
)
