"""`rescind.dbapi` on a stock PostgreSQL."""

import os
import threading
import unittest

import psycopg
import psycopg2
import servers
from joint_cases import JointCases, die, sql, was_killed

import rescind
from cluster import wait_until
from rescind.dbapi import begin


class PostgresCases(JointCases):
    syncs_of_an_upload = 4

    def make_database(self):
        self.name = servers.new_database()

    def new_connection(self, autocommit=False, name=None):
        connection = servers.connect(name or self.name, self.driver)
        connection.autocommit = autocommit
        return connection

    def copy_database(self):
        self.db.close()
        copy = self.connect(name=servers.new_database(template=self.name))
        self.db = self.connect()
        return copy

    def on_commit(self, statement):
        """Has each COMMIT that adds a photo run this."""
        body = f"$$ BEGIN {statement}; RETURN NULL; END $$"
        sql(self.db, f"CREATE FUNCTION last() RETURNS trigger LANGUAGE plpgsql AS {body}")
        when = "AFTER INSERT ON photos INITIALLY DEFERRED FOR EACH ROW"
        sql(self.db, f"CREATE CONSTRAINT TRIGGER last {when} EXECUTE FUNCTION last()")
        self.db.commit()

    def test_a_failed_transaction_does_not_pass_for_a_commit(self):
        with self.assertRaisesRegex(rescind.Error, "failed"), begin(self.store, self.db) as txn:
            self.add(txn, "new")
            self.assertRaises(self.driver.DataError, sql, self.db, "SELECT 1 / 0")
        self.assert_agree("old")

    def test_the_commit_waits_for_the_disk_whatever_the_setting(self):
        self.on_commit("UPDATE photos SET data = current_setting('synchronous_commit')")
        with begin(self.store, self.db) as txn:
            self.add(txn, "new")
        self.assertEqual(self.rows()["new"], "local")
        self.assertEqual(sql(self.db, "SHOW synchronous_commit"), [("off",)])

    def test_a_connection_that_is_lost_in_its_commit(self):
        self.on_commit("PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60)")
        with self.assertRaises(self.driver.OperationalError), begin(self.store, self.db) as txn:
            self.add(txn, "new")
        self.assertEqual(txn.outcome, "rolled back")
        self.assert_agree("old")

    def test_a_dead_clients_commit_may_still_be_on_its_way(self):
        def is_waiting(event):
            return self.rows(f"SELECT pid, 1 FROM pg_stat_activity WHERE wait_event = '{event}'")

        def work():
            db = self.new_connection()
            threading.Thread(
                target=lambda: wait_until(lambda: is_waiting("advisory"), "COMMIT") or die()
            ).start()
            with begin(rescind.open(self.root), db) as txn:
                self.add(txn, "new", db=db)
            os._exit(1)

        def let_it_commit():
            wait_until(lambda: is_waiting("transactionid"), "recovery waits", 120)
            holder.close()

        self.on_commit("PERFORM pg_advisory_xact_lock(1)")
        holder = self.connect()
        sql(holder, "SELECT pg_advisory_lock(1)")
        self.assertTrue(was_killed(work))
        (helper := threading.Thread(target=let_it_commit)).start()
        self.next_block()
        helper.join()
        self.assert_agree("old", "new")

    def test_recovery_looks_in_the_owners_schema(self):
        self.kill_at_commit(after=True)
        sql(self.db, f"CREATE SCHEMA other; ALTER DATABASE {self.name} SET search_path = other")
        self.db.commit()
        self.next_block()
        self.assertEqual(self.store.listdir(), ["new"])

    def test_serializable_uploads_do_not_fail_each_other(self):
        other = self.connect()
        for number in range(20):
            with begin(self.store, self.db) as first, begin(self.store, other) as second:
                for txn, db in ((first, self.db), (second, other)):
                    sql(db, "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
                    self.add(txn, f"{number}.{txn.xid}", db=db)
        self.assert_agree()


class Psycopg(PostgresCases, unittest.TestCase):
    driver = psycopg


class Psycopg2(PostgresCases, unittest.TestCase):
    driver = psycopg2
    # The driver makes no difference to these, which are slow.
    test_a_kill_at_any_point = test_a_kill_at_any_point_of_recovery = None
