"""Runs the site's tests, and Django's, as a user would."""

import re
import unittest

from joint_cases import files_in
from servers import Site


class Suites(unittest.TestCase):
    def check(self, site, *options):
        output = site.manage("test", "shop", "--noinput", *options)
        self.assertRegex(output, r"Ran [2-9]\d tests.*\n\nOK\n")
        self.assertEqual(files_in(site.media), {})

    def test_sqlite_in_memory_in_parallel(self):
        # Such a database does not let two threads write.
        self.check(
            Site(self, "delete", delete_with_rows=True), "--parallel=2", "--exclude-tag=threads"
        )

    def test_sqlite_in_wal_mode(self):
        site = Site(self, "wal", delete_with_rows=True)
        site.database["TEST"] = {"NAME": str(site.folder / "test.db")}
        self.check(site)

    def test_postgresql_in_parallel(self):
        self.check(Site(self, "postgresql", delete_with_rows=True), "--parallel=2")

    def test_djangos_own(self):
        output = Site(self, "delete").python("-m", "upstream")
        self.assertNotIn("skipped", output)
        self.assertGreater(int(re.search(r"Ran (\d+) tests", output)[1]), 150)
