"""Prepared transactions in the linked server: on the primary, in replay and at promotion."""

import random
import re
import unittest

from cluster import Failed, Sandbox

SETTINGS = {"max_prepared_transactions": 200, "fsync": "off", "autovacuum": "off"}


def prepare(n, gid=None):
    return f"BEGIN; INSERT INTO t VALUES ({n}); PREPARE TRANSACTION '{gid or n}';"


class PreparedTest(unittest.TestCase):
    build = "linked"

    def setUp(self):
        self.sandbox = Sandbox()
        self.addCleanup(self.sandbox.close)
        self.programs = self.sandbox.build(self.build)
        self.primary = self.sandbox.server(self.programs, SETTINGS)
        self.primary.sql("CREATE TABLE t (n int)")

    def numbers(self, server, query):
        return {int(number) for number in server.sql(query).split()}

    def test_refusals_are_the_stock_servers(self):
        self.primary.sql("".join(prepare(n) for n in range(200)))
        for statement, message in [
            (prepare(0, "199"), '"199" is already in use'),
            (prepare(0, "new"), "maximum number of prepared transactions"),
            ("COMMIT PREPARED 'new'", "does not exist"),
            (f"COMMIT PREPARED '{'x' * 300}'", "does not exist"),
        ]:
            with self.assertRaises(Failed) as caught:
                self.primary.sql(statement)
            self.assertIn(message, str(caught.exception).splitlines()[0])
        self.primary.sql("ROLLBACK PREPARED '7';")
        # This fails after the GID was reserved, which must free it.
        with self.assertRaisesRegex(Failed, "while holding both session-level"):
            locks = "SELECT pg_advisory_lock(1), pg_advisory_xact_lock(1)"
            self.primary.sql(f"BEGIN; {locks}; PREPARE TRANSACTION '7'")
        self.primary.sql(prepare(1000, "7") + "COMMIT PREPARED '7'")
        self.assertEqual(self.primary.sql("TABLE t"), "1000")

    def test_a_promoted_standby_agrees_with_a_model(self):
        standby = self.primary.standby(self.programs, {})
        choices, opened, committed = random.Random(1), {}, set()
        for batch in range(4):
            script = []
            for n in range(batch * 400, batch * 400 + 400):
                gid = choices.randrange(1, 150)
                if gid not in opened:
                    script.append(prepare(n, gid))
                    opened[gid] = n
                elif choices.random() < 0.7:
                    script.append(f"COMMIT PREPARED '{gid}';")
                    committed.add(opened.pop(gid))
                else:
                    script.append(f"ROLLBACK PREPARED '{gid}';")
                    del opened[gid]
            self.primary.sql("".join(script) + "CHECKPOINT" * (batch < 3))
            standby.catch_up_with(self.primary)
            if batch < 3:
                standby.sql("CHECKPOINT")
            if batch == 1:
                standby.stop("immediate")
                standby.start()

        standby.promote()
        self.primary.stop("immediate")
        self.primary.start()
        for server in (standby, self.primary):
            self.assertEqual(server.log().count("LOG:  recovering"), 1)
            self.assertIn(f"recovering {len(opened)} prepared transactions: ", server.log())
            self.assertEqual(self.numbers(server, "SELECT gid FROM pg_prepared_xacts"), {*opened})
            self.assertEqual(self.numbers(server, "TABLE t"), committed)
            server.sql("".join(f"COMMIT PREPARED '{gid}';" for gid in opened))
            self.assertEqual(self.numbers(server, "TABLE t"), committed | {*opened.values()})

    def test_one_summary_and_detail_with_full_xids(self):
        self.primary.stop()
        self.primary.run("pg_resetwal", "--epoch=3", self.primary.data)
        self.primary.start({"log_min_messages": "debug1"})
        xid = self.primary.sql("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION E'a\\nb'")
        self.assertEqual(int(xid) >> 32, 3)
        self.primary.stop()
        self.primary.start()
        self.primary.sql(prepare(1))
        self.primary.stop("immediate")
        log = self.primary.start().log()
        self.assertIn("LOG:  recovering 1 prepared transaction: 1 spilled, 0 in the log\n", log)
        self.assertIn("LOG:  recovering 2 prepared transactions: 1 spilled, 1 in the log\n", log)
        self.assertIn(f'DEBUG:  recovering prepared transaction {xid} ("a\\nb"): spilled\n', log)

    def test_one_reader_serves_a_promotion_across_timelines_and_segments(self):
        first = self.primary.standby(self.programs, {})
        second = first.standby(self.programs, {"log_min_messages": "debug1"})
        switch = "SELECT pg_switch_wal();"
        self.primary.sql("".join(prepare(n) + switch * (n == 20) for n in range(1, 41)))
        # This puts the last transaction first in the server's array.
        self.primary.sql("COMMIT PREPARED '1'")
        second.catch_up_with(self.primary)
        first.promote()
        first.sql("".join(prepare(n) + switch * (n == 50) for n in range(41, 61)))
        second.catch_up_with(first)
        second.promote()
        reads = re.findall(r"from the log: records (\d+), readers (\d+)", second.log())
        self.assertEqual(reads[-2:], [("59", "1")] * 2)
        second.sql("".join(f"COMMIT PREPARED '{n}';" for n in range(2, 61)))
        self.assertEqual(self.numbers(second, "TABLE t"), set(range(1, 61)))

    def test_open_transactions_on_both_sides_of_a_wraparound(self):
        self.primary.run("vacuumdb", "--all", "--freeze")
        self.primary.stop()
        first = 2**32 - 20
        self.primary.run("pg_resetwal", "-x", first, "-u", first, self.primary.data)
        (self.primary.data / "pg_xact/0FFF").write_bytes(bytes(256 * 1024))
        self.sandbox.give(self.primary.data)
        standby = self.primary.start().standby(self.programs, {})
        self.primary.sql("".join(prepare(n) + "CHECKPOINT;" * (n == 10) for n in range(1, 41)))
        xids = self.numbers(self.primary, "SELECT transaction FROM pg_prepared_xacts")
        self.assertTrue(min(xids) < 50 and max(xids) > first)
        self.primary.sql("".join(f"COMMIT PREPARED '{n}';" for n in range(1, 41, 2)))
        standby.catch_up_with(self.primary)
        standby.promote()
        self.primary.stop("immediate")
        for server in (standby, self.primary.start()):
            server.sql("".join(f"COMMIT PREPARED '{n}';" for n in range(2, 41, 2)))
            self.assertEqual(self.numbers(server, "TABLE t"), set(range(1, 41)))

    def test_stock_and_linked_servers_share_a_data_directory_and_wal(self):
        stock = self.sandbox.build("stock")
        standby = self.primary.standby(stock, {})
        turns = [(stock, "on"), (self.programs, "off"), (self.programs, "on")]
        for n, (programs, setting) in enumerate(turns):
            self.primary.sql(f"{prepare(n)} CHECKPOINT; {prepare(n + 10)}")
            self.primary.stop("immediate")
            self.primary.programs = programs
            self.primary.start({"rescind.prepared_table": setting})
            self.primary.sql(f"COMMIT PREPARED '{n}'; COMMIT PREPARED '{n + 10}'")
        self.assertEqual(self.primary.log().count("from shared memory"), 4)
        standby.catch_up_with(self.primary)
        self.assertEqual(self.numbers(standby, "TABLE t"), {0, 1, 2, 10, 11, 12})
