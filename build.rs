//! With the `header` feature, writes the C header to the path in `RESCIND_HEADER`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "header")]
    header::write();
}

#[cfg(feature = "header")]
mod header {
    use std::{env, fs};

    /// The files of `src/ffi`, in the order that a reader meets them.
    const SECTIONS: &[&str] = &[
        "status",
        "pool",
        "pool_index",
        "undo",
        "undo_rollback",
        "undo_abort",
        "undo_recovery",
        "prepared",
        "prepared_checkpoint",
        "prepared_summary",
        "prepared_spill",
        "last_error",
        "store",
        "store_transaction",
        "store_undo",
        "store_inspect",
        "store_async",
        "store_wait",
        "files",
        "trees",
        "pages",
    ];

    const OPENING: &str = "\
/* rescind: rollback and recovery for databases, without the steps that grow with size.
 * Written by cbindgen from src/ffi; edit there and run `make header`.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Read this first.
 * - pool, undo and prepared are the core. They never allocate, make a system call or start a
 *   thread, and call back only where you pass a `rescind_undo_host`. You may leave by longjmp
 *   between any two calls, but never from a callback. The core archive (librescind_core.a) holds
 *   only these; link it or the full library, not both.
 * - A core structure lives in memory that you own: ask `*_size`, provide that many bytes aligned
 *   to RESCIND_ALIGNMENT, and call `*_init`. Its handle is the address of that memory and needs no
 *   closing. The memory holds no pointers, so another process may map it anywhere and call
 *   `*_attach`. After fork, a handle to shared memory works in both processes; a handle to private
 *   memory names each process's own copy.
 * - A struct whose first field is `size_bytes` may grow: zero it, and set that field to its sizeof.
 * - The library prints nothing, its worker blocks all signals, and its descriptors close on exec.
 */
#ifndef RESCIND_H
#define RESCIND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern \"C\" {
#endif
";

    const CLOSING: &str = "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n";

    pub fn write() {
        println!("cargo::rerun-if-changed=src/ffi");
        println!("cargo::rerun-if-env-changed=RESCIND_HEADER");
        let Some(path) = env::var_os("RESCIND_HEADER") else { return };
        let sections: String = SECTIONS.iter().map(|name| section(name)).collect();
        fs::write(path, format!("{OPENING}{sections}{CLOSING}")).expect("writing the header");
    }

    /// One run of cbindgen per file keeps each piece's constants, types and calls together.
    fn section(name: &str) -> String {
        let path = format!("src/ffi/{name}.rs");
        let source = fs::read_to_string(&path).expect("reading a section's source");
        let introduction: String = (source.lines())
            .map_while(|line| line.strip_prefix("//!"))
            .map(|line| format!(" *{line}\n"))
            .collect();
        let mut config = cbindgen::Config::default();
        config.language = cbindgen::Language::C;
        config.style = cbindgen::Style::Type;
        config.no_includes = true;
        config.usize_is_size_t = true;
        let bindings = cbindgen::Builder::new().with_config(config).with_src(&path).generate();
        let mut declarations = Vec::new();
        bindings.expect("running cbindgen").write(&mut declarations);
        let declarations = String::from_utf8(declarations).expect("cbindgen writes UTF-8");
        let rule = "=".repeat(96);
        format!("\n/* {rule}\n{introduction} */\n\n{}\n", declarations.trim())
    }
}
