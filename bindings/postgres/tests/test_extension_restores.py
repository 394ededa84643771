"""No cluster decides a transaction by an xid that it issued to another."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.extension_case import SETTINGS, ExtensionCase, add
from tests.test_extension_crashes import killed_at

PROJECT = Path(__file__).parents[3]
REMOVE = "DELETE FROM t; SELECT rescind.unlink('keep');"
SPEND_XIDS = "SELECT pg_current_xact_id();" * 20
RUNS = "rescind_files.runs"


class RestoreCase(ExtensionCase):
    def setUp(self):
        super().setUp()
        self.hold_worker()
        self.sql(add("keep"))

    def base_backup(self):
        backup = self.sandbox.root() / "data"
        self.server.run("pg_basebackup", "--no-sync", "-cfast", "-D", backup)
        return backup

    def cold_copy(self, mode):
        self.server.stop(mode)
        copy = shutil.copytree(self.server.data, self.sandbox.root() / "data")
        self.server.start()
        return copy

    def restore(self, backup, settings=None):
        self.server.stop("immediate", check=False)
        shutil.rmtree(self.server.data)
        shutil.copytree(backup, self.server.data)
        self.sandbox.give(self.server.data)
        self.server.start(settings)

    def start_new_cluster(self):
        self.server.stop(check=False)
        shutil.rmtree(self.server.data)
        self.server.run("initdb", "--no-sync", "--auth=trust", "--username=postgres")
        self.server.start({**SETTINGS, "rescind_files.root": self.root, "max_worker_processes": 0})
        self.sql("CREATE EXTENSION rescind_files; CREATE TABLE t AS SELECT 'keep' AS name")
        self.sql(SPEND_XIDS)
        self.restart("fast")
        self.refused("SELECT rescind.drain()", "another data directory")
        (self.root / ".rescind/postgres").unlink()

    def assert_in_doubt(self):
        self.sql("SELECT rescind.drain()")
        self.assertEqual(self.sql("SELECT phase FROM rescind.unfinished"), "in doubt")

    def assert_doubt_lasts_until_resolved(self):
        self.assert_in_doubt()
        self.sql(SPEND_XIDS)
        self.restart()
        self.assert_in_doubt()
        self.sql("SELECT rescind.resolve(xid, false) FROM rescind.unfinished")
        self.assert_agree("keep")
        self.assertEqual(list(self.root.glob(".rescind/postgres-*")), [])


class RestoresTest(RestoreCase):
    def prepare_removal(self):
        self.sql(f"BEGIN; {REMOVE} PREPARE TRANSACTION 'p'")

    def test_a_restored_backup_or_copy_issues_the_xid_again(self):
        for take in (
            self.base_backup,
            *(lambda m=m: self.cold_copy(m) for m in ("fast", "immediate")),
        ):
            backup = take()
            self.prepare_removal()
            self.restore(backup)
            self.sql(SPEND_XIDS)
            self.assert_doubt_lasts_until_resolved()

    def test_the_restored_server_first_runs_without_the_extension(self):
        backup = self.base_backup()
        self.prepare_removal()
        self.restore(backup, {"shared_preload_libraries": ""})
        self.sql(f"{SPEND_XIDS} SELECT pg_switch_wal(); {SPEND_XIDS} CREATE TABLE flushed ()")
        self.server.stop("immediate")
        self.server.start(SETTINGS)
        self.assert_doubt_lasts_until_resolved()

    def test_a_later_backup_of_another_history_is_restored(self):
        early = self.base_backup()
        self.sql(SPEND_XIDS)
        late = self.base_backup()
        self.restore(early)
        self.prepare_removal()
        self.restore(late)
        self.assert_doubt_lasts_until_resolved()

    def test_a_new_cluster_takes_over_the_root(self):
        self.prepare_removal()
        self.start_new_cluster()
        self.assert_doubt_lasts_until_resolved()

    def test_a_reissued_xid_can_change_other_files(self):
        backup = self.cold_copy("fast")
        self.prepare_removal()
        self.restore(backup)
        self.sql(f"BEGIN; {add('other')} COMMIT")
        self.assert_in_doubt()
        self.assertEqual(self.names_on_disk(), {"other"})

    def test_a_backup_that_holds_the_prepared_transaction_decides_it(self):
        self.prepare_removal()
        self.restore(self.base_backup())
        self.sql("ROLLBACK PREPARED 'p'")
        self.assert_agree("keep")

    def test_restarts_that_never_use_the_extension_raise_no_doubt(self):
        self.crash_in(killed_at("before commit", REMOVE))
        for mode in ("immediate", "fast", "immediate"):
            self.sql(SPEND_XIDS)
            self.restart(mode)
        self.assert_agree()

    def test_a_power_cut_that_loses_the_unsynced_position_raises_no_doubt(self):
        synced = (self.server.data / RUNS).read_bytes()
        self.crash_in(killed_at("before commit", REMOVE))
        self.assertNotEqual((self.server.data / RUNS).read_bytes(), synced)
        (self.server.data / RUNS).write_bytes(synced)
        self.assert_agree()


class FirstReleaseTest(RestoreCase):
    """Release 0.1 named a transaction by its timeline and xid alone."""

    def prepare_removal(self, xid):
        """Leaves the server stopped."""
        self.server.stop()
        (self.server.data / RUNS).unlink()
        (self.root / ".rescind/postgres.commit").unlink(missing_ok=True)
        source = f"""import rescind
