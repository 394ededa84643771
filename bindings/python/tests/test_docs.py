"""Runs every Python example of the README and the manual, and checks what they say of the code."""

import importlib
import inspect
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROJECT = Path(__file__).parents[3]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]


class Facts(unittest.TestCase):
    def test_the_limits_are_the_headers(self):
        header = (PROJECT / "include/rescind.h").read_text()
        rows = re.findall(r"\| ([\d,]+) \| `(\w+)`", (PROJECT / "docs/limits.md").read_text())
        self.assertEqual(
            {name: value.replace(",", "") for value, name in rows},
            dict(re.findall(r"#define (RESCIND_\w*MAX_\w+) (\d+)", header)),
        )

    def test_the_python_reference_has_every_public_name_and_argument(self):
        text = (PROJECT / "docs/python.md").read_text()
        spans = re.findall(r"`([^`]*)`", text)
        words = set(re.findall(r"\w+", " ".join(spans)))
        for module in (
            "store",
            "transaction",
            "pages",
            "pool",
            "undo",
            "prepared",
            "sqlite",
            "dbapi",
        ):
            module = importlib.import_module(f"rescind.{module}")
            self.assertLessEqual(set(module.__all__), words)
            for member in map(module.__dict__.get, module.__all__):
                calls = [member] if inspect.isfunction(member) else []
                if inspect.isclass(member):
                    calls = [call for _, call in inspect.getmembers(member, inspect.isfunction)]
                for call in (call for call in calls if not call.__name__.startswith("_")):
                    names = {call.__name__, *inspect.signature(call).parameters} - {"self"}
                    self.assertLessEqual(names, words, call.__qualname__)

    def test_the_c_that_opens_the_undo_page_is_the_example_that_runs(self):
        (block,) = re.findall(r"```c\n(.*?)```", (PROJECT / "docs/undo.md").read_text(), re.DOTALL)
        self.assertTrue((PROJECT / "c_tests/examples/undo.c").read_text().endswith(block))

    def test_every_link_leads_somewhere(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
                with self.subTest(page=page.name, path=path, anchor=anchor):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                        self.assertIn(anchor, [each.lower().replace(" ", "-") for each in headings])


class Examples(unittest.TestCase):
    def test_each_runs(self):
        blocks = [
            (page.name, block)
            for page in PAGES
            for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        ]
        self.assertGreaterEqual(len(blocks), 7)
        for page, block in blocks:
            with self.subTest(page), tempfile.TemporaryDirectory() as scratch:
                environment = {**os.environ, "TMPDIR": scratch}
                subprocess.run(
                    [sys.executable, "-c", block], cwd=scratch, env=environment, check=True
                )
