"""Kills the server at each step of each command that makes a file, and under random DDL.

RESCIND_ROUNDS is the number of random kills.
"""

import contextlib
import itertools
import os
import random
import signal
import threading
import time

from cluster import Failed
from tests.orphans_case import ROWS, UNLOADED, OrphansCase

SETUP = f"""
    DROP TABLE IF EXISTS t CASCADE; DROP TABLE IF EXISTS made CASCADE; DROP SEQUENCE IF EXISTS s;
    CREATE TABLE t AS {ROWS}; CREATE INDEX ti ON t (i); CREATE SEQUENCE s;
    CREATE MATERIALIZED VIEW m AS SELECT i FROM t;
"""
COMMANDS = [
    f"CREATE TABLE made AS {ROWS}",
    f"CREATE UNLOGGED TABLE made TABLESPACE elsewhere AS {ROWS}",
    "CREATE MATERIALIZED VIEW made_view AS SELECT i FROM t",
    "CREATE INDEX ON t (v)",
    "CREATE INDEX CONCURRENTLY ON t (v)",
    "REINDEX INDEX ti",
    "REINDEX (TABLESPACE elsewhere) INDEX CONCURRENTLY ti",
    "VACUUM FULL t",
    "CLUSTER t USING ti",
    "ALTER TABLE t ADD r float DEFAULT random()",
    "ALTER TABLE t SET TABLESPACE elsewhere",
    "ALTER INDEX ti SET TABLESPACE elsewhere",
    "ALTER MATERIALIZED VIEW ALL IN TABLESPACE pg_default SET TABLESPACE elsewhere",
    "REFRESH MATERIALIZED VIEW m",
    "BEGIN; TRUNCATE t; INSERT INTO t VALUES (1); COMMIT",
    "ALTER SEQUENCE s RESTART",
    "REINDEX INDEX pg_class_oid_index",
    "REINDEX INDEX pg_authid_oid_index",
    "VACUUM FULL pg_db_role_setting",
    f"BEGIN; SAVEPOINT s; CREATE TABLE made AS {ROWS}; ROLLBACK TO s; REINDEX INDEX ti; ROLLBACK",
]


class Kills(OrphansCase):
    def check_contents(self, server):
        server.run("pg_amcheck", "--heapallindexed", "postgres")

    def test_each_step_of_each_command(self):
        """A file can leak only between its making and the next hook, while it is empty."""
        leaked = {}
        for command in COMMANDS:
            removals = len(self.summaries())
            for step in itertools.count(1):
                self.sql(SETUP)
                starts = self.starts()
                with contextlib.suppress(Failed):
                    self.sql(f"SET interrupter.kill_after_steps = {step}; {command}")
                    break
                self.await_restart(starts)
                found = self.orphans()
                new = {path: found[path] for path in found.keys() - leaked.keys()}
                self.assertLessEqual(len(new), 2, (command, step))
                self.assertEqual(sum(new.values()), 0, (command, step))
                leaked = found
            self.assertGreater(step, 2, command)
            self.assertGreater(len(self.summaries()), removals, command)
        self.assertEqual({kept for _, kept in self.summaries()}, {0})
        self.check_contents(self.server)

    def starts(self):
        return self.server.log().count("ready to accept connections")

    def await_restart(self, starts):
        self.eventually(lambda: self.starts() > starts)
        self.wait_for_the_worker()

    def run_ddl(self, number, seed, stop):
        rng = random.Random(seed)
        own = [each for each in COMMANDS if "pg_" not in each]
        while not stop.is_set():
            chosen = [SETUP, *rng.sample(own, 4), "SELECT rescind_remove_orphans()"]
            script = f"SET search_path = s{number}, public;" + ";\n".join(chosen)
            self.server.run("psql", "-Xq", text=script, check=False)

    def test_random_ddl_with_a_standby(self):
        self.sql("CREATE SCHEMA s0; CREATE SCHEMA s1; CREATE SCHEMA s2")
        self.sql("SELECT pg_create_physical_replication_slot('standby', true)")
        follow = {"primary_slot_name": "standby", "wal_retrieve_retry_interval": "50ms"}
        standby, rng = self.standby(UNLOADED | follow), random.Random(1)
        for _ in range(int(os.environ.get("RESCIND_ROUNDS", "15"))):
            stop, starts = threading.Event(), self.starts()
            clients = [
                threading.Thread(target=self.run_ddl, args=(number, rng.random(), stop))
                for number in range(3)
            ]
            for client in clients:
                client.start()
            time.sleep(rng.uniform(0.2, 1))
            if rng.random() < 0.5:
                self.sql("CHECKPOINT")
            stop.set()
            os.kill(self.server.process("walwriter"), signal.SIGKILL)
            for client in clients:
                client.join()
            self.await_restart(starts)
            # What is left never had its record flushed, and the function lists it.
            self.sql("CHECKPOINT")
            listed = self.sql("SELECT path FROM rescind_orphans()").split()
            self.assertLessEqual({path for path, size in self.orphans().items() if size}, {*listed})
        self.assertLessEqual({kept for _, kept in self.summaries()}, {0})
        self.sql("SELECT rescind_remove_orphans()")
        standby.catch_up_with(self.server)
        standby.promote()
        for server in (self.server, standby):
            self.assertEqual(sum(self.orphans(server).values()), 0)
            self.check_contents(server)
