"""pgbench mixes rows and files while servers are killed, restarted and promoted at random.

RESCIND_ROUNDS and RESCIND_SEED set the length and the draw. One standby is synchronous, and feeds
the other. The store syncs, since nothing else here keeps a standby behind.
"""

import os
import random
import signal
import time
from pathlib import Path

from cluster import Failed
from tests.extension_case import tree
from tests.replication_case import SETTINGS, ReplicationCase, state
from tests.test_replication_standbys import follower_of

ROUNDS = int(os.environ.get("RESCIND_ROUNDS", 30))
SEED = int(os.environ.get("RESCIND_SEED", 1))

SCHEMA = """
    CREATE TABLE slots AS SELECT id, NULL::text path, NULL::bytea data
        FROM generate_series(1, 40) id;
    CREATE TABLE receipts (number bigint);
    CREATE FUNCTION change(slot int) RETURNS void LANGUAGE plpgsql AS $$
    DECLARE
        it slots; draw float := random(); name text := md5(random()::text);
        fresh bytea := repeat(name, CASE WHEN random() < 0.03 THEN 20000 ELSE 3 END);
    BEGIN
        SELECT * INTO it FROM slots WHERE id = slot FOR UPDATE;
        IF it.path IS NULL THEN
            it := (slot, slot || '/' || name, fresh);
            PERFORM rescind.mkdir(slot::text), rescind.create(it.path, fresh);
        ELSIF draw < 0.3 THEN
            PERFORM rescind.write(it.path, length(it.data), name::bytea);
            it.data := it.data || name::bytea;
        ELSIF draw < 0.6 THEN
            PERFORM rescind.replace(it.path, fresh);
            it.data := fresh;
        ELSIF draw < 0.85 THEN
            PERFORM rescind.rename(it.path, slot || '/' || name);
            it.path := slot || '/' || name;
        ELSE
            PERFORM rescind.rmtree(slot::text);
            it := (slot, NULL::text, NULL::bytea);
        END IF;
        UPDATE slots SET path = it.path, data = it.data WHERE id = slot;
    END$$"""
BEGIN = "\\set slot random(1, 40)\n\\set gid random(1, 1000000000000)\nBEGIN; SELECT change(:slot);"
PREPARE = f"{BEGIN} PREPARE TRANSACTION ':gid';\n\\sleep 5 ms\n"
SCRIPTS = [
    f"{BEGIN} COMMIT;",
    f"{BEGIN} SELECT change(:slot); COMMIT;",
    f"{BEGIN} ROLLBACK;",
    f"{BEGIN} SAVEPOINT s; SELECT change(:slot); ROLLBACK TO s; SELECT change(:slot); COMMIT;",
    f"{PREPARE} COMMIT PREPARED ':gid';",
    f"{PREPARE} ROLLBACK PREPARED ':gid';",
]
ROWS = "SELECT path, encode(data, 'escape') FROM slots WHERE path IS NOT NULL"
READ = "SELECT count(*) FROM slots WHERE data <> rescind.read(path) AND path IS NOT NULL"


def kill(server):
    """Every process at once, as near as can be."""
    os.kill(server.processes()[0], signal.SIGSTOP)
    pids = server.processes()
    for pid in reversed(pids):
        os.kill(pid, signal.SIGKILL)
    (server.data / "postmaster.pid").unlink()
    for lock in server.folder.glob(".s.PGSQL.*.lock"):
        lock.unlink()
    return pids


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


