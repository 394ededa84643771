# make sqlite        the VFS, as the loadable extension build/lib/rescind_sqlite.so
# make test-sqlite   SQLite's own suites through it; SQLITE_SOURCE=DIR saves the download, and
#                    RESCIND_QUICK=1 runs fewer seeds, and the long files in one build or none
# make test-sqlite-newest   the binding's tests on conda-forge's SQLite; needs micromamba
# make soak-sqlite   the twin and the faults, over every combination of modes, for about SECONDS in all

SQLITE_VFS := $(wildcard bindings/sqlite/src/*.c)
SQLITE_VFS_INPUTS := $(SQLITE_VFS) $(wildcard bindings/sqlite/src/*.h) include/rescind.h
SQLITE_VFS_FLAGS := -std=gnu11 -D_GNU_SOURCE -O2 $(WARNINGS) -Iinclude -fPIC -fvisibility=hidden
SQLITE_EXTENSION := build/lib/rescind_sqlite.so

.PHONY: sqlite
all sqlite: $(SQLITE_EXTENSION)

# hatch_build.py builds it in the same way.
$(SQLITE_EXTENSION): $(SQLITE_VFS_INPUTS) build/lib/$(SONAME)
	$(CC) $(SQLITE_VFS_FLAGS) -shared -o $@ $(SQLITE_VFS) build/lib/$(SONAME) -pthread \
	    -Wl,-z,nodelete,-rpath,'$$ORIGIN'

SQLITE_BUILD := build/sqlite
SQLITE_SOURCE ?= $(SQLITE_BUILD)/source
SQLITE_SUITES := bindings/sqlite/suites
# The test programs find whichever build LD_LIBRARY_PATH names.
SQLITE_LINK := -L$(CURDIR)/build/lib -l:rescind_sqlite.so -l:$(SONAME)

# $(call SQLITE_TESTS,the library's directory,python,pattern)
SQLITE_TESTS = RESCIND_LIBRARY="$(CURDIR)/$(1)/$(SONAME)" PYTHONPATH="$(CURDIR)/bindings/python" \
    PATH="$(CURDIR)/build/bin:$$PATH" $(2) -m unittest discover -s bindings/python/tests -p '$(3)'

.PHONY: test-sqlite test-sqlite-abi test-sqlite-suites test-sqlite-newest soak-sqlite
test-sqlite: test-sqlite-abi test-sqlite-suites $(SQLITE_BUILD)/eager/rescind_sqlite.so all
	@command -v strace >/dev/null || { echo 'The tests of faults need strace' >&2; exit 1; }
	RESCIND_SEEDS=$(if $(RESCIND_QUICK),16,40) $(call SQLITE_TESTS,$(SQLITE_BUILD)/eager,$(PYTHON),test_sqlite_twin.py)
	RESCIND_POINTS=$(if $(RESCIND_QUICK),4,40) $(call SQLITE_TESTS,$(SQLITE_BUILD)/eager,$(PYTHON),test_sqlite_faults.py)

# Five tests draw seeds, in each of two builds.
soak-sqlite: SOAK = RESCIND_SOAK=$$(($(SECONDS) / 10 + 1))
soak-sqlite: SEEDED = -k Twin -k some_points
soak-sqlite: $(SQLITE_BUILD)/eager/rescind_sqlite.so all
	$(SOAK) $(call SQLITE_TESTS,build/lib,$(PYTHON),test_sqlite*.py) $(SEEDED)
	$(SOAK) $(call SQLITE_TESTS,$(<D),$(PYTHON),test_sqlite*.py) $(SEEDED)

$(SQLITE_BUILD)/newest/bin/python:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(SQLITE_BUILD)/newest" --channel conda-forge python=3.12 libsqlite

test-sqlite-newest: $(SQLITE_BUILD)/newest/bin/python all
	$< -c 'import sqlite3; print("SQLite", sqlite3.sqlite_version)'
	$(call SQLITE_TESTS,build/lib,$<,test_sqlite*.py)

$(SQLITE_BUILD)/source/VERSION:
	$(SQLITE_SUITES)/fetch_source.sh $(@D)

# Every transaction takes the path of a large one, at `process` durability unless a test says otherwise.
$(SQLITE_BUILD)/eager/rescind_sqlite.so: $(SQLITE_VFS_INPUTS) build/lib/$(SONAME)
	install -D build/lib/$(SONAME) $(@D)/$(SONAME)
	$(CC) $(SQLITE_VFS_FLAGS) -DPLAYED_BACK_PAGES=0 -DWAITED_FOR_BYTES=0 -DBUFFERED_BYTES=0 \
	    -DDEFAULT_DURABILITY=RESCIND_DURABILITY_PROCESS -shared -o $@ $(SQLITE_VFS) $(@D)/$(SONAME) \
	    -pthread -Wl,-z,nodelete,-rpath,'$$ORIGIN'

# These two use the machine's own SQLite.
$(SQLITE_BUILD)/mptest: SQLITE_MAIN := mptest/mptest.c
$(SQLITE_BUILD)/speedtest1: SQLITE_MAIN := test/speedtest1.c
$(SQLITE_BUILD)/mptest $(SQLITE_BUILD)/speedtest1: $(SQLITE_SUITES)/register.c $(SQLITE_SOURCE)/VERSION | $(SQLITE_EXTENSION)
	@mkdir -p $(@D)
	$(CC) -O2 -w -o $@ $(SQLITE_SOURCE)/$(SQLITE_MAIN) $< -lsqlite3 $(SQLITE_LINK)

# With SQLite's assertions on.
$(SQLITE_BUILD)/tcl/testfixture: $(SQLITE_SUITES)/register.c $(SQLITE_SOURCE)/VERSION | $(SQLITE_EXTENSION)
	@test -n "$$(ls /usr/lib/tclConfig.sh /usr/lib/*/tclConfig.sh 2>/dev/null)" || \
	    { echo "SQLite's suite needs Tcl: apt-get install tcl-dev" >&2; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && { $(abspath $(SQLITE_SOURCE))/configure --disable-shared --disable-readline \
	    CFLAGS='-O1 -w -DSQLITE_DEBUG -DSQLITE_EXTRA_INIT=register_rescind' && \
	    MAKEFLAGS= make testfixture LIBS="$(abspath $<) $(SQLITE_LINK)"; \
	    } >build.log 2>&1 || { tail -n 20 build.log; exit 1; }

