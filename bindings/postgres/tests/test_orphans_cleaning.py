"""What the worker removes after recovery, and above all what it does not."""

import os
import subprocess

from tests.orphans_case import LOG_FILE, ROWS, SETTINGS, UNLOADED, OrphansCase


class Removal(OrphansCase):
    def test_every_fork_and_segment_goes_in_every_database_and_one_line_says_so(self):
        self.sql("CREATE DATABASE closed")
        self.new_table(database="closed")
        self.new_table("unlogged", "UNLOGGED")
        self.leave_open("CREATE TABLE moved (v int) TABLESPACE elsewhere")
        first = self.new_table()
        self.sql("ALTER DATABASE closed ALLOW_CONNECTIONS false; CHECKPOINT; CHECKPOINT")
        for suffix in (".1", ".2", "_vm"):
            first.with_name(first.name + suffix).touch()
        self.sandbox.give(first.parent)
        self.crash()
        self.wait_for_the_worker()
        self.sql("ALTER DATABASE closed ALLOW_CONNECTIONS true")
        self.assert_clean()
        self.crash()
        self.assert_clean()
        self.assertEqual(self.summaries(), [(3 * 3 + 1, 0)])

    def test_ten_thousand_files_of_one_transaction(self):
        self.crash({"max_locks_per_transaction": 400})
        self.leave_open("""DO $$ BEGIN FOR i IN 1..10000 LOOP
                           EXECUTE format('CREATE TABLE t%s (v int)', i); END LOOP; END $$""")
        self.crash()
        self.assert_clean()
        self.assertEqual(self.summaries(), [(10000, 0)])

    def test_a_long_command_is_recorded_with_no_flush_but_the_wal_writers(self):
        self.crash({"wal_level": "minimal", "max_wal_senders": 0})
        flushed = self.sql("SELECT pg_current_wal_insert_lsn()")
        self.leave_open("TRUNCATE live; INSERT INTO live VALUES (1)")
        self.eventually(lambda: "Generic" in self.flushed_wal(flushed))
        self.server.stop("immediate")
        self.server.start()
        self.wait_for_the_worker()
        self.assertGreaterEqual(self.summaries()[0][0], 1)

    def test_a_commit_that_makes_a_file_syncs_only_the_wal_and_only_once(self):
        self.crash({"fsync": "on"})
        session, trace = self.session(), self.sandbox.root() / "trace"
        session.sql("CREATE TABLE first (v int)")
        calls = ["-e", "fsync,fdatasync,syncfs", "-p", session.sql("SELECT pg_backend_pid()")]
        with subprocess.Popen(["strace", "-o", trace, *calls], stderr=subprocess.PIPE) as strace:
            self.assertIn(b"attached", strace.stderr.readline())
            for number in range(40):
                session.sql(f"CREATE TABLE t{number} (v int)")
            strace.terminate()
        # The WAL writer may get to a flush first, and a new WAL segment takes a few.
        self.assertIn(trace.read_text().count("sync("), range(1, 46))

    def flushed_wal(self, start):
        wal = self.server.data / "pg_wal"
        return self.server.run("pg_waldump", "-p", wal, "-s", start, check=False)

    def test_the_log_is_used_again_after_more_transactions_than_it_holds(self):
        self.sql("""DO $$ BEGIN FOR i IN 1..1300 LOOP
                    CREATE TABLE t (v int); ROLLBACK; END LOOP; END $$""")
        self.new_table()
        self.crash()
        self.assert_clean()
        self.assertNotIn("get no undo record", self.server.log())

    def test_a_subtransactions_files_follow_its_parent(self):
        nested = "SAVEPOINT s; CREATE TABLE {0} AS " + ROWS + "; RELEASE s; SAVEPOINT t;"
        nested += "CREATE TABLE {0}_undone (v int); ROLLBACK TO t"
        self.sql(f"BEGIN; {nested.format('kept')}; COMMIT")
        self.leave_open(nested.format("doomed"))
        self.crash()
        self.assert_clean()
        self.assertEqual(self.sql("SELECT count(*) FROM kept"), "2000")

    def test_removal_waits_for_a_free_worker(self):
        file = self.new_table()
        self.crash({"max_worker_processes": 1, "max_logical_replication_workers": 0})
        self.eventually(lambda: "no worker is free" in self.server.log())
        self.assertGreater(file.stat().st_size, 0)
        self.crash({"max_worker_processes": 8})
        self.assert_clean()

    def test_a_full_disk_is_freed(self):
        space = self.sandbox.root()
        mount = ["mount", "-t", "tmpfs", "-o", "size=60m", "tmpfs", space]
        if subprocess.run(mount, check=False, capture_output=True).returncode:
            self.assertNotIn("RESCIND_NO_SKIPS", os.environ)
            self.skipTest("cannot mount a tmpfs")
        self.addCleanup(subprocess.run, ["umount", "-l", space], check=True)
        self.server.stop()
        # The WAL needs room of its own for any recovery.
        (self.server.data / "pg_wal").rename(self.server.folder / "wal")
        (self.server.data / "pg_wal").symlink_to(self.server.folder / "wal")
        subprocess.run(["cp", "-a", self.server.data, space], check=True)
        self.server.data = space / "data"
        self.addCleanup(self.server.stop, "immediate", check=False)
        self.server.start()
        file = self.new_table()
        self.sql("CHECKPOINT")
        self.crash({"max_worker_processes": 0})
        # A server cannot start with no room for its lock file, so the disk fills once it has.
        self.server.stop()
        self.server.start({"max_worker_processes": 8, "post_auth_delay": 2})
        with self.assertRaises(OSError), (space / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        self.assertEqual(self.summaries(), [])
        self.eventually(self.summaries)
        self.assertEqual(file.stat().st_size, 0)


class Standbys(OrphansCase):
    def test_one_without_the_extension_loses_the_same_files(self):
        standby = self.standby(UNLOADED | {"wal_retrieve_retry_interval": "50ms"})
        file = self.new_table()
        standby.catch_up_with(self.server)
        self.assertTrue((standby.data / file.relative_to(self.server.data)).exists())
        self.crash()
        self.assert_clean()
        standby.catch_up_with(self.server)
        self.assertEqual(self.orphans(standby), {})

    def test_one_removes_nothing_until_it_is_promoted(self):
        late = self.session()
        late.sql(f"BEGIN; CREATE TABLE late AS {ROWS}")
        self.new_table()
        standby = self.standby()
        standby.stop()
        standby.start()
        late.sql("COMMIT")
        standby.catch_up_with(self.server)
        self.server.stop("immediate")
        self.assertEqual(self.summaries(standby), [])
        standby.promote()
        self.assert_clean(standby)
        self.assertEqual(standby.sql("SELECT count(*) FROM late"), "2000")

    def test_recovery_to_a_point_removes_what_had_not_committed_by_then(self):
        self.sql("SELECT pg_create_physical_replication_slot('kept', true)")
        session = self.session()
        session.sql(f"BEGIN; CREATE TABLE late AS {ROWS}")
        backup = self.server.backup(self.server.programs)
        self.addCleanup(backup.remove)
        self.sql("SELECT pg_create_restore_point('then')")
        session.sql("COMMIT")
        backup.start({"recovery_target_name": "then", "recovery_target_action": "promote"})
        self.assert_clean(backup)
        self.assertEqual(self.summaries(backup), [(3, 0)])
        self.assertEqual(self.sql("SELECT count(*) FROM late"), "2000")

    def test_the_log_passes_checksums_with_no_full_page_writes(self):
        self.server.stop()
        self.server.run("pg_checksums", "--enable", "--no-sync", check=False)
        self.server.start({"full_page_writes": "off", "wal_consistency_checking": "generic"})
        self.new_table()
        self.crash()
        self.assert_clean()
        self.server.stop()
        self.assertIn("Bad checksums:  0", self.server.run("pg_checksums", "--check"))


class LiveFiles(OrphansCase):
    def test_prepared_transactions_keep_their_files_through_crashes(self):
        for name in ("yes", "no"):
            self.sql(f"""BEGIN; SAVEPOINT s; CREATE TABLE {name} AS {ROWS};
                         ALTER TABLE {name} SET TABLESPACE elsewhere;
                         PREPARE TRANSACTION '{name}'""")
        for _ in range(2):
            self.new_sequence()
            self.crash()
            self.wait_for_the_worker()
        self.sql("COMMIT PREPARED 'yes'; ROLLBACK PREPARED 'no'")
        self.crash()
        self.assert_clean()
        self.assertEqual(self.sql("SELECT count(*) FROM yes"), "2000")
        self.assertEqual(self.summaries(), [(1, 0)] * 2)

    def test_a_mapped_catalogs_new_file_is_live_before_its_transaction_commits(self):
        self.sql("SELECT pg_create_physical_replication_slot('kept', true)")
        for catalog in ("pg_class", "pg_authid"):
            backup = self.server.backup(self.server.programs)
            self.addCleanup(backup.remove)
            self.sql(f"VACUUM FULL {catalog}")
            file = f"SELECT pg_relation_filepath('{catalog}')"
            xid = self.sql("SELECT txid_current() - 1")
            # Replay stops between the map's record and the commit's.
            target = {"recovery_target_xid": xid, "recovery_target_inclusive": "off"}
            backup.start(target | {"recovery_target_action": "promote"})
            self.wait_for_the_worker(backup)
            self.assertEqual(backup.sql(file), self.sql(file))
            self.assertIn(f'kept "{self.sql(file)}", since the catalogs name it', backup.log())
            listed = backup.sql("SELECT path FROM rescind_remove_orphans()").split()
            self.assertTrue(listed and self.sql(file) not in listed)
            self.assertEqual(sum(self.orphans(backup).values()), 0)

    def test_a_commit_while_the_extension_was_not_loaded_counts(self):
        self.sql(f"BEGIN; CREATE TABLE kept AS {ROWS}; PREPARE TRANSACTION 'kept'")
        self.new_table()
        self.crash(UNLOADED)
        self.sql(f"COMMIT PREPARED 'kept'; CREATE TABLE unrecorded AS {ROWS}")
        self.crash(SETTINGS)
        self.assert_clean()
        self.assertEqual(self.summaries(), [(3, 0)])

    def reissue(self, file):
        """Removes an orphan by hand, and makes its number the next that the server issues."""
        self.crash(UNLOADED)
        self.sql("VACUUM")
        self.server.stop()
        file.unlink()
        self.server.run("pg_resetwal", f"--next-oid={file.name}", self.server.data)

    def new_sequence(self):
        create = "CREATE SEQUENCE doomed; SELECT pg_relation_filepath('doomed')"
        return self.server.data / self.leave_open(create)[0]

    def test_a_file_number_that_was_issued_again_is_kept_and_reported(self):
        file = self.new_sequence()
        self.reissue(file)
        self.server.start()
        self.sql(f"CREATE TABLE reborn AS {ROWS}")
        self.crash(SETTINGS)
        self.assert_clean()
        self.assertEqual((self.summaries(), file.stat().st_size > 0), ([(0, 1)], True))

    def test_a_running_transaction_that_has_the_number_is_waited_for(self):
        file = self.new_sequence()
        self.reissue(file)
        # The worker starts late, and a session that is not delayed gets there first.
        self.server.start(SETTINGS | {"post_auth_delay": 3})
        session = self.session("dbname=postgres options=-cpost_auth_delay=0")
        session.sql(f"BEGIN; CREATE TABLE reborn AS {ROWS}")
        self.assertGreater(file.stat().st_size, 0)
        self.eventually(lambda: session.sql("SELECT bool_and(granted) FROM pg_locks") == "f")
        session.sql("COMMIT")
        self.eventually(self.summaries)
        self.assertEqual(self.summaries(), [(0, 1)])
        self.assertEqual(session.sql("SELECT count(*) FROM reborn"), "2000")

    def test_an_xid_whose_status_is_gone_proves_nothing(self):
        file = self.new_sequence()
        self.crash(UNLOADED)
        self.server.stop()
        self.server.run("pg_resetwal", "--epoch=1", self.server.data)
        self.server.start(SETTINGS)
        self.wait_for_the_worker()
        self.assertEqual((self.summaries(), file.stat().st_size), ([(0, 1)], 8192))

    def test_an_index_that_takes_over_a_live_file_gets_no_record_for_it(self):
        self.sql("CREATE TABLE t (v varchar(5) PRIMARY KEY)")
        self.leave_open("ALTER TABLE t ALTER v TYPE varchar(9)")
        self.crash()
        self.assert_clean()
        self.assertEqual(self.summaries(), [])

    def test_a_move_that_never_began_takes_no_other_transactions_file(self):
        self.leave_open("LOCK live")
        self.session().send("ALTER TABLE live SET TABLESPACE elsewhere")
        self.wait_for_a_lock_wait()
        self.sql(f"CREATE TABLE other TABLESPACE elsewhere AS {ROWS}")
        self.crash()
        self.assert_clean()
        self.assertEqual(self.summaries(), [])

    def test_a_damaged_log_only_leaks(self):
        file = self.new_sequence()
        self.crash(UNLOADED)
        self.server.stop()
        self.server.run("pg_checksums", "--disable", "--no-sync", check=False)
        with (self.server.data / LOG_FILE).open("r+b") as log:
            log.seek(128)
            log.write(b"damage")
        self.server.start(SETTINGS)
        self.wait_for_the_worker()
        self.assertIn("starting a new undo log", self.server.log())
        self.new_table()
        self.crash()
        self.wait_for_the_worker()
        self.assertEqual(list(self.orphans()), [str(file.relative_to(self.server.data))])

    def test_the_directory_of_a_database_that_was_never_made_is_reported(self):
        stray = self.server.data / "base/77777"
        stray.mkdir()
        (stray / "1259").write_bytes(bytes(8192))
        self.sandbox.give(stray)
        self.crash()
        self.wait_for_the_worker()
        self.assertEqual(self.server.log().count("no database owns the directory"), 1)
        self.assertTrue('"base/77777"' in self.server.log() and (stray / "1259").exists())
