"""What `rescind.dbapi` must do on every database. A subclass says how to connect."""

import itertools
import os
import pathlib
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import rescind
from rescind.dbapi import begin


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def was_killed(work):
    """Runs it in a child, which must end well or by SIGKILL."""
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), code
    return code != 0


def die_at_call(number):
    """Counts the calls that the protocol's code makes to the store, the database or the system."""
    calls = itertools.count()

    def count(frame, event, function):
        is_ours = "_joint" in frame.f_code.co_filename
        changes = getattr(function, "__name__", "") in ("rename", "unlink", "link", "fsync", "open")
        is_call = frame.f_code.co_name in ("_use", "query", "_end", "sync")
        is_point = (event == "return" and is_call) or (event == "c_return" and is_ours and changes)
        if is_point and next(calls) == number:
            die()

    sys.setprofile(count)


def files_in(root):
    found = (path for path in root.rglob("*") if path.is_file() and ".rescind" not in path.parts)
    return {str(path.relative_to(root)): path.read_text() for path in found}


def sql(connection, statement):
    cursor = connection.cursor()
    cursor.execute(statement)
    return cursor.fetchall() if cursor.description else None


class WithStore:
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = pathlib.Path(folder.name)
        self.root = self.folder / "media"
        self.root.mkdir()
        self.store = rescind.open(self.root)
        self.addCleanup(self.store.close)


