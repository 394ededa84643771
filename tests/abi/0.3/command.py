"""Written against version 0.3, and never edited: it must run with every later `rescind` command.

It covers what 0.3 added. Objects may gain fields, and text may change.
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
        for name in ("new/main", "root/apps/other"):
            (self.home / name).parent.mkdir(parents=True)
            (self.home / name).write_text(name)

    def last(self, *arguments, status=0):
        command = ["rescind", "--json", *arguments]
        result = subprocess.run(command, cwd=self.home, capture_output=True, text=True)
        self.assertEqual(result.returncode, status, result.stderr)
        return json.loads(result.stdout.splitlines()[-1])

    def test_a_tree_goes_into_a_directory(self):
        self.last("apply", "root", "--put", "new", "apps/")
        self.assertEqual((self.home / "root/apps/new/main").read_text(), "new/main")
        self.assertTrue((self.home / "root/apps/other").exists())
        self.assertEqual(self.last("recover", "root")["databases"], [])

    def test_what_a_check_leaves_beside_a_path(self):
        check = ("sh", "-c", "echo theirs > root/data-wal; exit 1")
        ended = self.last("apply", "root", "--put", "new/main", "data", "--", *check, status=1)
        self.assertEqual([each["path"] for each in ended["appeared"]], ["data-wal"])


if __name__ == "__main__":
    unittest.main()
