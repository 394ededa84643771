#!/bin/sh
# Checks what the libraries in build/lib export and need. Run from the project's root.
set -eu

fail_if_any() {
    [ -z "$2" ] || { printf '%s:\n%s\n' "$1" "$2" >&2; exit 1; }
}
names() { nm --format=posix "$@" | awk 'NF > 1 { print $1 }' | LC_ALL=C sort; }

# bcmp is the compiler's name for a memcmp whose sign is not used.
fail_if_any 'The core archive needs more than the mem* functions' \
    "$(names -u build/lib/librescind_core.a | grep -Evx 'mem(cpy|move|set|cmp)|bcmp' || true)"

declared=$(${CC:-cc} -E -P include/rescind.h | grep -Eo 'rescind_[a-z0-9_]+\(' | tr -d '(' | LC_ALL=C sort -u)
core=$(names -g --defined-only build/lib/librescind_core.a)
archive=$(names -g --defined-only build/lib/librescind.a)
shared=$(names -D --defined-only build/lib/librescind.so.0)

only_in_first() { printf '%s\n' "$1" | grep -Fvx "$2" || true; }
for exported in "$core" "$archive" "$shared"; do
    fail_if_any 'Exported, but not in the header' "$(only_in_first "$exported" "$declared")"
done
for exported in "$archive" "$shared"; do
    fail_if_any 'In the header, but not exported' "$(only_in_first "$declared" "$exported")"
done
fail_if_any 'Missing from the core archive' \
    "$(only_in_first "$(echo "$declared" | grep -E '^rescind_(pool|undo|tracker|prepared|spill)_')" "$core")"
