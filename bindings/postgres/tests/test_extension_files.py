"""The extension's files follow commits, rollbacks, savepoints and other sessions."""

import random
import re
from pathlib import Path

from cluster import Failed
from tests.extension_case import ExtensionCase, add, tree

BEFORE = """
    SELECT rescind.create(name, 'old', '644')
    FROM unnest('{replaced,written,cut,mode,moved,gone,linked,marked}'::text[]) name;
    SELECT rescind.mkdir('empty'), rescind.setxattr('marked', 'user.old', '1');"""
EVERY_CHANGE = """
    SELECT rescind.mkdir('d'), rescind.create('d/new', 'new', '640'),
        rescind.replace('replaced', 'other'), rescind.write('written', 2, 'der'),
        rescind.truncate('cut', 1), rescind.chmod('mode', '400'),
        rescind.chown('mode', gid => (rescind.stat('mode')).gid),
        rescind.rename('moved', 'd/moved'), rescind.unlink('gone'), rescind.rmdir('empty'),
        rescind.symlink('d/new', 'soft'), rescind.link('linked', 'hard'),
        rescind.setxattr('marked', 'user.new', '2'), rescind.removexattr('marked', 'user.old');"""
AFTER = {
    "d": (None, 0o700, {}),
    "d/new": (b"new", 0o640, {}),
    "d/moved": (b"old", 0o644, {}),
    "replaced": (b"other", 0o644, {}),
    "written": (b"older", 0o644, {}),
    "cut": (b"o", 0o644, {}),
    "mode": (b"old", 0o400, {}),
    "soft": "d/new",
    "linked": (b"old", 0o644, {}),
    "hard": (b"old", 0o644, {}),
    "marked": (b"old", 0o644, {"user.new": b"2"}),
}

BREAK_THE_LOG = """BEGIN; SELECT rescind.create('to map the log');
    SET interrupter.break_log_at = 'after abort'; ROLLBACK;"""