with rescind.open({str(self.root)!r}) as store, store.begin() as txn:
    txn.unlink("keep")
    txn.prepare("postgres:1:{xid}")"""
        library = {
            "RESCIND_LIBRARY": str(PROJECT / "build/lib/librescind.so.0"),
            "PYTHONPATH": str(PROJECT / "bindings/python"),
        }
        subprocess.run([sys.executable, "-c", source], env=os.environ | library, check=True)
        self.sandbox.give(self.root)

    def prepare_in_both(self):
        delete = "BEGIN; DELETE FROM t; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'p'"
        self.prepare_removal(self.sql(delete))

    def test_its_transactions_take_the_servers_decision(self):
        for decision, names in (("ROLLBACK", ["keep"]), ("COMMIT", [])):
            self.prepare_in_both()
            self.server.start()
            self.assertEqual(self.sql("SELECT phase FROM rescind.unfinished"), "prepared")
            self.restart()
            self.sql(f"{decision} PREPARED 'p'")
            self.assert_agree(*names)

    def test_a_restored_backup_issues_the_xid_again(self):
        backup = self.base_backup()
        (backup / RUNS).unlink()
        self.prepare_in_both()
        self.restore(backup)
        self.sql(SPEND_XIDS)
        self.assert_doubt_lasts_until_resolved()

    def test_a_new_cluster_takes_over_the_root(self):
        self.prepare_in_both()
        self.start_new_cluster()
        self.assert_doubt_lasts_until_resolved()


class RootAheadTest(RestoreCase):
    AHEAD = "has commits that this server does not"

    def test_it_is_refused_through_restarts_until_it_is_adopted(self):
        for number, take in enumerate((self.base_backup, lambda: self.cold_copy("immediate"))):
            backup = take()
            self.sql(add(f"later{number}"))
            self.restore(backup, {"max_worker_processes": 8})
            self.eventually(lambda: "WARNING:  rescind: the root" in self.server.log())
            for settings in ({"replicate": "on"}, {"replicate": "off"}):
                self.sql(f"{SPEND_XIDS} SELECT pg_switch_wal(); {SPEND_XIDS}")
                for call in ("read('keep')", "create('new')", "drain()"):
                    self.refused(f"SELECT rescind.{call}", self.AHEAD)
                self.restart("fast", **settings)
            self.sql(f"SELECT rescind.adopt_root(); SELECT rescind.unlink('later{number}')")
            self.restart()
            self.assert_agree("keep")
            self.refused("SELECT rescind.adopt_root()", "nothing to adopt")

    def test_a_backup_that_has_every_commit_is_not_refused(self):
        backup = self.base_backup()
        self.restart()
        self.sql(f"BEGIN; {add('undone')} ROLLBACK; {SPEND_XIDS}")
        self.restore(backup)
        self.assert_agree("keep")

    def test_a_commit_prepared_after_the_backup_counts(self):
        self.sql(f"BEGIN; {add('later')} PREPARE TRANSACTION 'p'")
        backup = self.base_backup()
        self.sql("COMMIT PREPARED 'p'")
        self.restore(backup)
        self.refused("SELECT rescind.read('keep')", self.AHEAD)
