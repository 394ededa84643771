"""Builds the library and the command with cargo, and puts them in the wheel."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SONAME = "librescind.so.0"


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
        if version == "editable":
            shutil.copy(library, root / "bindings/python/rescind" / SONAME)
        else:
            build_data["force_include"][str(library)] = f"rescind/{SONAME}"

        run_cargo("build", "--bin", "rescind")
        build_data["shared_scripts"][str(target / "release/rescind")] = "rescind"

        # ctypes ties the wheel to a platform, but to no version of Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
