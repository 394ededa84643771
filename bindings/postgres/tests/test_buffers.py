"""Each drop and flush of the linked server, in each mode, on a primary and a streaming standby."""

import os
import re
import signal
import unittest

from cluster import Sandbox, Session, wait_until

POOL_BUFFERS = 16384
FORKS_CACHED = "SELECT relforknumber, max(relblocknumber) FROM pg_buffercache WHERE {} GROUP BY 1"


def table(name, rows=1):
    return f"CREATE TABLE {name} AS SELECT generate_series(1, {rows}) AS n;"


class BufferTests:
    mode = None

    @classmethod
    def setUpClass(cls):
        cls.sandbox = Sandbox()
        cls.addClassCleanup(cls.sandbox.close)
        cls.programs = cls.sandbox.build("linked")
        cls.settings = {
            "rescind.buffer_drop": cls.mode,
            "shared_buffers": POOL_BUFFERS,
            "fsync": "off",
            "autovacuum": "off",
            "allow_in_place_tablespaces": "on",
        }
        cls.primary = cls.sandbox.server(cls.programs, cls.settings)
        cls.primary.sql("CREATE EXTENSION pg_buffercache")
        cls.standby = cls.primary.standby(cls.programs, {})

    def cached(self, condition):
        """For the primary and the standby: the last cached block of each fork."""
        self.standby.catch_up_with(self.primary)
        outputs = (
            each.sql(FORKS_CACHED.format(condition)) for each in (self.primary, self.standby)
        )
        return [dict(map(int, row.split("|")) for row in rows.split()) for rows in outputs]

    def files_of(self, *names):
        nodes = self.primary.sql("".join(f"SELECT pg_relation_filenode('{n}');" for n in names))
        return f"relfilenode IN ({','.join(nodes.split())})"

    def restart_standby(self):
        """Replay probes for a relation's blocks while it remembers their number; this ends that."""
        self.primary.sql("CHECKPOINT")
        self.standby.catch_up_with(self.primary)
        self.standby.stop()
        self.standby.start()

    def test_truncate_and_drop_leave_no_buffer_and_spare_other_tables(self):
        many = [f"many_{n}" for n in range(40)]
        self.primary.sql(table("spared") + table("large", 100_000) + "".join(map(table, many)))
        self.restart_standby()
        for server in (self.primary, self.standby):
            server.sql("".join(f"SELECT count(*) FROM {n};" for n in ["spared", "large", *many]))
        for verb, names in [
            ("TRUNCATE", ["large"]),
            ("DROP TABLE", many[:1]),
            ("DROP TABLE", many[1:]),
        ]:
            files = self.files_of(*names)
            self.assertNotIn({}, self.cached(files))
            self.primary.sql(f"{verb} {','.join(names)}")
            self.assertEqual(self.cached(files), [{}, {}])
        self.assertEqual(self.cached(self.files_of("spared")), [{0: 0}, {0: 0}])

    def test_vacuum_drops_only_the_blocks_that_it_cuts_off(self):
        self.primary.sql(table("shrinking", 200_000))
        self.primary.sql("DELETE FROM shrinking WHERE ctid >= '(10,0)'")
        files = self.files_of("shrinking")
        self.assertTrue(all(forks[0] > 800 for forks in self.cached(files)))
        # A standby's snapshot or a running checkpoint may hold the first attempt back.
        size = "VACUUM shrinking; SELECT pg_relation_size('shrinking') / 8192"
        wait_until(lambda: self.primary.sql(size) == "10", "VACUUM truncates", 60)
        self.assertEqual([forks[0] for forks in self.cached(files)], [9, 9])

    def test_copying_a_database_flushes_it_and_dropping_it_leaves_no_buffer(self):
        self.primary.sql("CREATE DATABASE original")
        self.primary.sql(table("t", 1000), "original")
        self.primary.sql("CREATE DATABASE copy TEMPLATE original STRATEGY file_copy")
        oid = self.primary.sql("SELECT oid FROM pg_database WHERE datname = 'original'")
        self.assertNotIn({}, self.cached(f"reldatabase = {oid}"))
        self.primary.sql("DROP DATABASE original")
        self.assertEqual(self.cached(f"reldatabase = {oid}"), [{}, {}])
        self.assertEqual(self.standby.sql("SELECT count(*) FROM t", "copy"), "1000")

    def test_moving_a_table_flushes_it(self):
        self.primary.sql("CREATE TABLESPACE elsewhere LOCATION ''")
        self.primary.sql(table("moved", 1000) + "ALTER TABLE moved SET TABLESPACE elsewhere")
        self.assertEqual(self.primary.sql("SELECT count(*) FROM moved"), "1000")

    def test_unlogged_work_is_flushed_at_commit_and_drops_work_after_a_crash(self):
        minimal = {"wal_level": "minimal", "max_wal_senders": 0, "wal_skip_threshold": 0}
        server = self.sandbox.server(self.programs, self.settings | minimal)
        names = [f"t{n}" for n in range(30)]
        server.sql(f"CREATE EXTENSION pg_buffercache; BEGIN; {''.join(map(table, names))} COMMIT")
        with Session(server) as victim:
            os.kill(int(victim.sql("SELECT pg_backend_pid()")), signal.SIGKILL)
        wait_until(lambda: server.log().count("ready to accept") == 2, "it has restarted", 120)
        self.assertEqual(server.sql("".join(f"TABLE {n};" for n in names)).split(), ["1"] * 30)
        node = server.sql("SELECT pg_relation_filenode('t0'); DROP TABLE t0")
        self.assertEqual(server.sql(FORKS_CACHED.format(f"relfilenode = {node}")), "")

    def counters(self, server):
        names = ("drops_served", "flushes_served", "buffers_found", "full_passes")
        return [int(server.sql(f"SHOW rescind.{name}")) for name in names]

    def test_the_counters(self):
        server = self.sandbox.server(self.programs, self.settings)
        server.sql("CREATE TABLESPACE elsewhere LOCATION ''")
        server.sql(table("a") + table("b") + "DROP TABLE a; ALTER TABLE b SET TABLESPACE elsewhere")
        expected = {"off": [0, 0, 0, 0], "scan": [2, 1, 3, 3], "index": [2, 1, 3, 0]}[self.mode]
        self.assertEqual(self.counters(server), expected)
        # Even the index makes a pass for a whole database.
        server.sql("CREATE DATABASE doomed; DROP DATABASE doomed")
        self.assertEqual(self.counters(server)[3], expected[3] + (self.mode != "off"))

    def test_evicting_a_table_and_dropping_what_reuses_its_buffers(self):
        if int(self.primary.sql("SHOW server_version_num")) < 180000:
            self.skipTest("pg_buffercache_evict_relation came with 18")
        self.primary.sql(table("evicted", 100_000) + table("bystander"))
        pages = self.primary.sql("SELECT pg_relation_size('evicted') / 8192")
        files = self.files_of("evicted")
        count = self.primary.sql(f"SELECT count(*) FROM pg_buffercache WHERE {files}")
        self.assertGreaterEqual(int(count), int(pages))
        evict = "SELECT buffers_evicted FROM pg_buffercache_evict_relation('evicted')"
        self.assertEqual(self.primary.sql(evict), count)
        self.assertEqual(self.primary.sql(evict), "0")
        self.assertEqual(self.cached(self.files_of("bystander"))[0], {0: 0})
        self.assertEqual(self.primary.sql("SELECT count(*) FROM evicted"), "100000")
        self.primary.sql("DROP TABLE evicted")
        self.assertEqual(self.cached(files), [{}, {}])

    def test_a_drop_finds_buffers_that_have_passed_between_tables(self):
        server = self.sandbox.server(self.programs, self.settings | {"shared_buffers": "2MB"})
        server.sql("CREATE EXTENSION pg_buffercache; CREATE EXTENSION pg_prewarm")
        server.sql(table("a", 100_000) + table("b", 100_000) + table("c", 5000))
        server.sql("".join(f"SELECT pg_prewarm('{name}');" for name in "abaac"))
        for name in "ac":
            node = server.sql(f"SELECT pg_relation_filenode('{name}')")
            cached = FORKS_CACHED.format(f"relfilenode = {node}")
            self.assertNotEqual(server.sql(f"SELECT FROM pg_prewarm('{name}'); {cached}"), "")
            self.assertEqual(server.sql(f"DROP TABLE {name}; {cached}"), "")

    def test_the_work_of_one_drop(self):
        output = self.primary.sql(table("one") + "SET client_min_messages = debug2; DROP TABLE one")
        passes = re.findall(r"pass to drop: targets 1, buffers 1, cache lines (\d+)", output)
        self.check_work([int(lines) for lines in passes])


class OffTest(BufferTests, unittest.TestCase):
    mode = "off"

    def check_work(self, passes):
        self.assertEqual(passes, [])


class ScanTest(BufferTests, unittest.TestCase):
    mode = "scan"

    def check_work(self, passes):
        self.assertEqual([lines // POOL_BUFFERS for lines in passes], [1])


class IndexTest(BufferTests, unittest.TestCase):
    mode = "index"

    def check_work(self, passes):
        self.assertEqual(len(passes), 1)
        self.assertLess(passes[0], POOL_BUFFERS // 20)
