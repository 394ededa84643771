#!/bin/bash
# stage_extension.sh CACHE NAME PG_CONFIG
# Copies a server to CACHE/install/extension-NAME, and installs the extensions and the tests'
# interrupter into the copy. The original is left as it was.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cache=$1 name=$2 pg_config=$3
stage=$cache/install/extension-$name

rm -rf "$stage" && mkdir -p "$stage"
# A server finds its other folders by their place relative to its programs.
for folder in bindir pkglibdir sharedir; do
    tar -c -C / --exclude=bitcode --exclude=man --exclude=doc --exclude='*.a' \
        "$(realpath --relative-to=/ "$("$pg_config" "--$folder")")" | tar -x -C "$stage"
done
ln -s ".$("$pg_config" --bindir)" "$stage/bin"

# The compiler that built the server may be missing here, and its flags unknown to ours.
flags='-O2 -g -fwrapv -fno-strict-aliasing -Wall -Wextra -Wno-unused-parameter -Werror'
# A server built against an old glibc asks for this header, which newer ones have dropped.
mkdir -p "$cache/extension-$name"
echo '#include <locale.h>' > "$cache/extension-$name/xlocale.h"
for module in extension tests/interrupter; do
    objects=$cache/extension-$name/$module
    mkdir -p "$objects"
    MAKEFLAGS= make -s -C "$objects" -f "$here/$module/Makefile" install DESTDIR="$stage" \
        VPATH="$here/$module" PG_CONFIG="$pg_config" CC="${CC:-cc}" CFLAGS="$flags -I$cache/extension-$name"
done
