#!/bin/sh
# unpack_debs.sh CACHE MAJOR
# Unpacks two servers for the package's tests, and installs nothing. CACHE/install/deb-stock holds
# Debian's server, client and two extensions. CACHE/install/deb-linked differs only in the server's
# package, which comes from CACHE/deb. Debian's packages stay in CACHE/deb-stock.
set -eu

cache=$1 major=$2
stock=$cache/deb-stock
rebuilt=$(dpkg-deb -f "$cache/deb/postgresql-$major"_*.deb Version)

# The version that was rebuilt, so that rescind is the only difference, or else the newest to be had.
download() {
    versions=$(apt-cache madison "$1" | awk '/Packages$/ { print $3 }')
    for version in $(echo "$versions" | grep -xF "${rebuilt%rescind*}") $versions; do
        (cd "$stock" && apt-get -qq download "$1=$version" 2>/dev/null) && return
        echo "$1 $version cannot be fetched." >&2
    done
    echo "The tests need Debian's $1, and apt cannot fetch any version of it." >&2
    exit 1
}

rm -rf "$stock" "$cache/install/deb-stock" "$cache/install/deb-linked"
mkdir -p "$stock" "$cache/install"
for package in "postgresql-client-$major" "postgresql-$major-cron" "postgresql-$major-repack"; do
    download "$package"
    for name in stock linked; do dpkg-deb -x "$stock/$package"_*.deb "$cache/install/deb-$name"; done
done
download "postgresql-$major"
dpkg-deb -x "$stock/postgresql-$major"_*.deb "$cache/install/deb-stock"
dpkg-deb -x "$cache/deb/postgresql-$major"_*.deb "$cache/install/deb-linked"
