"""Written against version 0.2, and never edited: it must run with every later `rescind` command.

It covers what 0.2 added. Objects may gain fields, and text may change.
"""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path


class Command(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.home = Path(directory.name)
        for name, text in (("new/main", "2"), ("root/app/main", "1"), ("root/old", "")):
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)

    def last(self, *arguments, status=0, within="."):
        command = ["rescind", "--json", *arguments]
        result = subprocess.run(command, cwd=self.home / within, capture_output=True, text=True)
        self.assertEqual(result.returncode, status, result.stderr)
        return json.loads(result.stdout.splitlines()[-1])

    def assert_has(self, found, **fields):
        """Each field is given by its value, or by its type."""
        for name, wanted in fields.items():
            self.assertEqual(
                type(found[name]) if type(wanted) is type else found[name], wanted, name
            )

    def test_a_check_that_fails(self):
        check = ("sh", "-c", "echo theirs > root/app/cache; exit 3")
        ended = self.last("apply", "root", "--put", "new", "app", "--", *check, status=1)
        self.assert_has(ended, outcome="rolled back", reason="check", check_status=3, xid=int)
        kept = self.last("kept", within="root/app")
        self.assert_has(kept, path="app/cache", location=str, path_hex=str, is_partial=False)
        self.assertEqual(ended["kept"], [kept])
        self.assert_has(self.last("put-back", "root", "app/cache"), path="app/cache")
        self.assertEqual((self.home / "root/app/cache").read_text(), "theirs\n")
        self.assert_has(self.last("recover", "--set-aside", "root"), kept=[])

    def test_steps(self):
        steps = ("--move", "old", "a/b", "--remove", "app", "--put", "new", "app")
        self.assert_has(self.last("apply", "root", "--dry-run", *steps), outcome="dry run", steps=3)
        options = ("--label", "two", "--prepare", "gid", "--timeout", "1")
        ended = self.last("apply", "root", *options, *steps)
        self.assert_has(ended, outcome="prepared", gid="gid", steps=3)
        status = self.last("status", within="root/a")
        self.assert_has(status, root=str, disk_bytes=int, stuck=[], kept=[])
        (prepared,) = status["transactions"]
        self.assert_has(prepared, label="two", program="rescind", process=int, held_bytes=int)
        self.assert_has(prepared, began=float, age_seconds=float)
        self.assert_has(self.last("dump", "root", "gid"), held_bytes=int)
        self.assert_has(self.last("commit", "root", str(ended["xid"])), outcome="committed")
        self.assertEqual((self.home / "root/app/main").read_text(), "2")


unittest.main()
