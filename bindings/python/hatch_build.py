"""Builds the library, the command and the SQLite extension, and puts them in the wheel."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

SONAME = "librescind.so.0"


def build_sqlite_extension(root: Path, library: Path) -> Path:
    extension = library.with_name("rescind_sqlite.so")
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Iinclude", "-fPIC", "-fvisibility=hidden"),
        *("-shared", "-o", str(extension), *map(str, sorted(root.glob("bindings/sqlite/src/*.c")))),
        *(str(library), "-pthread", "-Wl,-z,nodelete,-rpath,$ORIGIN"),
    ]
    subprocess.run(command, cwd=root, check=True)
    return extension


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        target = root / os.environ.get("CARGO_TARGET_DIR", "target")
        cargo = shutil.which(os.environ.get("CARGO", "cargo"))
        if cargo is None:
            raise RuntimeError("building rescind needs Rust, and cargo is not on PATH")

        def run_cargo(command: str, *arguments: str) -> None:
            options = ["--release", "--locked", "--target-dir", str(target)]
            subprocess.run([cargo, command, *options, *arguments], cwd=root, check=True)

        run_cargo(
            "rustc",
            *("--lib", "--no-default-features", "--features", "std,capi"),
            *("--crate-type", "cdylib,staticlib", "--", "-C", f"link-arg=-Wl,-soname,{SONAME}"),
        )
        library = target / "release/librescind.so"
        extension = build_sqlite_extension(root, library)
        for built, name in ((library, SONAME), (extension, extension.name)):
            if version == "editable":
                shutil.copy(built, root / "bindings/python/rescind" / name)
            else:
                build_data["force_include"][str(built)] = f"rescind/{name}"

        run_cargo("build", "--bin", "rescind")
        build_data["shared_scripts"][str(target / "release/rescind")] = "rescind"

        # ctypes ties the wheel to this machine's C library, or a later one, but to no Python.
        platform = next(tag for tag in platform_tags() if not tag.startswith("linux_"))
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
