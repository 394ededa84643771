"""rescind_orphans() and rescind_remove_orphans(), on orphans that have no record."""

from tests.orphans_case import ROWS, UNLOADED, OrphansCase

LIST = "SELECT path || ' ' || size_bytes FROM rescind_orphans()"
REMOVE = "SELECT path || ' ' || size_bytes FROM rescind_remove_orphans()"


def sizes(output):
    return {path: int(size) for path, size in map(str.split, output.splitlines())}


class Functions(OrphansCase):
    def setUp(self):
        """The library is not even preloaded."""
        super().setUp()
        self.crash(UNLOADED)
        self.leave_open("CREATE SEQUENCE doomed")
        self.leave_open("CREATE TABLE moved TABLESPACE elsewhere AS SELECT 1")
        self.crash()
        self.expected = self.orphans()
        self.assertEqual(len(self.expected), 2)

    def test_they_list_and_remove_on_standbys_too(self):
        standby = self.standby()
        self.assertEqual(sizes(self.sql(LIST)), self.expected)
        recent = "SELECT bool_and(now() - modified < '10 min') FROM rescind_orphans()"
        self.assertEqual(self.sql(recent), "t")
        self.sql(f"BEGIN; {REMOVE}; ROLLBACK")
        self.assertEqual(sizes(self.sql(REMOVE)), self.expected)
        self.assertEqual((self.sql(LIST), self.orphans()), ("", {}))
        standby.catch_up_with(self.server)
        self.assertEqual(self.orphans(standby), {})
        self.refused(LIST, "during recovery", standby)

    def test_they_cover_only_the_current_database(self):
        self.sql("CREATE DATABASE other")
        self.assertEqual(self.sql(f"CREATE EXTENSION rescind_orphans; {REMOVE}", "other"), "")
        self.assertEqual(self.orphans(), self.expected)

    def test_refusals(self):
        self.sql("CREATE ROLE clerk; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO clerk")
        for call in (LIST, REMOVE):
            self.refused(f"SET ROLE clerk; {call}", "only a superuser")
        self.refused(f"BEGIN READ ONLY; {REMOVE}", "read-only")
        self.refused(f"BEGIN; {REMOVE}; {REMOVE}", "must be the first change")
        self.assertEqual(self.orphans(), self.expected)

    def test_the_callers_own_changes_are_no_orphans(self):
        changes = f"CREATE TABLE new AS {ROWS}; TRUNCATE live; DROP TABLE live"
        self.assertEqual(sizes(self.sql(f"BEGIN; {changes}; {LIST}; ROLLBACK")), self.expected)

    def test_an_old_snapshot_hides_no_table(self):
        session = self.session()
        session.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        self.sql(f"CREATE TABLE new AS {ROWS}; VACUUM FULL live; VACUUM FULL pg_class")
        self.assertEqual(sizes(session.sql(f"{REMOVE}; COMMIT")), self.expected)

    def test_what_a_prepared_transaction_names_is_spared(self):
        self.sql(f"""BEGIN; SAVEPOINT s; CREATE TABLE new AS {ROWS}; RELEASE s; TRUNCATE live;
                     INSERT INTO live VALUES (1); PREPARE TRANSACTION 'p'""")
        self.crash()
        self.assertEqual(sizes(self.sql(REMOVE)), self.expected)
        self.sql("COMMIT PREPARED 'p'")
        self.assertEqual(self.sql("SELECT count(*) FROM new, live"), "2000")

    def test_a_file_that_has_no_row_yet_is_waited_for(self):
        holder, mover, remover = self.session(), self.session(), self.session()
        # The mover has copied the table, and waits to write its row.
        holder.sql("BEGIN; UPDATE pg_class SET relpages = 0 WHERE relname = 'live'")
        mover.send("ALTER TABLE live SET TABLESPACE elsewhere")
        self.wait_for_a_lock_wait()
        remover.send(REMOVE)
        self.wait_for_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", "2")
        holder.sql("ROLLBACK")
        mover.receive()
        self.assertEqual(sizes(remover.receive()), self.expected)
        self.assertEqual((self.orphans(), self.sql("SELECT count(*) FROM live")), ({}, "2000"))