class FilesTest(ExtensionCase):
    def test_every_change_follows_every_ending(self):
        self.sql(BEFORE)
        before = tree(self.root)
        for script in [
            f"BEGIN; {EVERY_CHANGE} ROLLBACK",
            f"BEGIN; SAVEPOINT s; {EVERY_CHANGE} ROLLBACK TO s; COMMIT",
            f"BEGIN; {EVERY_CHANGE} PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p'",
            f"DO $$BEGIN {EVERY_CHANGE.replace('SELECT', 'PERFORM')} RAISE 'no';"
            " EXCEPTION WHEN raise_exception THEN END$$",
        ]:
            self.assertEqual(self.sql(script).strip("|\n"), "")
            self.assertEqual(tree(self.root), before, script)
        self.refused(f"BEGIN; {EVERY_CHANGE} SELECT 1 / 0", "division by zero")
        self.eventually(lambda: self.sql("TABLE rescind.unfinished") == "")
        self.assertEqual(tree(self.root), before)
        self.sql(EVERY_CHANGE)
        self.assertEqual(tree(self.root), AFTER)

    def test_a_tree_is_removed_in_one_move(self):
        self.sql("""SELECT rescind.mkdir('tree'), rescind.mkdir('tree/inner');
            SELECT count(rescind.create('tree/inner/' || n)) FROM generate_series(1, 300) n""")
        before, inode = tree(self.root), (self.root / "tree/inner/7").stat().st_ino
        session = self.session()
        session.sql("BEGIN; SELECT rescind.rmtree('tree')")
        self.assertEqual(self.sql("SELECT records FROM rescind.unfinished"), "1")
        self.assertEqual(tree(self.root), {})
        session.sql("ROLLBACK")
        self.assertEqual(tree(self.root), before)
        self.assertEqual((self.root / "tree/inner/7").stat().st_ino, inode)
        self.refused("SELECT rescind.rmtree('.')", "rescind: ")
        self.refused("SELECT rescind.rmtree('missing')", "No such file")
        self.sql(f"BEGIN; SELECT rescind.rmtree('tree'); {add('tree')} COMMIT")
        self.assert_agree("tree")

    def test_the_manuals_example(self):
        for page in ("docs/postgres.md", "README.md"):
            text = (Path(__file__).parents[3] / page).read_text()
            example = re.search(r"```sql\n(.*?)```", text, re.DOTALL)[1]
            self.assertEqual(self.sql(f"DROP EXTENSION rescind_files; {example}"), "paid")
            self.sql("SELECT rescind.unlink('17.txt')")

    def test_reads(self):
        self.sql(BEFORE + EVERY_CHANGE)
        for query, answer in [
            ("encode(rescind.read('soft'), 'escape')", "new"),
            ("encode(rescind.read('d/../written', 1, 3), 'escape')", "lde"),
            ("length(rescind.read('written', 9223372036854775807))", "0"),
            ("type, size_bytes, mode, links, target FROM rescind.stat('hard')", "file|3|644|2|"),
            ("type, target FROM rescind.stat('soft')", "symlink|d/new"),
            ("type, now() - modified < '1 hour' FROM rescind.stat('d')", "directory|t"),
            ("rescind.stat('gone') IS NULL, rescind.stat('cut/x') IS NULL", "t|t"),
            ("rescind.listdir('d') ORDER BY 1", "moved\nnew"),
            ("count(*) FROM rescind.listdir('d/..') name WHERE name LIKE '.%'", "0"),
            ("rescind.getxattr('marked', 'user.new')", r"\x32"),
            ("rescind.getxattr('marked', 'user.old') IS NULL", "t"),
        ]:
            self.assertEqual(self.sql(f"SELECT {query}"), answer, query)

    def test_reads_follow_links_and_dots_with_no_openat2(self):
        self.sql("SELECT rescind.mkdir('d'), rescind.mkdir('d/e'), rescind.create('d/f', 'x')")
        links = {"deep": "d/e", "d/e/up": "../f", "loop": "loop", "d/out": "../../nothing"}
        for path, target in links.items():
            self.sql(f"SELECT rescind.symlink('{target}', '{path}')")
        session = "SET interrupter.forbid_openat2 = on;"
        for path in ("d/f", "deep/up", "deep/../f", "./d//e/.././f", "d/../deep/up"):
            self.assertEqual(self.sql(f"{session} SELECT rescind.read('{path}')"), "\\x78", path)
        types = "SELECT (rescind.stat('deep')).type <> (rescind.stat('deep/')).type"
        self.assertEqual(self.sql(f"{session} {types}"), "t")
        for path, cause in (("d/f/", "Not a directory"), ("loop", "links"), ("d/out", "outside")):
            self.refused(f"{session} SELECT rescind.read('{path}')", cause)

    def test_savepoints_match_the_table(self):
        chance, script = random.Random(7), []
        for round_ in range(40):
            script.append("BEGIN;")
            depth = 0
            for step in range(25):
                action, which = chance.randrange(5), chance.randrange(depth or 1)
                if action < 2:
                    script.append(f"SAVEPOINT s{depth};")
                    depth += 1
                elif action == 2 and depth:
                    verb, depth = chance.choice([("RELEASE", which), ("ROLLBACK TO", which + 1)])
                    script.append(f"{verb} s{which};")
                else:
                    script.append(add(f"f{round_}-{step}"))
            prepared = (
                f"PREPARE TRANSACTION 'p'; {chance.choice(['COMMIT', 'ROLLBACK'])} PREPARED 'p'"
            )
            script.append(chance.choice(["COMMIT", "COMMIT", "ROLLBACK", prepared]) + ";")
        self.sql("\n".join(script))
        kept = self.sql("SELECT name FROM t").split()
        self.assertGreater(len(kept), 50)
        self.assertEqual(self.names_on_disk(), set(kept))

    def test_exception_blocks_and_procedures(self):
        self.sql("""DO $$BEGIN FOR n IN 1..6 LOOP
            BEGIN
                INSERT INTO t VALUES (n); PERFORM rescind.create(n::text);
                IF n % 2 = 0 THEN PERFORM rescind.create('1'); END IF;
            EXCEPTION WHEN duplicate_file THEN END;
            IF n = 3 THEN ROLLBACK; ELSE COMMIT; END IF;
        END LOOP; END$$""")
        self.assert_agree("1", "5")

    def test_the_threshold_chooses_and_reads_settle(self):
        self.hold_worker()
        work = "BEGIN; SELECT rescind.create(n::text) FROM generate_series(1, 20) n; ROLLBACK"
        self.sql(work)
        self.assertEqual(self.names_on_disk(), set())
        self.sql(f"SET rescind_files.inline_undo_records = 19; {work}")
        self.assertEqual(len(self.names_on_disk()), 20)
        self.assertEqual(self.sql("SELECT phase, records FROM rescind.unfinished"), "aborted|20")
        self.assertEqual(self.sql("SELECT rescind.stat('1') IS NULL"), "t")
        self.refused("SELECT rescind.read('2')", "No such file")
        self.refused("SELECT rescind.getxattr('3', 'user.a')", "No such file")
        self.assertEqual(len(self.names_on_disk()), 17)
        self.assert_agree()

    def test_the_worker_drains(self):
        self.sql(f"SET rescind_files.inline_undo_records = 0; BEGIN; {add('a')} ROLLBACK")
        self.eventually(lambda: not self.names_on_disk())

    def test_commit_prepared_resolves_before_it_returns(self):
        self.hold_worker()
        xid = self.sql(f"BEGIN; {add('a')} SELECT pg_current_xact_id(); PREPARE TRANSACTION 'p'")
        self.assertEqual(self.sql("SELECT xid, phase FROM rescind.unfinished"), f"{xid}|prepared")
        self.refused(f"BEGIN; {add('b')} PREPARE TRANSACTION 'p'", "already in use")
        self.assertEqual(self.names_on_disk(), {"a"})
        self.assertEqual(self.sql("COMMIT PREPARED 'p'; TABLE rescind.unfinished"), "")
        self.assert_agree("a")

    def test_a_serialization_failure_after_the_store_prepared(self):
        self.hold_worker()
        first, second = self.session(), self.session()
        for session, name in [(first, "a"), (second, "b")]:
            session.sql(f"BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE t; {add(name)}")
        first.sql("COMMIT")
        with self.assertRaisesRegex(Failed, "during commit attempt"):
            second.sql("COMMIT")
        self.assertEqual(self.names_on_disk(), {"a"})
        self.assert_agree("a")

    def test_a_conflict_waits_like_a_row_lock(self):
        first, second = self.session(), self.session()
        first.sql("BEGIN; SELECT rescind.create('a')")
        self.refused("SET lock_timeout = 20; SELECT rescind.unlink('a')", "lock timeout")
        self.refused("SET statement_timeout = 200; SELECT rescind.unlink('a')", "statement timeout")
        second.send(add("a"))
        self.wait_for_a_lock_wait()
        first.sql("PREPARE TRANSACTION 'p'")
        self.refused("SET lock_timeout = 20; SELECT rescind.unlink('a')", "lock timeout")
        first.sql("ROLLBACK PREPARED 'p'")
        second.receive()
        self.assert_agree("a")

    def test_a_deadlock_is_found(self):
        first, second = self.session(), self.session()
        first.sql(f"SET deadlock_timeout = '1h'; BEGIN; {add('a')}")
        second.sql(f"BEGIN; {add('b')}")
        first.send(f"{add('b')} COMMIT")
        self.wait_for_a_lock_wait()
        with self.assertRaisesRegex(Failed, "deadlock detected"):
            second.sql(add("a"))
        first.receive()
        self.assert_agree("a", "b")

    def test_whoever_sees_the_row_may_change_the_file(self):
        self.hold_worker()
        first, second = self.session(), self.session()
        first.send(f"BEGIN; {add('a')} SET LOCAL interrupter.pause_at = 'before commit'; COMMIT")
        self.wait_for_sql("TABLE t", "a")
        self.assertEqual(self.sql("SELECT phase FROM rescind.unfinished"), "prepared")
        second.send("SELECT rescind.rename('a', 'b'); UPDATE t SET name = 'b'")
        self.wait_for_a_lock_wait()
        # A read resolves the transaction first, and its owner must take that calmly.
        self.sql("SELECT rescind.stat('a')")
        (self.server.data / "resume").touch()
        self.assertEqual((first.receive(), second.receive()), ("", ""))
        self.assert_agree("b")

    def test_a_failed_sync_in_commit_leaves_files_and_tables_agreeing(self):
        self.hold_worker()
        self.refused(f"{BREAK_THE_LOG} BEGIN; {add('a')} COMMIT", "a sync failed")
        self.assert_agree()
        # Only a commit that has an old file to free syncs the store's log.
        replace = "SELECT rescind.unlink('b'), rescind.create('b');"
        breaking = "SET LOCAL interrupter.break_log_at = 'before commit';"
        output = self.sql(f"{add('b')} BEGIN; {replace} {breaking} COMMIT")
        self.assertRegex(output, "WARNING: .*a sync failed")
        self.assert_agree("b")

    def test_other_connections_go_on_after_a_failed_sync(self):
        idle, busy = self.session(), self.session()
        idle.sql(add("a"))
        busy.sql(f"BEGIN; {add('b')}")
        self.refused(f"{BREAK_THE_LOG} BEGIN; {add('c')} COMMIT", "a sync failed")
        idle.sql(add("d"))
        busy.sql("ROLLBACK")
        idle.sql(add("b"))
        busy.sql(add("e"))
        self.assert_agree("a", "b", "d", "e")

    def test_many_sessions_on_few_files(self):
        script = self.sandbox.root() / "script"
        script.write_text("""\\set n random(1, 3)
            \\set keep random(0, 3)
            SET rescind_files.inline_undo_records = :keep;
            BEGIN;
            SELECT rescind.chmod(:n::text, '600');
            SELECT rescind.write(:n::text, (rescind.stat(:n::text)).size_bytes, 'x');
            INSERT INTO t VALUES (:n);
            \\if :keep > 1
                COMMIT;
            \\else
                ROLLBACK;
            \\endif""")
        self.sql("SELECT rescind.create(n::text) FROM generate_series(1, 3) n")
        self.server.run("pgbench", "-n", "-c4", "-t100", "--random-seed=1", "-f", script)
        sizes = "SELECT count(*) = length(rescind.read(name)) FROM t GROUP BY name"
        self.assertEqual(self.sql(sizes), "t\nt\nt")

    def test_reads_see_a_replaced_file_whole(self):
        script = self.sandbox.root() / "script"
        script.write_text("""\\if :client_id < 2
                SET rescind_files.inline_undo_records = :client_id;
                BEGIN; SELECT rescind.replace('a', 'new'); ROLLBACK;
                SELECT rescind.replace('a', 'old');
            \\else
                SELECT 1 / (rescind.read('a') IN ('old', 'new'))::int FROM generate_series(1, 100);
            \\endif""")
        self.sql("SELECT rescind.create('a', 'old')")
        self.server.run("pgbench", "-n", "-c4", "-t100", "-f", script)
        self.assertEqual(self.sql("SELECT rescind.read('a') = 'old'"), "t")

    def spoil_undo(self, session):
        """Another program takes the name to which undo would return a file."""
        session.sql("SELECT rescind.unlink('a')")
        (self.root / "a").write_text("intruder")

    def test_failing_undo_warns_and_can_be_retried_or_abandoned(self):
        session = self.session()
        session.sql("SELECT rescind.create('a', 'old')")
        for cure, contents in [("rescind.drain()", "old"), ("rescind.abandon('a')", "intruder")]:
            session.sql("BEGIN")
            self.spoil_undo(session)
            self.assertIn("WARNING", session.sql("ROLLBACK"))
            self.wait_for_sql("SELECT phase FROM rescind.unfinished", "stuck")
            self.refused("SELECT rescind.read('a')", "rescind.abandon")
            self.refused("SELECT rescind.drain()", "rescind.abandon")
            if contents == "old":
                (self.root / "a").unlink()
            self.sql(f"SELECT {cure}")
            self.assertEqual(self.sql("SELECT encode(rescind.read('a'), 'escape')"), contents)
            self.wait_for_sql("TABLE rescind.unfinished", "")

    def test_a_failed_savepoint_rollback_warns_and_forbids_the_commit(self):
        session = self.session()
        session.sql(f"{add('a')} BEGIN; {add('b')} SAVEPOINT s")
        self.spoil_undo(session)
        self.assertIn("WARNING", session.sql("ROLLBACK TO s"))
        with self.assertRaisesRegex(Failed, "savepoint did not finish"):
            session.sql("COMMIT")
        (self.root / "a").unlink()
        self.assert_agree("a")
