"""A server with rescind_orphans for each test, and a comparison of its files with its catalogs."""

import atexit
import functools
import os
import re

from cluster import Sandbox
from tests.server_case import ServerCase

SETTINGS = {
    "shared_preload_libraries": "interrupter,rescind_orphans",
    "max_prepared_transactions": 10,
    "shared_buffers": "16MB",
    "fsync": "off",
    "autovacuum": "off",
    "allow_in_place_tablespaces": "on",
    "statement_timeout": "300s",
}
UNLOADED = {"shared_preload_libraries": "interrupter"}
LOG_FILE = "global/9782"
ROWS = "SELECT i, repeat('x', 100) AS v FROM generate_series(1, 2000) i"
FLUSH = "SELECT pg_logical_emit_message(true, 'flush', '')"


@functools.cache
def template():
    sandbox = Sandbox()
    atexit.register(sandbox.close)
    server = sandbox.server(sandbox.build(os.environ.get("PG_BUILD", "extension-15")), SETTINGS)
    server.sql(f"""
        CREATE EXTENSION rescind_orphans; CREATE EXTENSION amcheck;
        CREATE TABLESPACE elsewhere LOCATION '';
        CREATE TABLE live AS {ROWS}; ALTER TABLE live ADD PRIMARY KEY (i)
    """)
    server.stop()
    return server


def relation_of(path):
    return re.sub(r"(_fsm|_vm|_init)?(\.\d+)?$", "", path)


class OrphansCase(ServerCase):
    def setUp(self):
        self.sandbox = template().sandbox
        self.server = template().copy(template().programs)
        self.addCleanup(self.server.remove)
        self.server.start()
        self.sql = self.server.sql
        self.wait_for_the_worker()

    def wait_for_the_worker(self, server=None):
        query = """SELECT count(*) FROM pg_stat_activity
                   WHERE backend_type = 'rescind_orphans worker' AND wait_event = 'Extension'"""
        self.eventually(lambda: (server or self.server).sql(query) == "1")

    def crash(self, settings=None):
        """With the WAL flushed, so that every record so far counts."""
        self.sql(FLUSH)
        self.server.stop("immediate")
        self.server.start(settings)

    def leave_open(self, statements, database="postgres"):
        session = self.session(database)
        return session.sql(f"BEGIN; {statements}").split()

    def new_table(self, name="doomed", kind="", database="postgres"):
        """Makes one in a transaction that stays open, and returns its file."""
        create = f"CREATE {kind} TABLE {name} AS {ROWS}; SELECT pg_relation_filepath('{name}')"
        return self.server.data / self.leave_open(create, database)[0]

    def orphans(self, server=None):
        """The size of each file that no catalog names. Each that one names must be there."""
        server = server or self.server
        server.sql("CHECKPOINT")
        named, folders = {LOG_FILE}, [server.data / "global"]
        for row in server.sql("SELECT oid, datname FROM pg_database WHERE datallowconn").split():
            oid, name = row.split("|")
            named.update(server.sql("SELECT pg_relation_filepath(oid) FROM pg_class", name).split())
            folders += [server.data / "base" / oid, *server.data.glob(f"pg_tblspc/*/*/{oid}")]
        sizes = {
            str(file.relative_to(server.data)): file.stat().st_size
            for folder in folders
            for file in folder.glob("[0-9]*")
        }
        self.assertEqual(named - set(map(relation_of, sizes)) - {LOG_FILE}, set())
        return {path: size for path, size in sizes.items() if relation_of(path) not in named}

    def assert_clean(self, server=None):
        self.wait_for_the_worker(server)
        self.assertEqual(self.orphans(server), {})
        self.assertEqual((server or self.server).sql("SELECT count(*) FROM live"), "2000")

    def summaries(self, server=None):
        """How many relations each summary says were removed, and kept."""
        found = re.findall(r"removed (\d+) orphaned .* kept (\d+)", (server or self.server).log())
        return [(int(removed), int(kept)) for removed, kept in found]
