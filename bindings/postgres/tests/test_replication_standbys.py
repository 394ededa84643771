"""A standby's files are what committed on the primary, before and after a failover."""

import os
import random
import re
import signal
import subprocess
from pathlib import Path

from cluster import Failed
from tests.extension_case import add, tree
from tests.replication_case import ReplicationCase, state
from tests.test_extension_crashes import STEPS, killed_at
from tests.test_extension_files import AFTER, BEFORE, EVERY_CHANGE


def many(count, call="create(n::text)"):
    return f"SELECT count(rescind.{call}) FROM generate_series(1, {count}) n;"


def follower_of(server):
    return server.process("rescind_files follower")


def spool(server):
    return os.listdir(server.root / ".rescind/postgres.spool")


def spares(server):
    return list((server.root / ".rescind/postgres.spares").iterdir())


class StandbyCase(ReplicationCase):
    def setUp(self):
        super().setUp()
        self.replica = self.standby()

    def hold_follower(self):
        """Stops the follower while it is idle, and returns what lets it go on."""
        self.assert_same(self.replica)
        pid = follower_of(self.replica)
        self.eventually(lambda: Path(f"/proc/{pid}/stat").read_text().split()[2] == "S")
        os.kill(pid, signal.SIGSTOP)
        return lambda: os.kill(pid, signal.SIGCONT)

    def fail_over(self):
        self.replica.catch_up_with(self.server)
        self.server.stop("immediate")
        self.replica.promote()


