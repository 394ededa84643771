"""Rollback and recovery for databases, without the steps that grow with size."""

from rescind import pool, undo
from rescind._native import Conflict, Error, OutsideRoot, Status
from rescind._native import version as __version__
from rescind.pages import Pages
from rescind.prepared import PreparedTable
from rescind.store import Store, open
from rescind.transaction import Savepoint, Transaction

__all__ = [
    "Conflict",
    "Error",
    "OutsideRoot",
    "Pages",
    "PreparedTable",
    "Savepoint",
    "Status",
    "Store",
    "Transaction",
    "__version__",
    "open",
    "pool",
    "undo",
]
