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

build/baselines/%_o2.o: c_tests/baselines/%.c $(C_HEADERS)
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) -O2 -c -o $@ $<

build/baselines/%_native.o: c_tests/baselines/%.c $(C_HEADERS)
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) -O3 -march=native -DBASELINE_NATIVE -c -o $@ $<

build/demo: c_tests/demo.c $(C_HEADERS) benches/timing.h benches/skewed_pool.h build/baselines/pool_o2.o \
            build/baselines/pool_native.o build/lib/librescind.a
	$(CC) $(C_FLAGS) -O2 -Ibenches -o $@ $(filter-out %.h,$^) -lm -lpthread -ldl

demo: DEMO_PARTS = build/demo $(SQLITE_EXTENSION)
demo:
	@$(MAKE) --question --no-print-directory $(DEMO_PARTS) || echo 'Building, which takes a minute or two.' >&2
	@CARGO_TERM_QUIET=true $(MAKE) --silent --no-print-directory $(DEMO_PARTS)
	@build/demo
	@RESCIND_LIBRARY="$(CURDIR)/build/lib/$(SONAME)" PYTHONPATH="$(CURDIR)/bindings/python" \
	    $(PYTHON) bindings/sqlite/demo.py
