# benches/NAME.c links both builds of c_tests/baselines/NAME.c, if there is one.
# The baselines and peers need libxxhash-dev, libdb5.3-dev and libsqlite3-dev.

BENCHES := $(patsubst benches/%.c,%,$(wildcard benches/*.c))
baselines_of = $(if $(wildcard c_tests/baselines/$(1).c),build/baselines/$(1)_o2.o build/baselines/$(1)_native.o)

BENCH_BASELINES_index := $(call baselines_of,pool)
BENCH_BASELINES_writers := $(call baselines_of,files)
BENCH_LIBS_store := -ldb -lsqlite3

.PHONY: bench bench-python

.SECONDEXPANSION:
build/bench/%: benches/%.c $(C_HEADERS) $(wildcard benches/*.h benches/*/*.h) $$(call baselines_of,$$*) \
               $$(BENCH_BASELINES_$$*) build/lib/librescind.a
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) -O2 -o $@ $(filter-out %.h,$^) $(BENCH_LIBS_$*) -lm -lpthread -ldl

bench-%: build/bench/%
	@$<

# One after another, also under `make -j`: a benchmark needs the machine to itself.
bench: $(addprefix build/bench/,$(BENCHES))
	@for bench in $^; do $$bench || exit 1; done
	@$(MAKE) --no-print-directory bench-python

bench-python: build/lib/$(SONAME)
	@RESCIND_LIBRARY="$(CURDIR)/$<" PYTHONPATH="$(CURDIR)/bindings/python" $(PYTHON) benches/index_scan.py

build/bench/files: | build/bench/fs-transaction
build/bench/trees: | build/bin/rescind

build/bench/fs-transaction: benches/fs_transaction/Cargo.toml benches/fs_transaction/src/main.rs
	$(CARGO) build --quiet --release --manifest-path $< --target-dir $(CARGO_TARGET_DIR)/peer
	install -D $(CARGO_TARGET_DIR)/peer/release/peer $@
