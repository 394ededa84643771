"""A file transaction that a database decides, and that removes nothing before then.

File operations are not isolated, and a committed row must never lack its file. So a file that was
there before stays until after the commit, and one that takes its name waits in the store until just
before. Neither holds a lock meanwhile, which could close a circle with the database's locks.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import pathlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, NoReturn

from rescind._handle import Path, c_string, check
from rescind._home import STORE_DIRECTORY
from rescind._joint import barrier, removals
from rescind._joint.claims import Claim, Gid
from rescind._joint.removals import Removals, identity_of, is_directory, is_still
from rescind._native import Conflict, Error, Status, function
from rescind._operations import DEFAULT_MODE, Kind, Operation, publishing
from rescind._system import real_path, sync
from rescind.store import Store
from rescind.transaction import Outcome, Savepoint, Transaction, _set_timeout, _stage_file

_records = function("transaction_records", ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))
_declare_gid = function("transaction_declare_gid", ctypes.c_void_p, ctypes.c_char_p)

# Shorter than SQLite's usual busy timeout, so that only one side of a deadlock fails.
_COMMIT_WAIT_MS = 3000
_REMOVING = (Kind.UNLINK, Kind.RMDIR, Kind.RMTREE, Kind.RENAME)
_PLACING = (Kind.CREATE, Kind.REPLACE, Kind.PUBLISH, Kind.MKDIR, Kind.SYMLINK, Kind.LINK)


class NameTaken(Exception):
    """A file has the name, or another transaction is about to give it to one."""


class Change(NamedTuple):
    """What is to become of the file `old`: it is removed, or `staged` replaces it.

    With no `old`, `staged` replaces whatever is there. With neither, the name is this
    transaction's own, and no committed row can be relying on it.
    """

    old: str | None = None
    staged: pathlib.Path | None = None


_OWN = Change()


@dataclass(frozen=True)
class _Savepoint(Savepoint):
    _changes: int


def _failure(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def _above(key: bytes) -> Iterator[bytes]:
    while key := os.path.dirname(key):
        yield key


class JointTransaction(Transaction):
    def __init__(
        self, store: Store, timeout: float = 0, label: str | None = None, place: str | None = None
    ) -> None:
        """Knowing the database's `place` now, in place of a label, saves the prepare a sync."""
        # By key, which is the path from the root with no link in it.
        self._changes: dict[bytes, Change] = {}
        self._history: list[tuple[bytes, Change | None]] = []
        self._has_put_off = False
        self._decided: Outcome | None = None
        super().__init__(store._root, store, timeout, label)
        self.store = store
        store._transactions[self.xid] = self
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._abort)
            self._claim = Claim.new(self._root.home, self.xid)
            on_failure.callback(self._claim.finish)
            if place:
                check(self._handle.call(_declare_gid, str(self._claim.gid_for(place)).encode()))
            on_failure.pop_all()

    @property
    def outcome(self) -> Outcome | None:
        return self._decided or super().outcome

    def commit(self) -> NoReturn:
        raise Error("this transaction commits with the database's", Status.STATE)

    def prepare(self, gid: str) -> NoReturn:
        self.commit()

    def savepoint(self) -> Savepoint:
        return _Savepoint(self.xid, super().savepoint()._position, len(self._history))

    def rollback_to(self, savepoint: Savepoint) -> None:
        super().rollback_to(savepoint)
        while isinstance(savepoint, _Savepoint) and len(self._history) > savepoint._changes:
            key, earlier = self._history.pop()
            self._put(key, earlier)

    def _put(self, key: bytes, change: Change | None) -> None:
        if change is None:
            self._changes.pop(key, None)
        else:
            self._changes[key] = change
            self._has_put_off |= change != _OWN

    def _note(self, key: bytes, change: Change | None) -> None:
        self._history.append((key, self._changes.get(key)))
        self._put(key, change)

    def _key(self, path: Path) -> bytes | None:
        """None for a path that the store would refuse, or that ends in dots."""
        above, name = os.path.split(os.path.join(self._root.path, c_string(path)).rstrip(b"/"))
        inside = os.path.join(self._root.path, b"")
        real = os.path.join(real_path(above), name)
        key = real.removeprefix(inside)
        is_plain = name not in (b".", b"..") and key.split(b"/")[0] != STORE_DIRECTORY
        return key if is_plain and key != real else None

    def _on_disk(self, key: bytes) -> bytes:
        return os.path.join(self._root.path, key)

    def _put_off_at(self, key: bytes | None) -> Change | None:
        change = self._changes.get(key) if key else None
        return None if change == _OWN else change

    def _is_removed(self, key: bytes | None) -> bool:
        change = self._put_off_at(key)
        return change is not None and change.staged is None

    def _run(self, operations: list[Operation]) -> None:
        if not self._has_put_off and all(each.raw.kind not in _REMOVING for each in operations):
            self._run_now(operations)
            return
        with self._all_or_nothing():
            waiting: list[Operation] = []
            for operation in operations:
                keys = self._keys(operation)
                if operation.raw.kind in _REMOVING or self._in_the_way(keys):
                    self._run_now(waiting)
                    waiting = [] if self._has_put_off_doing(operation, keys) else [operation]
                    if waiting:
                        self._catch_up(self._in_the_way(keys, with_contents=True))
                else:
                    waiting.append(operation)
            self._run_now(waiting)

    def _keys(self, operation: Operation) -> list[bytes | None]:
        paths = operation.paths[-1:] if operation.raw.kind == Kind.SYMLINK else operation.paths
        return [self._key(path) for path in paths]

    def _run_now(self, operations: list[Operation]) -> None:
        if not operations:
            return
        placed = [each for each in operations if each.raw.kind in (*_PLACING, Kind.RENAME)]
        keys = filter(None, (self._key(each.paths[-1]) for each in placed))
        new = [key for key in keys if not os.path.lexists(self._on_disk(key))]
        super()._run(operations)
        for key in new:
            self._note(key, _OWN)

    def _in_the_way(self, keys: list[bytes | None], with_contents: bool = False) -> list[bytes]:
        """The changes that were put off at these paths, or at the directories above them."""
        found = {each for key in keys if key for each in (key, *_above(key))}
        found = {key for key in found if self._put_off_at(key)}
        if with_contents:
            tops = [key for key in (*keys, *found) if key and os.path.isdir(self._on_disk(key))]
            prefixes = tuple(top + b"/" for top in tops)
            beneath = (key for key in self._changes if key.startswith(prefixes))
            found.update(filter(self._put_off_at, beneath if prefixes else ()))
        return sorted(found)

    def _has_put_off_doing(self, operation: Operation, keys: list[bytes | None]) -> bool:
        """False if the store is to do it now, or is to say why it cannot be done."""
        kind, path, key = operation.raw.kind, operation.paths[0], keys[0]
        if key is None:
            return False
        change = self._put_off_at(key)
        is_directory_gone = any(map(self._is_removed, _above(key)))
        if is_directory_gone or (self._is_removed(key) and kind not in _PLACING):
            raise _failure(errno.ENOENT, path)
        if kind in (Kind.CREATE, Kind.REPLACE, Kind.PUBLISH) and change:
            return self._has_staged(operation, key, change)
        if kind not in _REMOVING or self._changes.get(key) == _OWN:
            return False
        self._root.settle(path)
        old = identity_of(self._root.path, key)
        if old is None or is_directory(old) != (kind in (Kind.RMDIR, Kind.RMTREE)):
            return False
        if not is_directory(old) and os.fsencode(path).endswith(b"/"):
            return False
        if kind == Kind.RENAME and (change or not self._has_linked(key, keys[1])):
            return False
        if is_directory(old):
            self._empty(key, path, is_tree=kind == Kind.RMTREE)
        self._check_removable(key, path)
        # A rename has just given the file a second name, which changes its identity.
        now = identity_of(self._root.path, key) or old
        self._note(key, Change(change.old if change and change.old else now))
        return True

    def _check_removable(self, key: bytes, path: Path) -> None:
        """After the commit it would be too late to say so."""
        if os.lstat(self._on_disk(key)).st_dev != os.stat(self._root.home).st_dev:
            raise _failure(errno.EXDEV, path)
        if not os.access(os.path.dirname(self._on_disk(key)), os.W_OK, effective_ids=True):
            raise _failure(errno.EACCES, path)

    def _empty(self, key: bytes, path: Path, *, is_tree: bool) -> None:
        for name in os.listdir(self._on_disk(key)):
            entry = os.path.join(key, name)
            if not self._is_removed(entry):
                if not is_tree:
                    raise _failure(errno.ENOTEMPTY, path)
                is_branch = is_directory(identity_of(self._root.path, entry) or "")
                self._do(Operation(Kind.RMTREE if is_branch else Kind.UNLINK, entry))

    def _has_linked(self, old: bytes, new: bytes | None) -> bool:
        """The first half of a rename, after which the file has both names."""
        if new is None or os.path.isdir(self._on_disk(new)) or self._in_the_way([new]):
            return False
        there = identity_of(self._root.path, new)
        if there == identity_of(self._root.path, old):
            return False
        beside = self._unused_name(new) if there else new
        self.link(old, beside)
        if there:
            self.rename(beside, new)
        return True

    def _has_staged(self, operation: Operation, key: bytes, change: Change) -> bool:
        if is_directory(change.old or ""):
            return False
        if operation.raw.kind == Kind.PUBLISH:
            filled = pathlib.Path(os.fsdecode(operation.raw.path))
            if filled.is_file():
                self._note(key, Change(change.old, filled))
            return filled.is_file()
        if change.staged and operation.raw.kind == Kind.CREATE:
            raise _failure(errno.EEXIST, operation.paths[0])
        mode = operation.raw.mode if operation.raw.kind == Kind.CREATE else DEFAULT_MODE
        with self._staging_for_later(key, change.old) as staged, open_staged(staged) as file:
            with open(file, "wb", closefd=False) as writer:
                writer.write(operation._data.to_bytes())
            operation.release()
            if mode != DEFAULT_MODE:
                os.fchmod(file, mode)
        return True

    def _unused_name(self, beside: bytes) -> bytes:
        name = b"%b-%b" % (STORE_DIRECTORY, secrets.token_hex(8).encode())
        return os.path.join(os.path.dirname(beside), name)

    @contextlib.contextmanager
    def _staging_for_later(self, key: bytes, old: str | None) -> Iterator[pathlib.Path]:
        staged = super()._stage(_stage_file, self._unused_name(key))
        with _discarded_on_failure(staged):
            yield staged
        self._note(key, Change(old, staged))

    def _stage(self, call: Callable[..., int], path: Path) -> pathlib.Path:
        if self._has_put_off:
            keys = [self._key(path)]
            change = self._put_off_at(keys[0])
            # One file simply takes another's place, when it is published.
            if call is not _stage_file or not change or is_directory(change.old or ""):
                self._catch_up(self._in_the_way(keys, with_contents=True))
        return super()._stage(call, path)

    def open(self, path: Path, *arguments: Any, **options: Any) -> IO[Any]:
        with self._all_or_nothing():
            self._catch_up(self._in_the_way([self._key(path)], with_contents=True))
            return super().open(path, *arguments, **options)

    def _catch_up(self, keys: list[bytes]) -> None:
        """Makes now the changes that were put off."""
        removed: Removals = {}
        for key in keys:
            old, staged = self._changes[key]
            if staged:
                self._place(key, old, staged)
            elif old:
                removed[key] = old
            self._note(key, None)
        if removed:
            removals.remove_within(super()._run, self._root.path, removed)

    def _place(self, key: bytes, old: str | None, staged: pathlib.Path) -> None:
        again = super()._stage(_stage_file, key)
        if old and os.path.lexists(self._on_disk(key)) and not is_still(self._root.path, key, old):
            name = os.fsdecode(key)
            raise Conflict(f"{name!r}: another file took the name after this one was deleted")
        # A link, since a rollback to a savepoint may need the first name again.
        again.unlink()
        os.link(staged, again, follow_symlinks=False)
        super()._run([publishing(again, key)])

    # The rest is for a framework's storage, and for the commit.

    @contextlib.contextmanager
    def _saving(self, path: Path, *, may_replace: bool) -> Iterator[pathlib.Path]:
        """Gives an empty file to fill, which becomes `path`. It never waits for another's lock."""
        key = self._key(path)
        for directory in filter(self._is_removed, _above(key or b"")):
            self._note(directory, None)
        change, staged = self._put_off_at(key), None
        if change and is_directory(change.old or ""):
            self._catch_up(self._in_the_way([key], with_contents=True))
            change = None
        absolute = os.path.join(self._root.path, os.fsencode(path))
        is_free = self._is_removed(key) or not (change or os.path.lexists(absolute))
        if not (is_free or may_replace):
            raise NameTaken
        if not is_free and os.path.isdir(absolute):
            raise _failure(errno.EISDIR, path)
        is_own = key is None or self._changes.get(key) == _OWN
        if not change and (is_free or is_own):
            with contextlib.suppress(Conflict):
                staged = super()._stage(_stage_file, path)
            if not is_own and os.path.lexists(absolute):
                staged = None
        if staged:
            with _discarded_on_failure(staged):
                yield staged
                with barrier.passing(self._root.home):
                    super()._run([publishing(staged, path)])
            if key:
                self._note(key, _OWN)
        elif key and (change or may_replace):
            old = change.old if change and not may_replace else None
            with self._staging_for_later(key, old) as staged:
                yield staged
        else:
            raise NameTaken

    def _seen_at(self, path: str) -> str | None:
        """Where this transaction's file is for now; None if it has removed it."""
        change = self._put_off_at(self._key(path)) if self._has_put_off else None
        if change is None:
            return path
        return str(change.staged) if change.staged else None

    def _removals(self) -> Removals:
        changes = self._changes.items()
        return {key: old for key, (old, staged) in changes if old and not staged}

    def _has_records(self) -> bool:
        self._flush()
        records = ctypes.c_uint64()
        check(self._handle.call(_records, records))
        return records.value > 0

    def _catch_up_waiting(self, keys: list[bytes]) -> None:
        if keys:
            check(self._handle.call(_set_timeout, max(self._timeout_ms, _COMMIT_WAIT_MS)))
            self._catch_up(sorted(keys))

    def _prepare_as(self, gid: Gid, is_durable: bool) -> None:
        self._claim.rename(gid)
        self._catch_up_waiting([key for key, change in self._changes.items() if change.staged])
        # Once the store has committed, only the claim says that there are files to remove.
        if is_durable and self._removals():
            sync(self._root.home)
        if self._removals() and not self._has_records():
            self._abort()
        else:
            super().prepare(str(gid))

    def _commit_alone(self, *, with_removals: bool) -> None:
        """For files that no row goes with."""
        with barrier.passing(self._root.home):
            keys = list(filter(self._put_off_at, self._changes))
            self._catch_up_waiting([k for k in keys if with_removals or not self._is_removed(k)])
            super().commit()
        self._claim.finish()


@contextlib.contextmanager
def _discarded_on_failure(staged: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except Exception:
        # Only to give the space back early: what is left goes when the transaction ends.
        with contextlib.suppress(OSError):
            staged.unlink()
        raise


@contextlib.contextmanager
def open_staged(staged: pathlib.Path, how: int = os.O_WRONLY) -> Iterator[int]:
    """Root may be writing in another user's store, where a link could be put in its way."""
    descriptor = os.open(staged, how | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
