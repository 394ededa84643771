"""The store for asyncio: the same calls, awaited, with the blocking done on other threads.

Cancelling a call ends any wait, but not its work, so a transaction is never left half decided. A
call that ends a transaction finishes before the cancellation is raised, so `outcome` is then known.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import pathlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, BinaryIO, Concatenate, ParamSpec, TypeVar

from rescind import pages, store, transaction
from rescind._handle import Path
from rescind._operations import Batch, Operation, Operations
from rescind._waiting import until

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

__all__ = ["Pages", "Store", "Transaction", "open"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Twice the transactions that a store can have. A thread starts only when the others are busy.
_MOST_THREADS = 8192


async def _in_thread(
    threads: Executor | None, work: Callable[[], _Result], cancelled: threading.Event
) -> _Result:
    def run() -> _Result:
        with until(cancelled.is_set):
            return work()

    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(threads, context.run, run)


async def _until_cancelled(start: Callable[[threading.Event], Awaitable[_Result]]) -> _Result:
    """A cancellation ends any wait of the work, and leaves the rest of it to finish."""
    cancelled = threading.Event()
    task = asyncio.ensure_future(start(cancelled))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        cancelled.set()
        # No one is left to hear how it ends.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        raise


class _Wrapper:
    blocking: Any
    _threads: Executor | None

    async def _run(self, work: Callable[[], _Result]) -> _Result:
        return await _until_cancelled(functools.partial(self._work, work))

    async def _work(self, work: Callable[[], _Result], cancelled: threading.Event) -> _Result:
        return await _in_thread(self._threads, work, cancelled)

    async def _run_to_end(self, work: Callable[[], _Result]) -> _Result:
        """Holds back a cancellation until the work is over. A second one is not held back."""
        cancelled = threading.Event()
        task = asyncio.ensure_future(self._work(work, cancelled))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError as cancellation:
            try:
                await asyncio.wait([task])
            finally:
                cancelled.set()
            raise cancellation from None if task.cancelled() else task.exception()


def _awaited(
    method: Callable[Concatenate[Any, _Arguments], _Result], *, to_end: bool = False
) -> Callable[Concatenate[_Wrapper, _Arguments], Coroutine[Any, Any, _Result]]:
    @functools.wraps(method)
    async def call(
        self: _Wrapper, /, *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> _Result:
        run = self._run_to_end if to_end else self._run
        return await run(lambda: method(self.blocking, *arguments, **named))

    return call


class Transaction(_Wrapper, Operations[Coroutine[Any, Any, None]]):
    """See `rescind.Transaction`, which is its `blocking`. Its calls run in the order awaited."""

    blocking: transaction.Transaction

    def __init__(self, blocking: transaction.Transaction, threads: Executor | None = None) -> None:
        self.blocking, self._threads = blocking, threads
        self.xid = blocking.xid
        self._turn = asyncio.Lock()

    @property
    def outcome(self) -> transaction.Outcome | None:
        return self.blocking.outcome

    async def _work(self, work: Callable[[], _Result], cancelled: threading.Event) -> _Result:
        async with self._turn:
            return await super()._work(work, cancelled)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._run_to_end(lambda: self.blocking.__exit__(kind))

    def _do(self, operation: Operation) -> Coroutine[Any, Any, None]:
        operation.copy_data()
        return self._run(lambda: self.blocking._do(operation))

    @contextlib.asynccontextmanager
    async def batch(self) -> AsyncIterator[Batch]:
        """Gathers operations, which are not awaited, and runs them when the block ends."""
        batch = Batch()
        yield batch
        await self._run(lambda: self.blocking._run(batch._take()))

    def stage(self, path: Path) -> contextlib.AbstractAsyncContextManager[pathlib.Path]:
        """See `rescind.Transaction.stage`. It heads an `async with`."""
        return self._block(self.blocking.stage(path))

    def replacing(self, path: Path) -> contextlib.AbstractAsyncContextManager[BinaryIO]:
        """See `rescind.Transaction.replacing`. It heads an `async with`; the file's calls block."""
        return self._block(self.blocking.replacing(path))

    @contextlib.asynccontextmanager
    async def _block(
        self, manager: contextlib.AbstractContextManager[_Result]
    ) -> AsyncIterator[_Result]:
        entered = await self._run(manager.__enter__)
        try:
            yield entered
        except BaseException as error:
            await self._run(
                functools.partial(manager.__exit__, type(error), error, error.__traceback__)
            )
            raise
        await self._run(lambda: manager.__exit__(None, None, None))

    read_bytes = _awaited(transaction.Transaction.read_bytes)
    read_text = _awaited(transaction.Transaction.read_text)
    makedirs = _awaited(transaction.Transaction.makedirs)
    savepoint = _awaited(transaction.Transaction.savepoint)
    rollback_to = _awaited(transaction.Transaction.rollback_to)
    commit = _awaited(transaction.Transaction.commit, to_end=True)
    rollback = _awaited(transaction.Transaction.rollback, to_end=True)
    prepare = _awaited(transaction.Transaction.prepare, to_end=True)


