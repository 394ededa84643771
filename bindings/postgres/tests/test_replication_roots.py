"""A root is seeded, recovered or refused: it is never used beside tables that it does not fit."""

import os
import re
import shutil
from pathlib import Path

from cluster import CACHE, Server
from tests.extension_case import SETTINGS as BASIC_SETTINGS
from tests.extension_case import add, tree
from tests.replication_case import SETTINGS, ReplicationCase, copy_root, state
from tests.test_extension_files import BEFORE, EVERY_CHANGE

SEED = "pause_changes"
MANUAL = Path(__file__).parents[3] / "docs/postgres-replication.md"


class SeedingTest(ReplicationCase):
    def test_a_seed_is_ahead_of_its_backup_until_replay_passes_it(self):
        self.sql(add("a"))
        (self.server.root / "first").write_text("never logged")
        standby = self.backup()
        self.sql(add("b") + "SELECT rescind.rename('first', 'moved')")
        self.seed(standby)
        self.sql(add("c"))
        self.start(standby, {"recovery_min_apply_delay": "1h"})
        self.assertEqual(state(standby), "ahead")
        self.refused("SELECT rescind.listdir()", "ahead of replay", standby)
        standby.stop()
        standby.start({"recovery_min_apply_delay": 0})
        self.assert_same(standby)
        self.assertEqual(set(tree(standby.root)), {"a", "b", "c", "moved"})

    def test_a_pause_waits_for_changes_and_holds_off_new_ones(self):
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        changer, pauser = self.session(), self.session()
        self.sql(f"BEGIN; {add('p')} PREPARE TRANSACTION 'p'")
        changer.sql(f"BEGIN; SAVEPOINT s; {add('x')} ROLLBACK TO s; {add('a')} SELECT")
        pauser.send("BEGIN; SELECT rescind.pause_changes()")
        for finish in (lambda: self.sql("COMMIT PREPARED 'p'"), lambda: changer.sql("COMMIT")):
            self.eventually(lambda: self.sql(waiting) == "1")
            finish()
        pauser.receive()
        self.refused("SET lock_timeout = 50; SELECT rescind.create('b')", "lock timeout")
        self.assert_agree(self.server, "a", "p")
        pauser.sql("COMMIT")
        pause = "SELECT rescind.pause_changes();"
        self.refused(f"BEGIN; {pause} {add('b')}", "has paused changes")
        self.refused(f"BEGIN; {add('b')} {pause}", "cannot pause")

    def test_a_seed_from_before_the_backup_fits_only_if_no_file_changed(self):
        self.sql(add("a"))
        early, late = self.sandbox.root(), self.sandbox.root()
        copy_root(self.seed(self.adopted(Server(self.sandbox, None), early)).root, late)
        fits = self.backup(root=early)
        self.sql(add("b"))
        self.assert_same(self.start(fits))
        self.assert_misfit(self.start(self.backup(root=late)), "stale", "lacks WAL", SEED)

    def test_an_empty_root_fits_whenever_the_primarys_was_empty(self):
        self.sql(add("a"))
        standby = self.standby()
        self.assert_misfit(standby, "refused", "not seeded", SEED)
        self.sql("SELECT rescind.unlink('a')")
        self.eventually(lambda: state(standby) == "following")
        later = self.standby()
        self.sql(add("b"))
        for each in (standby, later):
            self.assert_same(each)
        self.restartpoint(later)
        self.assert_misfit(self.standby(of=later), "refused", "not seeded", SEED)

    def test_a_copy_that_was_not_paused_and_the_primarys_own_root(self):
        self.sql(add("a"))
        copied, inherits = self.backup(), self.backup()
        copy_root(self.server.root, copied.root)
        self.assert_misfit(self.start(copied), "refused", "during a pause", SEED)
        pauser = self.session()
        pauser.sql("BEGIN; SELECT rescind.pause_changes()")
        self.assert_misfit(inherits.start(), "refused", "another data directory", "its own")
        pauser.sql(f"COMMIT; {add('b')} SELECT")
        inherits.promote()
        self.refused("SELECT rescind.adopt_root()", "another data directory", inherits)
        self.assert_agree(self.server, "a", "b")

    def test_a_standbys_root_may_be_copied_only_while_it_is_stopped(self):
        standby = self.standby()
        self.sql(add("a"))
        self.assert_same(standby)
        for _ in range(2):
            cascade = self.backup(of=standby)
            copy_root(standby.root, cascade.root)
            self.assert_misfit(self.start(cascade), "refused", "had not been shut down", SEED)
            for server in (cascade, standby):
                server.stop()
            copy_root(standby.root, cascade.root)
            standby.start()
            self.sql("SELECT rescind.write('a', 0, 'later')")
            self.assert_same(cascade.start())

    def test_the_manuals_commands_seed_a_new_root_and_mend_an_old_one(self):
        section = MANUAL.read_text().partition("## Seed a root")[2]
        script = re.search(r"<<'END'\n(.*?)END\n", section, re.DOTALL)[1]
        self.sql(BEFORE + EVERY_CHANGE)
        standby = self.backup()
        script = script.replace("primary:/srv/files/", f"{self.server.root}/")
        for name in "ab":
            self.sql(script.replace("/srv/files/", f"{standby.root}/"))
            self.sql(f"{add(name)} SELECT rescind.write('hard', 0, '{name}')")
            self.assert_same(self.start(standby))
            standby.stop()
            # Neither its size nor its time gives this damage away.
            (standby.root / "cut").write_text("x")
            shutil.copystat(self.server.root / "cut", standby.root / "cut")
            (standby.root / "stray").touch()

    def test_a_stopped_primary_and_its_root_are_copied_to_make_a_standby(self):
        self.sql(add("a"))
        self.server.stop()
        standby = self.adopted(self.server.copy(self.server.programs))
        copy_root(self.server.root, standby.root)
        self.server.start().sql(add("b"))
        self.assert_same(self.start(self.aim(standby, self.server)))


