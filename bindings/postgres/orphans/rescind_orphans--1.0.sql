\echo Use "CREATE EXTENSION rescind_orphans" to load this file. \quit

CREATE FUNCTION rescind_orphans(OUT path text, OUT size_bytes bigint, OUT modified timestamptz)
RETURNS SETOF record LANGUAGE C AS 'MODULE_PATHNAME', 'rescind_orphans_list';

CREATE FUNCTION rescind_remove_orphans(OUT path text, OUT size_bytes bigint, OUT modified timestamptz)
RETURNS SETOF record LANGUAGE C AS 'MODULE_PATHNAME', 'rescind_orphans_remove';

REVOKE ALL ON FUNCTION rescind_orphans(), rescind_remove_orphans() FROM PUBLIC;
