"""Checks that each folder of src uses only those below it, and that no files import in a circle."""

import graphlib
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
LAYERS = [
    "pool",
    "undo",
    "prepared",
    "os",
    "store/log",
    "store/transactions",
    "store/recovery",
    "store/tasks",
    "store",
    "files",
    "ffi",
]
# The core keeps some types in two files.
WITHOUT_CIRCLES = ("os", "store", "files")


def name_of(file):
    return "/".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix("/mod")


def layer_of(module):
    within = [at for at, layer in enumerate(LAYERS) if f"{module}/".startswith(f"{layer}/")]
    return min(within, default=None)


def paths_in(code):
    """Each path from `crate` or `super`, with its braces multiplied out."""
    for start, names in re.findall(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?", code):
        for name in names.split(",") if names else [""]:
            yield [*start.split("::"), *filter(None, name.strip().split("::"))]


def imports_of(module, file, modules):
    for path in paths_in(re.sub(r"//.*|pub\([^)]*\)", "", file.read_text())):
        parts = [] if path[0] == "crate" else module.split("/")
        for part in path:
            parts = parts[:-1] if part == "super" else parts + [part] * (part != "crate")
        while parts and "/".join(parts) not in modules:
            parts.pop()
        yield "/".join(parts)


def main():
    modules = {name_of(file): file for file in SOURCE.rglob("*.rs")}
    graph, faults = {}, []
    for module, file in modules.items():
        layer = layer_of(module)
        is_piece = module.startswith("files")
        imports = set(imports_of(module, file, modules)) - {module, ""}
        for other in imports if layer is not None else []:
            if (layer_of(other) or 0) > layer:
                faults.append(f"{module} uses {other}, which is above it")
            if is_piece and other.startswith("store/") and other != "store/face":
                faults.append(f"{module} reaches past the store's face, to {other}")
        if module.startswith(WITHOUT_CIRCLES):
            children = {other for other in modules if other.rpartition("/")[0] == module}
            graph[module] = imports | children
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as circle:
        faults.append(f"these import in a circle: {', '.join(circle.args[1])}")
    sys.exit("\n".join(faults) or None)


main()
