"""Each release's frozen SQL program runs with today's extension."""

from pathlib import Path

from tests.extension_case import ExtensionCase

PROGRAMS = sorted(Path(__file__).parents[3].glob("tests/abi/*/program.sql"))


class ReleasesTest(ExtensionCase):
    def test_each_frozen_program(self):
        self.assertTrue(PROGRAMS)
        for number, program in enumerate(PROGRAMS):
            self.restart("fast", root=self.sandbox.root())
            self.sql(f"CREATE DATABASE release{number}")
            self.assertRegex(self.sql(program.read_text(), f"release{number}"), "SQL: kept$")
