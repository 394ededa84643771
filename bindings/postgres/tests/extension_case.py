"""A server with the extension, and a root, for each test. PG_BUILD names the build."""

import atexit
import functools
import os
import stat

from cluster import Sandbox
from tests.server_case import ServerCase

SETTINGS = {
    "shared_preload_libraries": "interrupter,rescind_files",
    "max_prepared_transactions": 10,
    "shared_buffers": "16MB",
    "fsync": "off",
    "autovacuum": "off",
    "deadlock_timeout": "50ms",
    "statement_timeout": "120s",
    # Nothing but the code under test may flush WAL.
    "wal_writer_delay": "10s",
}


@functools.cache
def template():
    sandbox = Sandbox()
    atexit.register(sandbox.close)
    server = sandbox.server(sandbox.build(os.environ.get("PG_BUILD", "extension-15")), SETTINGS)
    server.sql("CREATE EXTENSION rescind_files; CREATE TABLE t (name text)")
    server.stop()
    return server


def tree(root):
    """All that another program can see beneath the root."""
    found = {}
    for path in root.rglob("*"):
        if (name := path.relative_to(root)).parts[0] != ".rescind":
            status = path.lstat()
            contents = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
            if path.is_symlink():
                found[str(name)] = os.readlink(path)
            else:
                attributes = {key: os.getxattr(path, key) for key in os.listxattr(path)}
                found[str(name)] = (contents, stat.S_IMODE(status.st_mode), attributes)
    return found


def add(name):
    """A row, and a file of the same name."""
    return f"INSERT INTO t VALUES ('{name}'); SELECT rescind.create('{name}');"


class ExtensionCase(ServerCase):
    def setUp(self):
        self.sandbox = template().sandbox
        self.root = self.sandbox.root()
        self.server = template().copy(template().programs)
        self.addCleanup(self.server.remove)
        self.server.start({"rescind_files.root": self.root})
        self.sql = self.server.sql

    def restart(self, mode="immediate", **settings):
        self.server.stop(mode)
        self.server.start({f"rescind_files.{name}": value for name, value in settings.items()})

    def hold_worker(self):
        """Restarts with no worker, so that only the backends resolve and undo."""
        self.server.stop()
        self.server.start({"max_worker_processes": 0})

    def names_on_disk(self):
        return set(os.listdir(self.root)) - {".rescind"}

    def assert_agree(self, *names):
        """The table, the extension's listing and then the disk hold exactly these names."""
        self.assertEqual(set(self.sql("SELECT name FROM t").split()), set(names))
        self.assertEqual(set(self.sql("SELECT rescind.listdir()").split()), set(names))
        self.assertEqual(self.names_on_disk(), set(names))
        self.wait_for_sql("SELECT count(*) FROM rescind.unfinished", "0")
