# make            the libraries, the command and the SQLite extension, in build/
# make demo       the main job, on a real PostgreSQL pool and real files
# make test       the Rust, C and Python tests
# make lint       the formatters and linters
# make bench      every benchmark beside its baseline; `make bench-NAME` runs benches/NAME.c
# make soak       simulated crashes, then real kills, for SECONDS in all
# make install    honours PREFIX, LIBDIR and DESTDIR
# make header     rewrites include/rescind.h from src/ffi

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CARGO ?= cargo
PYTHON ?= python3
OBJCOPY ?= objcopy
CARGO_TARGET_DIR ?= target
SECONDS ?= 300
SEEDS ?= 200

# Only some shells expand the tilde of PREFIX=~/.local, and pkg-config needs absolute paths.
absolute = $(shell realpath -ms -- "$(patsubst ~/%,$(HOME)/%,$(1))")
override PREFIX := $(call absolute,$(PREFIX))
override LIBDIR := $(call absolute,$(LIBDIR))

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME := librescind.so.0
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find src -name '*.rs')
LIBRARIES := build/lib/$(SONAME) build/lib/librescind.a build/lib/librescind_core.a

.PHONY: all header install test test-rust test-loom test-musl test-seeds test-header test-python soak clean
.DELETE_ON_ERROR:
.SECONDARY:

all: $(LIBRARIES) build/bin/rescind

# Cargo's archive would replace the host's libm functions and collide with any other Rust archive.
# This keeps what the exports reach, as one object whose only global symbols are rescind_*.
define seal_archive
	$(LD) -r --gc-sections --force-group-allocation -o $(2:.a=.o) $(1) \
	    $$(readelf -sW $(1) | awk '$$5 == "GLOBAL" && $$7 != "UND" && $$8 ~ /^rescind_/ { print "-u", $$8 }')
	$(OBJCOPY) -w --keep-global-symbol='rescind_*' --strip-debug --strip-unneeded \
	    -R .llvmbc -R .llvmcmd $(2:.a=.o)
	rm -f $(2) && $(AR) rcs $(2) $(2:.a=.o) && rm $(2:.a=.o)
endef

build/lib/$(SONAME) build/lib/librescind.a &: $(RUST_SOURCES)
	@mkdir -p build/lib
	$(CARGO) rustc --release --lib --no-default-features --features std,capi \
	    --crate-type cdylib,staticlib -- -C link-arg=-Wl,-soname,$(SONAME)
	install -m 755 $(CARGO_TARGET_DIR)/release/librescind.so build/lib/$(SONAME)
	ln -sf $(SONAME) build/lib/librescind.so
	$(call seal_archive,$(CARGO_TARGET_DIR)/release/librescind.a,build/lib/librescind.a)

build/lib/librescind_core.a: $(RUST_SOURCES)
	@mkdir -p build/lib
	$(CARGO) rustc --profile core --lib --no-default-features --features capi \
	    --crate-type staticlib -- --cfg rescind_core_archive
	$(call seal_archive,$(CARGO_TARGET_DIR)/core/librescind.a,$@)

build/bin/rescind: $(RUST_SOURCES)
	$(CARGO) build --release --bin rescind
	install -D -m 755 $(CARGO_TARGET_DIR)/release/rescind $@

