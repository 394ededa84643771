"""A temporary root, and a picture of all that a rollback restores in it."""

import os
import stat
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path


def picture(root, with_store=False):
    found = {}
    for path in sorted(Path(root).rglob("*")):
        name, info = path.relative_to(root), path.lstat()
        if name.parts[0] == ".rescind" and not with_store:
            continue
        if stat.S_ISREG(info.st_mode):
            attributes = {key: os.getxattr(path, key) for key in os.listxattr(path)}
            detail = path.read_bytes(), info.st_mtime_ns, info.st_ino, attributes
        else:
            detail = os.readlink(path) if path.is_symlink() else None
        found[str(name)] = info.st_mode, info.st_uid, info.st_gid, detail
    return found


class RootTest(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.root = Path(directory.name)
        (self.root / "etc").mkdir()
        (self.root / "etc/config").write_bytes(b"old settings")
        (self.root / "data").write_bytes(b"0123456789")
        self.before = picture(self.root)

    def assert_unchanged(self):
        self.assertEqual(picture(self.root), self.before)

    def run_python(self, source):
        """Runs `source` in a new interpreter, in which `store` is open."""
        opening = "import os, signal, sys, rescind\nstore = rescind.open(sys.argv[1], 'process')\n"
        command = [sys.executable, "-c", opening + textwrap.dedent(source), self.root]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)
