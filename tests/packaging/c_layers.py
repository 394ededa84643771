"""Checks that each folder of C uses only those before it, and that no files use each other.

A file is a .c with its own header, and uses whatever either includes.
"""

import graphlib
import re
import sys
from pathlib import Path

BINDINGS = Path(__file__).parents[2] / "bindings"
LAYERS = {
    "postgres/extension": ["base", "wal", "transaction", "standby", "sql", "."],
    "postgres/orphans": ["."],
}


def faults_in(root, layers):
    graph = {}
    for file in root.rglob("*.[ch]"):
        name, text = file.relative_to(root).with_suffix(""), file.read_text()
        included = re.findall(r'^#include "(.*)"', text, re.MULTILINE)
        found = (folder / each for each in included for folder in {root, file.parent})
        used = {each.relative_to(root).with_suffix("") for each in found if each.exists()}
        graph.setdefault(name, set()).update(used - {name})
        for other in used:
            if layers.index(str(other.parent)) > layers.index(str(name.parent)):
                yield f"{root / name} uses {other}, which is above it"
        # A header that declared another file's function would hide a use of that file.
        if file.suffix == ".h" and file.with_suffix(".c").exists():
            for call in re.findall(r"^(?!typedef|#)\w[\w *]*?(\w+)\([^{]*?\);", text, re.MULTILINE):
                defined = rf"^\w[\w *]*\b{call}\("
                if not re.search(defined, file.with_suffix(".c").read_text(), re.MULTILINE):
                    yield f"{file} declares {call}, which is not its own"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as circle:
        yield f"in {root}, these use each other: {', '.join(map(str, circle.args[1]))}"


faults = [fault for root, layers in LAYERS.items() for fault in faults_in(BINDINGS / root, layers)]
sys.exit("\n".join(faults) or None)
