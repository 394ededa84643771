# Each .c file is one program, run from the project's root. Those in core/ link the core archive;
# those in full/ and examples/ link the whole library.

WARNINGS := -Wall -Wextra -Werror
C_FLAGS := -std=gnu11 -D_GNU_SOURCE -g $(WARNINGS) -Iinclude -Ic_tests
C_HEADERS := include/rescind.h $(wildcard c_tests/*.h c_tests/*/*.h)
SANITIZE := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
C_TESTS := $(patsubst c_tests/%.c,%,$(wildcard c_tests/core/*.c c_tests/full/*.c c_tests/examples/*.c))

.PHONY: test-c demo

# $(1): the build's folder under build/; $(2): its flags.
define c_test_rules
build/$(1)/core/%: c_tests/core/%.c $$(C_HEADERS) build/lib/librescind_core.a
	@mkdir -p $$(@D)
	$$(CC) $$(C_FLAGS) $(2) -o $$@ $$< build/lib/librescind_core.a -lpthread
build/$(1)/%: c_tests/%.c $$(C_HEADERS) build/lib/librescind.a
	@mkdir -p $$(@D)
	$$(CC) $$(C_FLAGS) $(2) -o $$@ $$< build/lib/librescind.a -lpthread -ldl
build/$(1)/examples/engine: c_tests/examples/engine.c include/rescind.h build/lib/librescind_core.a
	@mkdir -p $$(@D)
	$$(CC) $$(C_FLAGS) $(2) -o $$@ $$< build/lib/librescind_core.a
build/$(1)/core/engine_kills: c_tests/examples/engine.c
endef
$(eval $(call c_test_rules,c,-O2))
$(eval $(call c_test_rules,asan,$(SANITIZE)))

build/adoption/host: c_tests/adoption.c docs/adoption.md $(C_HEADERS) build/lib/librescind_core.a
	@mkdir -p $(@D)
	awk '/^```/ { file = /^```c$$/ ? "$(@D)/fragment_" ++count ".h" : ""; next } file { print > file }' docs/adoption.md
	$(CC) $(C_FLAGS) $(SANITIZE) -I$(@D) -o $@ $< build/lib/librescind_core.a

test-c: $(addprefix build/c/,$(C_TESTS)) $(addprefix build/asan/,$(C_TESTS)) build/adoption/host
	@for test in $^; do echo "$$test"; $$test || exit 1; done
	@echo "C: $(words $^) passed, 0 failed"

# $(1): the build's folder under build/; $(2): its flags.
define baseline_rules
build/$(1)/%_o2.o: c_tests/baselines/%.c $$(C_HEADERS)
	@mkdir -p $$(@D)
	$$(CC) $$(C_FLAGS) $(2) -O2 -c -o $$@ $$<
build/$(1)/%_native.o: c_tests/baselines/%.c $$(C_HEADERS)
	@mkdir -p $$(@D)
	$$(CC) $$(C_FLAGS) $(2) -O3 -march=native -DBASELINE_NATIVE -c -o $$@ $$<
endef
$(eval $(call baseline_rules,baselines))
$(eval $(call baseline_rules,demo_baselines,-DWITHOUT_LIBXXHASH))

build/demo: c_tests/demo.c $(C_HEADERS) $(wildcard benches/*.h) build/lib/librescind.a \
            $(foreach name,pool undo,build/demo_baselines/$(name)_o2.o build/demo_baselines/$(name)_native.o)
	$(CC) $(C_FLAGS) -O2 -Ibenches -o $@ $(filter-out %.h,$^) -lm -lpthread -ldl

demo: DEMO_PARTS = build/demo $(SQLITE_EXTENSION)
demo:
	@$(MAKE) --question --no-print-directory $(DEMO_PARTS) || echo 'Building, which takes a minute or two.' >&2
	@CARGO_TERM_QUIET=true $(MAKE) --silent --no-print-directory $(DEMO_PARTS)
	@build/demo
	@RESCIND_LIBRARY="$(CURDIR)/build/lib/$(SONAME)" PYTHONPATH="$(CURDIR)/bindings/python" \
	    $(PYTHON) bindings/sqlite/demo.py
