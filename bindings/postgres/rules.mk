# make postgres         PostgreSQL linked with rescind, in $(PG_CACHE)/install/linked
# make postgres-deb     Debian's server package rebuilt with rescind inside, in $(PG_CACHE)/deb
# make postgres-patch   the same changes as a patch for packagers, in $(PG_CACHE)/rescind.patch
# make test-postgres    all of the test-postgres-* targets below, but for test-postgres-deb
# make bench-postgres   beside the same source without rescind; PG_BENCH=--help lists the options
# make bench-postgres-replication   the extension's files on standbys; it takes PG_BENCH too
# make bench-postgres-orphans       a stock server with and without rescind_orphans
# make plot-postgres    draws the time of one TRUNCATE against shared_buffers; needs matplotlib
#
# PG_MAJOR=15, 17 or 18 picks Debian's source package, in the version that apt would install. Where
# that cannot be fetched, a server is built from an older one with a warning, and a package only
# with PG_ALLOW_OLDER=1.
# PG_SOURCE=DIR names a source tree instead.
# PG_CONFIGURE adds options for configure, such as --with-ldap; --without-NAME takes out one of
# PG_FEATURES.
# PG_CONFIG_15 to PG_CONFIG_18 name the stock servers for the extensions' tests; the defaults are
# Debian's 15, and conda-forge's others, which micromamba installs.

