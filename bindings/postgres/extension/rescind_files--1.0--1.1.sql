\echo Use "ALTER EXTENSION rescind_files UPDATE" to load this file. \quit

CREATE FUNCTION rescind.rmtree(path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_rmtree' LANGUAGE C PARALLEL UNSAFE;

-- Replication.
CREATE FUNCTION rescind.replication(
        OUT state text, OUT lsn pg_lsn, OUT problem text, OUT remedy text)
    RETURNS record AS 'MODULE_PATHNAME', 'rescind_files_replication' LANGUAGE C PARALLEL UNSAFE;
CREATE VIEW rescind.replication AS SELECT * FROM rescind.replication();
CREATE FUNCTION rescind.pause_changes()
    RETURNS pg_lsn AS 'MODULE_PATHNAME', 'rescind_files_pause_changes' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.adopt_root()
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_adopt_root' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.checksums(OUT path text, OUT checksum bytea)
    RETURNS SETOF record AS 'MODULE_PATHNAME', 'rescind_files_checksums' LANGUAGE C PARALLEL UNSAFE;

-- By name, so that what was granted on the older functions stays.
REVOKE ALL ON FUNCTION rescind.rmtree, rescind.replication, rescind.pause_changes,
    rescind.adopt_root, rescind.checksums FROM PUBLIC;
REVOKE ALL ON rescind.replication FROM PUBLIC;
