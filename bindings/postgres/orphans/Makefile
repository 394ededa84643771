# The rescind_orphans extension, built with PGXS. Run `make` at the project's root first.
#
#     make PG_CONFIG=/path/to/pg_config install

PG_CONFIG ?= pg_config
HERE := $(dir $(abspath $(firstword $(MAKEFILE_LIST))))
RESCIND := $(abspath $(HERE)../../..)
ARCHIVE := $(RESCIND)/build/lib/librescind_core.a

MODULE_big = rescind_orphans
OBJS = $(notdir $(patsubst %.c,%.o,$(wildcard $(HERE)*.c)))
EXTENSION = rescind_orphans
DATA = rescind_orphans--1.0.sql

PG_CPPFLAGS = -I$(RESCIND)/include
PG_CFLAGS = -Wno-declaration-after-statement
SHLIB_LINK = $(ARCHIVE) -Wl,--version-script=$(HERE)exports.map
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): $(wildcard $(HERE)*.h) $(RESCIND)/include/rescind.h
$(shlib): $(ARCHIVE) $(HERE)exports.map
