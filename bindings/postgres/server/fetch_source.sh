#!/bin/sh
# fetch_source.sh CACHE MAJOR WANTED [allow-older]
# Downloads Debian's source package postgresql-MAJOR into CACHE/debian, and unpacks it as
# CACHE/source. WANTED is the version that apt would install, or empty if it knows none.
# The deb-src entries and their lists stay in CACHE/apt, so this needs no root and leaves the
# machine's own apt settings alone.
set -eu

cache=$1 package=postgresql-$2 wanted=$3 allow_older=${4:-}
apt=$cache/apt
fail() { echo "$*" >&2; exit 1; }

command -v apt-get >/dev/null || fail 'There is no apt here to fetch the source: pass PG_SOURCE=DIR'
rm -rf "$apt"
trap 'rm -rf "$apt"' EXIT
mkdir -p "$apt/lists/partial" "$apt/parts" "$apt/download" "$apt/source"

# The source comes from the same mirrors as the machine's binary packages.
entries() {
    keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    apt-get indextargets --format "deb-src [signed-by=$keyring] \$(REPO_URI) $1 main" \
        'Identifier: Packages' 'Component: main' "$2" | sort -u
}
private() {
    program=$1
    shift
    "$program" -qq -o Dir::Etc::SourceList="$apt/sources.list" -o Dir::Etc::SourceParts="$apt/parts" \
        -o Dir::State::Lists="$apt/lists" -o Dir::Cache="$apt" "$@"
}
newest_first() {
    private apt-cache showsrc --only-source "$package" 2>/dev/null | sed -n 's/^Version: //p' | sort -ruV
}
download() {
    rm -f "$apt"/download/*
    (cd "$apt/download" && private apt-get source --download-only "$package=$1") >"$apt/log" 2>&1 &&
        return
    echo "The source of $package $1 cannot be fetched: $(grep -m1 '^E:' "$apt/log")" >&2
    return 1
}

entries '$(RELEASE)' 'Origin: Debian' >"$apt/sources.list"
[ -s "$apt/sources.list" ] || fail 'apt knows no Debian mirror: run apt-get update, or pass PG_SOURCE=DIR'
private apt-get update
versions=$(newest_first)
for suite in trixie testing; do
    [ -z "$versions" ] || break
    echo "This release of Debian has no $package, so its source is sought in the $suite suite." >&2
    entries $suite 'Label: Debian' >"$apt/sources.list"
    private apt-get update || true
    versions=$(newest_first)
done
[ -n "$versions" ] || fail "Debian has no source package $package: pass PG_SOURCE=DIR"
wanted=${wanted:-$(echo "$versions" | head -n 1)}

fetched=
for version in "$wanted" $(echo "$versions" | grep -vxF "$wanted"); do
    if dpkg --compare-versions "$version" lt "$wanted"; then
        [ -n "$allow_older" ] || fail "$package $version is older than $wanted, and lacks its" \
            'fixes. Pass PG_ALLOW_OLDER=1 to build a package from it anyway.'
        echo "WARNING: trying $package $version, which is older than $wanted and lacks its fixes." >&2
    fi
    if download "$version"; then
        fetched=$version
        break
    fi
done
[ -n "$fetched" ] || fail "No source of $package can be fetched: pass PG_SOURCE=DIR"

# Debian's own patches move files to its packaged layout; the upstream tarball is relocatable.
tar -xf "$apt/download/$package"_*.orig.tar.* -C "$apt/source" --strip-components=1 --no-same-owner
rm -rf "$cache/source" "$cache/debian" "$cache/source.stamp"
mv "$apt/source" "$cache/source"
mv "$apt/download" "$cache/debian"
if dpkg --compare-versions "$fetched" lt "$wanted"; then echo "$fetched" >"$cache/debian/older"; fi
