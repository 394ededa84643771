# The rescind_files extension, built with PGXS. Run `make` at the project's root first.
#
#     make PG_CONFIG=/path/to/pg_config install

PG_CONFIG ?= pg_config
HERE := $(dir $(abspath $(firstword $(MAKEFILE_LIST))))
RESCIND := $(abspath $(HERE)../../..)
ARCHIVE := $(RESCIND)/build/lib/librescind.a

MODULE_big = rescind_files
OBJS = $(notdir $(patsubst %.c,%.o,$(wildcard $(HERE)*.c $(HERE)replication/*.c)))
EXTENSION = rescind_files
DATA = rescind_files--1.0.sql rescind_files--1.0--1.1.sql

PG_CPPFLAGS = -I$(RESCIND)/include
PG_CFLAGS = -Wno-declaration-after-statement
SHLIB_LINK = $(ARCHIVE) -lpthread -ldl -Wl,--version-script=$(HERE)exports.map
# Nothing here is worth inlining into a query, so there is no need for clang.
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

vpath %.c $(HERE)replication
$(OBJS): $(wildcard $(HERE)*.h $(HERE)replication/*.h) $(RESCIND)/include/rescind.h
$(shlib): $(ARCHIVE) $(HERE)exports.map
