-- Written against version 0.3, and never edited: it must run with every later extension.
-- It covers what 0.3 added, and needs psql and a superuser.
\set ON_ERROR_STOP on
CREATE EXTENSION rescind_orphans VERSION '1.0';

DO $$BEGIN
    PERFORM path::text, size_bytes::bigint, modified::timestamptz FROM rescind_orphans();
    IF FOUND THEN RAISE 'a new database has orphans'; END IF;
END$$;

-- A file that is named as a relation's, and that no catalog names.
SELECT format('%s/base/%s/4000000000', current_setting('data_directory'), oid) AS orphan
FROM pg_database WHERE datname = current_database() \gset
COPY (SELECT 'orphan') TO :'orphan';

SELECT 1 AS is_listed FROM rescind_orphans() WHERE path LIKE '%/4000000000' AND size_bytes = 7 \gset
SELECT 1 AS is_removed FROM rescind_remove_orphans() WHERE path LIKE '%/4000000000' \gset
SELECT 1 AS is_gone WHERE NOT EXISTS (SELECT FROM rescind_orphans()) \gset
SELECT 'SQL: kept';
