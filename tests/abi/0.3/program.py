"""Written against version 0.3, and never edited: it must run with every later package and library.

It covers what 0.3 added, but for the modules in frameworks.py.
"""

import contextlib
import mmap
import sqlite3
import tempfile
import unittest
from pathlib import Path

import rescind
import rescind.dbapi
import rescind.sqlite
from rescind.undo import Chain, Log, RecoverableLog, Tracker


class Undo(unittest.TestCase):
    def test_one_call(self):
        log, pages, own = Log(4096), [bytearray(b"new")], []
        head = log.append_page_image(7, 0, page=0, offset=0, image=b"old")
        savepoint = log.end
        last = log.append(7, head, 300, [1], b"own")
        log.rollback(xid=7, head=last, page=pages.__getitem__, savepoint=savepoint, undo=own.append)
        self.assertEqual((len(own), pages), (1, [b"new"]))
        chains = [Chain(xid=7, head=head, savepoint=0)]
        self.assertTrue(log.recover(chains, pages.__getitem__, unlock=own.append, budget_records=9))
        self.assertEqual((len(own), pages), (2, [b"old"]))

    def test_recovery(self):
        memory, pages = mmap.mmap(-1, 4096), [bytearray(b"3")]
        log = RecoverableLog(memory=memory, transactions=2)
        transaction = log.begin(xid=7)
        log.write_page_image(transaction, page=0, offset=0, image=b"1")
        savepoint = log.savepoint(transaction)
        log.write_page_image(transaction, page=0, offset=0, image=b"2")
        chains = [log.chain(transaction, savepoint=savepoint)]
        log.recover(chains, pages.__getitem__)
        log.rolled_back(chains)
        self.assertEqual(pages, [b"2"])

        log = RecoverableLog(memory, 2)
        chains = log.find_unfinished()
        log.recover(chains, pages.__getitem__)
        self.assertEqual(([chain.xid for chain in chains], pages), ([7], [b"1"]))

    def test_abort(self):
        tracker, events = Tracker(2, 8), []
        log = RecoverableLog(mmap.mmap(-1, 4096), 2, tracker=tracker)
        log.commit(log.begin(6))
        transaction = log.begin(7)
        log.write(transaction, kind=300, keys=[1], payload=b"own")
        log.abort(transaction)
        log.apply(
            tracker.settle(1),
            bytearray,
            undo=lambda record: events.append(record.payload),
            sync=lambda: events.append("sync"),
        )
        self.assertEqual((events, tracker.settle(1)), ([b"own", "sync"], None))


class Files(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.database, self.root = Path(directory.name, "db"), Path(directory.name, "media")
        self.root.mkdir()
        self.store = rescind.open(self.root, private=True)
        self.addCleanup(self.store.close)

    def test_the_work_of_other_programs(self):
        for is_own in (True, False):
            txn = self.store.begin()
            if is_own:
                txn.own_new_files()
            txn.create("new", b"ours")
            (self.root / "new").write_text("theirs")
            self.assertGreater(self.store.details(txn.xid).log_bytes, 0)
            txn.rollback()
            self.assertEqual([kept.path for kept in self.store.kept()], [] if is_own else ["new"])

    def test_a_lazy_commit(self):
        txn = self.store.begin()
        txn.create("new")
        txn.prepare("gid")
        self.store.commit_prepared("gid", lazily=True)
        self.store.erase()
        self.assertEqual((self.store.prepared(), self.store.listdir()), ([], ["new"]))

    def test_rows_and_files(self):
        with contextlib.closing(sqlite3.connect(self.database)) as db:
            db.execute("CREATE TABLE photos (path)")
            for name in ("stays", "goes"):
                block = rescind.dbapi.begin(self.store, connection=db, timeout=1, label=name)
                with contextlib.suppress(LookupError), block as txn:
                    db.execute("INSERT INTO photos VALUES (?)", (name,))
                    txn.create(name, b"...")
                    if name == "goes":
                        raise LookupError
            self.assertEqual(self.store.listdir(), ["stays"])
        with contextlib.closing(rescind.sqlite.connect(self.database, salvage=True)) as db:
            self.assertEqual(db.execute("SELECT * FROM photos").fetchall(), [("stays",)])
            self.assertRaises(sqlite3.OperationalError, db.execute, "DELETE FROM photos")
            db.execute("PRAGMA rescind_error")


if __name__ == "__main__":
    unittest.main()
