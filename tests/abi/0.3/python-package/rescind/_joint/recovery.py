"""Finishing the joint transactions whose owners have gone."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator

from rescind._joint import claims, removals, taken_back
from rescind._joint.claims import Claim, Gid
from rescind._joint.database import Contact, InDoubt
from rescind._joint.drivers import database_of
from rescind._joint.sqlite import IN_MEMORY
from rescind._native import Error, Status
from rescind.store import Store

# For each store that this process has looked at: the claims that an address could not decide.
_doubts: weakref.WeakKeyDictionary[Store, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def ignoring(status: Status) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.status != status:
            raise


@contextlib.contextmanager
def logged(what: str) -> Iterator[None]:
    """For work whose failure must not hide the caller's own result."""
    try:
        yield
    except Exception as error:
        logging.getLogger("rescind").warning("%s, and will be tried again: %s", what, error)


def _restore_claims(store: Store) -> None:
    unfinished = store.unfinished()
    for each in unfinished:
        if each.gid and Gid.parse(each.gid):
            claims.restore(store._root.home, each.gid)
    if any(each.phase == "aborted" for each in unfinished):
        drain(store)
    _doubts.setdefault(store, set())


def drain(store: Store) -> None:
    # A path that is stuck is an error for those who touch it.
    with ignoring(Status.UNRESTORED):
        store.drain(set_aside=True)


def recover(store: Store, contact: Callable[[], Contact], *, is_trusted: bool = False) -> bool:
    """Says whether nothing failed, and raises nothing. Usually it only lists one directory."""
    with logged("recovering files failed"):
        if store not in _doubts:
            _restore_claims(store)
        home, waiting = store._root.home, []
        for name in os.listdir(os.fsdecode(home)):
            if name.startswith(taken_back.PREFIX):
                taken_back.remove_if_due(home, name)
            elif name.startswith(claims.PREFIX):
                waiting.append(name)
        # After a power cut a transaction may have two, and the one with its GID must go first.
        waiting.sort(key=len, reverse=True)
        while waiting:
            failed = [
                name for name in waiting if not _try_to_finish(store, name, contact, is_trusted)
            ]
            if failed == waiting:
                return False
            # One may have had a file to remove that another held.
            waiting = failed
        return True
    return False


def _try_to_finish(
    store: Store, name: str, contact: Callable[[], Contact], is_trusted: bool
) -> bool:
    with logged(f"finishing the transaction {name} failed"):
        if claim := Claim.take_over(store._root.home, name):
            finish(store, claim, contact, is_trusted=is_trusted)
        return True
    return False


def doubts(store: Store, contact: Contact) -> set[str]:
    """The GIDs that `recover` has found to be another database's."""
    found = {name for address, name in _doubts.get(store, ()) if address == contact.address}
    return found.intersection(claims.names_in(store._root.home))


def finish(
    store: Store, claim: Claim, contact: Callable[[], Contact], *, is_trusted: bool = False
) -> bool | None:
    """Lets go of the claim, and says whether the transaction committed, if that is known."""
    try:
        gid, has_committed = claim.gid, False
        if gid is not None:
            way = contact()
            known = _doubts.get(store, set())
            if (way.address, claim.name) in known and not is_trusted:
                return None
            try:
                has_committed = _obey(store, gid, _ask(way, gid, is_trusted))
            except InDoubt:
                known.add((way.address, claim.name))
                drain(store)
                return None
        drain(store)
        for stuck in store.stuck():
            # Another program has removed the file or its directory, so undo can never succeed.
            if stuck.xid == claim.xid and stuck.remedy == "abandon":
                store.abandon(stuck.path)
                drain(store)
        # A dying process may lose its claim a moment before its transaction.
        if all(each.xid != claim.xid for each in store.unfinished()):
            claim.finish()
        return has_committed
    finally:
        claim.release()


def _ask(contact: Contact, gid: Gid, is_trusted: bool) -> str | None:
    if gid.place == IN_MEMORY:
        return None
    with contextlib.closing(contact.connect()) as connection:
        return database_of(connection).ask(gid, is_trusted=is_trusted)


def _obey(store: Store, gid: Gid, encoded_removals: str | None) -> bool:
    if encoded_removals is None:
        with ignoring(Status.NOT_FOUND):
            if str(gid) in store.prepared():
                taken_back.keep(store, gid.xid)
                store.rollback_prepared(str(gid), wait=False)
        return False
    with ignoring(Status.NOT_FOUND):
        store.commit_prepared(str(gid))
    removals.remove(store, removals.decode(encoded_removals))
    return True


def finished(store: Store, gids: list[str]) -> list[str]:
    """Those whose rows no one can need again: all is done, and the store's decision is durable."""
    claimed = set(claims.names_in(store._root.home))
    return [text for text in gids if text not in claimed and _is_forgotten(store, text)]


def _is_forgotten(store: Store, text: str) -> bool:
    if (gid := Gid.parse(text)) is None:
        return False
    # The store knows a transaction until its end is durable.
    with ignoring(Status.NOT_FOUND):
        store.details(gid.xid)
        return False
    return True
