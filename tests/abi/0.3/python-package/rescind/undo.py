"""Undo chains over pages in memory, constant-time abort, and recovery.

>>> log, pages = Log(4096), {1: bytearray(b"balance: 100")}
>>> head = log.append_page_image(7, 0, page=1, offset=9, image=pages[1][9:])
>>> pages[1][9:] = b"999"
>>> log.rollback(7, head, pages.__getitem__)
0
>>> pages[1].decode()
'balance: 100'
"""

from rescind._log import Log
from rescind._records import FIRST_HOST_KIND, KIND_PAGE_IMAGE, Chain, Record
from rescind._recoverable import RecoverableLog
from rescind._tracker import Batch, Summary, Tracker

__all__ = [
    "FIRST_HOST_KIND",
    "KIND_PAGE_IMAGE",
    "Batch",
    "Chain",
    "Log",
    "Record",
    "RecoverableLog",
    "Summary",
    "Tracker",
]
