"""The examples of the manual and the changelog that need a framework."""

import pathlib
import re
import shutil
import signal
import subprocess
import unittest

from joint_cases import files_in
from servers import Site

PROJECT = pathlib.Path(__file__).parents[3]


def example(language, word, page="docs/databases.md"):
    blocks = re.findall(f"```{language}\n(.*?)```", (PROJECT / page).read_text(), re.S)
    [block] = [block for block in blocks if word in block]
    return block


class Guide(unittest.TestCase):
    def test_sqlalchemy(self):
        Site(self, "delete").python("-c", example("py", "sqlalchemy"))

    def test_each_frozen_program(self):
        programs = sorted(PROJECT.glob("tests/abi/*/frameworks.py"))
        self.assertTrue(programs)
        for program in programs:
            Site(self, "delete").python(program)

    def test_from_the_storage_of_release_0_2_to_the_app(self):
        site = Site(self, "delete")
        shutil.copy(PROJECT / "tests/abi/0.2/rescind_storage.py", site.folder)
        plain = site.database["NAME"]
        site.database["NAME"] = f"file:{plain}?vfs=rescind&files=media"
        site.storage = {"BACKEND": "rescind_storage.RescindStorage"}
        old = "import rescind.sqlite\nfrom django.core.management import call_command\n"
        site.script(f"{old}call_command('migrate', run_syncdb=True); add('kept')")
        # More than SQLite keeps in memory, so the kill leaves undo in the old store.
        large = "with transaction.atomic(): add('lost', 'x' * 20_000_000); die()"
        site.script(old + large, status=-signal.SIGKILL)

        settings = {"INSTALLED_APPS": [], "STORAGES": {}}
        exec(example("py", "INSTALLED_APPS"), settings)
        site.storage, site.database["NAME"] = settings["STORAGES"]["default"], plain
        self.assertEqual(settings["INSTALLED_APPS"], ["rescind.django"])
        self.assertIn("rescind.W001", site.manage("check"))
        step = example("sh", "/srv/site", "CHANGELOG.md").replace("/srv/site", str(site.folder))
        subprocess.run(["sh", "-ec", step], check=True, capture_output=True)

        self.assertIn("no issues", site.manage("check"))
        self.assertEqual(list(files_in(site.media).values()), ["data"])
        site.manage("rescind_check")
        site.script("with transaction.atomic(): Photo.objects.get().delete(); add('new', 'new')")
        self.assertEqual(files_in(site.media), site.rows())
        self.assertEqual(list(site.rows().values()), ["new"])
