#!/bin/bash
# Installs rescind in each way that a user might, and uses it from outside the checkout.
# Run from the project's root. pip fetches the build back end, and cargo the dependencies.
set -euo pipefail

root=$PWD
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset RESCIND_LIBRARY PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1
# The builds share their compiled dependencies.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}/packages")
export CARGO_TARGET_DIR
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
cd "$scratch"

# Prints the README's example in one language.
readme_example() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{//!p}" "$root/README.md"; }

# Runs the README's upgrade with a check that fails, and then one that passes. $1: the command's folder.
use_command() (
    cd "$(mktemp -dp "$scratch")"
    PATH=$1:$PATH
    rescind --version | grep -F "$version"
    mkdir -p srv/app build/app && touch srv/app/old build/app/new
    upgrade=$(readme_example sh | sed -n 's|^rescind apply /srv|rescind apply srv|p')
    for case in 'false old' 'true new'; do
        ln -sf "/bin/${case% *}" health-check
        sh -c "$upgrade" >/dev/null 2>&1 || true
        [ "$(ls srv/app)" = "${case#* }" ]
    done
)

use_python_package() {
    echo "pip install $1"
    venv/bin/pip install --quiet "$1"
    venv/bin/python - "$version" <<'PYTHON'
import contextlib, pathlib, sys, tempfile
import rescind, rescind.sqlite

table = rescind.PreparedTable(4)
table.add(7, "a", 10, 20)
assert table.find(gid="a").xid == 7
assert rescind.__version__ == sys.argv[1]
package = pathlib.Path(rescind.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()

with tempfile.TemporaryDirectory() as root:
    with contextlib.closing(rescind.sqlite.connect(f"{root}/app.db", files="media")) as db:
        db.execute("CREATE TABLE t AS SELECT zeroblob(2000000) AS v")
        db.execute("INSERT INTO rescind_files (path, data) VALUES ('a/b', 'kept')")
        db.commit()
        db.execute("UPDATE t SET v = randomblob(2000000)")
        db.execute("DELETE FROM rescind_files")
        db.rollback()
        assert db.execute("SELECT v = zeroblob(2000000) FROM t").fetchall() == [(1,)]
    assert pathlib.Path(root, "media/a/b").read_text() == "kept"
PYTHON
    readme_example python | (cd "$(mktemp -dp "$scratch")" && "$scratch/venv/bin/python")
    use_command "$scratch/venv/bin"
    venv/bin/pip uninstall --quiet --yes rescind
}

python_packages() {
    # Each of these builds starts afresh, and optimising would take most of their time.
    export CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off
    export CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
    "$python" -m venv venv
    use_python_package "$root"
    use_python_package "git+file://$root@$(git -C "$root" rev-parse HEAD)"
    venv/bin/pip install --quiet hatchling auditwheel
    (cd "$root" && "$scratch/venv/bin/hatchling" build -d "$scratch/dist" -t sdist -t wheel)
    local wheel=(dist/rescind-"$version"-py3-none-manylinux_*.whl)
    # The tag that auditwheel finds must be no later than the one in the name.
    { venv/bin/auditwheel show "$wheel" | tr '\n' ' ' | grep -oP 'platform tag: +"\Kmanylinux[^"]+'
      grep -oP 'manylinux[^.]+' <<<"$wheel"; } | tee tags | sort --version-sort --check
    [ "$(wc -l <tags)" = 2 ]
    use_python_package "$wheel"
    use_python_package "dist/rescind-$version.tar.gz"
}

crate() {
    echo 'cargo package'
    cargo package --quiet --allow-dirty --no-verify --manifest-path "$root/Cargo.toml"
    tar -xf "$CARGO_TARGET_DIR/package/rescind-$version.crate"
    cargo new --quiet --vcs none user
    (cd user && cargo add --quiet rescind --path "../rescind-$version" --no-default-features --features std)
    readme_example rust >user/src/main.rs
    cp "$root/Cargo.lock" user
    cargo run --quiet --manifest-path user/Cargo.toml
}

# $1: the folder that holds the libraries.
use_c_libraries() {
    local example=$root/c_tests/examples/files.c flags=(-D_GNU_SOURCE -I"$root/c_tests")
    readme_example c >readme.c
    export PKG_CONFIG_LIBDIR=$1/pkgconfig
    [ "$(pkg-config --modversion rescind)" = "$version" ]
    ${CC:-cc} "${flags[@]}" -o shared "$example" $(pkg-config --cflags --libs rescind)
    readelf -d shared | grep -F '[librescind.so.0]' >/dev/null
    LD_LIBRARY_PATH=$1 ./shared
    ${CC:-cc} -static "${flags[@]}" -o static "$example" $(pkg-config --static --cflags --libs rescind)
    ./static
    ${CC:-cc} -o core readme.c $(pkg-config --cflags --libs rescind-core)
    ./core

    cat >CMakeLists.txt <<CMAKE
cmake_minimum_required(VERSION 3.13)
project(user C)
find_package(rescind 99 QUIET)
if(rescind_FOUND)
    message(FATAL_ERROR "a later version was found")
endif()
find_package(rescind 0.1 REQUIRED)
add_executable(shared "$example")
target_compile_options(shared PRIVATE ${flags[@]})
target_link_libraries(shared rescind::rescind)
add_executable(core readme.c)
target_link_libraries(core rescind::core)
CMAKE
    rm -rf cmake
    cmake -B cmake -DCMAKE_PREFIX_PATH="$1/.." >/dev/null
    cmake --build cmake >/dev/null
    cmake/shared
    cmake/core
}

c_libraries() {
    echo 'make install'
    make_install() { CARGO_TARGET_DIR=$(dirname "$CARGO_TARGET_DIR") make -sC "$root" install "$@"; }
    make_install PREFIX="$(realpath --relative-to="$root" "$scratch")/prefix"
    use_c_libraries "$scratch/prefix/lib"
    use_command "$scratch/prefix/bin"
    sqlite3 -bail :memory: ".load $scratch/prefix/lib/rescind_sqlite" ".open file:app.db?vfs=rescind" \
        "CREATE TABLE t (v)" .vfsname | grep -x rescind

    make_install PREFIX=/opt/rescind DESTDIR="$scratch/stage"
    grep -x prefix=/opt/rescind stage/opt/rescind/lib/pkgconfig/rescind.pc >/dev/null
    PKG_CONFIG_SYSROOT_DIR=$scratch/stage use_c_libraries "$scratch/stage/opt/rescind/lib"
}

c_libraries
crate
python_packages
echo 'packages: 7 passed, 0 failed'
