"""What the database's stores have in common."""

import sqlite3
from typing import Any


class SqlStore:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def _select_column(self, query: str, *parameters: Any) -> list[Any]:
        return [value for (value,) in self._connection.execute(query, parameters)]

    def _write(self, statement: str, *parameters: Any) -> None:
        """Run one statement in a transaction of its own."""
        with self._connection:
            self._connection.execute(statement, parameters)

    def _increment_revision(self) -> None:
        """Within the caller's transaction, record that an input of the cycle has changed."""
        self._connection.execute("INSERT INTO facts VALUES ('revision', 1) ON CONFLICT DO UPDATE SET value = value + 1")
