#!/bin/sh
# Installs those of the named Debian packages that are missing. Elsewhere it does nothing.
set -eu

command -v dpkg-query >/dev/null || exit 0
missing=
for package; do
    status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) || true
    [ "$status" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ]; then
    echo "Some packages are missing. Run: sudo apt-get install$missing" >&2
    exit 1
fi
apt-get -qq update
DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing
