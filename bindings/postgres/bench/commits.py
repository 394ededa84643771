"""The extension's commits of one small file, beside the same bytes in a bytea column."""

from __future__ import annotations

import re

from bench.extension import server_with_files
from bench.figures import Figures, Options, expect, in_turn, report, settle
from bench.one_table import script_file
from cluster import Sandbox

FILE_BYTES = 1024
DATA = f"convert_to(repeat('x', {FILE_BYTES}), 'UTF8')"
SCRIPTS = {
    "bytea": f"INSERT INTO blobs (data) VALUES ({DATA});\n",
    "file": "WITH new AS (INSERT INTO files DEFAULT VALUES RETURNING id)"
    f" SELECT rescind.create('file' || id, {DATA}) FROM new;\n",
}
STORED_BYTES = {
    "bytea": "SELECT sum(length(data)) FROM blobs",
    "file": "SELECT sum(length(rescind.read('file' || id))) FROM files",
}


def commits_of_a_file(options: Options) -> None:
    with Sandbox() as sandbox:
        server, _ = server_with_files(sandbox, 0, "power")
        server.sql("CREATE TABLE blobs (id serial, data bytea); CREATE TABLE files (id serial)")
        figures, commits = Figures(), dict.fromkeys(SCRIPTS, 0)
        for clients in (1, 8):
            work = f"1,000 commits of 1 KB by {clients}: as bytea, and as a file"
            for form in in_turn(options.rounds, list(SCRIPTS)):
                script = script_file(server, form, SCRIPTS[form])
                settle()
                output = server.run(
                    "pgbench", "-n", "-f", script, "-c", clients, "-T", options.seconds
                )
                done = re.search(
                    r"processed: (\d+).*failed transactions: 0 .*tps = ([\d.]+)", output, re.DOTALL
                )
                if not done:
                    raise SystemExit(output)
                commits[form] += int(done[1])
                figures.add(work, form, 1000 / float(done[2]))
            report(work, figures[work, "bytea"], figures[work, "file"], None)
        for form, query in STORED_BYTES.items():
            expect(server, query, commits[form] * FILE_BYTES)
