"""insert.py SOURCE [TREE]: writes into TREE those of SOURCE's files that gain lines, and the glue.

With no TREE, it only checks that SOURCE can be linked. No line is ever changed or removed, and
nothing is written unless the version is known, every anchor is found exactly once and every
census agrees. The format is described at the top of insertions/common.txt.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
ANCHOR = re.compile(r"@ (\S+) (before|after) /(.+)/")
CENSUS = re.compile(r"\? ([^:]+): /(.+)/ in files with /(.+)/")
SERVER_FOLDERS = ("src/backend", "src/include", "contrib")
GLUE = {
    "src/include": ["../../../include/rescind.h"],
    "src/include/rescind": ["glue.h", "settings.h", "versions.h", "twophase_glue.c"],
    "src/backend/storage/buffer": ["buffer_glue.c", "counters_glue.c"],
}


class Misfit(Exception):
    """The source cannot be linked. The message says why."""


@dataclass
class Insertion:
    origin: str
    function: str
    side: str
    pattern: str
    lines: list[str] = field(default_factory=list)

    def place_in(self, path: str, lines: list[str]) -> int:
        """The index of the line before which this insertion goes."""
        first, end = 0, len(lines)
        if self.function != "-":
            starts = [n for n, line in enumerate(lines) if line.startswith(f"{self.function}(")]
            if len(starts) != 1:
                raise Misfit(f"{self.origin}: {path} does not define {self.function} exactly once")
            first, end = starts[0], lines.index("}\n", starts[0])
        found = [n for n in range(first, end) if re.search(self.pattern, lines[n])]
        if len(found) != 1:
            where = path if self.function == "-" else f"{self.function} in {path}"
            problem = f"/{self.pattern}/ matches {len(found)} lines of {where}, and must match one"
            raise Misfit(f"{self.origin}: {problem}")
        return found[0] + (self.side == "after")


@dataclass
class Census:
    """The places where something happens that the glue must know of."""

    origin: str
    event: str
    line_pattern: str
    file_pattern: str
    functions: list[str] = field(default_factory=list)

    def places_in(self, texts: dict[str, str]) -> Iterator[tuple[str, str]]:
        """Each place's function, and its file and line."""
        for path, text in texts.items():
            if not re.search(self.file_pattern, text):
                continue
            function = "-"
            for number, line in enumerate(text.split("\n"), 1):
                if head := re.match(r"(\w+)\(", line):
                    function = head[1]
                elif line == "}":
                    function = "-"
                elif re.search(self.line_pattern, line) and not re.match(r"\s*(/\*|\* )", line):
                    yield function, f"{path}:{number}"

    def check(self, texts: dict[str, str]) -> None:
        places = list(self.places_in(texts))
        found, known = Counter(function for function, _ in places), Counter(self.functions)
        if found == known:
            return
        problem = f"{self.event} in {len(places)} places, and rescind knows {len(self.functions)}"
        more = [f"more in {name} ({at})" for name, at in places if name in found - known]
        fewer = [f"fewer in {name}" for name in known - found]
        raise Misfit(
            f"{self.origin}: {problem}: {', '.join(more + fewer)}. A place that rescind misses "
            "would corrupt data, so this source needs a rescind that knows it."
        )


@dataclass
class Plan:
    files: dict[str, list[Insertion]] = field(default_factory=dict)
    censuses: list[Census] = field(default_factory=list)


def parse(lists: Iterable[Path]) -> Plan:
    plan = Plan()
    for path in lists:
        insertions: list[Insertion] = []
        for number, line in enumerate(path.read_text().splitlines(), 1):
            origin = f"{path}:{number}"
            if line.startswith("= "):
                insertions = plan.files.setdefault(line[2:], [])
            elif anchor := ANCHOR.fullmatch(line):
                insertions.append(Insertion(origin, anchor[1], anchor[2], anchor[3]))
            elif line.startswith("+") and insertions:
                insertions[-1].lines.append(f"{line[1:]}\n")
            elif census := CENSUS.fullmatch(line):
                plan.censuses.append(Census(origin, census[1], census[2], census[3]))
            elif line.startswith(": ") and plan.censuses:
                plan.censuses[-1].functions += line[2:].split()
            elif line and not line.startswith("#"):
                raise Misfit(f"{origin}: cannot read this line")
    return plan


def plan_for(source: Path) -> Plan:
    configure = source / "configure"
    script = configure.read_text("latin-1") if configure.is_file() else ""
    version = re.search(r"^PACKAGE_STRING='PostgreSQL ((\d+).*)'", script, re.MULTILINE)
    if not version:
        raise Misfit(f"{source} is not the source of PostgreSQL: no configure script there says so")
    lists = HERE / "insertions"
    if not (own := lists / f"{version[2]}.txt").is_file():
        *older, newest = sorted(path.stem for path in lists.glob("[0-9]*.txt"))
        known = f"{', '.join(older)} and {newest}"
        raise Misfit(f"{source} is PostgreSQL {version[1]}, and rescind links only with {known}")
    return parse([lists / "common.txt", own])


def patched(source: Path, path: str, insertions: list[Insertion]) -> str:
    if not (source / path).is_file():
        raise Misfit(f"{source} has no {path}")
    lines = (source / path).read_text("utf-8").splitlines(keepends=True)
    places = [(insertion.place_in(path, lines), n) for n, insertion in enumerate(insertions)]
    for place, n in sorted(places, reverse=True):
        lines[place:place] = insertions[n].lines
    return "".join(lines)


def linked_files(source: Path, plan: Plan) -> dict[str, str]:
    """The text of each file that linking changes or adds, by its path in the tree."""
    code = {
        str(path.relative_to(source)): path.read_text("latin-1")
        for folder in SERVER_FOLDERS
        for path in sorted((source / folder).rglob("*.[ch]"))
        if not path.is_symlink()
    }
    for census in plan.censuses:
        census.check(code)
    texts = {path: patched(source, path, each) for path, each in plan.files.items()}
    for folder, names in GLUE.items():
        texts |= {f"{folder}/{Path(name).name}": (HERE / name).read_text("utf-8") for name in names}
    return texts


def linked_or_exit(source: Path) -> dict[str, str]:
    try:
        return linked_files(source, plan_for(source))
    except Misfit as misfit:
        sys.exit(str(misfit))


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    texts = linked_or_exit(Path(sys.argv[1]))
    if len(sys.argv) == 3:
        for path, text in texts.items():
            written = Path(sys.argv[2], path)
            written.parent.mkdir(parents=True, exist_ok=True)
            written.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
