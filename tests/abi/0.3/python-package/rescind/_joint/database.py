"""What the protocol asks of a database, over one DB-API connection."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from rescind._joint.claims import Gid

TABLE = "rescind_commits"
# `removals` is null in the row of a transaction that is aborted.
COLUMNS = "(gid text PRIMARY KEY, removals text)"


class Contact(NamedTuple):
    """How to make another connection. Contacts with one `address` lead to the same database."""

    address: str
    connect: Callable[[], Any]


class InDoubt(Exception):
    """The transaction belongs to another database, or to another copy of this one."""


class Database(ABC):
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @abstractmethod
    def query(self, statement: str, *values: object) -> list[tuple[Any, ...]]: ...

    @property
    @abstractmethod
    def in_transaction(self) -> bool: ...

    @property
    @abstractmethod
    def is_autocommit(self) -> bool:
        """Whether a statement outside a transaction commits by itself."""

    @property
    @abstractmethod
    def may_block_others(self) -> bool:
        """Whether another connection of this thread could wait for this one for ever."""

    @abstractmethod
    def contact(self) -> Contact: ...

    @abstractmethod
    def begin(self) -> None:
        """Does nothing within a transaction."""

    def commit(self) -> None:
        self._end("COMMIT", self.connection.commit)

    def rollback(self) -> None:
        self._end("ROLLBACK", self.connection.rollback)

    def _end(self, statement: str, method: Callable[[], None]) -> None:
        # In this mode some drivers' methods do nothing.
        if getattr(self.connection, "autocommit", None) is not True:
            method()
        elif self.in_transaction:
            self.query(statement)

    @abstractmethod
    def watch(self) -> None:
        """Marks the open transaction, for the next two calls."""

    @abstractmethod
    def is_watched_open(self) -> bool:
        """Whether that transaction can still commit."""

    @abstractmethod
    def has_watched_committed(self) -> bool:
        """Called between transactions."""

    @abstractmethod
    def early_place(self) -> str | None:
        """What `start_commit` will give, if knowing it leaves the caller's transaction alone."""

    @abstractmethod
    def start_commit(self) -> str:
        """Gets ready for `record`, and gives the name of this database's place."""

    @abstractmethod
    def record(self, gid: Gid, removals: str) -> None: ...

    @abstractmethod
    def is_refusal(self, error: BaseException) -> bool:
        """Whether this error of COMMIT proves that nothing was committed."""

    @abstractmethod
    def make_durable(self) -> None:
        """Called after COMMIT, which some settings let return too early."""

    @abstractmethod
    def sweep_before_commit(self, store: str, finished: Callable[[list[str]], list[str]]) -> None:
        """Of the store's rows, deletes those that `finished` picks. This or the next does it."""

    @abstractmethod
    def sweep_after_commit(
        self, store: str, finished: Callable[[list[str]], list[str]]
    ) -> None: ...

    @abstractmethod
    def ask(self, gid: Gid, *, is_trusted: bool) -> str | None:
        """Gives the removals if the transaction committed, and otherwise None. Either is durable.

        It is for a new connection. Unless the database `is_trusted`, it may raise InDoubt.
        """