class ReplayTest(StandbyCase):
    def test_every_change_reaches_a_standby_and_its_cascade(self):
        cascade = self.standby(of=self.replica)
        self.sql(BEFORE)
        self.sql(f"BEGIN; {EVERY_CHANGE} ROLLBACK")
        self.assert_same(self.replica)
        self.sql(f"BEGIN; {EVERY_CHANGE} COMMIT")
        for each in (self.replica, cascade):
            self.assert_same(each)
            self.assertEqual(tree(each.root), AFTER)
            self.assertEqual(each.sql("SELECT links FROM rescind.stat('hard')"), "2")
            self.refused("SELECT rescind.create('c')", "during recovery", each)
            self.eventually(lambda each=each: spool(each) == [])

    def test_a_tree_is_removed_in_one_move(self):
        fill = "create('tree/inner/' || n)"
        self.sql(f"SELECT rescind.mkdir('tree'), rescind.mkdir('tree/inner'); {many(50, fill)}")
        removal = "BEGIN; SELECT rescind.rmtree('tree'); SELECT records FROM rescind.unfinished;"
        self.assertEqual(self.sql(f"{removal} ROLLBACK"), "1")
        self.assert_same(self.replica)
        self.assertEqual(len(tree(self.replica.root)), 52)
        self.sql(f"{removal} {add('tree')} COMMIT")
        self.assert_same(self.replica)
        self.assert_agree(self.replica, "tree")

    def test_savepoints_before_and_after_a_piece_is_logged(self):
        large = "SELECT rescind.create('{}', repeat('x', 700000)::bytea);"
        self.sql(f"""BEGIN; {add("a")} SAVEPOINT s; {add("b")} ROLLBACK TO s; {large.format("c")}
            SAVEPOINT t; {add("d")} RELEASE t; ROLLBACK TO s; {add("e")} COMMIT;
            BEGIN; SAVEPOINT s; {large.format("f")} ROLLBACK TO s; COMMIT;
            DO $$BEGIN PERFORM rescind.create('g'), rescind.create('a');
            EXCEPTION WHEN duplicate_file THEN END$$""")
        self.assert_same(self.replica)
        self.assert_agree(self.replica, "a", "e")

    def test_a_read_waits_for_the_files_of_the_rows_that_it_sees(self):
        release = self.hold_follower()
        try:
            self.sql(add("a"))
            self.replica.catch_up_with(self.server)
            self.assertEqual(self.replica.sql("TABLE t"), "a")
            query = "SET statement_timeout = 200; SELECT rescind.read(name) FROM t"
            self.refused(query, "statement timeout", self.replica)
            lags = "SELECT lsn < pg_last_wal_replay_lsn() FROM rescind.replication"
            self.assertEqual(self.replica.sql(lags), "t")
        finally:
            release()
        self.assert_agree(self.replica, "a")
        end = self.server.flushed_position()
        self.replica.catch_up_with(self.server)
        self.assertEqual(self.replica.sql(f"SELECT lsn >= '{end}' FROM rescind.replication"), "t")

    def test_a_link_that_changes_before_the_commit_does_not_mislead(self):
        self.sql(f"""SELECT rescind.mkdir('old'), rescind.mkdir('new'), rescind.mkdir('via'),
            rescind.symlink('old', 'now'), rescind.symlink('{self.server.root}//old', 'whole')""")
        session = self.session()
        session.sql("""BEGIN; SELECT rescind.create('now/a'), rescind.create('via/../old/b'),
            rescind.create('whole/c'), rescind.write('now/a', 0, 'text')""")
        self.sql(
            "SELECT rescind.unlink('now'), rescind.symlink('new', 'now'), rescind.rmdir('via')"
        )
        session.sql("COMMIT")
        self.assert_same(self.replica)
        self.assertEqual(sorted(os.listdir(self.replica.root / "old")), ["a", "b", "c"])

    def test_a_link_that_changes_during_the_operation_fails_it(self):
        self.sql("SELECT rescind.mkdir('old'), rescind.mkdir('new'), rescind.symlink('old', 'now')")
        mover, writer = self.session(), self.session()
        mover.sql("BEGIN; SELECT rescind.unlink('now'), rescind.symlink('new', 'now')")
        writer.send("SELECT rescind.create('now/a')")
        self.eventually(lambda: self.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1")
        mover.sql("ROLLBACK")
        with self.assertRaisesRegex(Failed, "changed during the operation"):
            writer.receive()
        self.assert_same(self.replica)

    def test_random_changes_that_are_replayed_as_one_batch(self):
        """Few names, so that most changes depend on others, also through links."""
        calls = [
            *("create({p}, {d})", "replace({p}, {d})", "write({p}, {n}, {d})", "unlink({p})"),
            *("truncate({p}, {n})", "chmod({p}, '7{n}0')", "rename({p}, {q})", "link({p}, {q})"),
            *("mkdir({p})", "mkdir({p})", "rmdir({p})", "symlink({q}, {p})", "chown({p})"),
            "rmtree({p})",
            *("setxattr({p}, 'user.a', {d})", "removexattr({p}, 'user.a')", "rename({p}, {p})"),
        ]
        draw = random.Random(1)

        def path():
            return repr("/".join(draw.choices("abcde", k=draw.choice((1, 1, 2, 2, 3)))))

        def attempt():
            data = repr("x" * draw.randrange(9))
            call = draw.choice(calls).format(p=path(), q=path(), d=data, n=draw.randrange(8))
            return f"BEGIN PERFORM rescind.{call}; EXCEPTION WHEN OTHERS THEN END;"

        for _ in range(6):
            release = self.hold_follower()
            try:
                blocks = ("".join(attempt() for _ in range(5)) for _ in range(200))
                self.sql("".join(f"DO $$BEGIN {block} END$$;" for block in blocks))
                self.replica.catch_up_with(self.server)
            finally:
                release()
            self.assert_same(self.replica)
        self.assertGreater(len(tree(self.replica.root)), 4)
        self.assertNotIn("in a batch", self.replica.log())

    def test_of_a_run_of_replacements_only_the_last_is_written(self):
        def written_bytes():
            counts = Path(f"/proc/{follower_of(self.replica)}/io").read_text()
            return int(re.search(r"wchar: (\d+)", counts)[1])

        step = """SELECT rescind.write('log', {0}, '{0}'),
            rescind.replace('state', repeat('{0}', 20000)::bytea);"""
        run = "".join(map(step.format, range(10, 50)))
        self.sql("SELECT rescind.create('log'), rescind.create('state', 'first', '640')")
        release, before = self.hold_follower(), written_bytes()
        try:
            self.sql(f"""{run} SELECT rescind.link('state', 'kept'), rescind.truncate('log', 3);
                SELECT rescind.replace('state', 'new'), rescind.rename('state', 'moved'); {run}""")
            self.replica.catch_up_with(self.server)
        finally:
            release()
        self.assert_same(self.replica)
        self.assertLess(written_bytes() - before, 80 * 40000 * 2 // 3)
        self.assertNotIn("in a batch", self.replica.log())

    def test_the_spools_files_are_used_again_and_then_given_back(self):
        def reuses_a_file():
            self.sql("SELECT rescind.replace('long', repeat('leftover', 999)::bytea)")
            self.replica.catch_up_with(self.server)
            self.eventually(lambda: not spool(self.replica))
            self.sql("BEGIN; SELECT rescind.replace('short', 'new'); PREPARE TRANSACTION 'p'")
            self.replica.catch_up_with(self.server)
            (name,) = spool(self.replica)
            stream = (self.replica.root / ".rescind/postgres.spool" / name).read_bytes()
            self.sql("COMMIT PREPARED 'p'")
            self.assert_same(self.replica)
            return b"leftover" in stream

        self.eventually(reuses_a_file)
        self.eventually(lambda: not spool(self.replica) and not spares(self.replica))

    def test_a_file_larger_than_a_wal_segment_takes_little_memory(self):
        def peak_mb():
            status = Path(f"/proc/{follower_of(self.replica)}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10

        self.sql("SELECT rescind.create('small')")
        self.assert_same(self.replica)
        before, data = peak_mb(), "repeat('0123456789{}', 5000000)::bytea"
        for call in (
            f"create('big', {data.format('a')}, '440')",
            "chmod('big', '640'), rescind.setxattr('big', 'user.a', 'kept')",
            f"replace('big', {data.format('b')})",
            f"replace('new', {data.format('c')})",
            f"write('big', 7, {data.format('d')})",
        ):
            self.sql(f"SELECT rescind.{call}")
            self.assert_same(self.replica)
        self.assertLess(peak_mb() - before, 30)

    def test_restarts_apply_nothing_twice_and_lose_no_first_piece(self):
        large = "SELECT rescind.write('a', {}, repeat('{}', 300000)::bytea);"
        session = self.session()
        self.sql(add("a"))
        session.sql(f"BEGIN; {large.format(0, 'x')}")
        self.sql(f"BEGIN; {add('p')} PREPARE TRANSACTION 'p'")
        self.restartpoint(self.replica)
        for step in (
            lambda: session.sql(f"{large.format(200000, 'y')} COMMIT"),
            lambda: self.sql("SELECT rescind.rename('a', 'b'), rescind.create('a')"),
            lambda: self.sql("COMMIT PREPARED 'p'; SELECT rescind.unlink('p')"),
        ):
            step()
            self.replica.catch_up_with(self.server)
            self.replica.sql("SELECT rescind.listdir()")
            self.replica.stop("immediate")
            self.replica.start()
        self.assert_same(self.replica)
        self.eventually(lambda: spool(self.replica) == [])

    def test_a_primary_that_is_killed_at_each_step(self):
        kept, ready = [], "ready to accept connections"
        for number, (step, ending, outcome) in enumerate(STEPS):
            starts = self.server.log().count(ready)
            self.refused(killed_at(step, add(f"f{number}"), ending), "closed the connection")
            self.eventually(lambda starts=starts: self.server.log().count(ready) > starts)
            if outcome == "prepared":
                self.sql("COMMIT PREPARED 'p'")
            if outcome != "aborted":
                kept.append(f"f{number}")
        self.assert_same(self.replica)
        self.assert_agree(self.replica, *kept)
        self.eventually(lambda: spool(self.replica) == [])

    def test_sql_cannot_forge_a_record_and_decoding_sees_none(self):
        notice = "0100020000000000" + "00" * 24
        self.sql(f"SELECT pg_logical_emit_message(false, 'rescind_files', '\\x{notice}'::bytea)")
        self.server.stop()
        self.server.start({"wal_level": "logical"})
        self.sql("SELECT pg_create_logical_replication_slot('slot', 'test_decoding')")
        self.sql("SELECT rescind.create('a', 'secret')")
        decoded = self.sql("SELECT data FROM pg_logical_slot_get_changes('slot', NULL, NULL)")
        self.assertEqual(set(re.findall(r"sz: (\d+)", decoded)), {"0"})
        self.assert_same(self.replica)


class FailoverTest(StandbyCase):
    def test_the_promoted_server_has_what_committed_and_takes_changes(self):
        cascade, reader = self.standby(of=self.replica), self.session(self.replica)
        self.sql(add("a"))
        reader.sql("SELECT rescind.listdir()")
        self.session().sql(f"BEGIN; {add('lost')} {many(9000)}")
        self.fail_over()
        reader.sql(add("lost"))
        self.assert_agree(self.replica, "a", "lost")
        self.assertEqual((state(self.replica), spool(self.replica)), ("leading", []))
        self.eventually(lambda: not spares(self.replica))
        self.assert_same(cascade, self.replica)
        self.assertEqual(spool(cascade), [])

    def test_a_prepared_transaction_is_decided_on_the_new_primary(self):
        cascade = self.standby(of=self.replica)
        self.sql(f"BEGIN; {add('old')} PREPARE TRANSACTION 'old'")
        self.eventually(lambda: "old" in tree(self.replica.root))
        self.sql("".join(f"BEGIN; {add(name)} PREPARE TRANSACTION '{name}';" for name in "ab"))
        self.fail_over()
        for name in ("old", "a"):
            waits = f"SET lock_timeout = 100; SELECT rescind.unlink('{name}')"
            self.refused(waits, "lock timeout", self.replica)
        self.replica.sql("COMMIT PREPARED 'old'")
        self.replica.stop("immediate")
        self.replica.start()
        self.replica.sql("COMMIT PREPARED 'a'; ROLLBACK PREPARED 'b'")
        self.assert_agree(self.replica, "old", "a")
        self.assert_same(cascade, self.replica)

    def test_a_prepared_transaction_that_lasts_and_is_rolled_back(self):
        self.sql(f"BEGIN; {add('a')} PREPARE TRANSACTION 'p'")
        self.eventually(lambda: "a" in tree(self.replica.root))
        self.sql("ROLLBACK PREPARED 'p'")
        self.replica.catch_up_with(self.server)
        self.assert_agree(self.replica)

    def test_a_crash_between_the_promotion_and_the_last_files(self):
        release = self.hold_follower()
        try:
            self.sql(f"{add('a')} BEGIN; {add('b')} PREPARE TRANSACTION 'p'")
            self.fail_over()
            self.replica.sql("CHECKPOINT")
            os.kill(follower_of(self.replica), signal.SIGKILL)
        except BaseException:
            release()
            raise
        self.eventually(lambda: "reinitializing" in self.replica.log())
        self.replica.stop("immediate")
        self.replica.start().sql("COMMIT PREPARED 'p'")
        self.assert_agree(self.replica, "a", "b")

    def test_a_switchover_and_back_needs_no_seed(self):
        old, new, kept = self.server, self.replica, []
        for name in "abc":
            old.sql(f"{add(name)} BEGIN; {add(name * 2)} PREPARE TRANSACTION 'p'")
            new.catch_up_with(old)
            old.stop()
            new.promote()
            self.aim(old, new).start()
            new.sql("ROLLBACK PREPARED 'p'" if name == "b" else "COMMIT PREPARED 'p'")
            kept += [name] if name == "b" else [name, name * 2]
            self.assert_same(old, new)
            self.assert_agree(old, *kept)
            old, new = new, old

    def test_a_crashed_primary_that_starts_as_a_standby(self):
        """As cluster managers do it: it may be promoted again, or follow another."""
        self.replica.stop()
        self.server.stop()
        self.server.start({"restart_after_crash": "off"})
        kept = []
        for name, step, successor in (
            ("a", "before commit", self.server),
            ("b", "after pre-commit", self.replica),
        ):
            self.refused(killed_at(step, add(name)), "closed the connection")
            self.eventually(lambda: not (self.server.data / "postmaster.pid").exists())
            kept += [name] * (step == "before commit")
            self.aim(self.server, self.replica).start()
            self.assertEqual(state(self.server), "ahead")
            self.refused("SELECT rescind.listdir()", "ahead of replay")
            if successor is self.replica:
                end = self.sql("SELECT pg_last_wal_replay_lsn()")
                self.replica.start()
                self.session(self.replica).wait_for(f"pg_last_wal_replay_lsn() >= '{end}'")
            successor.promote()
            self.assert_agree(successor, *kept)
        self.assert_same(self.server, self.replica)


class TroubleTest(StandbyCase):
    def small_disk(self):
        """A standby whose root is a file system of its own, and a file that fills that."""
        root = self.sandbox.root()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "small", root]).returncode:
            self.skipTest("this user may not mount a file system")
        self.addCleanup(subprocess.run, ["umount", "--lazy", root], check=True)
        self.sandbox.give(root)
        self.replica.remove()
        self.replica = self.start(self.backup(root=root))
        self.sql(add("a"))
        self.assert_same(self.replica)
        self.eventually(lambda: not spool(self.replica) and not spares(self.replica))
        filler = root / ".rescind/filler"
        with self.assertRaises(OSError):
            filler.write_bytes(bytes(32 << 20))
        return filler

    def wait_for_problem(self, text):
        query = "SELECT state, problem FROM rescind.replication"
        self.eventually(lambda: re.match(f"waiting\\|.*{text}", self.replica.sql(query)))

    def go_on_with_tables_only(self):
        self.replica.sql("ALTER SYSTEM SET rescind_files.tables_only = on; SELECT pg_reload_conf()")
        self.eventually(lambda: state(self.replica) == "stale")

    def test_a_full_disk_holds_replay_until_there_is_room(self):
        filler = self.small_disk()
        self.sql(
            "INSERT INTO t VALUES ('b'); SELECT rescind.create('b', repeat('x', 3000000)::bytea)"
        )
        self.wait_for_problem("cannot write.*No space left")
        # Room for the spool, and not for the file too.
        os.truncate(filler, filler.stat().st_size - 4_000_000)
        self.replica.catch_up_with(self.server)
        self.wait_for_problem("No space left")
        self.refused("SELECT rescind.read('b')", "No space left", self.replica)
        filler.unlink()
        self.eventually(lambda: state(self.replica) == "following")
        self.assert_same(self.replica)

    def test_a_full_disk_does_not_take_the_failover_away(self):
        self.small_disk()
        self.sql(f"BEGIN; {add('b')} COMMIT")
        self.wait_for_problem("No space left")
        self.go_on_with_tables_only()
        self.fail_over()
        self.replica.sql("ALTER SYSTEM RESET rescind_files.tables_only")
        self.replica.stop()
        self.assertEqual(self.replica.start().sql("TABLE t"), "a\nb")
        self.assert_misfit(self.replica, "stale", "tables only", "adopt_root")

    def test_a_root_that_differs_is_reported_and_can_be_mended(self):
        self.sql("SELECT rescind.create('a', 'five')")
        self.assert_same(self.replica)
        for spoil, call, problem in (
            (lambda a: a.write_text("longer"), "write('a', 0, 'five')", "the roots differ"),
            (lambda a: a.chmod(0o666), "replace('a', 'five')", "the roots differ"),
            (lambda a: a.rename(a.with_name("b")), "truncate('a', 4)", "No such file"),
        ):
            file = self.replica.root / "a"
            spoil(file)
            self.assertNotEqual(
                *(x.sql("SELECT rescind.checksums()") for x in (self, self.replica))
            )
            self.sql(f"SELECT rescind.{call}")
            self.wait_for_problem(problem)
            mended = self.replica.root / "b"
            mended.write_text("five")
            mended.chmod(0o600)
            self.sandbox.give(mended)
            mended.replace(file)
            self.eventually(lambda: state(self.replica) == "following")
            self.assert_same(self.replica)

    def test_a_promotion_leaves_a_waiting_root_to_the_operator(self):
        (self.replica.root / "b").touch()
        self.sql(add("a") + add("b") + add("c"))
        self.fail_over()
        self.assertEqual(self.replica.sql("TABLE t"), "a\nb\nc")
        self.refused("SELECT rescind.create('d')", "File exists", self.replica)
        self.assertEqual(set(tree(self.replica.root)), {"a", "b"})
        self.go_on_with_tables_only()
        self.replica.sql("SELECT rescind.adopt_root(); SELECT rescind.create('c')")
        self.assert_agree(self.replica, "a", "b", "c")

    def test_a_damaged_spool_is_never_applied(self):
        session = self.session()
        session.sql("BEGIN; SELECT rescind.create('a', repeat('x', 300000)::bytea)")
        self.replica.catch_up_with(self.server)
        (name,) = spool(self.replica)
        with (self.replica.root / ".rescind/postgres.spool" / name).open("r+b") as file:
            os.pwrite(file.fileno(), b"y", 5000)
        session.sql("COMMIT")
        self.wait_for_problem("is damaged")
        self.assertEqual(tree(self.replica.root), {})