test-sqlite-abi:
	$(CC) $(SQLITE_VFS_FLAGS) -fsyntax-only $(SQLITE_SUITES)/register.c
	@rm -rf $(SQLITE_BUILD)/objects && mkdir -p $(SQLITE_BUILD)/objects
	@for source in $(SQLITE_VFS); do \
	    for headers in WITH_SQLITE_HEADERS WITH_OWN_HEADER; do \
	        $(CC) $(SQLITE_VFS_FLAGS) -O0 -D$$headers -c -o $(SQLITE_BUILD)/$$headers.o $$source || exit 1; done; \
	    cmp $(SQLITE_BUILD)/WITH_SQLITE_HEADERS.o $(SQLITE_BUILD)/WITH_OWN_HEADER.o || \
	        { echo "sqlite_abi.h disagrees with SQLite's headers in $$source" >&2; exit 1; }; \
	    mv $(SQLITE_BUILD)/WITH_OWN_HEADER.o $(SQLITE_BUILD)/objects/$$(basename $$source .c).o; done
	@# No files call each other in a circle: tsort fails on one.
	@nm -Ag $(SQLITE_BUILD)/objects/*.o | awk '{ sub(/:.*/, "", $$1) } $$2 == "U" { uses[$$1, $$3] } \
	    $$2 != "U" { home[$$3] = $$1 } END { for (use in uses) { split(use, part, SUBSEP); \
	    if (part[2] in home) print part[1], home[part[2]] } }' | tsort >/dev/null

test-sqlite-suites: $(addprefix $(SQLITE_BUILD)/,mptest speedtest1 tcl/testfixture eager/rescind_sqlite.so) all
	$(PYTHON) $(SQLITE_SUITES)/run.py $(SQLITE_SOURCE) $(SQLITE_BUILD) build/lib $(SQLITE_BUILD)/eager

.PHONY: bench-speedtest1
BENCH_LIBS_sqlite := -lsqlite3
build/bench/sqlite: | $(SQLITE_EXTENSION)

bench-speedtest1: $(SQLITE_BUILD)/speedtest1 $(SQLITE_EXTENSION)
	@LD_LIBRARY_PATH="$(CURDIR)/build/lib" $(PYTHON) $(SQLITE_SUITES)/speed.py $<
