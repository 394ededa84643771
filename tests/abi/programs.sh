#!/bin/bash
# Runs each release's frozen Rust, Python and command programs against today's build, and that
# release's Python package over today's library. Run from the project's root, after `make`.
# check.sh runs the C programs, the extension's tests the SQL ones, and test-rows the frameworks'.
set -euo pipefail

python=${PYTHON:-python3}
# A target folder of its own, since the tests' build turns on features that no user has.
target=${CARGO_TARGET_DIR:-target}/abi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export RESCIND_LIBRARY=$PWD/build/lib/librescind.so.0 PATH=$PWD/build/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1

CARGO_PROFILE_DEV_OPT_LEVEL=0 \
    ${CARGO:-cargo} build --quiet --lib --no-default-features --features std --target-dir "$target"
for release in tests/abi/*/; do
    "${RUSTC:-rustc}" --edition 2024 --cap-lints allow -o "$scratch/program" "$release/rust/main.rs" \
        --extern rescind="$target/debug/librescind.rlib" -L dependency="$target/debug/deps"
    "$scratch/program" "$(mktemp -dp "$scratch")"
    PYTHONPATH=$PWD/bindings/python "$python" "$release/program.py"
    PYTHONPATH=$PWD/$release/python-package "$python" "$release/program.py"
    PYTHONPATH=$PWD/bindings/python "$python" "$release/command.py"
done
echo 'Rust, Python and the command: kept'
