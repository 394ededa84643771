"""Linking only adds lines, and refuses a source that it does not fit."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from cluster import CACHE
from server import insert

SOURCE = CACHE / "source"
BUFFERS = "src/backend/storage/buffer/bufmgr.c"
PREPARED = "src/backend/access/transam/twophase.c"


class InsertTest(unittest.TestCase):
    def test_every_line_of_the_source_is_kept_in_order(self):
        for path, insertions in insert.plan_for(SOURCE).files.items():
            before, after = ((CACHE / tree / path).read_text() for tree in ("source", "linked"))
            rest = iter(after.splitlines())
            self.assertTrue(all(line in rest for line in before.splitlines()), path)
            added = sum(len(insertion.lines) for insertion in insertions)
            self.assertEqual(after.count("\n") - before.count("\n"), added, path)

    def test_an_anchor_must_match_exactly_one_line(self):
        lines = "f()\n{\none\ntwo\n}\nthree\n".splitlines(keepends=True)
        for function, pattern, problem in [
            ("f", "three", "matches 0 lines of f in a.c"),
            ("f", "o", "matches 2 lines of f in a.c"),
            ("g", "one", "a.c does not define g"),
        ]:
            with self.subTest(problem), self.assertRaisesRegex(insert.Misfit, problem):
                insert.Insertion("list:1", function, "after", pattern).place_in("a.c", lines)


class ChangedSourceTest(unittest.TestCase):
    """Each test alters a copy of the real source, as a later release might."""

    def setUp(self):
        folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, folder)
        self.source, self.tree = folder / "source", folder / "tree"
        storage = (str(path.relative_to(SOURCE)) for path in (SOURCE / BUFFERS).parent.glob("*.c"))
        declarations = "src/include/storage/buf_internals.h"
        for path in {"configure", declarations, *insert.plan_for(SOURCE).files, *storage}:
            (self.source / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SOURCE / path, self.source / path)

    def link(self):
        command = [sys.executable, insert.__file__, self.source, self.tree]
        return subprocess.run(command, capture_output=True, text=True)

    def replace(self, path, old, new):
        text = (self.source / path).read_text()
        self.assertIn(old, text)
        (self.source / path).write_text(text.replace(old, new))

    def add_function(self, path, statement):
        with (self.source / path).open("a") as file:
            file.write(f"void\nNewcomer(BufferDesc *it)\n{{\n\t{statement};\n}}\n")

    def check_refusal(self, cause):
        done = self.link()
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, cause)
        self.assertNotIn("Traceback", done.stderr)
        self.assertFalse(self.tree.exists())

    def test_the_unaltered_copy_fits(self):
        self.assertEqual(self.link().stderr, "")
        self.assertIn("RescindBufferRetagged", (self.tree / BUFFERS).read_text())

    def test_the_patch_makes_the_same_files(self):
        self.link()
        writer = Path(insert.__file__).with_name("write_patch.py")
        patch = subprocess.check_output([sys.executable, writer, self.source])
        command = ["patch", "--silent", "-p1", "--fuzz=0"]
        subprocess.run(command, input=patch, cwd=self.source, check=True)
        written = [path for path in self.tree.rglob("*") if path.is_file()]
        self.assertIn(self.tree / "src/include/rescind/glue.h", written)
        for path in written:
            patched = self.source / path.relative_to(self.tree)
            self.assertEqual(patched.read_text(), path.read_text())

    def test_an_unknown_version(self):
        (self.source / "configure").write_text("PACKAGE_STRING='PostgreSQL 14.2'\n")
        self.check_refusal("is PostgreSQL 14.2, and rescind links only with 15, 17 and 18")

    def test_another_program(self):
        (self.source / "configure").unlink()
        self.check_refusal("is not the source of PostgreSQL")

    def test_a_new_place_where_a_tag_changes(self):
        for statement in ["it->tag = other", "it->tag.blockNum = 1", "memcpy(&it->tag, other, 20)"]:
            with self.subTest(statement):
                shutil.copy(SOURCE / BUFFERS, self.source / BUFFERS)
                self.add_function(BUFFERS, statement)
                self.check_refusal(rf"tag changes in \d+ places.*more in Newcomer \({BUFFERS}:\d+")

    def test_a_tag_that_changes_in_a_new_file(self):
        self.add_function("src/backend/new.c", "it->tag = other")
        self.check_refusal(r"more in Newcomer \(src/backend/new.c:4\)")

    def test_a_place_that_has_moved(self):
        self.replace(BUFFERS, "\nInvalidateBuffer(", "\nForgetBuffer(")
        self.check_refusal("more in ForgetBuffer .*fewer in InvalidateBuffer")

    def test_a_new_change_to_the_prepared_array(self):
        self.add_function(PREPARED, "state->numPrepXacts = 0")
        self.check_refusal("prepared transactions changes in 6 places, and rescind knows 5")

    def test_a_pass_that_has_changed(self):
        self.replace(BUFFERS, "< NBuffers", "!= NBuffers")
        self.check_refusal("/< NBuffers/ matches 0 lines of DropDatabaseBuffers")
