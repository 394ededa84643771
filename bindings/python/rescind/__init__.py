"""Rollback and recovery for databases, without the steps that grow with size."""

from rescind._native import Conflict, Error, Status
from rescind._native import version as __version__
from rescind.prepared import PreparedTable

__all__ = [
    "Conflict",
    "Error",
    "PreparedTable",
    "Status",
    "__version__",
]
