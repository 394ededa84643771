"""write_patch.py SOURCE: prints what insert.py does to SOURCE, as a patch for `patch -p1`."""

import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

from insert import linked_or_exit

HEAD = """\
Link rescind into the server.

Before building, copy librescind_core.a into the source's src/backend; rescind's `make` leaves it in
build/lib. Build with configure and make, in the tree or out of it: this does not change the meson
files. The places that the patch relies on were checked in one release only, so write it afresh for
each: make postgres-patch.

"""


def differences(source: Path, path: str, text: str) -> Iterator[str]:
    exists = (source / path).exists()
    before = (source / path).read_text("utf-8") if exists else ""
    return difflib.unified_diff(
        before.splitlines(keepends=True),
        text.splitlines(keepends=True),
        f"a/{path}" if exists else "/dev/null",
        f"b/{path}",
    )


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    source = Path(sys.argv[1])
    texts = linked_or_exit(source)
    lines = (line for path in sorted(texts) for line in differences(source, path, texts[path]))
    sys.stdout.buffer.write((HEAD + "".join(lines)).encode())


if __name__ == "__main__":
    main()
