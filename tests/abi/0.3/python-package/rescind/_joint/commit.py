"""One transaction of a database, and the file transactions that end as it does."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

from rescind._joint import barrier, recovery, removals
from rescind._joint.claims import Gid
from rescind._joint.database import Contact, Database
from rescind._joint.recovery import ignoring, logged
from rescind._joint.transaction import JointTransaction
from rescind._native import Error, Status
from rescind.store import Store
from rescind.transaction import Savepoint

Savepoints = dict[JointTransaction, Savepoint]

# A process's first commit in a store deletes the old rows, and so does every so many after it.
_COMMITS_PER_SWEEP = 16
_commits: weakref.WeakKeyDictionary[Store, int] = weakref.WeakKeyDictionary()


class Joint:
    def __init__(self, database: Database, contact: Callable[[], Contact] | None = None) -> None:
        self.database, self._contact = database, contact or database.contact
        self.transactions: dict[Store, JointTransaction] = {}
        # Those that could not return to a savepoint. They take no more work, and forbid a commit.
        self._spoiled: dict[JointTransaction, Exception] = {}

    def join(self, store: Store, timeout: float = 0, label: str | None = None) -> JointTransaction:
        if store not in self.transactions:
            # Otherwise that is left until the transaction has ended.
            if not self.database.may_block_others:
                recovery.recover(store, self._contact)
            place = None if label else self.database.early_place()
            self.transactions[store] = JointTransaction(store, timeout, label, place)
        return self.transactions[store]

    def savepoint(self) -> Savepoints:
        return {each: each.savepoint() for each in self.transactions.values() if not each.outcome}

    def rollback_to(self, savepoints: Savepoints) -> None:
        """A transaction that has joined since then is rolled back whole, and leaves."""
        for store, transaction in list(self.transactions.items()):
            if transaction not in savepoints:
                _roll_back(self.transactions.pop(store))
            elif not transaction.outcome:
                try:
                    transaction.rollback_to(savepoints[transaction])
                except (OSError, Error) as error:
                    # A test that removes its directories gets here, and never commits.
                    self._spoiled[self.transactions.pop(store)] = error

    def rollback(self) -> None:
        """Raises nothing. If the connection is lost, so is its transaction."""
        with contextlib.suppress(Exception):
            self.database.rollback()
        for transaction in (*self.transactions.values(), *self._spoiled):
            _roll_back(transaction)
        self._recover()

    def _recover(self) -> None:
        for store in {*self.transactions, *(each.store for each in self._spoiled)}:
            recovery.recover(store, self._contact)

    def commit(self) -> None:
        """Raises only if the database did not say that it has committed."""
        may_have_committed = False
        try:
            with contextlib.ExitStack() as barriers:
                changed = self._prepare(barriers)
                may_have_committed = True
                try:
                    self.database.commit()
                except BaseException as error:
                    may_have_committed = not self.database.is_refusal(error)
                    raise
                for store in self.transactions:
                    self._follow(store, is_changed=store in changed)
        except BaseException:
            if may_have_committed:
                self._ask()
            else:
                self.rollback()
            raise
        for store in changed:
            with logged("deleting old rows failed"):
                self._sweep(self.database.sweep_after_commit, store, changed[store])
            _commits[store] = _commits.get(store, 0) + 1
        self._recover()

    def _prepare(self, barriers: contextlib.ExitStack) -> dict[Store, Gid]:
        for error in self._spoiled.values():
            raise error
        for transaction in self.transactions.values():
            if transaction.outcome:
                cause = "the files were rolled back or their store closed, so the rows are too"
                raise Error(cause, Status.STATE)
        changed = {
            store: each
            for store, each in self.transactions.items()
            if each._has_records() or each._removals()
        }
        if not changed:
            return {}
        place = self.database.start_commit()
        gids = {store: each._claim.gid_for(place) for store, each in changed.items()}
        for store, gid in gids.items():
            self.database.record(gid, removals.encode(changed[store]._removals()))
        # Only now: whoever is inside a barrier should not be waiting for the database's write lock.
        for home in sorted({store._root.home for store in changed}):
            barriers.enter_context(barrier.passing(home))
        for store, gid in gids.items():
            changed[store]._prepare_as(gid, store._durability == "power")
            self._sweep(self.database.sweep_before_commit, store, gid)
        return gids

    def _sweep(self, how: Callable[..., None], store: Store, gid: Gid) -> None:
        if _commits.get(store, 0) % _COMMITS_PER_SWEEP == 0:
            how(gid.store, functools.partial(recovery.finished, store))

    def _follow(self, store: Store, *, is_changed: bool) -> None:
        transaction = self.transactions[store]
        transaction._decided, claim = "committed", transaction._claim
        with logged("the rows are committed; finishing with the files failed"):
            if not is_changed:
                transaction._abort()
            else:
                if store._durability == "power":
                    self.database.make_durable()
                with ignoring(Status.NOT_FOUND):
                    store.commit_prepared(claim.name, lazily=True)
                removals.remove(store, transaction._removals())
            claim.finish()
        claim.release()

    def _ask(self) -> None:
        """The answer to COMMIT was lost."""
        with contextlib.suppress(Exception):
            self.database.rollback()
        for store, transaction in self.transactions.items():
            if transaction._decided:
                transaction._claim.release()
                continue
            transaction._decided = "unknown"
            with logged("asking the database whether it committed failed"):
                transaction._abort()
                has_committed = recovery.finish(store, transaction._claim, self._contact)
                if has_committed is not None:
                    transaction._decided = "committed" if has_committed else "rolled back"
            transaction._claim.release()


@contextlib.contextmanager
def alone(transaction: JointTransaction) -> Iterator[JointTransaction]:
    """A transaction of files only, which recovery and backups know as they do the others."""
    try:
        yield transaction
        transaction._commit_alone(with_removals=True)
    except BaseException:
        _roll_back(transaction)
        raise


def _roll_back(transaction: JointTransaction) -> None:
    store, claim = transaction.store, transaction._claim
    transaction._decided = "rolled back"
    # What fails here is left to recovery, which also moves other programs' files out of the way.
    with contextlib.suppress(OSError, Error):
        transaction._abort()
        if claim.gid:
            with ignoring(Status.NOT_FOUND):
                store.rollback_prepared(claim.name)
        if all(each.xid != claim.xid for each in store.unfinished()):
            claim.finish()
    claim.release()
