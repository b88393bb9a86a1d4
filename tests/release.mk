# The last release, as a peer for today's code. The Makefile includes this, and gives it TORCH and UV.
RELEASE_COMMIT := 58213c6c7c091b9ec6d66ee084ee9613d71538da
RELEASE := build/release-$(RELEASE_COMMIT)
# The version that the tests take. With another, the release builds its shim at import.
RELEASE_TORCH := $(firstword $(filter 2.11,$(TORCH)) $(TORCH))
# Our flags and variables are not for the release's Makefile.
RELEASE_MAKE := env -u MAKEFLAGS -u CARGO_TARGET_DIR $(MAKE) --directory $(RELEASE)/source
TEST_RELEASE := CUDASHARE_RELEASE=$(RELEASE)/package TORCH="$(TORCH)" $(TOOLS)/pytest \
	tests/release/test_previous_release.py

.PHONY: test-release
test-release: $(RELEASE)/package/.made venvs environments .venvs/tools/.installed
	$(TEST_RELEASE)

# Its own Makefile builds its wheel, and borrows our uv and torch.
$(RELEASE)/package/.made: | .venvs/torch-$(RELEASE_TORCH)/.made $(UV)
	@git cat-file -e $(RELEASE_COMMIT)^{commit} 2>/dev/null || { \
		echo "The release's commit $(RELEASE_COMMIT) is not in this clone." \
			"Use a full clone, or run: git fetch --unshallow" >&2; exit 1; }
	rm -rf $(RELEASE)
	mkdir -p $(RELEASE)/source
	git archive --output $(RELEASE)/source.tar $(RELEASE_COMMIT)
	tar --extract --file $(RELEASE)/source.tar --directory $(RELEASE)/source
	ln -s $(CURDIR)/.venvs $(RELEASE)/source/.venvs
	$(RELEASE_MAKE) TORCH=$(RELEASE_TORCH) build/wheel/.built
	mv $(RELEASE)/source/build/wheel/*.whl $(RELEASE)
	rm -rf $(RELEASE)/source $(RELEASE)/source.tar
	$(PYTHON) -m zipfile --extract $(RELEASE)/*.whl $(@D)
	touch $@
