# make test-packages   installs by pip, cargo and `make install`, and uses each from elsewhere
# make test-abi        each release's C ABI and frozen programs; needs abigail-tools
# make test-aarch64    the core's tests under qemu-user; needs a cross gcc, and a CARGO with that target
# make lint            rustfmt, clippy, rustdoc, ruff and mypy

LINTERS := build/linters

.PHONY: test-abi test-aarch64 test-old-x86 test-symbols test-layers test-no-std test-packages test-header-c++ lint

test: test-symbols test-layers test-no-std

test-symbols: $(LIBRARIES)
	CC="$(CC)" tests/packaging/symbols.sh

test-layers:
	$(PYTHON) tests/packaging/layers.py
	$(PYTHON) tests/packaging/c_layers.py

# The lock file is ours, so this needs nothing that the main build has not fetched.
test-no-std:
	cp Cargo.lock tests/packaging/no_std_user
	$(CARGO) build --quiet --manifest-path tests/packaging/no_std_user/Cargo.toml \
	    --target-dir $(CARGO_TARGET_DIR)/no_std_user

test-header-c++:
	$(CXX) -std=c++17 -pedantic $(WARNINGS) -fsyntax-only -x c++ include/rescind.h

test-abi: all
	CC="$(CC)" tests/abi/check.sh
	CARGO="$(CARGO)" CARGO_TARGET_DIR="$(CARGO_TARGET_DIR)" PYTHON="$(PYTHON)" tests/abi/programs.sh

test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER = aarch64-linux-gnu-gcc
test-aarch64: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER = qemu-aarch64 -L /usr/aarch64-linux-gnu
test-aarch64:
	$(CARGO) test --target aarch64-unknown-linux-gnu --target-dir $(CARGO_TARGET_DIR)/aarch64 --no-default-features \
	    --lib --test pool --test undo --test 'prepared_*'

# The hash's other paths, on emulated processors without AVX-512, without AVX2, and with AVX2 that the
# system has not turned on. Needs qemu-user.
test-old-x86:
	for cpu in Haswell Nehalem Haswell,-xsave; do \
	    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="qemu-x86_64 -cpu $$cpu" \
	    $(CARGO) test --quiet --lib undo::hash 2>&1 | grep -F 'ok. 2 passed' || exit 1; \
	done

test-packages: all
	PYTHON="$(PYTHON)" tests/packaging/packages.sh

$(LINTERS)/installed: tests/packaging/linters.txt
	$(PYTHON) -m venv $(LINTERS)
	$(LINTERS)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

lint: $(LINTERS)/installed
	$(CARGO) fmt --check
	rustfmt --check --edition 2024 fuzz/*.rs fuzz/*/*.rs benches/*/src/*.rs
	$(CARGO) clippy --quiet --all-targets --features capi -- -D warnings
	$(CARGO) clippy --quiet --lib --no-default-features --features capi -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --quiet --lib --no-deps
	$(LINTERS)/bin/ruff check
	$(LINTERS)/bin/ruff format --check
	$(LINTERS)/bin/mypy
