-- Written against version 0.2, and never edited: it must run with every later extension.
-- It covers what 0.2 added, and needs psql, a superuser and an empty root.
\set ON_ERROR_STOP on
CREATE EXTENSION rescind_files VERSION '1.1';

CREATE PROCEDURE expect(given anycompatible, wanted anycompatible) LANGUAGE plpgsql AS $$BEGIN
    IF given IS DISTINCT FROM wanted THEN RAISE 'found %, and not %', given, wanted; END IF;
END$$;
CREATE FUNCTION paths() RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(path, ' ' ORDER BY path) FROM rescind.checksums() WHERE length(checksum) > 0
$$;

CALL expect(current_setting('rescind_files.replicate'), 'off');
CALL expect(current_setting('rescind_files.tables_only'), 'off');
SELECT state::text, lsn::pg_lsn, problem::text, remedy::text FROM rescind.replication;
SELECT 'rescind.pause_changes()'::regprocedure, 'rescind.adopt_root()'::regprocedure;

SELECT rescind.mkdir('tree'), rescind.create('tree/leaf', 'green');
BEGIN;
SELECT rescind.rmtree(path => 'tree');
CALL expect(paths(), NULL);
ROLLBACK;
CALL expect(paths(), 'tree tree/leaf');

SELECT 'SQL: kept';
