//! Compiles the C sides of the `c_calls` and `wal_records` targets against the real headers.

const REPLICATION: &str = "../bindings/postgres/extension/wal";

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-changed={REPLICATION}");
    let mut build = cc::Build::new();
    build.include("../include").warnings_into_errors(true);
    build.clone().file("src/c_calls.c").compile("c_calls");

    // Here the code under test is C. Comparisons are the feedback that both GCC and Clang can give.
    if std::env::var("CARGO_CFG_SANITIZE").is_ok_and(|names| names.contains("address")) {
        build.flag("-fsanitize=address").flag("-fsanitize-coverage=trace-cmp");
    }
    build.include(REPLICATION).file(format!("{REPLICATION}/records.c"));
    build.file("src/wal_records.c").compile("wal_records");
}
