#!/bin/sh
# build.sh base CACHE NAME [CONFIGURE-OPTION...]
#     builds CACHE/source, unchanged, in CACHE/NAME
# build.sh linked CACHE NAME BASE ARCHIVE
#     copies the tree CACHE/BASE, adds the glue, and recompiles only what that changes
# Either installs a relocatable server in CACHE/install/NAME.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
kind=$1 cache=$2 name=$3
shift 3
tree=$cache/$name

# PostgreSQL generates its headers only in a top-level make.
unset MAKEFLAGS MAKELEVEL MFLAGS
export LD_RUN_PATH='$ORIGIN/../lib'
pg_make() { make -s -j"${PG_JOBS:-$(nproc)}" "$@"; }

build_base() {
    # An interrupted build carries on where it stopped.
    if [ ! -f "$tree/src/Makefile.global" ] ||
        [ "$cache/options.stamp" -nt "$tree/config.status" ]; then
        rm -rf "$tree"
        cp -a "$cache/source" "$tree"
        (cd "$tree" && ./configure --quiet --prefix=/pgsql --disable-rpath "$@")
    fi
    pg_make -C "$tree" world-bin
    for suite in regress isolation; do pg_make -C "$tree/src/test/$suite"; done

    rm -rf "$tree/staged"
    pg_make -C "$tree" install-world-bin DESTDIR="$tree/staged"
    mv "$tree/staged/pgsql" "$cache/install/$name"
}

build_linked() {
    base=$1 archive=$2
    if [ ! -d "$tree" ] || [ "$cache/$base.stamp" -nt "$tree/copied.stamp" ]; then
        rm -rf "$tree"
        cp -a "$cache/$base" "$tree"
        touch "$tree/copied.stamp"
    fi
    cp "$archive" "$tree/src/backend/librescind_core.a"
    "${PYTHON:-python3}" "$here/insert.py" "$cache/source" "$tree"
    pg_make -C "$tree/src/backend"

    cp -a "$cache/install/$base" "$cache/install/$name"
    install -m 755 "$tree/src/backend/postgres" "$cache/install/$name/bin/postgres"
}

mkdir -p "$cache/install"
rm -rf "${cache:?}/install/$name"
"build_$kind" "$@"
