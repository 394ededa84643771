"""A message reaches the client whatever its path holds, and whatever the client's encoding."""

import re

from tests.extension_case import ExtensionCase

EURO = r"U&'\20AC'"
ESCAPED = r"\xE2\x82\xAC"
LATIN1 = "\\connect unicode\nSET client_encoding = 'LATIN1';"


class MessagesTest(ExtensionCase):
    def setUp(self):
        super().setUp()
        self.hold_worker()
        self.sql("CREATE DATABASE unicode ENCODING 'UTF8' TEMPLATE template0")
        # Another program takes the removed file's name, so undo fails.
        self.sql(
            rf"""SET client_encoding = 'UTF8';
            CREATE EXTENSION rescind_files;
            SELECT rescind.create({EURO});
            CREATE FUNCTION spoil() RETURNS void LANGUAGE plpgsql AS $$BEGIN
                PERFORM rescind.unlink({EURO});
                COPY (SELECT) TO '{self.root}/€';
            END$$;
            CREATE FUNCTION nest(depth int, path text) RETURNS void LANGUAGE plpgsql AS $$BEGIN
                IF depth = 0 THEN PERFORM spoil(); RAISE 'failed'; END IF;
                EXECUTE format('SELECT nest(%s, %L)', depth - 1, path);
            EXCEPTION WHEN division_by_zero THEN END$$""",
            "unicode",
        )

    def assert_warns(self, statements):
        output = self.server.run("psql", "-XAtq", text=f"{LATIN1} {statements}; SELECT 'alive'")
        self.assertRegex(output, rf"(?s)WARNING: +rescind: .*{re.escape(ESCAPED)}.*alive$")
        self.assertNotIn("no equivalent", self.server.log())

    def test_a_warning_in_an_abort(self):
        self.assert_warns("BEGIN; SELECT spoil(); ROLLBACK")

    def test_a_warning_in_nested_exception_blocks_whose_statements_hold_the_path(self):
        caught = f"DO $$BEGIN PERFORM nest(5, {EURO}); EXCEPTION WHEN raise_exception THEN END$$"
        self.assert_warns(f"BEGIN; {caught}; ROLLBACK")

    def test_a_warning_after_a_prepared_transaction_is_decided(self):
        self.assert_warns("BEGIN; SELECT spoil(); PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p'")

    def test_a_warning_that_names_the_root(self):
        self.restart("fast", root=self.root / "missing €")
        self.sql("BEGIN; PREPARE TRANSACTION 'q'", "unicode")
        self.assert_warns("COMMIT PREPARED 'q'")

    def test_an_error_keeps_its_cause(self):
        for call, cause in [
            (f"create({EURO})", "File exists"),
            (f"read({EURO} || 'x')", "No such file"),
            (f"read('../' || {EURO})", "outside"),
        ]:
            for text in (cause, ESCAPED):
                self.refused(f"{LATIN1} SELECT rescind.{call}", text)
            self.refused(f"\\connect unicode\n\\encoding UTF8\nSELECT rescind.{call}", "€")
