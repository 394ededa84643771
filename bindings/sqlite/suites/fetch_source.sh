#!/bin/sh
# fetch_source.sh DIR
# Unpacks the upstream tarball of Debian's source package sqlite3 as DIR. It needs no root, and
# leaves the machine's own apt settings alone.
set -eu

command -v apt-get >/dev/null ||
    { echo 'There is no apt here to fetch the source: pass SQLITE_SOURCE=DIR' >&2; exit 1; }
apt=$(mktemp -d)
trap 'rm -rf "$apt"' EXIT
mkdir -p "$apt/lists/partial" "$apt/parts" "$apt/source"
apt-get indextargets --format \
    'deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(REPO_URI) $(RELEASE) main' \
    'Identifier: Packages' 'Component: main' 'Label: Debian' | sort -u >"$apt/sources.list"
[ -s "$apt/sources.list" ] ||
    { echo 'apt knows no Debian mirror: run apt-get update, or pass SQLITE_SOURCE=DIR' >&2; exit 1; }
for command in update 'source --download-only sqlite3'; do
    (cd "$apt" && apt-get -qq -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Cache="$apt" \
        -o Dir::Etc::SourceParts="$apt/parts" -o Dir::State::Lists="$apt/lists" \
        -o APT::Sandbox::User="$(id -un)" $command)
done
tar -xf "$apt"/sqlite3_*.orig.tar.* -C "$apt/source" --strip-components=1 --no-same-owner
rm -rf "$1"
mkdir -p "$(dirname "$1")"
mv "$apt/source" "$1"
