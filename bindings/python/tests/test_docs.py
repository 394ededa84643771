"""Runs every Python example of the README and the manual."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROJECT = Path(__file__).parents[3]


class Examples(unittest.TestCase):
    def test_each_runs(self):
        pages = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
        blocks = [
            (page.name, block)
            for page in pages
            for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        ]
        self.assertGreaterEqual(len(blocks), 7)
        for page, block in blocks:
            with self.subTest(page), tempfile.TemporaryDirectory() as scratch:
                environment = {**os.environ, "TMPDIR": scratch}
                subprocess.run(
                    [sys.executable, "-c", block], cwd=scratch, env=environment, check=True
                )
