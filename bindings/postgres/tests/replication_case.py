"""A primary that replicates its files, and standbys that each have a root."""

import shutil
import subprocess
import unittest

from cluster import Session
from tests.extension_case import ExtensionCase, template, tree

SETTINGS = {
    "rescind_files.replicate": "on",
    "wal_keep_size": "1GB",
    "wal_log_hints": "on",
    "wal_writer_delay": "200ms",
    "wal_retrieve_retry_interval": "50ms",
}


def copy_root(source, copy):
    """As the manual's rsync would."""
    shutil.rmtree(copy)
    subprocess.run(["cp", "-a", source, copy], check=True)


def state(server):
    return server.sql("SELECT state FROM rescind.replication")


class ReplicationCase(unittest.TestCase):
    settings = SETTINGS
    refused = ExtensionCase.refused
    eventually = ExtensionCase.eventually

    def setUp(self):
        self.sandbox = template().sandbox
        self.server = self.adopted(template().copy(template().programs))
        self.server.start({**self.settings, "rescind_files.root": self.server.root})
        self.sql = self.server.sql
        self.sql("SELECT rescind.drain()")

    def adopted(self, server, root=None):
        server.root = root or self.sandbox.root()
        self.addCleanup(shutil.rmtree, server.root, ignore_errors=True)
        self.addCleanup(server.remove)
        return server

    def session(self, server=None):
        """Its server is stopped first, so that a failed test leaves none waiting."""
        session = Session(server or self.server)
        self.addCleanup(session.__exit__)
        self.addCleanup((server or self.server).remove)
        return session

    def backup(self, of=None, root=None):
        return self.adopted((of or self.server).backup(self.server.programs), root)

    def start(self, server, settings=None):
        return server.start({"rescind_files.root": server.root, **(settings or {})})

    def seed(self, server, primary=None):
        primary = primary or self.server
        with Session(primary) as session:
            session.sql("BEGIN; SELECT rescind.pause_changes()")
            copy_root(primary.root, server.root)
            session.sql("COMMIT")
        return server

    def standby(self, of=None, settings=None):
        return self.start(self.backup(of), settings)

    def aim(self, server, primary):
        """Makes a server stream from another, once it is started or reloaded."""
        with (server.data / "postgresql.auto.conf").open("a") as file:
            file.write(f"primary_conninfo = 'host={primary.folder} user=postgres'\n")
        (server.data / "standby.signal").touch()
        self.sandbox.give(server.data / "standby.signal")
        return server

    def restartpoint(self, standby, primary=None):
        (primary or self.server).sql("CHECKPOINT")
        standby.catch_up_with(primary or self.server)
        standby.sql("CHECKPOINT")

    def assert_same(self, standby, primary=None):
        primary = primary or self.server
        standby.catch_up_with(primary)
        query = "SELECT * FROM rescind.checksums() ORDER BY path"
        self.assertEqual(standby.sql(query), primary.sql(query))
        self.assertEqual(tree(standby.root), tree(primary.root))
        self.assertEqual(state(standby), "following")

    def assert_agree(self, server, *names):
        self.assertEqual(set(server.sql("TABLE t").split()), set(names))
        self.assertEqual(set(server.sql("SELECT rescind.listdir()").split()), set(names))
        self.assertEqual(set(tree(server.root)), set(names))

    def assert_misfit(self, server, expected_state, cause, remedy):
        self.refused("SELECT rescind.listdir()", cause, server)
        self.refused("SELECT rescind.listdir()", remedy, server)
        row = server.sql("SELECT state, problem, remedy FROM rescind.replication").split("|")
        self.assertEqual(row[0], expected_state)
        self.assertIn(cause, row[1])
        self.assertIn(remedy, row[2])