PG_CACHE ?= build/postgres
PG_DIR := $(abspath $(PG_CACHE))
PG_SERVER := bindings/postgres/server
PG_BUILD := PYTHON=$(PYTHON) $(PG_SERVER)/build.sh
PG_GLUE := $(wildcard $(addprefix $(PG_SERVER)/,*.[ch] insertions/*.txt insert.py)) \
           include/rescind.h build/lib/librescind_core.a
PG_PYTHON := cd bindings/postgres && PG_CACHE="$(PG_DIR)" $(PYTHON)
PG_SUITES := $(addprefix test-postgres-,regression isolation recovery)
PG_CONFIG_15 ?= /usr/lib/postgresql/15/bin/pg_config
PG_STOCK_MAJORS := 15 16 17 18
$(foreach major,16 17 18,$(eval PG_CONFIG_$(major) ?= $(PG_DIR)/conda-$(major)/bin/pg_config))
PG_CONFIG_stock := $(PG_DIR)/install/stock/bin/pg_config
PG_CONFIG_linked := $(PG_DIR)/install/linked/bin/pg_config
PG_EXTENSION := $(wildcard $(addprefix bindings/postgres/,extension/* extension/*/* orphans/* tests/interrupter/*)) \
                bindings/postgres/stage_extension.sh include/rescind.h build/lib/librescind.a \
                build/lib/librescind_core.a
PG_EXTENSION_TESTS := $(addprefix test-postgres-extension-,$(PG_STOCK_MAJORS) linked)
PG_ORPHANS_TESTS := $(addprefix test-postgres-orphans-,$(PG_STOCK_MAJORS))
PG_REPLICATION_TESTS := $(addprefix test-postgres-replication-,$(PG_STOCK_MAJORS))

PG_MAJORS := $(sort $(basename $(notdir $(wildcard $(PG_SERVER)/insertions/[0-9]*.txt))))
PG_SOURCE_MAJOR := $(if $(PG_SOURCE),$(shell \
    sed -n "s/^PACKAGE_VERSION='\([0-9]*\).*/\1/p" "$(PG_SOURCE)/configure" 2>/dev/null))
PG_MAJOR ?= $(or $(PG_SOURCE_MAJOR),15)

# Each is configure's --with-NAME[=VALUE], and the Debian package that it needs.
PG_FEATURES := ssl=openssl:libssl-dev icu:libicu-dev readline:libreadline-dev zlib:zlib1g-dev \
               lz4:liblz4-dev zstd:libzstd-dev libxml:libxml2-dev libxslt:libxslt1-dev \
               uuid=e2fs:uuid-dev $(if $(filter 18,$(PG_MAJOR)),liburing:liburing-dev)
PG_WITHOUT := $(patsubst --without-%,%,$(filter --without-%,$(PG_CONFIGURE:-openssl=-ssl)))
PG_WITH := $(filter-out $(addsuffix :%,$(PG_WITHOUT)) $(addsuffix =%,$(PG_WITHOUT)),$(PG_FEATURES))
# configure refuses --without for an option that takes a value.
PG_OPTIONS := $(strip $(foreach each,$(PG_WITH),--with-$(firstword $(subst :, ,$(each)))) \
                      $(filter-out --without-ssl --without-uuid,$(PG_CONFIGURE)))
PG_PACKAGES := bison flex perl pkg-config \
               $(foreach each,$(PG_WITH),$(lastword $(subst :, ,$(each))))

.PHONY: postgres postgres-packages postgres-source-fits postgres-changed test-postgres \
        test-postgres-server test-postgres-checked $(PG_SUITES) test-postgres-extension \
        $(PG_EXTENSION_TESTS) postgres-15-packages postgres-recovery-packages bench-postgres \
        plot-postgres postgres-patch postgres-source-packages postgres-deb postgres-deb-fits \
        test-postgres-deb test-postgres-replication $(PG_REPLICATION_TESTS) \
        postgres-replication-packages bench-postgres-replication test-postgres-orphans \
        $(PG_ORPHANS_TESTS) test-postgres-orphans-regression bench-postgres-orphans

postgres-source-fits:
ifdef PG_SOURCE
	@$(PYTHON) $(PG_SERVER)/insert.py "$(PG_SOURCE)"
	@[ "$(PG_MAJOR)" = "$(PG_SOURCE_MAJOR)" ] || { echo "PG_MAJOR is $(PG_MAJOR), but" \
	    "$(PG_SOURCE) is PostgreSQL $(PG_SOURCE_MAJOR)" >&2; exit 1; }
else ifneq ($(words $(PG_MAJOR) $(filter $(PG_MAJORS),$(PG_MAJOR))),2)
	@echo "PG_MAJOR is '$(PG_MAJOR)', and must be one of: $(PG_MAJORS)" >&2; exit 1
endif

postgres-source-packages: postgres-source-fits
	@$(if $(PG_SOURCE),:,bindings/postgres/need_packages.sh bzip2)

postgres-packages: postgres-source-fits
	@bindings/postgres/need_packages.sh $(PG_PACKAGES)

postgres-recovery-packages:
	@bindings/postgres/need_packages.sh libipc-run-perl

# The stamps hold the source's origin and the options, so that a change of either, or a new minor
# release, starts the cache afresh. Asking apt is slow, so other goals do not.
ifdef PG_SOURCE
PG_ORIGIN := $(abspath $(PG_SOURCE)) $(shell grep -s ^PACKAGE_VERSION= "$(PG_SOURCE)/configure" | tr -d "'")
else ifneq ($(findstring postgres,$(MAKECMDGOALS))$(filter $(PG_DIR)/%,$(MAKECMDGOALS)),)
# Once the linked package is installed, it is apt's candidate. No source has its suffix, nor that of
# a binary-only rebuild.
PG_STOCK := $(shell LC_ALL=C apt-cache policy '^postgresql-$(PG_MAJOR)$$' 2>/dev/null | \
                    sed -n 's/rescind.*//; s/^ *Candidate: \([0-9]\)/\1/p')
PG_WANTED := $(shell echo '$(PG_STOCK)' | sed 's/+b[0-9]*$$//')
PG_ORIGIN := $(strip postgresql-$(PG_MAJOR) $(PG_WANTED))
endif
PG_OLDER_REFUSED := $(if $(filter-out 0 no,$(PG_ALLOW_OLDER)),,$(filter %postgres-deb,$(MAKECMDGOALS)))
PG_WARN_IF_OLDER = [ ! -f $(PG_DIR)/debian/older ] || echo "WARNING: the source of" \
    "postgresql-$(PG_MAJOR) $(PG_WANTED) could not be fetched. This is the older" \
    "$$(cat $(PG_DIR)/debian/older), which lacks its fixes, security fixes included." >&2

# A goal that refuses an older source tries again for the right one. A failure keeps the cache.
ifneq ($(PG_ORIGIN)$(and $(PG_OLDER_REFUSED),$(wildcard $(PG_DIR)/debian/older)),$(shell cat "$(PG_DIR)/source.stamp" 2>/dev/null))
$(PG_DIR)/source.stamp: postgres-changed
endif
ifneq ($(PG_OPTIONS),$(shell cat "$(PG_DIR)/options.stamp" 2>/dev/null))
$(PG_DIR)/options.stamp: postgres-changed
endif

$(PG_DIR)/source.stamp: | postgres-source-packages
	@mkdir -p $(PG_DIR)
ifdef PG_SOURCE
	rm -rf $(PG_DIR)/source $(PG_DIR)/debian $@ && cp -a "$(PG_SOURCE)/." $(PG_DIR)/source
	if [ -f $(PG_DIR)/source/GNUmakefile ]; then make -s -C $(PG_DIR)/source distclean; fi
else
	$(PG_SERVER)/fetch_source.sh $(PG_DIR) $(PG_MAJOR) '$(PG_WANTED)' $(if $(PG_OLDER_REFUSED),,allow-older)
	$(PYTHON) $(PG_SERVER)/insert.py $(PG_DIR)/source
endif
	echo '$(PG_ORIGIN)' > $@

$(PG_DIR)/options.stamp: $(PG_DIR)/source.stamp
	@printf '%s\n' '$(subst ','\'',$(PG_OPTIONS))' > $@

$(PG_DIR)/stock.stamp: $(PG_DIR)/options.stamp | postgres-packages
	$(PG_BUILD) base $(PG_DIR) stock $(PG_OPTIONS) && touch $@

$(PG_DIR)/linked.stamp: $(PG_DIR)/stock.stamp $(PG_GLUE)
	$(PG_BUILD) linked $(PG_DIR) linked stock build/lib/librescind_core.a && touch $@

$(PG_DIR)/stock-checked.stamp: $(PG_DIR)/options.stamp | postgres-packages
	$(PG_BUILD) base $(PG_DIR) stock-checked $(PG_OPTIONS) --enable-cassert CFLAGS=-O0 && touch $@

$(PG_DIR)/checked.stamp: $(PG_DIR)/stock-checked.stamp $(PG_GLUE)
	$(PG_BUILD) linked $(PG_DIR) checked stock-checked build/lib/librescind_core.a && touch $@

postgres-15-packages:
	@bindings/postgres/need_packages.sh postgresql-15 postgresql-server-dev-15

$(PG_DIR)/conda-%/bin/pg_config:
	@command -v micromamba >/dev/null || { echo 'PostgreSQL $* is installed by micromamba, which' \
	    'is not on PATH. Install it, or name a server with PG_CONFIG_$*=.../pg_config.' >&2; exit 1; }
	micromamba create -y -q -p $(PG_DIR)/conda-$* -c conda-forge postgresql=$*

$(PG_DIR)/extension-15.stamp: | $(if $(filter file,$(origin PG_CONFIG_15)),postgres-15-packages)
$(foreach major,16 17 18,$(eval $(PG_DIR)/extension-$(major).stamp: $(PG_CONFIG_$(major))))
$(PG_DIR)/extension-stock.stamp: $(PG_DIR)/stock.stamp
$(PG_DIR)/extension-linked.stamp: $(PG_DIR)/linked.stamp
$(PG_DIR)/extension-%.stamp: $(PG_EXTENSION)
	CC="$(CC)" bindings/postgres/stage_extension.sh $(PG_DIR) $* $(PG_CONFIG_$*) && touch $@

postgres: postgres-packages $(PG_DIR)/linked.stamp
	@echo "$$($(PG_CONFIG_linked) --version), linked with rescind, is in $(PG_DIR)/install/linked/bin"
	@$(PG_WARN_IF_OLDER)

$(PG_DIR)/rescind.patch: $(PG_DIR)/source.stamp $(PG_GLUE) $(PG_SERVER)/write_patch.py
	$(PYTHON) $(PG_SERVER)/write_patch.py $(PG_DIR)/source > $@

postgres-patch: $(PG_DIR)/rescind.patch
	@echo "The patch is $<, and its head says how to build with it."
	@$(PG_WARN_IF_OLDER)

postgres-deb-fits:
	@[ -z "$(PG_SOURCE)" ] || { echo "A package is built from Debian's source package, not from" \
	    "PG_SOURCE. For another tree, use make postgres or make postgres-patch." >&2; exit 1; }
	@command -v dpkg >/dev/null || { echo 'There is no dpkg here: use make postgres-patch' >&2; exit 1; }
	@bindings/postgres/need_packages.sh dpkg-dev

# This comes before the fetch, which would replace the cache's source.
postgres-source-fits: $(if $(filter %postgres-deb,$(MAKECMDGOALS)),postgres-deb-fits)

$(PG_DIR)/deb.stamp: $(PG_DIR)/rescind.patch $(PG_SERVER)/build_deb.sh
	PYTHON=$(PYTHON) $(PG_SERVER)/build_deb.sh $(PG_DIR) build/lib/librescind_core.a $(VERSION) \
	    '$(PG_STOCK)' && touch $@

postgres-deb: $(PG_DIR)/deb.stamp
	@echo "To install it: sudo apt-get install" $(PG_DIR)/deb/postgresql-$(PG_MAJOR)_*.deb
	@$(PG_WARN_IF_OLDER)

test-postgres: test-postgres-extension test-postgres-replication test-postgres-orphans test-postgres-server \
               test-postgres-checked $(PG_SUITES)

test-postgres-extension: $(PG_EXTENSION_TESTS)

$(PG_EXTENSION_TESTS): test-postgres-extension-%: $(PG_DIR)/extension-%.stamp
	export PG_BUILD=extension-$* && $(PG_PYTHON) -m unittest -v \
	    $(or $(PG_TESTS),$(addprefix tests.test_extension_,files crashes refusals restores messages releases waits))

test-postgres-orphans: $(PG_ORPHANS_TESTS) test-postgres-orphans-regression

$(PG_ORPHANS_TESTS): test-postgres-orphans-%: $(PG_DIR)/extension-%.stamp
	export PG_BUILD=extension-$* && $(PG_PYTHON) -m unittest -v \
	    $(or $(PG_TESTS),$(addprefix tests.test_orphans_,cleaning functions kills))

test-postgres-orphans-regression: $(PG_DIR)/extension-stock.stamp
	export PG_BUILD=extension-stock && $(PG_PYTHON) -m tests.suites regression $(PG_TESTS)

postgres-replication-packages:
	@bindings/postgres/need_packages.sh rsync

# Both are built first, since one test upgrades from 15 to 18.
test-postgres-replication: $(PG_DIR)/extension-15.stamp $(PG_DIR)/extension-18.stamp \
                           $(PG_REPLICATION_TESTS)

$(PG_REPLICATION_TESTS): test-postgres-replication-%: $(PG_DIR)/extension-%.stamp | postgres-replication-packages
	export PG_BUILD=extension-$* && $(PG_PYTHON) -m unittest -v \
	    $(or $(PG_TESTS),$(addprefix tests.test_replication_,standbys roots chaos))

test-postgres-server: $(PG_DIR)/linked.stamp
	$(PG_PYTHON) -m unittest -v $(or $(PG_TESTS),$(addprefix tests.test_,insert build buffers prepared))

$(PG_DIR)/deb-unpacked.stamp: $(PG_DIR)/deb.stamp $(PG_SERVER)/unpack_debs.sh
	$(PG_SERVER)/unpack_debs.sh $(PG_DIR) $(PG_MAJOR) && touch $@

test-postgres-deb: $(PG_DIR)/deb-unpacked.stamp
	$(PG_PYTHON) -m unittest -v $(or $(PG_TESTS),tests.test_deb)

test-postgres-checked: $(PG_DIR)/checked.stamp
	$(PG_PYTHON) -m unittest -v tests.test_checked

test-postgres-recovery: | postgres-recovery-packages
$(PG_SUITES): test-postgres-%: $(PG_DIR)/linked.stamp
	$(PG_PYTHON) -m tests.suites $* $(PG_TESTS)

# Only these rows run the extension.
PG_BENCH_EXTENSION := $(if $(filter --rows%,$(PG_BENCH)),$(filter %extension %commits %scale,$(PG_BENCH)),all)
bench-postgres: $(PG_DIR)/linked.stamp $(if $(PG_BENCH_EXTENSION),$(PG_DIR)/extension-15.stamp)
	$(PG_PYTHON) -m bench $(PG_BENCH)

# It needs no linked server, and runs on the stock one of PG_MAJOR.
bench-postgres-replication: $(PG_DIR)/extension-$(PG_MAJOR).stamp
	$(PG_PYTHON) -m bench.replication --major $(PG_MAJOR) $(PG_BENCH)

bench-postgres-orphans: $(PG_DIR)/extension-$(PG_MAJOR).stamp
	$(PG_PYTHON) -m bench.orphans --major $(PG_MAJOR) $(PG_BENCH)

# The benchmark's `curve` row writes the data.
plot-postgres:
	$(PYTHON) bindings/postgres/bench/plot.py $(PG_DIR)/truncate.csv docs/plots/postgres.png
