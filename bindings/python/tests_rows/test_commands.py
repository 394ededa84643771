"""`rescind_check`, `rescind_backup`, and recovery in a site's own processes."""

import os
import pwd
import re
import shutil
import signal
import unittest

import servers
from joint_cases import files_in
from servers import Site

KILLED = -signal.SIGKILL
REQUEST = "from django.test import Client; Client().get('/nothing')"


class Cases:
    def setUp(self):
        self.site = Site(self, self.kind, delete_with_rows=True).migrate()
        self.site.script("with transaction.atomic(): add('old')")
        [self.old] = self.site.rows()

    def assert_agree(self, site, name):
        self.assertEqual(files_in(site.media), site.rows())
        self.assertEqual([os.path.basename(path) for path in site.rows()], [name])

    def test_any_request_finishes_what_a_kill_left(self):
        for after_commit, name in ((False, "old"), (True, "new")):
            self.site.script(f"swap_and_die(after_commit={after_commit})", status=KILLED)
            self.assertEqual(len(files_in(self.site.media)), 2)
            self.site.script(REQUEST)
            self.assert_agree(self.site, name)

    def test_check_lists_both_kinds_but_no_upload_that_is_under_way(self):
        check = "from django.core.management import call_command; call_command('rescind_check')"
        upload = "Photo().image.save('open', ContentFile(b''), save=False)"
        self.assertIn("agree", self.site.script(f"with transaction.atomic(): {upload}; {check}"))
        (self.site.media / self.old).unlink()
        lines = self.site.manage("rescind_check", status=1).splitlines()
        self.assertEqual(len(lines), 3)
        self.assertRegex(
            "\n".join(lines), r"row with no file: '.*/old' \(shop.Photo.image, key 1\)"
        )
        self.assertRegex("\n".join(lines), r"file with no row: '.*/open'")

    def test_a_copy_of_the_database_is_in_doubt_until_it_is_trusted(self):
        self.site.script("swap_and_die(after_commit=True)", status=KILLED)
        self.move_database()
        self.site.script(REQUEST)
        self.assertEqual(len(files_in(self.site.media)), 2)
        self.assertIn("in doubt: rows:", self.site.manage("rescind_check", status=1))
        self.site.manage("rescind_check", "--trust-database")
        self.assert_agree(self.site, "new")

    def test_a_backup_has_what_was_committed_and_shares_nothing(self):
        backup = self.site.folder / "backup"
        (self.site.media / self.old).chmod(0o604)
        self.site.script(
            "from django.core.files.storage import default_storage\n"
            "import subprocess\n"
            "with transaction.atomic():\n"
            "    default_storage.save('open', ContentFile(b''))\n"
            f"    default_storage.delete('{self.old}')\n"
            f"    subprocess.run([sys.executable, '-mdjango', 'rescind_backup', '{backup}'])\n"
            "    transaction.set_rollback(True)"
        )
        self.assertEqual(sorted(os.listdir(backup)), ["database", "media"])
        self.assert_agree(self.site.restored(self, backup), "old")
        original, copy = (os.stat(top / self.old) for top in (self.site.media, backup / "media"))
        self.assertEqual((copy.st_mode, copy.st_mtime), (original.st_mode, original.st_mtime))
        self.assertEqual(copy.st_nlink, 1)
        self.assertIn("not empty", self.site.manage("rescind_backup", backup, status=1))
        self.assertIn("among", self.site.manage("rescind_backup", self.site.media / "b", status=1))


class Postgres(Cases, unittest.TestCase):
    kind = "postgresql"

    def move_database(self):
        self.site.database["NAME"] = servers.new_database(template=self.site.database["NAME"])


class Sqlite(Cases, unittest.TestCase):
    kind = "delete"

    def move_database(self):
        copy = shutil.copy(self.site.database["NAME"], self.site.folder / "copy.db")
        self.site.database["NAME"] = str(copy)

    def test_an_upload_outlives_a_restore_in_place(self):
        path = self.site.folder / "app.db"
        before = path.read_bytes()
        self.site.script("swap_and_die(after_commit=True)", status=KILLED)
        after = path.read_bytes()
        path.write_bytes(before)
        self.site.script(REQUEST)
        self.assert_agree(self.site, "old")
        path.write_bytes(after)
        output = self.site.manage("rescind_check", status=1)
        with open(re.search(r"a copy is kept as '(.*)'", output)[1]) as kept:
            self.assertEqual(kept.read(), "data")

    def test_a_failed_sync_passes_with_no_restart(self):
        fail = ["strace", "-fo/dev/null", "-efsync", "-einject=fsync:error=EIO:when=1"]
        code = "try:\n    with transaction.atomic(): add('lost')\nexcept Exception: pass\n"
        self.site.script(f"{code}with transaction.atomic(): add('new')", before=fail)
        self.assertEqual(files_in(self.site.media), self.site.rows())
        self.assertEqual(sorted(map(os.path.basename, self.site.rows())), ["new", "old"])

    def test_root_leaves_all_to_the_sites_user(self):
        if os.geteuid() != 0:
            self.assertNotIn("RESCIND_NO_SKIPS", os.environ)
            self.skipTest("it needs root")
        user = pwd.getpwnam("nobody")
        shutil.rmtree(self.site.media)
        self.site.media.mkdir()
        for path in (self.site.folder, *self.site.folder.iterdir()):
            os.chown(path, user.pw_uid, user.pw_gid)
        self.site.script(
            "import os; os.umask(0o77); swap_and_die(after_commit=True)", status=KILLED
        )
        self.site.manage("rescind_backup", self.site.folder / "backup")
        self.site.script(
            "import os; os.umask(0o77); swap_and_die(after_commit=True)", status=KILLED
        )
        others = [path for path in self.site.media.rglob("*") if path.owner() != "nobody"]
        self.assertEqual([path.name[:5] for path in others], ["rows:"])
        # That user may not be able to read this Python's own files, so root imports them.
        self.site.script(
            "import os; from django.db.models.sql import compiler; Photo.objects.count()\n"
            f"os.setgid({user.pw_gid}); os.setuid({user.pw_uid})\n"
            "with transaction.atomic(): Photo.objects.all().delete(); add('theirs')"
        )
        self.assert_agree(self.site, "theirs")
