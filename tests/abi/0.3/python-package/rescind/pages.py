"""A file of pages that rescind undoes itself."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Literal, TypeAlias

from rescind import _native
from rescind._handle import Handle, Path, c_string, check
from rescind._native import Uncopyable, function, u64
from rescind._root import Root
from rescind.transaction import Transaction

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

__all__ = ["Pages", "View"]

View: TypeAlias = 'Literal["latest", "committed"] | Transaction'
_VIEWS = {"latest": 2**64 - 1, "committed": 0}

_open = function("store_pages", c_void_p, c_char_p, c_size_t, POINTER(c_size_t), POINTER(c_void_p))
_close = function("pages_close", c_void_p)
_read = function("pages_read", c_void_p, c_uint64, c_uint64, c_void_p, c_size_t, POINTER(c_size_t))
_size = function("pages_size", c_void_p, c_uint64, POINTER(c_uint64))
_write = function("pages_write", c_void_p, c_void_p, c_uint64, c_void_p, c_size_t)
_resize = function("pages_resize", c_void_p, c_void_p, c_uint64)


def _raw_view(view: View) -> int:
    if isinstance(view, Transaction):
        return view.xid
    if view not in _VIEWS:
        raise ValueError(f'view must be "latest", "committed" or a transaction, not {view!r}')
    return _VIEWS[view]


class Pages(Uncopyable):
    """From `Store.pages`. Threads may share it, and it closes with its store."""

    def __init__(
        self, root: Root, store: object, path: Path, page_bytes: int, guard: tuple[int, int] | None
    ) -> None:
        self._path, self.page_bytes = path, u64(page_bytes, "page_bytes")
        self._store = store
        self._handle = Handle("the paged file is closed", is_shared=True)
        weakref.finalize(self, self._handle.close, _close)
        offsets = None
        if guard is not None:
            offset, spare_offset = guard
            offsets = (c_size_t * 2)(u64(offset, "guard"), u64(spare_offset, "guard"))
        self._check(
            root.handle.call(_open, c_string(path), self.page_bytes, offsets, self._handle.pointer)
        )

    def __repr__(self) -> str:
        return f"<rescind.Pages {self._path!r}, {'open' if self._handle.is_open else 'closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        check(self._handle.close(_close))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.count()

    def count(self, view: View = "latest") -> int:
        """How many pages there are. See `read` for the views."""
        size_bytes = c_uint64()
        self._check(self._handle.call(_size, _raw_view(view), size_bytes))
        return -(-size_bytes.value // self.page_bytes)

    def read(self, number: int, view: View = "latest") -> bytes:
        """A page, without what aborted transactions did to it. Zeros fill out a short last one.

        "latest" shows what open transactions have written, "committed" does not, and a transaction
        shows its own changes and no other's.
        """
        page, count = ctypes.create_string_buffer(self.page_bytes), c_size_t()
        if 0 <= (offset := operator.index(number) * self.page_bytes) < 2**61:
            self._check(self._handle.call(_read, _raw_view(view), offset, page, len(page), count))
        if not count.value:
            raise IndexError(f"{self._path!r} has no page {number}")
        return page.raw

    def write(self, transaction: Transaction, number: int, data: Buffer) -> None:
        """Writes one whole page. Beyond the end, the file grows, with zeros in any gap."""
        offset = self._bytes_in(number, "number")
        with _native.View(data, "data") as page:
            if page.size_bytes != self.page_bytes:
                raise ValueError(f"a page has {self.page_bytes} bytes, not {page.size_bytes}")
            self._change(transaction, _write, offset, page.address, page.size_bytes)

    def resize(self, transaction: Transaction, count: int) -> None:
        """Shrinks the file to so many pages, or extends it with zeros."""
        self._change(transaction, _resize, self._bytes_in(count, "count"))

    def _bytes_in(self, pages: int, name: str) -> int:
        # The library refuses what is too large, so long as no bit is dropped on the way.
        return min(u64(pages, name) * self.page_bytes, 2**63)

    def _change(self, transaction: Transaction, call: Callable[..., int], *arguments: int) -> None:
        if not isinstance(transaction, Transaction):
            raise TypeError(f"expected a Transaction, not {type(transaction).__name__}")
        transaction._flush()

        def with_both(raw: c_void_p) -> int:
            return self._handle.call(call, raw, *arguments)

        self._check(transaction._handle.call(with_both))

    def _check(self, status: int) -> None:
        check(status, lambda _: (self._path,))
