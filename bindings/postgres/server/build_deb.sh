#!/bin/sh
# build_deb.sh CACHE ARCHIVE RELEASE STOCK
# Rebuilds the Debian source package in CACHE/debian, with CACHE/rescind.patch as the last of its
# patches, and leaves the packages in CACHE/deb. RELEASE is rescind's version. STOCK is the version
# of the binary package that apt would install, or empty. It installs nothing.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cache=$1 archive=$2 release=$3 stock=$4
work=$cache/deb-build
tree=$work/source
fail() { echo "$*" >&2; exit 1; }

# Debian's tests take longer than the build, and refuse to run as root.
export DEB_BUILD_OPTIONS="${DEB_BUILD_OPTIONS-nocheck}"
case " $DEB_BUILD_OPTIONS " in
*" nocheck "*) export DEB_BUILD_PROFILES="nocheck${DEB_BUILD_PROFILES:+ $DEB_BUILD_PROFILES}" ;;
esac
unset MAKEFLAGS MAKELEVEL MFLAGS

field() { dpkg-parsechangelog -l "$tree/debian/changelog" -S "$1"; }

need_build_dependencies() {
    unmet=$(cd "$tree" && LC_ALL=C dpkg-checkbuilddeps -B 2>&1) && return
    echo "To build $package, these are missing: ${unmet##*dependencies: }" >&2
    profiles=$(echo "${DEB_BUILD_PROFILES:-}" | tr ' ' ,)
    set -- build-dep --arch-only ${profiles:+-P "$profiles"} "$dsc"
    answer=$(LC_ALL=C apt-get --simulate "$@" 2>&1) && fail "Run: sudo apt-get $*"
    echo "apt cannot supply them all on this release of Debian:" >&2
    echo "$answer" | grep -E 'Depends:|^E:' | sed 's/.*Depends://; s/^ */    /' >&2
    fail "Build the package on a release that has $package, or use make postgres."
}

# A letter sorts below the "+" of Debian's own suffixes, so any update of theirs is still newer.
linked_version() {
    case $stock in
    "$(field Version)"+b*) echo "${stock}rescind$release" ;;
    *) echo "$(field Version)rescind$release" ;;
    esac
}

add_changelog_entry() {
    cat - "$tree/debian/changelog" >"$work/changelog" <<ENTRY
$package ($(linked_version)) UNRELEASED; urgency=medium

  * Link rescind $release into the server.

 -- ${DEBFULLNAME:-Local build} <${DEBEMAIL:-$(id -un)@localhost}>  $(date -R)

ENTRY
    mv "$work/changelog" "$tree/debian/changelog"
}

add_licence() {
    printf '\nFiles: *rescind* src/backend/storage/buffer/*_glue.c\n'
    printf 'Copyright: the authors of rescind\nLicense: MIT\n'
    sed 's/^$/./; s/^/ /' "$here/../../../LICENSE-MIT"
}

for dsc in "$cache"/debian/*.dsc; do :; done
[ -f "$dsc" ] || fail "There is no Debian source package in $cache/debian"
rm -rf "$work" "$cache/deb"
mkdir -p "$work"
dpkg-source -q --no-copy -x "$dsc" "$tree" >"$work/log" 2>&1 || fail "$(cat "$work/log")"
package=$(field Source)
need_build_dependencies

# The patch was written for the upstream source, and Debian's patches could add a place to watch.
"${PYTHON:-python3}" "$here/insert.py" "$tree"
mkdir -p "$tree/debian/patches"
cp "$cache/rescind.patch" "$tree/debian/patches"
printf '\nrescind.patch\n' >>"$tree/debian/patches/series"
cp "$archive" "$tree/src/backend/librescind_core.a"
add_changelog_entry
add_licence >>"$tree/debian/copyright"

echo "Building $package $(field Version). The log is $work/log."
if ! (cd "$tree" && MAKEFLAGS=-j${PG_JOBS:-$(nproc)} dpkg-buildpackage --build=any --no-sign) \
    >>"$work/log" 2>&1; then
    tail -n 30 "$work/log" >&2
    fail "The build of $package failed. The log is $work/log."
fi
mkdir "$cache/deb"
mv "$work"/*.deb "$work/log" "$cache/deb"
rm -rf "$work"
