# make fuzz SECONDS=600   runs each target that long; `make fuzz-NAME` runs one.
# Needs cargo-fuzz and a nightly toolchain. A finding is left in fuzz/artifacts.

FUZZ_TARGETS := $(patsubst fuzz/fuzz_targets/%.rs,%,$(wildcard fuzz/fuzz_targets/*.rs))

.PHONY: fuzz test-fuzzers

# Needs only a C++ compiler: builds each target with no coverage, and gives it a few seeded inputs.
test-fuzzers:
	$(CARGO) build --quiet --manifest-path fuzz/Cargo.toml --target-dir $(CARGO_TARGET_DIR)/fuzz
	cd $(CARGO_TARGET_DIR)/fuzz && for target in $(FUZZ_TARGETS); do \
	    debug/$$target -seed=1 -runs=300 -len_control=0 -max_len=64 -timeout=30 2>$$target.log || \
	    { cat $$target.log; exit 1; }; done

fuzz: $(addprefix fuzz-,$(FUZZ_TARGETS))

# A sequence of calls needs long inputs, which libFuzzer would otherwise take hours to reach.
fuzz-c_calls fuzz-side_files: FUZZ_FLAGS = -len_control=0 -max_len=2048
# Its parser is C, whose only feedback is the values that it compares.
fuzz-wal_records: FUZZ_FLAGS = -use_value_profile=1 -len_control=0 -max_len=512
fuzz-%:
	$(CARGO) +nightly fuzz run $* -- -max_total_time=$(SECONDS) -timeout=30 $(FUZZ_FLAGS)
