"""What a log and a tracker have in common: memory that the library works in, and a lock."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from rescind._native import Uncopyable, View, check, u64

if TYPE_CHECKING:
    from typing_extensions import Self

U64, SIZE, HANDLE = POINTER(c_uint64), POINTER(c_size_t), POINTER(c_void_p)


def key_array(keys: Iterable[int]) -> ctypes.Array[c_uint64]:
    numbers = [u64(key, "key") for key in keys]
    return (c_uint64 * len(numbers))(*numbers)


class Structure(Uncopyable):
    """Owns a structure's memory. Calls release the GIL, so a lock keeps them apart."""

    _memory: View
    _handle: c_void_p
    _lock: threading.RLock

    # Subclasses build in __new__: a second call of __init__ would free memory that is in use.
    @classmethod
    def _over(cls, memory: View) -> Self:
        self = object.__new__(cls)
        self._memory, self._handle = memory, c_void_p()
        self._lock = threading.RLock()
        return self

    def _call(self, call: Callable[..., int], *arguments: Any, context: str = "") -> None:
        with self._lock:
            check(call(self._handle, *arguments), context)

    def _ask(self, call: Callable[..., int], *arguments: Any) -> int:
        answer = c_uint64()
        self._call(call, *arguments, answer)
        return answer.value
