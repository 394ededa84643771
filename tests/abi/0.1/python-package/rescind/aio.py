"""The store for asyncio: the same calls, awaited, with the blocking done on other threads.

Cancelling a call does not cancel its work, so a transaction is never left half decided.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from rescind import store, transaction
from rescind._handle import Path
from rescind._operations import Batch, Operation, Operations

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Store", "Transaction", "open"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Wrapper:
    blocking: Any

    async def _run(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.shield(asyncio.to_thread(work))


def _awaited(
    method: Callable[Concatenate[Any, _Arguments], _Result],
) -> Callable[Concatenate[_Wrapper, _Arguments], Coroutine[Any, Any, _Result]]:
    @functools.wraps(method)
    async def call(
        self: _Wrapper, /, *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> _Result:
        return await self._run(lambda: method(self.blocking, *arguments, **named))

    return call


class Transaction(_Wrapper, Operations[Coroutine[Any, Any, None]]):
    """See `rescind.Transaction`, which is its `blocking`. Its calls run in the order awaited."""

    blocking: transaction.Transaction

    def __init__(self, blocking: transaction.Transaction) -> None:
        self.blocking = blocking
        self.xid = blocking.xid
        self._turn = asyncio.Lock()

    async def _run(self, work: Callable[[], _Result]) -> _Result:
        async def in_turn() -> _Result:
            async with self._turn:
                return await asyncio.to_thread(work)

        return await asyncio.shield(in_turn())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._run(lambda: self.blocking.__exit__(kind))

    def _do(self, operation: Operation) -> Coroutine[Any, Any, None]:
        operation.copy_data()
        return self._run(lambda: self.blocking._do(operation))

    @contextlib.asynccontextmanager
    async def batch(self) -> AsyncIterator[Batch]:
        """Gathers operations, which are not awaited, and runs them when the block ends."""
        batch = Batch()
        yield batch
        await self._run(lambda: self.blocking._run(batch._take()))

    makedirs = _awaited(transaction.Transaction.makedirs)
    rmtree = _awaited(transaction.Transaction.rmtree)
    savepoint = _awaited(transaction.Transaction.savepoint)
    rollback_to = _awaited(transaction.Transaction.rollback_to)
    commit = _awaited(transaction.Transaction.commit)
    rollback = _awaited(transaction.Transaction.rollback)
    prepare = _awaited(transaction.Transaction.prepare)


class Store(_Wrapper):
    """See `rescind.Store`, which is its `blocking`."""

    blocking: store.Store

    def __init__(self, blocking: store.Store) -> None:
        self.blocking = blocking

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def begin(self) -> Transaction:
        """Not awaited, so that it reads `async with store.begin() as txn`."""
        return Transaction(self.blocking.begin())

    close = _awaited(store.Store.close)
    settle = _awaited(store.Store.settle)
    drain = _awaited(store.Store.drain)
    abandon = _awaited(store.Store.abandon)
    recovery = _awaited(store.Store.recovery)
    counters = _awaited(store.Store.counters)
    unfinished = _awaited(store.Store.unfinished)
    prepared = _awaited(store.Store.prepared)
    commit_prepared = _awaited(store.Store.commit_prepared)
    rollback_prepared = _awaited(store.Store.rollback_prepared)
    verify = _awaited(store.Store.verify)
    read_bytes = _awaited(store.Store.read_bytes)
    read_text = _awaited(store.Store.read_text)
    stat = _awaited(store.Store.stat)
    exists = _awaited(store.Store.exists)
    listdir = _awaited(store.Store.listdir)


class _Opening(Coroutine[Any, Any, Store]):
    """A coroutine that can also head an `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, Store]) -> None:
        self._opening = opening

    def send(self, value: Any, /) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, Store]:
        return self._opening.__await__()

    async def __aenter__(self) -> Store:
        self._store = await self._opening
        return self._store

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()


def open(
    root: Path,
    durability: store.Durability = "power",
    wait: bool = True,
    *,
    accept_unvouched: bool = False,
) -> _Opening:
    """See `rescind.open`. Await it, or use it in an `async with`."""

    async def opening() -> Store:
        arguments = root, durability, wait
        return Store(
            await asyncio.to_thread(store.open, *arguments, accept_unvouched=accept_unvouched)
        )

    return _Opening(opening())
