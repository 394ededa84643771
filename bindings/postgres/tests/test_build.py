"""What the build makes, what it refuses, and that it leaves the machine's packages alone."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
import unittest
from pathlib import Path

from cluster import CACHE, Failed, Sandbox

BINDING = Path(__file__).parents[1]
COUNTERS = "SELECT name, setting FROM pg_settings WHERE name ~ '^rescind' AND context = 'internal'"

# Knows the source packages that lie in $MIRROR, and fetches those that have a tarball.
FAKE_APT = r"""#!/bin/sh
echo "$*" >>"$MIRROR/calls"
for last; do :; done
case " $* " in
*" indextargets "*) echo 'deb-src file:/nowhere suite main' ;;
*" policy "*) echo "  Candidate: $(cat "$MIRROR/candidate")" ;;
*" build-dep "*) ! cat "$MIRROR/unmet" 2>/dev/null ;;
*" showsrc "*) ls "$MIRROR/versions" | sed 's/^/Version: /' ;;
*" source "*)
    cp "$MIRROR/versions/${last#*=}"/* . 2>/dev/null || { echo 'E: 404' >&2; exit 100; } ;;
esac
"""


class ScriptTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.cache = self.folder / "cache"
        (self.folder / "calls").touch()
        for name in ("apt-get", "apt-cache"):
            self.fake(name, FAKE_APT)

    def fake(self, program, script):
        (self.folder / program).write_text(script)
        (self.folder / program).chmod(0o755)

    def call(self, *command):
        variables = {"PATH": f"{self.folder}:{os.environ['PATH']}", "MIRROR": str(self.folder)}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    def make(self, *arguments):
        return self.call("make", "-C", BINDING.parents[1], f"PG_CACHE={self.cache}", *arguments)

    def offer(self, version, *, can_be_fetched=True):
        (folder := self.folder / "versions" / version).mkdir(parents=True)
        if can_be_fetched:
            with tarfile.open(folder / "postgresql-15_15.orig.tar.gz", "w:gz") as archive:
                member = tarfile.TarInfo("top/version")
                member.size = len(version)
                archive.addfile(member, io.BytesIO(version.encode()))

    def fetch(self, *arguments):
        return self.call(BINDING / "server/fetch_source.sh", self.cache, "15", *arguments)

    def test_a_missing_package_is_named_and_not_installed(self):
        self.fake("dpkg-query", '#!/bin/sh\ncase "$*" in *lz4*) ;; *) echo installed ;; esac\n')
        done = self.make("postgres")
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("Run: sudo apt-get install liblz4-dev\n", done.stderr)
        self.assertNotIn("install", (self.folder / "calls").read_text())
        self.assertEqual(self.make("postgres-packages", "PG_CONFIGURE=--without-lz4").returncode, 0)

    def test_an_unknown_or_contradicted_major_version(self):
        self.assertIn("must be one of: 15 17 18", self.make("postgres", "PG_MAJOR=14").stderr)
        source = CACHE / "source"
        other = 18 if "PACKAGE_VERSION='17" in (source / "configure").read_text() else 17
        done = self.make("postgres", f"PG_MAJOR={other}", f"PG_SOURCE={source}")
        self.assertRegex(done.stderr, rf"PG_MAJOR is {other}, but .* is PostgreSQL \d+")
        self.assertFalse(self.cache.exists())

    @unittest.skipUnless(shutil.which("dpkg"), "dpkg compares the versions")
    def test_the_source_is_the_one_that_apt_would_install(self):
        for version in ("15.9-1", "15.10-1", "15.11-1"):
            self.offer(version)
        self.assertEqual(self.fetch("15.10-1").stderr, "")
        self.assertEqual((self.cache / "source/version").read_text(), "15.10-1")
        self.assertFalse((self.cache / "debian/older").exists())

    @unittest.skipUnless(shutil.which("dpkg"), "dpkg compares the versions")
    def test_an_older_source_is_taken_only_when_asked_for(self):
        self.offer("15.10-1", can_be_fetched=False)
        self.offer("15.9-1")
        self.offer("15.8-1")
        refused = self.fetch("15.10-1")
        self.assertEqual(refused.returncode, 1)
        self.assertIn("15.10-1 cannot be fetched: E: 404", refused.stderr)
        self.assertIn("PG_ALLOW_OLDER=1", refused.stderr)
        self.assertFalse((self.cache / "source").exists())
        self.assertIn("older than 15.10-1", self.fetch("15.10-1", "allow-older").stderr)
        self.assertEqual((self.cache / "source/version").read_text(), "15.9-1")
        self.assertEqual((self.cache / "debian/older").read_text(), "15.9-1\n")

    def make_but_do_not_compile(self, goal, candidate, *variables):
        (self.folder / "candidate").write_text(candidate)
        self.fake("dpkg-query", "#!/bin/sh\necho installed\n")
        skipped = [f"--old-file={self.cache}/{name}.stamp" for name in ("linked", "deb")]
        return self.make(f"{self.cache}/source.stamp", goal, "PYTHON=true", *skipped, *variables)

    def fetches(self):
        return (self.folder / "calls").read_text().count("--download-only")

    @unittest.skipUnless(shutil.which("dpkg"), "dpkg compares the versions")
    def test_an_older_server_is_built_with_a_warning_and_an_older_package_when_asked_for(self):
        self.offer("15.10-1", can_be_fetched=False)
        self.offer("15.9-1")
        warning = "15.10-1 could not be fetched. This is the older 15.9-1"
        for goal, *variables in (["postgres"], ["postgres"], ["postgres-deb", "PG_ALLOW_OLDER=1"]):
            done = self.make_but_do_not_compile(goal, "15.10-1", *variables)
            self.assertEqual(done.returncode, 0, done.stderr)
            self.assertIn(warning, done.stderr)
            self.assertEqual(self.fetches(), 2)

        refused = self.make_but_do_not_compile("postgres-deb", "15.10-1")
        self.assertNotEqual(refused.returncode, 0)
        self.assertIn("Pass PG_ALLOW_OLDER=1", refused.stderr)
        self.assertEqual((self.cache / "source/version").read_text(), "15.9-1")
        self.assertTrue((self.cache / "source.stamp").exists())

        shutil.rmtree(self.folder / "versions/15.10-1")
        self.offer("15.10-1")
        self.assertEqual(self.make_but_do_not_compile("postgres-deb", "15.10-1").stderr, "")
        self.assertEqual((self.cache / "source/version").read_text(), "15.10-1")

    @unittest.skipUnless(shutil.which("dpkg"), "dpkg compares the versions")
    def test_a_rebuilt_package_is_not_newer_than_its_source(self):
        self.offer("15.10-1")
        for candidate in ("15.10-1rescind0.1.0", "15.10-1+b2", "15.10-1+b2rescind0.1.0"):
            done = self.make_but_do_not_compile("postgres-deb", candidate)
            self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertEqual(self.fetches(), 1)

    def test_a_package_is_not_built_from_another_tree(self):
        done = self.make("postgres-deb", f"PG_SOURCE={CACHE / 'source'}")
        self.assertIn("not from PG_SOURCE", done.stderr)
        self.assertFalse(self.cache.exists())

    @unittest.skipUnless(shutil.which("dpkg-source"), "dpkg-source unpacks the package")
    def test_missing_build_dependencies_are_named_and_not_installed(self):
        (packaging := self.cache / "debian/sample/debian").mkdir(parents=True)
        (packaging / "control").write_text(
            "Source: sample\nBuild-Depends: absent (>= 2), only-for-tests <!nocheck>\n\n"
            "Package: sample\nArchitecture: any\n"
        )
        (packaging / "changelog").write_text(
            "sample (1) UNRELEASED; urgency=low\n\n  * A sample.\n\n"
            " -- Test <test@localhost>  Thu, 01 Jan 2026 00:00:00 +0000\n"
        )
        pack = ["dpkg-source", "--format=3.0 (native)", "--build", "sample"]
        subprocess.run(pack, cwd=self.cache / "debian", check=True, capture_output=True)
        build = (BINDING / "server/build_deb.sh", self.cache, "archive", "1", "")

        done = self.call(*build)
        self.assertEqual(done.returncode, 1)
        self.assertIn("absent (>= 2)\n", done.stderr)
        self.assertNotIn("only-for-tests", done.stderr)
        self.assertRegex(done.stderr, r"Run: sudo apt-get build-dep .*/sample_1\.dsc\n")

        (self.folder / "unmet").write_text(" builddeps : Depends: absent but it is unknown\n")
        self.assertIn("this release of Debian:\n    absent but", self.call(*build).stderr)
        for call in (self.folder / "calls").read_text().splitlines():
            self.assertIn("--simulate", call)


