"""Reading beneath a store's root, once the path is settled."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_void_p

from rescind._handle import Handle, Path, c_string, check
from rescind._home import STORE_DIRECTORY, find_home
from rescind._native import OutsideRoot, function

_settle = function("store_settle", c_void_p, c_char_p)


class Root:
    def __init__(self, handle: Handle, path: bytes) -> None:
        self.handle = handle
        self.path = os.path.realpath(path)

    @functools.cached_property
    def home(self) -> bytes:
        """The directory that holds the store's files."""
        return find_home(self.path)

    def settle(self, path: Path) -> None:
        check(self.handle.call(_settle, c_string(path)), lambda _: (path,))

    @contextlib.contextmanager
    def reading(self, path: Path, *, follow: bool = True) -> Iterator[bytes]:
        """Gives `settled`, and has an OSError name the path as the caller did."""
        try:
            yield self.settled(path, follow=follow)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def settled(self, path: Path, *, follow: bool = True) -> bytes:
        """The absolute path to read. With `follow`, it is refused if a link leads outside."""
        self.settle(path)
        absolute = os.path.join(self.path, os.fsencode(path)) if os.fspath(path) else b""
        if follow and absolute:
            first = os.path.relpath(os.path.realpath(absolute), self.path).split(b"/")[0]
            if first in (b"..", STORE_DIRECTORY):
                raise OutsideRoot(f"{os.fspath(path)!r}: the path leads outside the root")
        return absolute
