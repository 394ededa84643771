"""`rescind.sqlalchemy`, on both databases."""

import sys
import unittest

import servers
from joint_cases import WithStore, die, files_in, was_killed
from sqlalchemy import ForeignKey, create_engine, event, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import rescind
from rescind.sqlalchemy import join


class Base(DeclarativeBase):
    pass


class Photo(Base):
    __tablename__ = "photos"
    path: Mapped[str] = mapped_column(primary_key=True)
    original: Mapped[str | None] = mapped_column(
        ForeignKey("photos.path", deferrable=True, initially="DEFERRED")
    )


class Cases(WithStore):
    def setUp(self):
        super().setUp()
        self.engine = self.make_engine()
        self.addCleanup(self.engine.dispose)
        Base.metadata.create_all(self.engine)
        self.session = Session(self.engine)
        self.addCleanup(self.session.close)

    def add(self, path, **fields):
        join(self.store, self.session).create(path)
        self.session.add(Photo(path=path, **fields))

    def assert_both_have(self, *paths):
        self.session.close()
        self.assertEqual(sorted(self.session.scalars(select(Photo.path))), sorted(paths))
        self.assertEqual(sorted(files_in(self.root)), sorted(paths))
        self.assertEqual(self.store.unfinished(), [])

    def test_the_files_end_as_the_session_does(self):
        for end in ("commit", "rollback", "close"):
            self.add(end)
            txn = join(self.store, self.session)
            getattr(self.session, end)()
            self.assertEqual(txn.outcome, "committed" if end == "commit" else "rolled back")
        self.assert_both_have("commit")
        self.session.delete(self.session.get(Photo, "commit"))
        join(self.store, self.session).unlink("commit")
        self.assertTrue((self.root / "commit").exists())
        self.session.commit()
        self.assert_both_have()

    def test_nested_transactions(self):
        with self.session.begin():
            first = self.session.begin_nested()
            self.add("joined inside")
            first.rollback()
            self.add("outer")
            txn = join(self.store, self.session)
            with self.session.begin_nested():
                self.add("released")
                with self.assertRaises(KeyError), self.session.begin_nested():
                    txn.create("with no statement")
                    txn.unlink("outer")
                    raise KeyError
        self.assert_both_have("outer", "released")

    def test_releasing_the_first_savepoint_commits_nothing(self):
        with self.session.begin_nested():
            self.session.add(Photo(path="new"))
            self.session.flush()
            join(self.store, self.session).create("new")
        self.session.rollback()
        self.assert_both_have()

    def test_a_failed_flush_and_a_refused_commit(self):
        self.add("first")
        self.session.commit()
        for row in ({"path": "first"}, {"path": "second", "original": "missing"}):
            self.session.close()
            with self.assertRaises(IntegrityError), self.session.begin():
                self.add("lost")
                self.session.add(Photo(**row))
            self.assert_both_have("first")

    def test_rolling_back_only_the_files_fails_the_commit(self):
        self.add("lost")
        join(self.store, self.session).rollback()
        self.assertRaisesRegex(rescind.Error, "rolled back", self.session.commit)
        self.assert_both_have()

    def test_a_session_within_a_connections_transaction(self):
        with self.engine.connect() as connection, connection.begin() as outer:
            self.session = Session(connection, join_transaction_mode="create_savepoint")
            self.add("lost")
            self.session.commit()
            outer.rollback()
        self.session = Session(self.engine)
        self.addCleanup(self.session.close)
        self.assert_both_have()

    def test_autocommit_is_refused(self):
        with Session(self.engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
            self.assertRaisesRegex(ValueError, "autocommit", join, self.store, session)

    def test_the_next_join_finishes_what_a_kill_left(self):
        def work(moment):
            self.engine.dispose(close=False)
            self.store, self.session = rescind.open(self.root), Session(self.engine)
            self.add(moment)
            self.session.flush()
            sys.setprofile(lambda f, e, _: (f.f_code.co_name, e) == ("_end", moment) and die())
            self.session.commit()

        for moment in ("call", "return"):
            self.assertTrue(was_killed(lambda: work(moment)))  # noqa: B023
            self.assertEqual(len(self.store.prepared()), 1)
            with self.session.begin():
                join(self.store, self.session)
        self.assert_both_have("return")


class Sqlite(Cases, unittest.TestCase):
    def make_engine(self):
        engine = create_engine(f"sqlite:///{self.folder}/app.db")
        event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = on"))
        return engine


class Postgres(Cases, unittest.TestCase):
    def make_engine(self):
        name = servers.new_database()
        return create_engine(
            f"postgresql+psycopg://postgres@/{name}?host={servers.postgres().folder}"
        )
