# The rescind_files extension, built with PGXS, and with it rescind_orphans.
# Run `make` at the project's root first.
#
#     make PG_CONFIG=/path/to/pg_config install

PG_CONFIG ?= pg_config
HERE := $(dir $(abspath $(firstword $(MAKEFILE_LIST))))
RESCIND := $(abspath $(HERE)../../..)
ARCHIVE := $(RESCIND)/build/lib/librescind.a

MODULE_big = rescind_files
OBJS = $(notdir $(patsubst %.c,%.o,$(wildcard $(HERE)*.c $(HERE)*/*.c)))
EXTENSION = rescind_files
DATA = rescind_files--1.0.sql rescind_files--1.0--1.1.sql

PG_CPPFLAGS = -I$(RESCIND)/include -iquote $(HERE)
PG_CFLAGS = -Wno-declaration-after-statement
SHLIB_LINK = $(ARCHIVE) -lpthread -ldl -Wl,--version-script=$(HERE)exports.map
# Nothing here is worth inlining into a query, so there is no need for clang.
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

vpath %.c $(wildcard $(HERE)*/)
$(OBJS): $(wildcard $(HERE)*/*.h) $(RESCIND)/include/rescind.h
$(shlib): $(ARCHIVE) $(HERE)exports.map

# Its objects lie beside these, also in a build outside the tree.
ORPHANS_GOALS := all install uninstall clean
.PHONY: $(ORPHANS_GOALS:=-orphans)
$(ORPHANS_GOALS): %: %-orphans
install-orphans: all-orphans
$(ORPHANS_GOALS:=-orphans): %-orphans:
	@mkdir -p ../orphans
	$(MAKE) -C ../orphans -f $(HERE)../orphans/Makefile VPATH=$(HERE)../orphans PG_CONFIG='$(PG_CONFIG)' $*
