"""Every wait is in turn, shows a wait event, and ends as the server's own do."""

import fcntl
import struct

from cluster import Failed
from tests.extension_case import ExtensionCase, add


class WaitsTest(ExtensionCase):
    def wait_for_lock_waits(self, count):
        self.wait_for_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", str(count))

    def test_a_change_to_a_directory_is_not_passed_by_newcomers(self):
        self.sql("SELECT rescind.mkdir('d'), rescind.create('d/a'), rescind.create('d/b')")
        early, changer, late = self.session(), self.session(), self.session()
        early.sql("BEGIN; SELECT rescind.replace('d/a', 'early')")
        changer.send("BEGIN; SELECT rescind.chmod('d', '750')")
        self.wait_for_lock_waits(1)
        late.send("SELECT rescind.replace('d/b', 'late')")
        self.wait_for_lock_waits(2)
        early.sql("SELECT rescind.create('d/c'); COMMIT")
        changer.receive()
        self.assertEqual((self.root / "d/b").read_bytes(), b"")
        changer.sql("COMMIT")
        late.receive()
        self.assertEqual((self.root / "d/b").read_bytes(), b"late")

    def test_an_owner_is_not_put_in_line_behind_its_own_waiter(self):
        self.sql("SELECT rescind.create('f', 'old')")
        first, second, third = self.session(), self.session(), self.session()
        first.sql("BEGIN; SELECT rescind.write('f', 0, '1')")
        second.send("BEGIN; SELECT rescind.write('f', 0, '2')")
        self.wait_for_lock_waits(1)
        third.send("SELECT rescind.write('f', 0, '3')")
        self.wait_for_lock_waits(2)
        first.sql("COMMIT")
        second.receive()
        second.sql("SELECT rescind.write('f', 1, '2'); COMMIT")
        third.receive()
        self.assertEqual((self.root / "f").read_bytes(), b"32d")

    def test_a_circle_through_a_table_lock_is_found(self):
        first, second = self.session(), self.session()
        first.sql("SET deadlock_timeout = '1h'; BEGIN; SELECT rescind.create('a')")
        second.sql("BEGIN; LOCK TABLE t")
        first.send("INSERT INTO t VALUES ('a'); COMMIT")
        self.wait_for_lock_waits(1)
        with self.assertRaisesRegex(Failed, "deadlock detected"):
            second.sql("SELECT rescind.unlink('a')")
        first.receive()
        self.assert_agree("a")

    def test_a_waiter_may_be_cancelled_and_go_on_or_be_terminated(self):
        owner, waiter = self.session(), self.session()
        owner.sql(f"BEGIN; {add('a')}")
        stop = "SELECT {}(pid) FROM pg_locks WHERE NOT granted"
        catch = "EXCEPTION WHEN query_canceled THEN"
        waiter.send(f"BEGIN; DO $$ BEGIN PERFORM rescind.unlink('a'); {catch} END $$; {add('b')}")
        self.wait_for_lock_waits(1)
        self.sql(stop.format("pg_cancel_backend"))
        waiter.receive()
        waiter.send("SELECT rescind.unlink('a')")
        self.wait_for_lock_waits(1)
        self.sql(stop.format("pg_terminate_backend"))
        self.assertRaisesRegex(Failed, "terminating connection", waiter.receive)
        self.sql(add("b"))
        owner.sql("COMMIT")
        self.assert_agree("a", "b")
        self.assertNotIn("terminated by signal", self.server.log())

    def test_a_wait_for_a_stopped_process_obeys_timeouts_and_shows_an_event(self):
        self.sql(add("a"))
        with open(self.root / ".rescind/lock", "r+b") as lock:
            # As a process does that is stopped while it opens the store.
            gate = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 1, 0)
            fcntl.fcntl(lock, fcntl.F_OFD_SETLKW, gate)
            for timeout in ("lock", "statement"):
                statements = f"SET {timeout}_timeout = 100; SELECT rescind.unlink('a')"
                self.refused(statements, f"{timeout} timeout")
            waiter = self.session()
            waiter.send(add("b"))
            waits = "wait_event_type = 'Extension' AND backend_type = 'client backend'"
            self.wait_for_sql(f"SELECT count(*) FROM pg_stat_activity WHERE {waits}", "1")
        waiter.receive()
        self.assert_agree("a", "b")
