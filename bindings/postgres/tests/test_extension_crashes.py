"""Whenever a backend or the server dies, the extension's files and the tables agree afterwards."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.extension_case import ExtensionCase, add, tree

PREPARE = "PREPARE TRANSACTION 'p'"
# Where the backend dies, in which statements, and what the server has then recorded.
STEPS = [
    ("before pre-commit", "COMMIT", "aborted"),
    ("after pre-commit", "COMMIT", "aborted"),
    ("before commit", "COMMIT", "committed"),
    ("after commit", "COMMIT", "committed"),
    ("before abort", "ROLLBACK", "aborted"),
    ("after abort", "ROLLBACK", "aborted"),
    ("before pre-prepare", PREPARE, "aborted"),
    ("after pre-prepare", PREPARE, "aborted"),
    ("before prepare", PREPARE, "prepared"),
    ("before resolving", f"{PREPARE}; COMMIT PREPARED 'p'", "committed"),
    ("before resolving", f"{PREPARE}; ROLLBACK PREPARED 'p'", "aborted"),
]


def killed_at(step, work, ending="COMMIT"):
    settings = f"SET synchronous_commit = off; BEGIN; SET interrupter.kill_at = '{step}';"
    return f"{settings} {work} {ending}"


class CrashesTest(ExtensionCase):
    def kill_at_each_step(self, after_each):
        kept = []
        for number, (step, ending, outcome) in enumerate(STEPS):
            with self.subTest(step=step, ending=ending):
                self.crash_in(killed_at(step, add(f"f{number}"), ending))
                if outcome == "prepared":
                    self.sql("SELECT rescind.drain(); COMMIT PREPARED 'p'")
                if outcome != "aborted":
                    kept.append(f"f{number}")
                after_each(kept)
                self.assert_agree(*kept)

    def test_the_worker_mends_a_kill_at_each_step(self):
        self.kill_at_each_step(
            lambda kept: self.eventually(lambda: self.names_on_disk() == set(kept))
        )

    def test_a_read_mends_a_kill_at_each_step(self):
        self.hold_worker()
        self.kill_at_each_step(lambda kept: None)

    def test_a_change_resolves_the_transaction_in_its_way(self):
        self.hold_worker()
        self.crash_in(killed_at("after pre-commit", add("a")))
        self.sql(add("a"))
        self.assert_agree("a")

    def test_the_xid_of_a_prepared_store_transaction_is_never_reissued(self):
        self.hold_worker()
        self.crash_in(killed_at("after pre-commit", "SELECT rescind.create('lost');"))
        self.sql("INSERT INTO t VALUES ('x'); DELETE FROM t;" * 3)
        self.assertEqual(self.sql("SELECT pg_xact_status(xid) FROM rescind.unfinished"), "aborted")
        self.assert_agree()

    def test_a_power_cut_that_takes_the_stores_prepare_and_commit(self):
        self.hold_worker()
        committing, still_open = self.session(), self.session()
        committing.sql(f"BEGIN; {add('a')} SELECT")
        still_open.sql(f"BEGIN; {add('b')} SELECT")
        # The store's log is not synced again, so this is what a power cut may leave.
        synced = self.sandbox.root()
        subprocess.run(["cp", "-aT", self.root, synced], check=True)
        # It would show that the file system has stayed mounted.
        (synced / ".rescind/hint").unlink()
        committing.sql("COMMIT")
        self.server.stop("immediate")
        shutil.rmtree(self.root)
        synced.rename(self.root)
        self.server.start()
        self.assertEqual(self.sql("SELECT count(*) FROM rescind.unfinished"), "2")
        self.assert_agree("a")

    def test_a_commit_of_a_new_file_makes_five_syncs(self):
        self.server.stop()
        self.server.start({"max_worker_processes": 0, "fsync": "on"})
        session, trace = self.session(), self.sandbox.root() / "trace"
        session.sql(f"BEGIN; {add('first')} COMMIT")
        calls = ["-e", "fsync,fdatasync,syncfs", "-p", session.sql("SELECT pg_backend_pid()")]
        with subprocess.Popen(["strace", "-o", trace, *calls], stderr=subprocess.PIPE) as strace:
            self.assertIn(b"attached", strace.stderr.readline())
            for number in range(10):
                session.sql(f"BEGIN; {add(number)} COMMIT")
            strace.terminate()
        # The WAL writer may get to a flush first.
        self.assertIn(trace.read_text().count("sync("), range(30, 51))

    def test_a_terminated_or_killed_backend(self):
        for number in (signal.SIGTERM, signal.SIGKILL):
            session = self.session()
            os.kill(int(session.sql(f"BEGIN; {add('a')} SELECT pg_backend_pid()")), number)
            self.eventually(lambda: not self.names_on_disk())
            self.assert_agree()

    def test_prepared_transactions_outlive_an_immediate_stop(self):
        self.sql("".join(f"BEGIN; {add(name)} PREPARE TRANSACTION '{name}';" for name in "ab"))
        self.session().sql(f"BEGIN; {add('c')}")
        self.restart()
        self.eventually(lambda: self.names_on_disk() == {"a", "b"})
        self.sql("COMMIT PREPARED 'a'; ROLLBACK PREPARED 'b'")
        self.assert_agree("a")

    def test_the_server_answers_before_the_drain(self):
        work = "BEGIN; SELECT count(rescind.create(n::text)) FROM generate_series(1, 300) n"
        self.hold_worker()
        self.session().sql(work)
        self.restart()
        self.assertEqual(self.sql("SELECT phase, records FROM rescind.unfinished"), "aborted|300")
        self.sql(add("7"))
        self.assertEqual(len(self.names_on_disk()), 300)
        self.server.stop()
        self.server.start({"max_worker_processes": 8})
        self.eventually(lambda: self.names_on_disk() == {"7"})

    def test_a_drain_of_a_large_transaction_survives_a_stop(self):
        each = "SELECT count(rescind.{}) FROM generate_series(1, 5000) n;"
        self.restart("fast", durability="process")
        self.sql(each.format("create(n::text, repeat('o', 2000)::bytea)"))
        before = tree(self.root)
        changes = ["write(n::text, 0, repeat('n', 3000)::bytea)", "rename(n::text, 'moved' || n)"]
        self.session().sql("BEGIN;" + "".join(map(each.format, changes)))
        self.restart()
        self.assertEqual(self.sql("SELECT rescind.read('1') = repeat('o', 2000)::bytea"), "t")
        self.restart()
        self.wait_for_sql("TABLE rescind.unfinished", "")
        self.assertEqual(tree(self.root), before)

    def test_a_store_that_fails_after_the_commit_only_warns(self):
        self.hold_worker()
        self.sql(f"BEGIN; {add('a')} {PREPARE}")
        (self.root / ".rescind").chmod(0)
        self.assertIn("WARNING", self.sql("COMMIT PREPARED 'p'"))
        (self.root / ".rescind").chmod(0o700)
        self.assert_agree("a")

    def test_a_forgotten_xid_stays_in_doubt_until_resolved_by_hand(self):
        self.hold_worker()
        self.crash_in(killed_at("before commit", add("a")))
        self.crash_in(killed_at("after pre-commit", add("b")))
        self.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true")
        self.server.run("vacuumdb", "--all", "--freeze")
        self.restart("fast")
        self.sql("SELECT rescind.drain()")
        self.assertEqual(self.sql("SELECT phase FROM rescind.unfinished"), "in doubt\nin doubt")
        self.refused("SELECT rescind.unlink('a')", "in doubt")
        self.refused("SELECT rescind.resolve('3', true)", "not in doubt")
        kept, lost = self.sql("SELECT xid FROM rescind.unfinished ORDER BY xid").split()
        self.sql(f"SELECT rescind.resolve('{kept}', true), rescind.resolve('{lost}', false)")
        self.assert_agree("a")

    def test_a_standby_leaves_the_files_alone_even_when_promoted(self):
        self.sql("SELECT rescind.drain()")
        standby = self.standby()
        self.sql(f"{add('a')} BEGIN; {add('b')} {PREPARE}")
        standby.catch_up_with(self.server)
        self.assertEqual(standby.sql("TABLE t"), "a")
        for query in ("rescind.create('c')", "rescind.read('a')", "* FROM rescind.unfinished"):
            self.refused(f"SELECT {query}", "during recovery", standby)
        standby.promote()
        self.refused("SELECT rescind.listdir()", "another data directory", standby)
        self.assertIn("another data directory", standby.sql("ROLLBACK PREPARED 'p'"))
        self.sql("COMMIT PREPARED 'p'")
        self.assert_agree("a", "b")

    def test_after_a_failover_the_old_timelines_transactions_are_in_doubt(self):
        standby = self.standby()
        self.sql(f"BEGIN; {add('a')} {PREPARE}")
        standby.catch_up_with(self.server)
        self.server.stop("immediate")
        (self.root / ".rescind/postgres").unlink()
        standby.promote()
        standby.sql("ROLLBACK PREPARED 'p'")
        self.assertEqual(standby.sql("SELECT phase FROM rescind.unfinished"), "in doubt")
        standby.sql("SELECT rescind.resolve(xid, false) FROM rescind.unfinished")
        self.assertEqual(self.names_on_disk(), set())

    def test_no_threads_few_descriptors_and_nothing_in_the_postmaster(self):
        def descriptors(pid):
            # Only a process's own user may look, where root is confined.
            listing = f"COPY held FROM PROGRAM 'readlink /proc/{pid}/fd/* || true'"
            held = self.sql(f"CREATE TEMP TABLE held (path text); {listing}; TABLE held").split()
            self.assertTrue(held)
            return [path for path in held if path.startswith(str(self.root))]

        session = self.session()
        session.sql("""BEGIN; DO $$BEGIN FOR n IN 1..50 LOOP
            PERFORM rescind.mkdir(n::text), rescind.create(n || '/f'), rescind.read(n || '/f');
            BEGIN PERFORM rescind.read(n::text); EXCEPTION WHEN wrong_object_type THEN END;
        END LOOP; END$$""")
        backend = session.sql("SELECT pg_backend_pid()")
        self.assertEqual(len(list(Path(f"/proc/{backend}/task").iterdir())), 1)
        self.assertIn(len(descriptors(backend)), range(1, 22))
        postmaster = (self.server.data / "postmaster.pid").read_text().split()[0]
        self.assertEqual(descriptors(postmaster), [])
