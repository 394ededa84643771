//! Compiles the C side of the `c_calls` target against the real header.

fn main() {
    println!("cargo::rerun-if-changed=src/c_calls.c");
    let mut build = cc::Build::new();
    build.file("src/c_calls.c").include("../include").warnings_into_errors(true).compile("c_calls");
}
