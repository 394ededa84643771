"""The patch only adds lines, and refuses a source that it does not fit."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from cluster import CACHE

SERVER = Path(__file__).parents[1] / "server"


class InsertTest(unittest.TestCase):
    def test_every_line_of_the_source_is_kept_in_order(self):
        insertions = (SERVER / "insertions.txt").read_text().splitlines()
        added = 0
        for path in (line[2:] for line in insertions if line.startswith("= ")):
            before, after = ((CACHE / tree / path).read_text() for tree in ("source", "linked"))
            rest = iter(after.splitlines())
            self.assertTrue(all(line in rest for line in before.splitlines()), path)
            added += after.count("\n") - before.count("\n")
        self.assertEqual(added, sum(line.startswith("+") for line in insertions))

    def test_an_anchor_must_match_exactly_one_line(self):
        for anchor, problem in [
            ("f after /three/", "matches 0 lines of f in a.c"),
            ("f after /o/", "matches 2 lines of f in a.c"),
            ("g after /one/", "a.c does not define g"),
        ]:
            with self.subTest(anchor), tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                (folder / "tree").mkdir()
                (folder / "a.c").write_text("f()\n{\none\ntwo\n}\nthree\n")
                (folder / "patch").write_text(f"= a.c\n@ {anchor}\n+new\n")
                arguments = [SERVER / "insert.py", folder / "patch", folder, folder / "tree"]
                done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
                self.assertEqual(done.returncode, 1)
                self.assertIn(problem, done.stderr)
                self.assertEqual(list((folder / "tree").iterdir()), [])