class EpochsTest(ReplicationCase):
    def setUp(self):
        super().setUp()
        self.replica = self.standby()
        self.sql(add("a"))

    def assert_stale_until_seeded(self, cause):
        self.replica.catch_up_with(self.server)
        self.assert_misfit(self.replica, "stale", cause, SEED)
        self.replica.stop()
        self.assert_misfit(self.replica.start(), "stale", cause, SEED)
        self.replica.stop()
        self.server.stop()
        self.server.start(SETTINGS)
        self.seed(self.replica).start()
        self.sql(add("later"))
        self.assert_same(self.replica)

    def test_a_time_with_the_setting_off(self):
        self.server.stop()
        self.server.start({"rescind_files.replicate": "off"}).sql(add("unlogged"))
        self.assertEqual(state(self.server), "off")
        self.refused("SELECT rescind.pause_changes()", "replicate is off")
        self.assert_stale_until_seeded("without logging")

    def test_abandoned_undo(self):
        self.refused("SELECT rescind.abandon('a')", "no undo is failing")
        self.assert_same(self.replica)
        session = self.session()
        session.sql("BEGIN; SELECT rescind.unlink('a')")
        (self.server.root / "a").write_text("another program's")
        self.sandbox.give(self.server.root / "a")
        session.sql("ROLLBACK")
        self.assertIn("now stale", self.sql("SELECT rescind.abandon('a')"))
        self.assert_stale_until_seeded("without logging")

    def test_a_standby_that_ran_without_the_extension(self):
        self.replica.stop()
        self.replica.start({"shared_preload_libraries": ""})
        self.sql(add("missed"))
        self.restartpoint(self.replica)
        self.replica.stop()
        self.replica.start(BASIC_SETTINGS)
        self.assert_stale_until_seeded("lacks WAL")

    def test_a_standby_that_is_promoted_with_the_setting_off(self):
        self.assert_same(self.replica)
        cascade = self.start(self.seed(self.backup(of=self.replica)))
        self.assert_same(cascade)
        self.replica.stop()
        self.replica.start({"rescind_files.replicate": "off"}).promote()
        self.refused(add("b"), "the root is a standby's", self.replica)
        self.replica.stop()
        self.replica.start({"rescind_files.root": self.sandbox.root()}).sql(add("b"))
        cascade.catch_up_with(self.replica)
        self.assert_misfit(cascade, "stale", "without logging", SEED)

    def test_an_old_root_or_an_old_data_directory_on_the_primary(self):
        self.server.stop()
        old_root, old_data = self.sandbox.root(), self.server.copy(self.server.programs)
        copy_root(self.server.root, old_root)
        self.server.start().sql(add("b"))
        self.server.stop()
        for root, cause in ((old_root, "kept in step"), (self.sandbox.root(), "not seeded")):
            self.server.start({"rescind_files.root": root})
            self.assert_misfit(self.server, "refused", cause, "adopt_root")
            self.server.stop()
        self.assert_same(self.replica, self.start(self.server))
        self.refused("SELECT rescind.adopt_root()", "nothing to adopt")

        self.server.stop("immediate")
        shutil.rmtree(old_data.data)
        shutil.copytree(self.server.data, old_data.data)
        self.sandbox.give(old_data.data)
        self.server.start().sql(add("c"))
        self.server.stop()
        shutil.rmtree(self.server.data)
        old_data.data.rename(self.server.data)
        self.assert_misfit(self.server.start(), "refused", "kept in step", "adopt_root")

    def test_a_snapshot_of_the_running_data_directory_is_put_back(self):
        snapshot = self.sandbox.root() / "data"
        self.sql("CHECKPOINT")
        shutil.copytree(self.server.data, snapshot, ignore=shutil.ignore_patterns("*.pid"))
        self.sandbox.give(snapshot)
        self.sql(add("b"))
        self.server.stop()
        shutil.rmtree(self.server.data)
        snapshot.rename(self.server.data)
        self.refused("SELECT rescind.listdir()", "beyond the end", self.server.start())
        self.sql("INSERT INTO t SELECT 'filler' FROM generate_series(1, 5000)")
        self.server.stop()
        self.assertEqual(state(self.server.start()), "refused")


