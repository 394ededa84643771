"""Rows and files in one commit. The database's own commit is the decision.

1. Just before the database's COMMIT, a row that names the file transaction's GID is inserted.
2. The file transaction is prepared.
3. The database commits, durably.
4. The file transaction commits, and then the files that it deletes are removed.

Whoever finds that the owner has gone asks the database, by inserting the same row as aborted.
"""
