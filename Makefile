# `make demo` and `make test` set up all that they need. TORCH="2.5 2.11" narrows the versions.
ALL_TORCH := 2.1 2.3 2.5 2.11 2.16
TORCH ?= $(ALL_TORCH)
PYTHON ?= python3
# Torch 2.1 has no wheels after Python 3.11, and the later ones need it. uv finds or fetches it.
TORCH_PYTHON ?= 3.11

packages-2.1 := torch==2.1.2 "numpy<2"
packages-2.3 := torch==2.3.1 "numpy<2"
packages-2.5 := torch==2.5.1 numpy
packages-2.11 := torch==2.11.0 torchvision==0.26.0 numpy timm transformers
packages-2.16 := torch==2.16.0 numpy

UV := .venvs/uv/bin/uv
TOOLS := .venvs/tools/bin
RUST_SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src -name '*.rs')
SHIM_SOURCES := $(wildcard cpp/shim/*)
PACKAGE := pyproject.toml setup.py $(wildcard python/cudashare/*.* cpp/include/*)
CPP_SOURCES := $(shell find cpp tests examples -name '*.cpp' -o -name '*.cc' -o -name '*.c' -o -name '*.h' -o -name '*.hpp')
WHEEL := build/wheel/.built

.PHONY: demo test rust-test lint venvs dist clean
.SECONDARY:

demo:
	@$(MAKE) --no-print-directory venvs TORCH="2.5 2.1"
	.venvs/torch-2.5/bin/python examples/two_versions.py .venvs/torch-2.1/bin/python

# Downloads and builds overlap. Tests marked `alone` count free GPU memory, so they run by themselves.
test:
	@$(MAKE) --no-print-directory --jobs 3 --output-sync lint rust-test venvs .venvs/tools/.installed
	TORCH="$(TORCH)" $(TOOLS)/pytest -m "not alone" --numprocesses 3 --dist loadfile
	TORCH="$(TORCH)" $(TOOLS)/pytest -m alone

rust-test:
	cargo test --locked

lint: .venvs/tools/.made
	@(cargo fmt --version && cargo clippy --version) >/dev/null || rustup component add rustfmt clippy
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --features python -- -D warnings
	$(TOOLS)/ruff check
	$(TOOLS)/ruff format --check
	$(TOOLS)/mypy
	$(TOOLS)/clang-format --dry-run -Werror $(CPP_SOURCES)

venvs: $(TORCH:%=.venvs/torch-%/.installed)

dist: $(ALL_TORCH:%=build/shim-%.built)
	@$(MAKE) --no-print-directory $(WHEEL) TORCH="$(ALL_TORCH)"
	rm -rf dist
	$(UV) build --quiet --sdist --out-dir dist
	cp build/wheel/*.whl dist

clean:
	rm -rf build dist target .venvs

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv

.venvs/tools/.made: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(TORCH_PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --group tools
	touch $@

.venvs/torch-%/.made: | $(UV)
	$(if $(packages-$*),,$(error TORCH has $*, but takes only $(ALL_TORCH)))
	$(UV) venv --quiet --allow-existing --python $(TORCH_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --quiet $(packages-$*) pyzmq
	touch $@

.venvs/%/.installed: .venvs/%/.made $(WHEEL)
	$(UV) pip install --quiet --python $(@D) --reinstall --no-cache --no-index build/wheel/*.whl
	touch $@

target/release/build-shim: $(RUST_SOURCES) $(SHIM_SOURCES)
	cargo build --locked --release --bin build-shim
	touch $@

# A changed source makes every shim stale, also those of versions that TORCH leaves out.
build/shim-sources.seen: $(SHIM_SOURCES) src/libtorch/compile.rs
	rm -rf build/shims
	mkdir -p build/shims
	touch $@

build/shim-%.built: build/shim-sources.seen .venvs/torch-%/.made | target/release/build-shim
	CXXFLAGS="-Wall -Wextra -Werror" target/release/build-shim \
		.venvs/torch-$*/lib/python*/site-packages/torch build/shims
	touch $@

$(WHEEL): $(RUST_SOURCES) $(PACKAGE) $(TORCH:%=build/shim-%.built) | $(UV)
	rm -rf build/wheel build/lib*
	$(UV) build --quiet --wheel --out-dir build/wheel
	touch $@
