#!/bin/sh
# need_packages.sh [--install] PACKAGE...
# Fails if any of the named Debian packages is missing, and gives the command that installs them.
# With --install it runs that command instead. On other systems it does nothing.
set -eu

command -v dpkg-query >/dev/null || exit 0
may_install=
if [ "${1:-}" = --install ]; then
    may_install=yes
    shift
fi
missing=
for package; do
    status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) || true
    [ "$status" = installed ] || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ -z "$may_install" ] || [ "$(id -u)" != 0 ]; then
    echo "Some packages are missing. Run: sudo apt-get install$missing" >&2
    exit 1
fi
apt-get -qq update
DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $missing
