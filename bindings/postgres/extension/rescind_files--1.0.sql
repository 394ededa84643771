\echo Use "CREATE EXTENSION rescind_files" to load this file. \quit

CREATE SCHEMA rescind;

-- Changes. None is STRICT: a null must be an error, not a change that silently never happens.
CREATE FUNCTION rescind.create(path text, data bytea DEFAULT '', mode text DEFAULT '600')
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_create' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.replace(path text, data bytea)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_replace' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.write(path text, offset_bytes bigint, data bytea)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_write' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.truncate(path text, size_bytes bigint)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_truncate' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.chmod(path text, mode text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_chmod' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.chown(path text, uid bigint DEFAULT NULL, gid bigint DEFAULT NULL)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_chown' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.rename(old_path text, new_path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_rename' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.unlink(path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_unlink' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.mkdir(path text, mode text DEFAULT '700')
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_mkdir' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.rmdir(path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_rmdir' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.symlink(target text, path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_symlink' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.link(existing text, path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_link' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.setxattr(path text, name text, value bytea)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_setxattr' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.removexattr(path text, name text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_removexattr' LANGUAGE C PARALLEL UNSAFE;

-- Reads, which settle first.
CREATE FUNCTION rescind.read(path text, offset_bytes bigint DEFAULT 0, size_bytes bigint DEFAULT NULL)
    RETURNS bytea AS 'MODULE_PATHNAME', 'rescind_files_read' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.stat(
        path text, OUT type text, OUT size_bytes bigint, OUT mode text, OUT uid bigint,
        OUT gid bigint, OUT links bigint, OUT modified timestamptz, OUT target text)
    RETURNS record AS 'MODULE_PATHNAME', 'rescind_files_stat' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.listdir(path text DEFAULT '.')
    RETURNS SETOF text AS 'MODULE_PATHNAME', 'rescind_files_listdir' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.getxattr(path text, name text)
    RETURNS bytea AS 'MODULE_PATHNAME', 'rescind_files_getxattr' LANGUAGE C PARALLEL UNSAFE;

-- Pending undo.
CREATE FUNCTION rescind.unfinished(
        OUT store_xid bigint, OUT xid xid8, OUT phase text, OUT records bigint)
    RETURNS SETOF record AS 'MODULE_PATHNAME', 'rescind_files_unfinished' LANGUAGE C PARALLEL UNSAFE;
CREATE VIEW rescind.unfinished AS SELECT * FROM rescind.unfinished();
CREATE FUNCTION rescind.drain()
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_drain' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.resolve(xid xid8, commit boolean)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_resolve' LANGUAGE C PARALLEL UNSAFE;
CREATE FUNCTION rescind.abandon(path text)
    RETURNS void AS 'MODULE_PATHNAME', 'rescind_files_abandon' LANGUAGE C PARALLEL UNSAFE;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA rescind FROM PUBLIC;
REVOKE ALL ON rescind.unfinished FROM PUBLIC;