class Pages(_Wrapper):
    """See `rescind.Pages`, which is its `blocking`. `await count()` takes the place of `len`."""

    blocking: pages.Pages

    def __init__(self, blocking: pages.Pages, threads: Executor | None = None) -> None:
        self.blocking, self._threads = blocking, threads

    async def count(self, view: pages.View | Transaction = "latest") -> int:
        seen = view.blocking if isinstance(view, Transaction) else view
        return await self._run(lambda: self.blocking.count(seen))

    async def read(self, number: int, view: pages.View | Transaction = "latest") -> bytes:
        seen = view.blocking if isinstance(view, Transaction) else view
        return await self._run(lambda: self.blocking.read(number, seen))

    async def write(self, transaction: Transaction, number: int, data: Buffer) -> None:
        page = memoryview(data).tobytes()
        await transaction._run(lambda: self.blocking.write(transaction.blocking, number, page))

    async def resize(self, transaction: Transaction, count: int) -> None:
        await transaction._run(lambda: self.blocking.resize(transaction.blocking, count))

    close = _awaited(pages.Pages.close)


class Store(_Wrapper):
    """See `rescind.Store`, which is its `blocking`."""

    blocking: store.Store

    def __init__(self, blocking: store.Store) -> None:
        self.blocking = blocking
        # The loop's own few threads could all be waiting for a commit that is queued behind them.
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "rescind")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def begin(self, *, timeout: float = 0, label: str | None = None) -> Transaction:
        """Not awaited, so that it reads `async with store.begin() as txn`."""
        return Transaction(self.blocking.begin(timeout=timeout, label=label), self._threads)

    async def pages(
        self, path: Path, page_bytes: int, guard: tuple[int, int] | None = None
    ) -> Pages:
        opened = await self._run(lambda: self.blocking.pages(path, page_bytes, guard))
        return Pages(opened, self._threads)

    close = _awaited(store.Store.close)
    settle = _awaited(store.Store.settle)
    drain = _awaited(store.Store.drain)
    abandon = _awaited(store.Store.abandon)
    stuck = _awaited(store.Store.stuck)
    kept = _awaited(store.Store.kept)
    put_back = _awaited(store.Store.put_back)
    details = _awaited(store.Store.details)
    erase = _awaited(store.Store.erase)
    disk_bytes = _awaited(store.Store.disk_bytes)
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
    private: bool = False,
) -> _Opening:
    """See `rescind.open`. Await it, or use it in an `async with`."""

    async def opening() -> Store:
        work = functools.partial(
            store.open, root, durability, wait, accept_unvouched=accept_unvouched, private=private
        )
        return Store(await _until_cancelled(functools.partial(_in_thread, None, work)))

    return _Opening(opening())