build/rescind.h: build.rs $(wildcard src/ffi/*.rs)
	@mkdir -p build
	touch build.rs
	RESCIND_HEADER="$(CURDIR)/$@" $(CARGO) check --quiet --lib --no-default-features --features header

header: build/rescind.h
	cp $< include/rescind.h

install: all
	install -d "$(DESTDIR)$(PREFIX)/include" "$(DESTDIR)$(LIBDIR)/pkgconfig" "$(DESTDIR)$(LIBDIR)/cmake/rescind"
	install -D -m 755 build/bin/rescind "$(DESTDIR)$(PREFIX)/bin/rescind"
	install -m 644 include/rescind.h "$(DESTDIR)$(PREFIX)/include"
	install -m 644 build/lib/librescind.a build/lib/librescind_core.a "$(DESTDIR)$(LIBDIR)"
	install -m 755 build/lib/$(SONAME) $(SQLITE_EXTENSION) "$(DESTDIR)$(LIBDIR)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/librescind.so"
	for package in rescind rescind-core; do \
	    { printf 'prefix=%s\nlibdir=%s\n' "$(PREFIX)" "$(LIBDIR)" | sed 's/ /\\ /g'; \
	    sed 's/@VERSION@/$(VERSION)/' packaging/$$package.pc.in; } > "$(DESTDIR)$(LIBDIR)/pkgconfig/$$package.pc"; \
	done
	for file in rescind-config rescind-config-version; do \
	    sed -e 's/@VERSION@/$(VERSION)/' \
	        -e "s|@INCLUDE@|$$(realpath -ms --relative-to="$(LIBDIR)" "$(PREFIX)/include")|" \
	        packaging/$$file.cmake.in > "$(DESTDIR)$(LIBDIR)/cmake/rescind/$$file.cmake"; \
	done

include c_tests/rules.mk benches/rules.mk fuzz/rules.mk tests/packaging/rules.mk bindings/sqlite/rules.mk
include bindings/python/rules.mk
-include bindings/postgres/rules.mk

test: test-rust test-header test-c test-python

test-rust:
	$(CARGO) test

# Every interleaving of the buffer index's updates, and of the store's mutex. Another cfg, so another target folder.
test-loom:
	RUSTFLAGS="--cfg loom" CARGO_PROFILE_DEV_OPT_LEVEL=0 $(CARGO) test --lib --no-default-features \
	    --target-dir $(CARGO_TARGET_DIR)/loom model_check

# Real kills, with processes of two C libraries in one store. MUSL_CARGO is a cargo that has the target.
MUSL_CARGO ?= $(CARGO)
test-musl: STORE_TESTS = test --no-default-features --features std --test store
test-musl:
	RESCIND_OTHER_BUILD=$$($(MUSL_CARGO) $(STORE_TESTS) --target $$(uname -m)-unknown-linux-musl --no-run \
	    --target-dir $(abspath $(CARGO_TARGET_DIR))/musl --message-format json | \
	    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p') $(CARGO) $(STORE_TESTS) -- --ignored another_c_library

test-header: build/rescind.h
	@cmp -s $< include/rescind.h || { echo 'include/rescind.h is stale: run make header' >&2; exit 1; }
	$(CC) -std=c99 -pedantic $(WARNINGS) -fsyntax-only -x c include/rescind.h

test-python: all
	RESCIND_LIBRARY="$(CURDIR)/build/lib/$(SONAME)" PYTHONPATH="$(CURDIR)/bindings/python" \
	    PATH="$(CURDIR)/build/bin:$$PATH" $(PYTHON) -m unittest discover -s bindings/python/tests

SIM = $(CARGO) test --quiet --test sim

# A seed must give the same trace in a debug and a release build. Then a soak that is the same each time.
test-seeds: TRACE = RESCIND_TRACE=1 RESCIND_SEEDS=24
test-seeds: FIRST_SEEDS = -- --ignored --nocapture first_seeds
test-seeds:
	@mkdir -p build
	$(TRACE) $(SIM) $(FIRST_SEEDS) >build/trace.debug
	$(TRACE) $(SIM) --release $(FIRST_SEEDS) >build/trace.release
	sed -i '/^\[/!d' build/trace.debug build/trace.release
	test -s build/trace.debug && cmp build/trace.debug build/trace.release
	RESCIND_SEEDS=$(SEEDS) $(SIM) --release $(FIRST_SEEDS)

soak: SOAK = $(SIM) --test store --release
soak:
	$(SOAK) --no-run
	RESCIND_SOAK_SECONDS=$(SECONDS) $(SOAK) -- --ignored --nocapture soak

clean:
	rm -rf build dist $(CARGO_TARGET_DIR)
