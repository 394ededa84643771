"""insert.py INSERTIONS SOURCE TREE: writes SOURCE's files, with lines added, into TREE.

The format is described at the top of insertions.txt. Nothing is ever changed or removed, and
nothing is written unless every anchor is found exactly once.
"""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ANCHOR = re.compile(r"@ (\S+) (before|after) /(.+)/")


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
                sys.exit(f"{self.origin}: {path} does not define {self.function} exactly once")
            first, end = starts[0], lines.index("}\n", starts[0])
        found = [n for n in range(first, end) if re.search(self.pattern, lines[n])]
        if len(found) != 1:
            where = path if self.function == "-" else f"{self.function} in {path}"
            problem = f"/{self.pattern}/ matches {len(found)} lines of {where}, and must match one"
            sys.exit(f"{self.origin}: {problem}. Is this the source of PostgreSQL 15?")
        return found[0] + (self.side == "after")


def parse(path: Path) -> dict[str, list[Insertion]]:
    files: dict[str, list[Insertion]] = {}
    insertions: list[Insertion] = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if line.startswith("= "):
            insertions = files.setdefault(line[2:], [])
        elif anchor := ANCHOR.fullmatch(line):
            function, side, pattern = anchor.groups()
            insertions.append(Insertion(f"{path}:{number}", function, side, pattern))
        elif line.startswith("+") and insertions:
            insertions[-1].lines.append(f"{line[1:]}\n")
        elif line and not line.startswith("#"):
            sys.exit(f"{path}:{number}: cannot read this line")
    return files


def patched(source: Path, path: str, insertions: list[Insertion]) -> str:
    if not (source / path).is_file():
        sys.exit(f"{source} has no {path}. Is this the source of PostgreSQL 15?")
    lines = (source / path).read_text("utf-8").splitlines(keepends=True)
    places = [(insertion.place_in(path, lines), n) for n, insertion in enumerate(insertions)]
    for place, n in sorted(places, reverse=True):
        lines[place:place] = insertions[n].lines
    return "".join(lines)


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    insertions, source, tree = map(Path, sys.argv[1:])
    texts = {path: patched(source, path, each) for path, each in parse(insertions).items()}
    for path, text in texts.items():
        (tree / path).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