class RecoveryTest(ReplicationCase):
    def recover(self, backup, seed, target, **settings):
        server = self.adopted(backup.copy(self.server.programs))
        (server.data / "standby.signal").rename(server.data / "recovery.signal")
        copy_root(seed, server.root)
        settings |= {"restore_command": f"cp {self.archive}/%f %p", "archive_mode": "off"}
        settings |= {"recovery_target_name": target, "recovery_target_action": "promote"}
        self.start(server, settings)
        self.eventually(lambda: "ready to accept connections" in server.log())
        return server

    def test_a_backup_a_seed_and_the_archive_give_the_files_of_the_target(self):
        self.archive = self.sandbox.root()
        self.server.stop()
        self.server.start({"archive_mode": "on", "archive_command": f"cp %p {self.archive}/%f"})
        point = "SELECT pg_create_restore_point('{}');".format
        self.sql(add("a"))
        backup = self.backup()
        self.sql(point("too early") + add("b"))
        seed = self.seed(backup).root
        session = self.session()
        session.sql(f"BEGIN; {add('open')} SELECT")
        self.sql(f"{add('c')} BEGIN; {add('p')} PREPARE TRANSACTION 'p'; {point('first')}")
        session.sql("COMMIT")
        self.sql(f"""ROLLBACK PREPARED 'p'; DELETE FROM t WHERE name = 'a';
            SELECT rescind.unlink('a'); {point("second")} {add("d")}""")
        last = self.sql("SELECT pg_walfile_name(pg_switch_wal())")
        self.eventually(lambda: self.sql("SELECT last_archived_wal FROM pg_stat_archiver") == last)

        first = self.recover(backup, seed, "first")
        first.sql("COMMIT PREPARED 'p'")
        self.assert_agree(first, "a", "b", "c", "p")
        second = self.recover(backup, seed, "second", hot_standby="off")
        self.assert_agree(second, "b", "c", "open")
        early = self.recover(backup, seed, "too early")
        self.assert_misfit(early, "refused", "beyond the end", "later target")
        early.sql("SELECT rescind.adopt_root(); SELECT rescind.unlink('b')")
        self.assert_agree(early, "a")

    def test_the_steps_after_pg_rewind(self):
        new, old = self.standby(), self.server
        self.sql(add("a") + "CHECKPOINT")
        new.catch_up_with(old)
        new.promote()
        self.sql(add("lost"))
        of_the_lost_timeline = self.seed(self.adopted(Server(self.sandbox, None))).root
        new.sql(add("b") + "CHECKPOINT; CREATE TABLE filler AS SELECT generate_series(1, 9000)")
        old.stop()
        old.run("pg_rewind", "--no-sync", "-D", old.data, "--source-server", f"host={new.folder}")
        self.start(self.aim(old, new)).catch_up_with(new)
        self.assert_misfit(old, "refused", "kept in step", SEED)
        old.stop("immediate")
        self.seed(old, new).start()
        new.sql(add("c"))
        self.assert_same(old, new)
        self.assert_agree(old, "a", "b", "c")
        self.restartpoint(old, new)
        old.stop()
        copy_root(of_the_lost_timeline, old.root)
        self.assert_misfit(old.start(), "stale", "lacks WAL", SEED)

    def test_a_seed_from_another_timeline(self):
        new, late = self.standby(), self.backup()
        new.catch_up_with(self.server)
        new.promote()
        self.sql(add("lost"))
        self.seed(late)
        new.sql(f"CREATE TABLE filler AS SELECT generate_series(1, 9000); {add('b')}")
        self.start(self.aim(late, new)).catch_up_with(new)
        self.assert_misfit(late, "refused", "another timeline", SEED)

    def upgrade_to(self, programs, *initdb_options):
        self.server.stop()
        new = self.adopted(Server(self.sandbox, programs), self.server.root)
        new.run("initdb", "--no-sync", "--auth=trust", "--username=postgres", *initdb_options)
        self.start(new, {**BASIC_SETTINGS, **SETTINGS}).stop()
        old = ["--old-bindir", self.server.programs, "--old-datadir", self.server.data]
        new.run("pg_upgrade", "--no-sync", *old, "-D", new.data, "--socketdir", new.folder)
        self.assert_misfit(new.start(), "refused", "another cluster", "adopt_root")
        self.refused("SELECT rescind.adopt_root()", "another data directory", new)
        os.unlink(new.root / ".rescind/postgres")
        new.sql("SELECT rescind.adopt_root()")
        return new

    def assert_takes_a_standby(self, new, old_standby):
        standby = self.start(self.adopted(new.backup(new.programs), old_standby.root))
        self.assert_misfit(standby, "refused", "another cluster", SEED)
        standby.stop()
        self.seed(standby, new).start()
        new.sql(add("b"))
        self.assert_same(standby, new)
        self.assert_agree(standby, "a", "b")

    def stopped_standby(self):
        standby = self.standby()
        self.sql(add("a"))
        self.assert_same(standby)
        standby.stop()
        return standby

    def test_the_steps_for_pg_upgrade(self):
        standby = self.stopped_standby()
        self.assert_takes_a_standby(self.upgrade_to(self.server.programs), standby)

    def test_pg_upgrade_from_15_to_18(self):
        is_15 = self.sql("SHOW server_version_num").startswith("15")
        if not is_15 or not (CACHE / "install/extension-18").exists():
            self.skipTest("this runs on 15, once the extension is built for 18 too")
        standby = self.stopped_standby()
        # 15.20 gives columns an option that 18.6, which is older, refuses to restore.
        self.sql("DROP TABLE t")
        new = self.upgrade_to(self.sandbox.build("extension-18"), "--no-data-checksums")
        new.sql("CREATE TABLE t AS SELECT rescind.listdir() AS name")
        self.assert_takes_a_standby(new, standby)


class UpdateTest(ReplicationCase):
    def test_the_first_version_replicates_and_is_updated(self):
        standby = self.standby()
        self.sql("""DROP EXTENSION rescind_files; CREATE EXTENSION rescind_files VERSION '1.0';
            GRANT EXECUTE ON FUNCTION rescind.read TO PUBLIC""")
        self.sql(add("a"))
        standby.catch_up_with(self.server)
        self.assert_agree(standby, "a")
        self.refused("TABLE rescind.replication", "does not exist")
        self.sql("ALTER EXTENSION rescind_files UPDATE")
        self.assert_same(standby)
        public = """SELECT proname FROM pg_proc WHERE pronamespace = 'rescind'::regnamespace
            AND has_function_privilege('public', oid, 'EXECUTE')"""
        self.assertEqual(self.sql(public), "read")

    def test_a_root_of_the_first_release_begins_to_replicate(self):
        self.server.stop()
        self.server.start({"rescind_files.replicate": "off"}).sql(add("a"))
        standby = self.backup()
        self.server.stop()
        self.server.start(SETTINGS).sql(add("b"))
        self.assert_same(self.start(self.seed(standby), SETTINGS))
        self.assert_agree(standby, "a", "b")
