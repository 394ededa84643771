# make test-packages   installs by pip, cargo and `make install`, and uses each from elsewhere
# make lint            rustfmt, clippy, rustdoc, ruff and mypy

LINTERS := build/linters

.PHONY: test-symbols test-no-std test-packages test-header-c++ lint

test: test-symbols test-no-std

test-symbols: $(LIBRARIES)
	CC="$(CC)" tests/packaging/symbols.sh

# The lock file is ours, so this needs nothing that the main build has not fetched.
test-no-std:
	cp Cargo.lock tests/packaging/no_std_user
	$(CARGO) build --quiet --manifest-path tests/packaging/no_std_user/Cargo.toml \
	    --target-dir $(CARGO_TARGET_DIR)/no_std_user

test-header-c++:
	$(CXX) -std=c++17 -pedantic $(WARNINGS) -fsyntax-only -x c++ include/rescind.h

test-packages: all
	PYTHON="$(PYTHON)" tests/packaging/packages.sh

$(LINTERS)/installed: tests/packaging/linters.txt
	$(PYTHON) -m venv $(LINTERS)
	$(LINTERS)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

lint: $(LINTERS)/installed
	$(CARGO) fmt --check
	$(CARGO) clippy --quiet --all-targets --features capi -- -D warnings
	$(CARGO) clippy --quiet --lib --no-default-features --features capi -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --quiet --lib --no-deps
	$(LINTERS)/bin/ruff check
	$(LINTERS)/bin/ruff format --check
	$(LINTERS)/bin/mypy
