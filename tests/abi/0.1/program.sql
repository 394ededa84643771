-- Written against version 0.1, and never edited: it must run with every later extension.
-- It needs psql, a superuser, an empty root, and room for two prepared transactions.
\set ON_ERROR_STOP on
CREATE EXTENSION rescind_files VERSION '1.0';

CREATE PROCEDURE expect(given anycompatible, wanted anycompatible) LANGUAGE plpgsql AS $$BEGIN
    IF given IS DISTINCT FROM wanted THEN RAISE 'found %, and not %', given, wanted; END IF;
END$$;
CREATE FUNCTION names(path text DEFAULT '.') RETURNS text LANGUAGE sql
    AS $$SELECT string_agg(name, ' ' ORDER BY name) FROM rescind.listdir(path => $1) name$$;
CREATE FUNCTION state_of(call text) RETURNS text LANGUAGE plpgsql AS $$BEGIN
    EXECUTE 'SELECT rescind.' || call;
    RETURN '00000';
EXCEPTION WHEN OTHERS THEN RETURN SQLSTATE;
END$$;
CREATE PROCEDURE change_everything() LANGUAGE sql AS $$
    SELECT rescind.mkdir(path => 'bin', mode => '700');
    SELECT rescind.create(path => 'tool', data => 'first', mode => '700');
    SELECT rescind.replace(path => 'tool', data => 'second');
    SELECT rescind.rename(old_path => 'tool', new_path => 'bin/tool');
    SELECT rescind.symlink(target => 'bin/tool', path => 'shortcut');
    SELECT rescind.write(path => 'data', offset_bytes => 2, data => 'XYZ');
    SELECT rescind.truncate(path => 'data', size_bytes => 4);
    SELECT rescind.chmod(path => 'data', mode => '640');
    SELECT rescind.chown(path => 'data', uid => (rescind.stat('data')).uid, gid => NULL);
    SELECT rescind.setxattr(path => 'data', name => 'user.a', value => '1');
    SELECT rescind.setxattr('data', 'user.b', '2');
    SELECT rescind.removexattr(path => 'data', name => 'user.a');
    SELECT rescind.link(existing => 'data', path => 'twin');
    SELECT rescind.unlink(path => 'data');
    SELECT rescind.mkdir('gone');
    SELECT rescind.rmdir(path => 'gone');
$$;

CALL expect(current_setting('rescind_files.durability'), 'power');
CALL expect(current_setting('rescind_files.inline_undo_records'), '100');
CALL expect(left(current_setting('rescind_files.root'), 1), '/');
SELECT rescind.create('data', '0123456789');
CALL expect((rescind.stat('data')).mode, '600');

BEGIN;
SAVEPOINT start;
CALL change_everything();
ROLLBACK TO start;
CALL expect(names(), 'data');
RELEASE start;
SET LOCAL rescind_files.inline_undo_records = 0;
CALL change_everything();
SELECT count(*) AS ours FROM rescind.unfinished
    WHERE store_xid > 0 AND xid = pg_current_xact_id() AND phase = 'open' AND records > 0 \gset
CALL expect(:ours, 1);
ROLLBACK;
CALL expect(rescind.read('data'), '0123456789'::bytea);
SELECT rescind.drain();
CALL expect(names(), 'data');

CALL change_everything();
CALL expect(names(), 'bin shortcut twin');
CALL expect(names('bin'), 'tool');
CALL expect(rescind.read(path => 'shortcut', offset_bytes => 1, size_bytes => 3), 'eco'::bytea);
CALL expect(rescind.read('twin'), '01XY'::bytea);
CALL expect(rescind.getxattr(path => 'twin', name => 'user.b'), '2'::bytea);
CALL expect(rescind.getxattr('twin', 'user.a'), NULL);
SELECT concat_ws(' ', type, size_bytes, mode, links, uid >= 0, gid >= 0, modified > 'epoch', target)
    AS twin FROM rescind.stat(path => 'twin') \gset
CALL expect(:'twin', 'file 4 640 1 t t t'::text);
CALL expect((rescind.stat('shortcut')).target, 'bin/tool');
CALL expect((rescind.stat('bin')).type, 'directory');
CALL expect(rescind.stat('missing') IS NULL, true);

BEGIN; SELECT rescind.create('keep'); PREPARE TRANSACTION 'keep';
BEGIN; SELECT rescind.create('drop'); PREPARE TRANSACTION 'drop';
SELECT string_agg(gid, ' ' ORDER BY gid) AS gids FROM rescind.unfinished() ours
    JOIN pg_prepared_xacts ON transaction = ours.xid::xid WHERE phase = 'prepared' \gset
CALL expect(:'gids', 'drop keep'::text);
SET lock_timeout = '10ms';
CALL expect(state_of($$unlink('keep')$$), '55P03');
RESET lock_timeout;
COMMIT PREPARED 'keep';
ROLLBACK PREPARED 'drop';
CALL expect(names(), 'bin keep shortcut twin');

CALL expect(state_of($$create('keep')$$), '58P02');
CALL expect(state_of($$read('missing')$$), '58P01');
CALL expect(state_of($$read('../outside')$$), '42501');
CALL expect(state_of($$chmod('keep', '9')$$), '22023');
CALL expect(state_of($$create(NULL)$$), '22004');
CALL expect(state_of($$resolve(xid => '3', commit => true)$$), '42704');
CALL expect(state_of($$abandon(path => 'keep')$$), '42704');
CALL expect(has_function_privilege('public', 'rescind.unlink(text)', 'EXECUTE'), false);
SELECT 'SQL: kept';