class ChaosTest(ReplicationCase):
    settings = SETTINGS | {"max_prepared_transactions": 20, "synchronous_standby_names": "*"}

    def setUp(self):
        super().setUp()
        self.draw, self.receipts = random.Random(SEED), 0
        self.primary, self.near = self.server, self.standby()
        self.far = self.standby(of=self.near)
        self.sql(SCHEMA)
        self.scripts = []
        for number, script in enumerate(SCRIPTS):
            file = self.sandbox.folder / f"chaos-{number}.sql"
            file.write_text(script.replace("; ", ";\n") + "\n")
            self.scripts += ["-f", file]

    def end(self, server):
        if (mode := self.draw.choice(("kill", "kill", "immediate", "fast"))) == "kill":
            pids = kill(server)
            self.eventually(lambda: all(map(is_gone, pids)))
        else:
            server.stop(mode)

    def acknowledge(self):
        """A commit that the client has seen, and that no failover may lose."""
        self.receipts += 1
        self.primary.sql(f"""BEGIN; INSERT INTO receipts VALUES ({self.receipts});
            SELECT rescind.replace('receipt', '{self.receipts}'); COMMIT""")

    def restart_a_standby(self):
        standby = self.draw.choice((self.near, self.far))
        self.end(standby)
        standby.start()

    def kill_a_follower(self):
        standby, ready = self.draw.choice((self.near, self.far)), "ready to accept read"
        self.eventually(lambda: follower_of(standby))
        starts = standby.log().count(ready)
        os.kill(follower_of(standby), signal.SIGKILL)
        self.eventually(lambda: standby.log().count(ready) > starts)

    def checkpoint(self):
        for server in (self.primary, self.near, self.far):
            server.sql("CHECKPOINT")
            time.sleep(self.draw.random() / 10)

    def restart_the_primary(self):
        self.end(self.primary)
        self.primary.start()

    def fail_over(self):
        self.acknowledge()
        self.end(self.primary)
        self.primary.remove()
        self.near.promote()
        self.primary, self.near = self.near, self.far
        self.decide_prepared()
        self.far = self.start(self.seed(self.backup(of=self.primary), self.primary))
        self.far.stop(self.draw.choice(("immediate", "fast")))
        self.near.catch_up_with(self.primary)
        self.aim(self.far, self.near).start()

    def decide_prepared(self):
        for gid in self.primary.sql("SELECT gid FROM pg_prepared_xacts").split():
            self.primary.sql(f"{self.draw.choice(('COMMIT', 'ROLLBACK'))} PREPARED '{gid}'")

    def stop_clients(self, pgbench):
        pgbench.kill()
        output, _ = pgbench.communicate()
        self.assertNotIn("rescind:", output)
        clients = "FROM pg_stat_activity WHERE application_name = 'pgbench'"
        ending = f"SELECT count(pg_terminate_backend(pid)) {clients}"
        self.eventually(lambda: self.primary.sql(ending) == "0")
        self.decide_prepared()

    def assert_files_match_tables(self, server):
        self.assertEqual(server.sql(READ), "0")
        server.sql("SELECT rescind.listdir()")
        expected = dict(row.split("|") for row in server.sql(ROWS).split())
        expected |= dict.fromkeys(path.split("/")[0] for path in list(expected))
        expected["receipt"] = str(self.receipts)
        found = {path: it[0] and it[0].decode() for path, it in tree(server.root).items()}
        self.assertEqual(found.keys(), expected.keys())
        self.assertEqual([path for path in found if found[path] != expected[path]], [])
        self.assertEqual(server.sql("SELECT count(*) FROM receipts"), str(self.receipts))
        self.assertNotIn("in a batch", server.log())

    def one_round(self, last_event):
        pgbench = self.primary.spawn("pgbench", "-n", "-c4", "-T600", *self.scripts)
        self.addCleanup(pgbench.kill)
        self.acknowledge()
        mild = (self.restart_a_standby, self.kill_a_follower, self.checkpoint, self.checkpoint)
        for event in (*self.draw.choices(mild, k=3), last_event):
            time.sleep(self.draw.random() / 3)
            event()
        self.stop_clients(pgbench)
        for server in (self.primary, self.near, self.far):
            if server is not self.primary:
                server.catch_up_with(self.primary)
                self.assertEqual(state(server), "following")
            self.assert_files_match_tables(server)

    def test_every_servers_files_match_its_tables(self):
        endings = [self.fail_over, self.restart_the_primary, self.restart_a_standby]
        for number in range(ROUNDS):
            if number % len(endings) == 0:
                self.draw.shuffle(endings)
            try:
                self.one_round(endings[number % len(endings)])
            except (AssertionError, Failed, TimeoutError) as error:
                logs = "\n".join(x.log()[-2500:] for x in (self.primary, self.near, self.far))
                raise AssertionError(f"round {number} of seed {SEED}:\n{logs}") from error
        self.assertGreater(int(self.primary.sql("SELECT pg_current_xact_id()")), 750 + 20 * ROUNDS)
