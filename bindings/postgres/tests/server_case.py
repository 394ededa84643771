"""What the tests of both extensions do with their `server`."""

import unittest

from cluster import Failed, Session, wait_until


class ServerCase(unittest.TestCase):
    def session(self, database="postgres"):
        """Its server is stopped first, so that a failed test leaves none waiting."""
        session = Session(self.server, database)
        self.addCleanup(session.__exit__)
        self.addCleanup(self.server.remove)
        return session

    def standby(self, settings=None):
        standby = self.server.standby(self.server.programs, settings or {})
        self.addCleanup(standby.remove)
        return standby

    def refused(self, statements, message, server=None):
        with self.assertRaises(Failed) as caught:
            (server or self.server).sql(statements)
        self.assertIn(message, str(caught.exception).split("The server's log ends")[0])

    def eventually(self, condition):
        wait_until(condition, "the test's condition holds", 60)

    def wait_for_sql(self, query, answer):
        self.eventually(lambda: self.sql(query) == answer)

    def wait_for_a_lock_wait(self):
        self.wait_for_sql("SELECT count(*) FROM pg_locks WHERE NOT granted", "1")

    def crash_in(self, statements):
        """Runs statements that kill their backend, and waits for the server to recover."""
        ready = "ready to accept connections"
        starts = self.server.log().count(ready)
        self.refused(statements, "server closed the connection")
        self.eventually(lambda: self.server.log().count(ready) > starts)
