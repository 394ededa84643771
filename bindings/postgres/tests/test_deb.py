"""The package beside Debian's own. Both are unpacked, and neither is installed."""

import re
import shutil
import subprocess
import unittest
from pathlib import Path

from cluster import CACHE, EVERYTHING_ON, Failed, Sandbox, wait_until

SETTINGS = {"fsync": "off", "autovacuum": "off", "max_prepared_transactions": 4}
WORK = """
    CREATE TABLE {0} AS SELECT generate_series(1, 5000) n;
    TRUNCATE {0}; INSERT INTO {0} SELECT generate_series(1, 5000);
    DELETE FROM {0} WHERE n > 100; VACUUM {0};
    CREATE TABLE doomed AS SELECT 1; DROP TABLE doomed;
    BEGIN; INSERT INTO {0} VALUES (1000); PREPARE TRANSACTION '{0}';
"""


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def package_in(folder):
    (package,) = (CACHE / folder).glob("postgresql-[0-9][0-9]_*.deb")
    return package


def programs_in(root):
    (programs,) = root.glob("usr/lib/postgresql/*/bin")
    return programs


class PackageTest(unittest.TestCase):
    def fields(self, name):
        return [output("dpkg-deb", "-f", package_in(each), name) for each in ("deb-stock", "deb")]

    def test_the_version_sorts_above_its_source_and_below_any_update(self):
        (description,) = (CACHE / "debian").glob("*.dsc")
        source = re.search(r"^Version: (\d.*)", description.read_text(), re.MULTILINE)[1]
        _, linked = self.fields("Version")
        stock = linked.partition("rescind")[0]
        self.assertRegex(stock, rf"^{re.escape(source)}(\+b\d+)?$")
        output("dpkg", "--compare-versions", linked, "gt", stock)
        next_revision = re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), stock)
        for update in (f"{stock}+b1", f"{stock}+deb99u1", next_revision):
            output("dpkg", "--compare-versions", linked, "lt", update)

    def test_it_takes_the_place_of_the_stock_package_and_needs_no_other(self):
        self.assertEqual(*self.fields("Package"))
        self.assertEqual(*self.fields("Provides"))
        stock, linked = (set(re.findall(r"(?:^|, )([^ ,]+)", f)) for f in self.fields("Depends"))
        self.assertIn("libc6", linked)
        self.assertLessEqual(linked, stock)

    def test_it_exports_all_that_the_stock_server_does(self):
        def symbols(name):
            server = programs_in(CACHE / "install" / name) / "postgres"
            return set(output("nm", "-Dj", "--defined-only", server).split())

        stock, linked = symbols("deb-stock"), symbols("deb-linked")
        self.assertIn("ReadBuffer", stock)
        self.assertEqual(stock - linked, set())
        self.assertEqual({name for name in linked if name.startswith("rescind_")}, set())


class ServerTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.sandbox = Sandbox()
        cls.addClassCleanup(cls.sandbox.close)
        cls.stock, cls.linked = (
            programs_in(cls.sandbox.copy_in(CACHE / "install" / name, name))
            for name in ("deb-stock", "deb-linked")
        )

    def tearDown(self):
        for server in self.sandbox.servers:
            server.remove()

    def restart(self, server, programs, mode="fast", settings=None):
        server.stop(mode)
        server.programs = programs
        server.start(settings)

    def assert_stock(self, server):
        with self.assertRaisesRegex(Failed, "unrecognized configuration parameter"):
            server.sql("SHOW rescind.version")

    def assert_serves_drops(self, server):
        self.assertGreater(int(server.sql("SHOW rescind.drops_served")), 0)
        self.assertEqual(server.sql("SHOW rescind.full_passes"), "0")

    def assert_finishes(self, server, table):
        """Commits what WORK left prepared."""
        total = f"SELECT sum(n) FROM {table}"
        self.assertEqual(server.sql(f"{total}; COMMIT PREPARED '{table}'; {total}"), "5050\n6050")

    def test_it_starts_a_stock_cluster(self):
        server = self.sandbox.server(self.stock, SETTINGS)
        self.assert_stock(server)
        server.sql(WORK.format("old"))
        self.restart(server, self.linked)
        manifest = (Path(__file__).parents[3] / "Cargo.toml").read_text()
        self.assertIn(f'\nversion = "{server.sql("SHOW rescind.version")}"\n', manifest)
        self.assert_finishes(server, "old")
        server.sql("TRUNCATE old")
        self.assert_serves_drops(server)

    def test_going_back_needs_only_the_stock_package(self):
        for mode in ("fast", "immediate"):
            with self.subTest(mode):
                server = self.sandbox.server(self.linked, {**SETTINGS, **EVERYTHING_ON})
                server.sql(WORK.format("t"))
                self.assert_serves_drops(server)
                self.restart(server, self.stock, mode)
                self.assert_stock(server)
                self.assert_finishes(server, "t")
                server.run("pg_amcheck", "--install-missing", "--heapallindexed", "postgres")

    def stream(self, primary_programs, standby_programs):
        primary = self.sandbox.server(primary_programs, SETTINGS)
        # Replay probes for the blocks of a table whose size it knows, and asks rescind otherwise.
        primary.sql("CREATE TABLE early AS SELECT 1")
        standby = primary.standby(standby_programs, {})
        primary.sql(f"TRUNCATE early; {WORK.format('t')}")
        standby.catch_up_with(primary)
        self.assertEqual(primary.sql("SELECT state FROM pg_stat_replication"), "streaming")
        standby.promote()
        self.assertEqual(standby.sql("SELECT count(*) FROM early"), "0")
        self.assert_finishes(standby, "t")
        return primary, standby

    def test_it_streams_to_a_stock_standby(self):
        primary, standby = self.stream(self.linked, self.stock)
        self.assert_serves_drops(primary)
        self.assert_stock(standby)

    def test_it_streams_from_a_stock_primary(self):
        primary, standby = self.stream(self.stock, self.linked)
        self.assert_stock(primary)
        self.assert_serves_drops(standby)

    def test_it_runs_extensions_that_debian_built(self):
        cron = {"shared_preload_libraries": "pg_cron", "cron.use_background_workers": "on"}
        server = self.sandbox.server(self.stock, {**SETTINGS, **cron})
        server.sql("""CREATE EXTENSION pg_cron; CREATE EXTENSION pg_repack;
            CREATE TABLE queue AS SELECT 1; CREATE TABLE t (n int PRIMARY KEY);
            INSERT INTO t SELECT generate_series(1, 9000); DELETE FROM t WHERE n < 9000""")
        server.sql("SELECT cron.schedule('* * * * *', 'TRUNCATE queue')")
        server.sql("UPDATE cron.job SET active = false")
        self.restart(server, self.linked)
        server.sql("UPDATE cron.job SET active = true")

        server.run("pg_repack", "--table=t", "postgres")
        self.assertEqual(server.sql("SELECT n, pg_relation_size('t') FROM t"), "9000|8192")
        self.assert_serves_drops(server)
        emptied = "SELECT count(*) = 0 FROM queue"
        wait_until(lambda: server.sql(f"SELECT pg_sleep(0.5); {emptied}") == "t", "cron runs", 300)

    def test_it_loads_the_contrib_of_both_packages(self):
        # The server finds its modules relative to itself.
        mixed = programs_in(self.sandbox.copy_in(CACHE / "install/deb-linked", "deb-mixed"))
        shutil.rmtree(mixed.parent / "lib")
        shutil.copytree(self.stock.parent / "lib", mixed.parent / "lib")
        for programs in (self.linked, mixed):
            server = self.sandbox.server(programs, SETTINGS)
            modules = server.sql("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'")
            self.assertEqual(Path(modules), programs.parent / "lib")
            server.sql("CREATE DATABASE utf TEMPLATE template0 ENCODING 'UTF8'")
            names = server.sql("SELECT name FROM pg_available_extensions WHERE name <> 'pg_cron'")
            self.assertGreater(len(names.split()), 40)
            for name in names.split():
                server.sql(f'CREATE EXTENSION IF NOT EXISTS "{name}" CASCADE', "utf")
            self.assertEqual(server.sql("SELECT 'a=>1'::hstore -> 'a'", "utf"), "1")
            server.sql("CREATE TABLE t AS SELECT 1; TRUNCATE t")
            self.assert_serves_drops(server)

    def test_it_compiles_queries_as_the_stock_server_does(self):
        costs = {f"jit_{step}above_cost": 0 for step in ("", "inline_", "optimize_")}
        server = self.sandbox.server(self.stock, SETTINGS)
        if server.sql("SELECT pg_jit_available()") != "t":
            self.skipTest("Debian's server package has no JIT here")
        self.restart(server, self.linked, settings=costs)
        query = "SELECT sum(n * 2) FROM generate_series(1, 100) n"
        self.assertIn("Inlining true", server.sql(f"EXPLAIN ANALYZE {query}"))
        self.assertEqual(server.sql(query), "10100")
