# make sqlite        the VFS, as the loadable extension build/lib/rescind_sqlite.so
# make test-sqlite   SQLite's own suites through it; SQLITE_SOURCE=DIR saves the download, and
#                    RESCIND_QUICK=1 runs fewer seeds, and the longest files in one build only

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

.PHONY: test-sqlite test-sqlite-abi test-sqlite-suites test-sqlite-django
test-sqlite: test-sqlite-abi test-sqlite-suites test-sqlite-django $(SQLITE_BUILD)/eager/rescind_sqlite.so all
	RESCIND_LIBRARY="$(CURDIR)/$(SQLITE_BUILD)/eager/$(SONAME)" PYTHONPATH="$(CURDIR)/bindings/python" \
	    RESCIND_SEEDS=$(if $(RESCIND_QUICK),16,40) \
	    $(PYTHON) -m unittest discover -s bindings/python/tests -p test_sqlite_twin.py

$(SQLITE_BUILD)/source/VERSION:
	$(SQLITE_SUITES)/fetch_source.sh $(@D)

# Every ROLLBACK takes the path of a large one, at `process` durability unless a test says otherwise.
$(SQLITE_BUILD)/eager/rescind_sqlite.so: $(SQLITE_VFS_INPUTS) build/lib/$(SONAME)
	install -D build/lib/$(SONAME) $(@D)/$(SONAME)
	$(CC) $(SQLITE_VFS_FLAGS) -DPLAYED_BACK_PAGES=0 -DWAITED_FOR_BYTES=0 \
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
	@mkdir -p $(SQLITE_BUILD)
	@for source in $(SQLITE_VFS); do \
	    for headers in WITH_SQLITE_HEADERS WITH_OWN_HEADER; do \
	        $(CC) $(SQLITE_VFS_FLAGS) -O0 -D$$headers -c -o $(SQLITE_BUILD)/$$headers.o $$source || exit 1; done; \
	    cmp $(SQLITE_BUILD)/WITH_SQLITE_HEADERS.o $(SQLITE_BUILD)/WITH_OWN_HEADER.o || \
	        { echo "sqlite_abi.h disagrees with SQLite's headers in $$source" >&2; exit 1; }; done

test-sqlite-suites: $(addprefix $(SQLITE_BUILD)/,mptest speedtest1 tcl/testfixture eager/rescind_sqlite.so) all
	$(PYTHON) $(SQLITE_SUITES)/run.py $(SQLITE_SOURCE) $(SQLITE_BUILD) build/lib $(SQLITE_BUILD)/eager

$(SQLITE_BUILD)/django/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check 'Django>=5.2,<5.3'
	touch $@

test-sqlite-django: $(SQLITE_BUILD)/django/installed all
	RESCIND_LIBRARY="$(CURDIR)/build/lib/$(SONAME)" PYTHONPATH="$(CURDIR)/bindings/python" \
	    $(<D)/bin/python -m unittest discover -s bindings/sqlite/django

.PHONY: bench-speedtest1
BENCH_LIBS_sqlite := -lsqlite3
build/bench/sqlite: | $(SQLITE_EXTENSION)

bench-speedtest1: $(SQLITE_BUILD)/speedtest1 $(SQLITE_EXTENSION)
	@LD_LIBRARY_PATH="$(CURDIR)/build/lib" $(PYTHON) $(SQLITE_SUITES)/speed.py $<
