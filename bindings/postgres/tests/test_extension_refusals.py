"""What the extension refuses, and that a refusal changes nothing."""

import os

from cluster import Failed
from tests.extension_case import ExtensionCase, add, tree


class RefusalsTest(ExtensionCase):
    def test_nothing_leaves_the_root_or_enters_the_store(self):
        outside = self.sandbox.root()
        (outside / "f").write_text("outside")
        self.sandbox.give(outside)
        self.sql(f"""SELECT rescind.symlink('{outside}', 'absolute'),
            rescind.symlink('../{outside.name}', 'relative'), rescind.symlink('.rescind', 'store'),
            rescind.symlink('../{outside.name}/f', 'file'),
            rescind.symlink('.rescind/lock', 'lock')""")
        before = tree(outside)
        through = [f"../{outside.name}/f", "absolute/f", "relative/f", "store/lock", ".rescind"]
        calls = ["read('{}')", "listdir('{}')", "getxattr('{}', 'user.a')", "write('{}', 0, 'x')"]
        cases = [call.format(path) for call in calls for path in [*through, "file", "lock"]]
        cases += [f"stat('{path}')" for path in [*through, "relative/", "store/"]]
        cases += [f"listdir('{path}')" for path in ["..", "absolute", "relative", "store"]]
        for case in cases:
            self.refused(f"\\set VERBOSITY sqlstate\nSELECT rescind.{case}", "42501")
        self.refused(f"SELECT rescind.read('{outside}/f')", "relative to the root")
        self.assertEqual(tree(outside), before)

    def test_bad_arguments(self):
        self.sql("SELECT rescind.create('a', 'old')")
        before = tree(self.root)
        os.mkfifo(self.root / "pipe")
        for call, message in [
            ("create('a')", "File exists"),
            ("create(NULL)", "may not be null"),
            ("replace('a', NULL)", "may not be null"),
            ("create('')", "No such file"),
            ("create(repeat('é', 5000))", "too long"),
            ("chmod('a', '999')", "octal"),
            ("chmod('a', 644)", "does not exist"),
            ("chown('a', -1)", "out of range"),
            ("write('a', -1, 'x')", "negative"),
            ("read('a', 0, -1)", "negative"),
            ("read('pipe')", "not a regular file"),
            ("listdir('a')", "Not a directory"),
            ("abandon('a')", "no undo is failing"),
        ]:
            self.refused(f"SELECT rescind.{call}", message)
        (self.root / "pipe").unlink()
        self.assertEqual(tree(self.root), before)
        os.truncate(self.root / "a", 1 << 31)
        self.refused("SELECT rescind.read('a')", "read it in parts")
        self.assertEqual(self.sql("SELECT rescind.read('a', 2147483647)"), r"\x00")

    def test_a_read_only_transaction_only_reads(self):
        self.sql(f"{add('a')} BEGIN READ ONLY; SELECT rescind.read('a')")
        for call in ("unlink('a')", "abandon('a')", "resolve('3', true)"):
            self.refused(f"BEGIN READ ONLY; SELECT rescind.{call}", "read-only transaction")
        self.assert_agree("a")

    def test_nothing_is_public_or_parallel(self):
        self.sql("CREATE ROLE guest; GRANT USAGE ON SCHEMA rescind TO guest")
        self.assertEqual(
            self.sql("""SELECT DISTINCT has_function_privilege('guest', oid, 'EXECUTE'), proparallel
                FROM pg_proc WHERE pronamespace = 'rescind'::regnamespace"""),
            "f|u",
        )
        self.refused("SET ROLE guest; TABLE rescind.unfinished", "permission denied")
        self.sql("GRANT ALL ON t TO guest; GRANT ALL ON FUNCTION rescind.create TO guest;")
        self.sql(f"SET ROLE guest; {add('a')}")
        self.assert_agree("a")

    def test_bad_roots(self):
        (self.root / "link").symlink_to(self.server.data / "base")
        for root, message in [
            (self.server.data / "base", "data directory"),
            (self.root / "link", "data directory"),
            (self.server.folder, "data directory"),
            (self.root / "missing", "No such file"),
            ("", "is not set"),
        ]:
            self.restart("fast", root=root)
            self.refused("SELECT rescind.create('a')", message)
        self.assertEqual(list(self.server.folder.rglob(".rescind")), [])
        with self.assertRaises(Failed):
            self.sql("ALTER SYSTEM SET rescind_files.root = 'relative'")

    def test_it_must_be_preloaded(self):
        self.server.stop()
        self.server.start({"shared_preload_libraries": ""})
        self.refused("SELECT rescind.create('a')", "shared_preload_libraries")
