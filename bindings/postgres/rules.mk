# make postgres         PostgreSQL 15 linked with rescind, in $(PG_CACHE)/install/linked
# make test-postgres    all of the test-postgres-* targets below
# make bench-postgres   beside the same source without rescind; PG_BENCH=--help lists the options
#
# PG_SOURCE=DIR names an unconfigured source tree; the default is Debian's source package.
# PG_CONFIG_15 and PG_CONFIG_18 name the stock servers for the extension's tests; the defaults are
# Debian's 15, and conda-forge's 18, which micromamba installs.

PG_CACHE ?= build/postgres
PG_DIR := $(abspath $(PG_CACHE))
PG_SERVER := bindings/postgres/server
PG_BUILD := PYTHON=$(PYTHON) $(PG_SERVER)/build.sh
PG_GLUE := $(addprefix $(PG_SERVER)/,glue.h buffer_glue.c twophase_glue.c insertions.txt insert.py) \
           include/rescind.h build/lib/librescind_core.a
PG_PYTHON := cd bindings/postgres && PG_CACHE="$(PG_DIR)" $(PYTHON)
PG_SUITES := $(addprefix test-postgres-,regression isolation recovery)
PG_CONFIG_15 ?= /usr/lib/postgresql/15/bin/pg_config
PG_CONFIG_18 ?= $(PG_DIR)/conda-18/bin/pg_config
PG_CONFIG_linked := $(PG_DIR)/install/linked/bin/pg_config
PG_EXTENSION := $(wildcard bindings/postgres/extension/* bindings/postgres/tests/interrupter/*) \
                bindings/postgres/stage_extension.sh include/rescind.h build/lib/librescind.a
PG_EXTENSION_TESTS := $(addprefix test-postgres-extension-,15 18 linked)

.PHONY: postgres postgres-packages postgres-source-changed test-postgres test-postgres-server \
        test-postgres-checked $(PG_SUITES) test-postgres-extension $(PG_EXTENSION_TESTS) \
        postgres-15-packages bench-postgres

postgres-packages:
	@bindings/postgres/need_packages.sh bison flex bzip2 perl libipc-run-perl

# The stamp holds the source's origin, so that naming another source starts the cache afresh.
PG_ORIGIN := $(if $(PG_SOURCE),$(abspath $(PG_SOURCE)),debian)
ifneq ($(PG_ORIGIN),$(shell cat "$(PG_DIR)/source.stamp" 2>/dev/null))
$(PG_DIR)/source.stamp: postgres-source-changed
endif

$(PG_DIR)/source.stamp: | postgres-packages
	@mkdir -p $(PG_DIR)
ifdef PG_SOURCE
	@grep -qs "^PACKAGE_VERSION='15[.]" "$(PG_SOURCE)/configure" || \
	    { echo '$(PG_SOURCE) is not the source of PostgreSQL 15' >&2; exit 1; }
	rm -rf $(PG_DIR)/source && cp -a "$(PG_SOURCE)/." $(PG_DIR)/source
	if [ -f $(PG_DIR)/source/GNUmakefile ]; then make -s -C $(PG_DIR)/source distclean; fi
else
	$(PG_SERVER)/fetch_source.sh $(PG_DIR)
endif
	echo '$(PG_ORIGIN)' > $@

$(PG_DIR)/stock.stamp: $(PG_DIR)/source.stamp | postgres-packages
	$(PG_BUILD) base $(PG_DIR) stock && touch $@

$(PG_DIR)/linked.stamp: $(PG_DIR)/stock.stamp $(PG_GLUE)
	$(PG_BUILD) linked $(PG_DIR) linked stock build/lib/librescind_core.a && touch $@

$(PG_DIR)/stock-checked.stamp: $(PG_DIR)/source.stamp | postgres-packages
	$(PG_BUILD) base $(PG_DIR) stock-checked --enable-cassert CFLAGS=-O0 && touch $@

$(PG_DIR)/checked.stamp: $(PG_DIR)/stock-checked.stamp $(PG_GLUE)
	$(PG_BUILD) linked $(PG_DIR) checked stock-checked build/lib/librescind_core.a && touch $@

postgres-15-packages:
	@bindings/postgres/need_packages.sh postgresql-15 postgresql-server-dev-15

$(PG_DIR)/conda-18/bin/pg_config:
	@command -v micromamba >/dev/null || { echo 'PostgreSQL 18 is installed by micromamba, which' \
	    'is not on PATH. Install it, or name a server with PG_CONFIG_18=.../pg_config.' >&2; exit 1; }
	micromamba create -y -q -p $(PG_DIR)/conda-18 -c conda-forge postgresql=18

$(PG_DIR)/extension-15.stamp: | $(if $(filter file,$(origin PG_CONFIG_15)),postgres-15-packages)
$(PG_DIR)/extension-18.stamp: $(PG_CONFIG_18)
$(PG_DIR)/extension-linked.stamp: $(PG_DIR)/linked.stamp
$(PG_DIR)/extension-%.stamp: $(PG_EXTENSION)
	CC="$(CC)" bindings/postgres/stage_extension.sh $(PG_DIR) $* $(PG_CONFIG_$*) && touch $@

postgres: $(PG_DIR)/linked.stamp
	@echo "The linked server is in $(PG_DIR)/install/linked/bin"

test-postgres: test-postgres-extension test-postgres-server test-postgres-checked $(PG_SUITES)

test-postgres-extension: $(PG_EXTENSION_TESTS)

$(PG_EXTENSION_TESTS): test-postgres-extension-%: $(PG_DIR)/extension-%.stamp
	export PG_BUILD=extension-$* && $(PG_PYTHON) -m unittest -v \
	    $(or $(PG_TESTS),$(addprefix tests.test_extension_,files crashes refusals))

test-postgres-server: $(PG_DIR)/linked.stamp
	$(PG_PYTHON) -m unittest -v tests.test_insert tests.test_buffers tests.test_prepared

test-postgres-checked: $(PG_DIR)/checked.stamp
	$(PG_PYTHON) -m unittest -v tests.test_checked

$(PG_SUITES): test-postgres-%: $(PG_DIR)/linked.stamp | postgres-packages
	$(PG_PYTHON) -m tests.suites $* $(PG_TESTS)

bench-postgres: $(PG_DIR)/linked.stamp $(PG_DIR)/extension-15.stamp
	$(PG_PYTHON) -m bench $(PG_BENCH)
