#!/bin/sh
# Unpacks Debian's postgresql-15 source package as DIR/source. The deb-src entries and their lists
# stay in DIR/apt, so this needs no root and leaves the machine's own apt settings alone.
set -eu

cache=$1
apt=$cache/apt
rm -rf "$apt"
mkdir -p "$apt/lists/partial" "$apt/parts" "$apt/download"

# The source comes from the same mirrors as the machine's binary packages. The label leaves out
# the security suite, whose files come and go with each fix.
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
apt-get indextargets --format "deb-src [signed-by=$keyring] \$(REPO_URI) \$(RELEASE) main" \
    'Identifier: Packages' 'Label: Debian' 'Component: main' | sort -u >"$apt/sources.list"
if [ ! -s "$apt/sources.list" ]; then
    echo 'apt knows no Debian mirror: run apt-get update, or pass PG_SOURCE=DIR' >&2
    exit 1
fi

private_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts="$apt/parts" \
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt" "$@"
}
private_apt update
cd "$apt/download"
private_apt source --download-only postgresql-15

# Debian's own patches move files to its packaged layout; the upstream tarball is relocatable.
mkdir "$apt/source"
tar -xf postgresql-15_*.orig.tar.* -C "$apt/source" --strip-components=1
rm -rf "$cache/source"
mv "$apt/source" "$cache/source"
rm -rf "$apt"/lists "$apt"/download "$apt"/*.bin
