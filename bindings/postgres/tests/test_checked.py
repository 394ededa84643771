"""The build with assertions, which follows every drop with a full pass and panics at a miss."""

import unittest

from cluster import EVERYTHING_ON, Sandbox
from tests import test_prepared

ROUNDS = 40
CHECKED = "rescind checked a drop against a full pass"


class EvictionTest(unittest.TestCase):
    def test_no_drop_misses_a_buffer_while_pgbench_evicts(self):
        with Sandbox() as sandbox:
            server = sandbox.server(sandbox.build("checked"), {})
            methods = server.sql(
                "SELECT unnest(enumvals) FROM pg_settings WHERE name = 'io_method'"
            )
        # 15 has no such setting.
        for way_to_read in [{"io_method": method} for method in methods.split()] or [{}]:
            with self.subTest(**way_to_read):
                self.drop_while_evicting(way_to_read)

    def drop_while_evicting(self, way_to_read):
        with Sandbox() as sandbox:
            programs = sandbox.build("checked")
            settings = {"shared_buffers": "4MB", "fsync": "off", "log_min_messages": "debug1"}
            primary = sandbox.server(programs, EVERYTHING_ON | settings | way_to_read)
            primary.run("pgbench", "--initialize", "--scale=1")
            standby = primary.standby(programs, {})
            load = ["pgbench", "--select-only", "--no-vacuum", "--client=2", "--time=3600"]
            readers = [server.spawn(*load) for server in (primary, standby)]
            try:
                for n in range(ROUNDS):
                    # From one page to a third of the pool.
                    fill = f"SELECT generate_series(1, {[1, 2000, 5000, 40000][n % 4]}) AS n"
                    # The scan that stops early leaves its reads ahead unused.
                    primary.sql(f"""
                        CREATE TABLE a AS {fill}; CREATE TABLE b AS {fill};
                        SELECT * FROM b LIMIT 1 OFFSET 1500;
                        DELETE FROM a WHERE n > 300; VACUUM a; TRUNCATE b; DROP TABLE a, b;
                    """)
                primary.sql("CREATE DATABASE doomed; DROP DATABASE doomed")
                standby.catch_up_with(primary)
                self.assertEqual([reader.poll() for reader in readers], [None, None])
            finally:
                for reader in readers:
                    reader.terminate()
                    reader.communicate()
            reads = "SELECT blks_read FROM pg_stat_database WHERE datname = 'postgres'"
            for server, drops in [(primary, 2 * ROUNDS), (standby, ROUNDS // 4)]:
                self.assertNotRegex(server.log(), "PANIC|TRAP")
                self.assertGreaterEqual(server.log().count(CHECKED), drops)
                self.assertGreater(int(server.sql(reads)), 10 * 512)


class PreparedTest(test_prepared.PreparedTest):
    build = "checked"
