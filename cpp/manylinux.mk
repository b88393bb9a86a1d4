# The toolchain of `make dist`, from conda-forge. What it builds runs on manylinux_2_28.
#
# Torch's headers need a recent GCC, and that platform has the libstdc++ of GCC 7. So, as in the
# manylinux images, libstdc++.so is a linker script: the old library, and then an archive of the new
# one for the few functions that the old one lacks.
MICROMAMBA ?= micromamba
PLATFORM := manylinux_2_28_x86_64
TOOLCHAIN := $(CURDIR)/build/toolchain
TRIPLE := x86_64-conda-linux-gnu
GCC := 12.4.0

WITH_TOOLCHAIN := CXX=$(TOOLCHAIN)/gcc/bin/$(TRIPLE)-g++ \
	CXXFLAGS="-L$(TOOLCHAIN)/lib -Wl,--exclude-libs,ALL" \
	CARGO_TARGET_DIR=$(CURDIR)/target/manylinux \
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$(TOOLCHAIN)/gcc/bin/$(TRIPLE)-gcc

$(TOOLCHAIN)/.made: cpp/manylinux.mk
	@command -v $(MICROMAMBA) >/dev/null || { \
		echo "make dist needs micromamba. Install it, or set MICROMAMBA=conda." >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --quiet --yes --prefix $(@D)/gcc --channel conda-forge \
		gxx_impl_linux-64=$(GCC) sysroot_linux-64=2.28
	$(MICROMAMBA) create --quiet --yes --prefix $(@D)/old --channel conda-forge libstdcxx-ng=7
	@# Conda's specs only add this directory as a run-time path to all that is linked.
	rm $(@D)/gcc/lib/gcc/$(TRIPLE)/$(GCC)/specs
	mkdir $(@D)/lib
	echo 'INPUT("$(@D)/old/lib/libstdc++.so.6" -l:libstdc++.a)' >$(@D)/lib/libstdc++.so
	touch $@
