# make fuzz SECONDS=600   runs each target that long; `make fuzz-NAME` runs one.
# Needs cargo-fuzz and a nightly toolchain. A finding is left in fuzz/artifacts.

FUZZ_TARGETS := $(patsubst fuzz/fuzz_targets/%.rs,%,$(wildcard fuzz/fuzz_targets/*.rs))

.PHONY: fuzz

fuzz: $(addprefix fuzz-,$(FUZZ_TARGETS))

fuzz-%:
	$(CARGO) +nightly fuzz run $* -- -max_total_time=$(SECONDS) -timeout=30
