#!/bin/bash
# Fails if the C ABI breaks that of a release in tests/abi. Run from the project's root.
# `check.sh VERSION` first records today's header as that release's baseline.
#
# The library's own debug information describes Rust's types, so abidiff is given a stand-in: the
# header's prototypes, compiled as C. The real library must export exactly the same names.
set -euo pipefail

cc=${CC:-cc}
library=$PWD/build/lib
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# $1: a header. Leaves its stand-in and its constants in the scratch folder.
digest() {
    cp "$1" "$scratch/rescind.h"
    (
        cd "$scratch"
        echo '#include "rescind.h"' >stubs.c
        $cc -E -P rescind.h | tr '\n' ' ' | grep -oE '[^;{}]*\brescind_\w+\([^;{}]*\);' |
            sed 's/;$/ { __builtin_trap(); }/' >>stubs.c
        $cc -g -shared -fPIC -fdebug-prefix-map="$PWD"=. -Wl,-soname,librescind.so.0 -o stand-in.so stubs.c
        $cc -E -dM rescind.h | grep RESCIND_ | sort >constants
    )
}

exports() { nm -D --defined-only --just-symbols "$1" | sort; }

# $1: a release's folder; $2: a header.
keeps() {
    digest "$1/rescind.h" && mv "$scratch/constants" "$scratch/promised" && digest "$2" &&
        abidiff --no-architecture --no-added-syms --suppressions tests/abi/growable.suppr "$1/rescind.abi" "$scratch/stand-in.so" &&
        ! comm -23 "$scratch/promised" "$scratch/constants" | grep .
}

digest include/rescind.h
diff <(exports "$scratch/stand-in.so") <(exports "$library/librescind.so.0")
if [ $# = 1 ]; then
    cp include/rescind.h "tests/abi/$1"
    abidw --no-corpus-path --no-comp-dir-path --no-show-locs --no-architecture --no-elf-needed \
        "$scratch/stand-in.so" >"tests/abi/$1/rescind.abi"
fi

for release in tests/abi/*/; do
    keeps "$release" include/rescind.h
    $cc -std=c99 -Wall -Wextra -Werror -o "$scratch/program" "$release/program.c" -L"$library" -lrescind
    LD_LIBRARY_PATH=$library "$scratch/program" "$(mktemp -dp "$scratch")"
done

# The check must be able to fail: a field, an argument and a constant are each broken in turn.
for break in 's/uint32_t stride;/uint64_t stride;/' 's/bool wait)/uint64_t wait)/' 's/ERR_FULL 5/ERR_FULL 50/'; do
    sed "$break" include/rescind.h >"$scratch/broken.h"
    if keeps tests/abi/0.1 "$scratch/broken.h" >/dev/null; then
        echo "the ABI check missed $break" >&2
        exit 1
    fi
done
echo 'ABI: kept'