class ServerTest(unittest.TestCase):
    def setUp(self):
        self.sandbox = Sandbox()
        self.addCleanup(self.sandbox.close)
        self.stock, self.linked = map(self.sandbox.build, ("stock", "linked"))

    def restart(self, server, programs):
        server.stop()
        server.programs = programs
        server.start()

    def test_only_a_linked_server_reports_and_a_stock_cluster_needs_no_change(self):
        server = self.sandbox.server(self.stock, {"fsync": "off", "autovacuum": "off"})
        with self.assertRaisesRegex(Failed, "unrecognized configuration parameter"):
            server.sql("SHOW rescind.version")

        self.restart(server, self.linked)
        version = server.sql("SHOW rescind.version")
        self.assertIn(f'\nversion = "{version}"\n', (BINDING.parents[1] / "Cargo.toml").read_text())
        server.sql("CREATE TABLE t AS SELECT 1; TRUNCATE t; CREATE ROLE watcher")
        rows = server.sql(f"SET ROLE watcher; {COUNTERS}")
        counts = {"drops_served": "1", "flushes_served": "0", "buffers_found": "1"}
        expected = {**counts, "full_passes": "0", "version": version}
        self.assertEqual(set(rows.split()), {f"rescind.{k}|{v}" for k, v in expected.items()})
        for statement in ("SET rescind.version = 1", "ALTER SYSTEM SET rescind.drops_served = 1"):
            with self.assertRaisesRegex(Failed, "cannot be changed"):
                server.sql(statement)
        self.assertEqual(server.run("postgres", "-C", "rescind.version"), version)

        self.restart(server, self.stock)
        self.assertEqual(server.sql(f"{COUNTERS}; SELECT count(*) FROM t"), "0")

    def test_the_build_is_complete(self):
        server = self.sandbox.server(self.linked, {"fsync": "off"})
        self.assertEqual(server.sql("SHOW ssl_library"), "OpenSSL")
        methods = server.sql("SELECT enumvals FROM pg_settings WHERE name = 'wal_compression'")
        self.assertIn("lz4,zstd", methods)
        server.sql("CREATE DATABASE utf TEMPLATE template0 ENCODING 'UTF8'")
        self.assertEqual(server.sql("SELECT 'a' < 'B' COLLATE \"en-x-icu\"", "utf"), "t")
        server.run("pg_dump", "-Z9", "-f", server.folder / "dump.gz")
        self.assertEqual((server.folder / "dump.gz").read_bytes()[:2], b"\x1f\x8b")
        self.assertIn("-lreadline", server.run("pg_config", "--libs"))

        # The others need a language that only PG_CONFIGURE adds.
        names = {path.stem for path in (CACHE / "source/contrib").glob("*/*.control")}
        names = {name for name in names if "plperl" not in name and "plpython" not in name}
        self.assertGreater(len(names), 40)
        server.sql("".join(f'CREATE EXTENSION IF NOT EXISTS "{n}" CASCADE;' for n in names), "utf")
        self.assertLessEqual(
            names, {*server.sql("SELECT extname FROM pg_extension", "utf").split()}
        )