class JointCases(WithStore):
    def setUp(self):
        super().setUp()
        self.make_database()
        self.db = self.connect()
        sql(self.db, "CREATE TABLE albums (id integer PRIMARY KEY)")
        album = "album integer REFERENCES albums DEFERRABLE INITIALLY DEFERRED"
        sql(self.db, f"CREATE TABLE photos (path text PRIMARY KEY, data text, {album})")
        self.db.commit()
        with begin(self.store, self.db) as txn:
            self.add(txn, "old")

    def connect(self, **options):
        connection = self.new_connection(**options)
        self.addCleanup(connection.close)
        return connection

    def add(self, txn, path, data="data", db=None):
        sql(db or self.db, f"INSERT INTO photos (path, data) VALUES ('{path}', '{data}')")
        txn.create(path, data.encode())

    def drop(self, txn, path, db=None):
        sql(db or self.db, f"DELETE FROM photos WHERE path = '{path}'")
        txn.unlink(path)

    def rows(self, query="SELECT path, data FROM photos"):
        connection = self.new_connection()
        try:
            return dict(sql(connection, query))
        finally:
            connection.close()

    def assert_agree(self, *paths):
        self.assertEqual(files_in(self.root), self.rows())
        self.assertEqual(self.store.unfinished(), [])
        self.assertEqual(list(self.root.glob(".rescind/rows:*")), [])
        if paths:
            self.assertEqual(sorted(self.rows()), sorted(paths))

    def next_block(self):
        with begin(self.store, self.db):
            pass

    def kill_at_commit(self, *, after):
        """A child adds "new" and drops "old", and dies just before or after the COMMIT."""

        def work():
            def watch(frame, event, _):
                if frame.f_code.co_name == "_end" and event == ("return" if after else "call"):
                    die()

            db = self.new_connection()
            with begin(rescind.open(self.root), db) as txn:
                self.add(txn, "new", db=db)
                self.drop(txn, "old", db=db)
                sys.setprofile(watch)

        self.assertTrue(was_killed(work))
        self.assertEqual(len(self.store.prepared()), 1)

    def test_both_commit(self):
        with begin(self.store, self.db) as txn:
            self.add(txn, "new")
            self.drop(txn, "old")
            self.assertEqual((self.root / "old").read_text(), "data")
            self.assertRaises(FileNotFoundError, txn.read_bytes, "old")
            self.assertRaises(FileNotFoundError, txn.unlink, "old")
            self.assertRaisesRegex(rescind.Error, "with the database", txn.commit)
        self.assertEqual(txn.outcome, "committed")
        self.assert_agree("new")

    def test_an_exception_or_a_call_rolls_both_back(self):
        with self.assertRaises(KeyError), begin(self.store, self.db) as txn:
            self.add(txn, "new")
            self.drop(txn, "old")
            raise KeyError
        self.assert_agree("old")
        with begin(self.store, self.db) as txn:
            self.add(txn, "new")
            txn.rollback()
        self.assertEqual(txn.outcome, "rolled back")
        self.assert_agree("old")

    def test_a_refused_commit_takes_the_files_back(self):
        with self.assertRaises(self.db.IntegrityError), begin(self.store, self.db) as txn:
            self.add(txn, "new")
            self.drop(txn, "old")
            sql(self.db, "UPDATE photos SET album = 7")
        self.assertEqual(txn.outcome, "rolled back")
        self.assert_agree("old")
        self.assertEqual(list(self.root.glob(".rescind/until-*")), [])

    def test_a_connection_in_autocommit_mode_gets_a_transaction(self):
        db = self.connect(autocommit=True)
        with self.assertRaises(KeyError), begin(self.store, db) as txn:
            self.add(txn, "lost", db=db)
            raise KeyError
        with begin(self.store, db) as txn:
            self.add(txn, "new", db=db)
        self.assert_agree("old", "new")

    def test_ending_the_connections_transaction_in_the_block_is_an_error_and_loses_no_file(self):
        with (
            self.assertRaisesRegex(rescind.Error, "rolled back"),
            begin(self.store, self.db) as txn,
        ):
            self.add(txn, "lost")
            self.db.rollback()
            sql(self.db, "DELETE FROM photos")
        self.assert_agree("old")
        with self.assertRaisesRegex(rescind.Error, "inside"), begin(self.store, self.db) as txn:
            self.add(txn, "new")
            self.db.commit()
            self.drop(txn, "old")
        self.assert_agree("old", "new")

    def test_blocks_do_not_nest(self):
        with begin(self.store, self.db) as txn:
            with self.assertRaisesRegex(rescind.Error, "already"), begin(self.store, self.db):
                pass
            self.add(txn, "new")
        self.assert_agree("old", "new")

    def test_a_savepoint_forgets_removals(self):
        with begin(self.store, self.db) as txn:
            mark = txn.savepoint()
            txn.unlink("old")
            txn.create("old", b"other")
            txn.rollback_to(mark)
            self.add(txn, "new")
        self.assert_agree("old", "new")

    def test_a_name_that_is_used_again_shows_the_old_file_until_the_commit(self):
        with begin(self.store, self.db) as txn:
            self.drop(txn, "old")
            self.add(txn, "old", "second")
            self.assertEqual(files_in(self.root), {"old": "data"})
        self.assertEqual(files_in(self.root), {"old": "second"})
        self.assert_agree()

    def test_a_late_removal_spares_a_newer_file_and_waits_for_no_one(self):
        other = self.connect()
        with begin(self.store, self.db) as txn:
            txn.unlink("old")
            with begin(self.store, other) as second:
                self.drop(second, "old", other)
            with begin(self.store, other) as third:
                self.add(third, "old", "newer", other)
        self.assert_agree("old")

    def test_a_late_replacement_spares_a_newer_file(self):
        other = self.connect()
        with self.assertRaises(rescind.Conflict), begin(self.store, self.db) as txn:
            txn.unlink("old")
            txn.create("old", b"late")
            with begin(self.store, other) as second:
                self.drop(second, "old", other)
                self.add(second, "old", "newer", other)
        self.assert_agree("old")

    def test_a_kill_at_any_point(self):
        def work(number):
            db = self.new_connection()
            store = rescind.open(self.root)
            die_at_call(number)
            with begin(store, db) as txn:
                self.add(txn, f"new{number}", db=db)
                self.drop(txn, victim, db=db)
            db.close()

        outcomes = set()
        for number in itertools.count():
            [victim] = self.rows()
            if not was_killed(lambda: work(number)):  # noqa: B023
                break
            self.assertLessEqual(self.rows().items(), files_in(self.root).items())
            self.next_block()
            self.assert_agree()
            outcomes.add(victim in self.rows())
            # Or each kill would leave the next one more old rows to delete, and so more points.
            with rescind.open(self.root) as store, begin(store, self.db) as txn:
                txn.chmod(*self.rows(), 0o644)
        self.assertEqual(outcomes, {True, False})
        self.assertGreater(number, 15)

    def test_a_kill_at_any_point_of_recovery(self):
        def recover(number):
            db, store = self.new_connection(), rescind.open(self.root)
            die_at_call(number)
            with begin(store, db):
                pass
            db.close()

        for has_committed in (False, True):
            self.kill_at_commit(after=has_committed)
            for number in itertools.count():
                if not was_killed(lambda: recover(number)):  # noqa: B023
                    break
                self.assertLessEqual(self.rows().items(), files_in(self.root).items())
            self.next_block()
            self.assert_agree("new" if has_committed else "old")

    def test_an_upload_that_has_no_row_is_kept_for_a_time(self):
        self.kill_at_commit(after=False)
        self.next_block()
        self.assert_agree("old")
        [kept] = self.root.glob(".rescind/until-*")
        self.assertEqual((kept / "new").read_text(), "data")
        due = kept.rename(kept.with_name("until-1-" + kept.name.split("-", 2)[2]))
        self.next_block()
        self.assertFalse(due.exists())

    def test_a_claim_that_a_power_cut_lost_is_made_again(self):
        self.kill_at_commit(after=True)
        [claim] = self.root.glob(".rescind/rows:*")
        claim.unlink()
        with rescind.open(self.root) as store, begin(store, self.db):
            pass
        self.assert_agree("new")

    def test_a_copy_of_the_database_decides_nothing(self):
        copy = self.copy_database()
        self.kill_at_commit(after=True)
        with begin(self.store, copy):
            pass
        self.assertEqual(len(self.store.prepared()), 1)
        self.assertEqual(sorted(files_in(self.root)), ["new", "old"])
        self.next_block()
        self.assert_agree("new")

    def test_a_commit_whose_answer_is_lost_is_followed(self):
        def interrupt(frame, event, _):
            if frame.f_code.co_name == "_end" and event == "return":
                raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt), begin(self.store, self.db) as txn:
            self.add(txn, "new")
            self.drop(txn, "old")
            sys.setprofile(interrupt)
        self.assertEqual(txn.outcome, "committed")
        self.assert_agree("new")

    def test_an_upload_makes_few_syncs_and_old_rows_go(self):
        before, count = self.store.counters().syncs, 40
        for number in range(count):
            with begin(self.store, self.db) as txn:
                self.add(txn, f"{number}")
        # The log grows now and then, and takes a checkpoint.
        expected = self.syncs_of_an_upload * count
        self.assertIn(self.store.counters().syncs - before, range(expected, expected + 10))
        self.assertLess(len(self.rows("SELECT gid, removals FROM rescind_commits")), 20)
        self.assert_agree()

    def test_a_row_stays_until_the_stores_decision_is_durable(self):
        def has_row(txn):
            gids = self.rows("SELECT gid, removals FROM rescind_commits")
            return str(txn.xid) in [gid.split(":")[1] for gid in gids]

        def sweep_with_no_sync_of_the_log():
            with rescind.open(self.root, wait=False) as store, begin(store, self.db) as txn:
                txn.unlink(spares.pop())

        spares = ["first", "second"]
        for name in spares:
            (self.root / name).touch()
        with begin(self.store, self.db) as upload:
            self.add(upload, "new")
        with mock.patch("rescind._joint.removals.remove"):
            sweep_with_no_sync_of_the_log()
        self.assertTrue(has_row(upload))
        self.store.drain()
        sweep_with_no_sync_of_the_log()
        self.assertFalse(has_row(upload))

    def test_threads(self):
        def work(thread):
            db = self.new_connection()
            for number in range(10):
                with begin(self.store, db) as txn:
                    self.add(txn, f"{thread}.{number}", db=db)
                    if number % 2:
                        self.drop(txn, f"{thread}.{number - 1}", db)
            db.close()

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        self.next_block()
        self.assert_agree()
        self.assertEqual(len(self.rows()), 21)
