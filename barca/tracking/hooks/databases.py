"""DuckDB and SQLite: the database files that they open, and the SQL that they are given.

Every DuckDB relation, reader function and writer becomes SQL text and passes through a few methods of the
connection, so the spies sit there. Some of these are private; the tests pin them. Questions to the catalog
go over a cursor of their own, which leaves the user's transaction and pending result alone.
"""

import os
import re
import sys
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from weakref import WeakKeyDictionary, proxy

from barca.tracking.hooks import report, sql
from barca.tracking.hooks.patching import Hook, argument
from barca.tracking.hooks.sql_tokens import Token, keyword, literal, statements

_mentions_attach = re.compile("attach", re.IGNORECASE).search
_may_write = re.compile(
    r"(?i)\b(?:insert|update|delete|merge|truncate|drop|alter|copy|import|vacuum|analyze|checkpoint|replace\s+into"
    r"|pragma\s+\w+\s*=|create(?!\s+(?:or\s+replace\s+)?temp))"
    r"(?![a-z_])"
).search


def _note_activity(text: str) -> None:
    report.activity.add(report.MODIFIED if _may_write(text) else report.QUERIED)


class _DuckCatalog(sql.Catalog):
    """A question that fails has no answer, and the scan goes on."""

    def __init__(self, connection: Any) -> None:
        super().__init__()
        self._connection = proxy(connection)

    def view(self, name: str, *, anywhere: bool) -> list[str]:
        parts = tuple(name.split("."))
        try:
            # This takes microseconds, where listing the views takes a millisecond.
            if not anywhere and self._connection._table_kind(parts) != "view":
                return []
        except Exception:
            return []
        return self._ask(
            "select sql from duckdb_views() where not internal and lower(view_name) = lower(?)", parts[-1]
        )

    def macro(self, name: str) -> list[str]:
        return self._ask(
            "select macro_definition from duckdb_functions() where not internal and lower(function_name) = ?",
            name,
        )

    def variable(self, name: str) -> list[Token] | None:
        # Variables belong to one connection. With a result pending, this fails and disturbs nothing.
        try:
            value = self._connection._submit("select getvariable(?)", [name]).fetchall()[0][0]
        except Exception:
            return None
        return literal(value)

    def evaluate(self, expression: str) -> object:
        return next(iter(self._ask(f"select {expression}")), None)

    def _ask(self, query: str, *values: str) -> list[Any]:
        try:
            with self._connection.cursor() as cursor:
                return [row[0] for row in cursor.execute(query, values).fetchall() if row[0] is not None]
        except Exception:
            return []


_catalogs: WeakKeyDictionary[Any, _DuckCatalog] = WeakKeyDictionary()


def _execute(connection: Any, query: Any, parameters: object = None) -> None:
    if connection is None:
        connection = sys.modules["duckdb"].default_connection()
    if connection not in _catalogs:
        _catalogs[connection] = _DuckCatalog(connection)
    text = query if isinstance(query, str) else query.query
    _note_activity(text)
    sql.Scanner(_catalogs[connection]).scan(text, parameters)


def _execute_many(connection: Any, query: Any, parameters: object = None) -> None:
    text = query if isinstance(query, str) else query.query
    # An iterator of rows cannot be looked at without using it up.
    rows = parameters if isinstance(parameters, (list, tuple)) and sql.takes_paths(text) else [None]
    for row in rows:
        _execute(connection, text, row)


def _run(connection: Any, sql: object, values: object = None, *_: object, **__: object) -> None:
    _execute(connection, sql, values)


def _connect(database: Any = "", read_only: bool = False, config: dict[str, Any] | None = None) -> None:
    mode = str((config or {}).get("access_mode")).lower()
    sql.database(os.fsdecode(database), read_only or mode == "read_only")


def sqlite_file(database: Any) -> None:
    name = os.fsdecode(database)
    options: dict[str, list[str]] = {}
    if name.startswith("file:"):
        uri = urlsplit(name)
        name, options = unquote(uri.path), parse_qs(uri.query)
    if name not in ("", ":memory:") and options.get("mode") != ["memory"]:
        read_only = options.get("mode") == ["ro"] or options.get("immutable") == ["1"]
        report.tell("read" if read_only else "opened", name)


def _sqlite_execute(connection: object, text: str, values: object = None) -> None:
    _note_activity(text)
    if _mentions_attach(text):
        for tokens in statements(text, values):
            if keyword(tokens, 0) == "attach":
                sqlite_file(tokens[2 if keyword(tokens, 1) == "database" else 1].value)


HOOKS = [
    Hook("duckdb", "connect", _connect),
    Hook("duckdb", "execute", lambda *args, connection=None, **named: _execute(connection, *args, **named)),
    Hook(
        "duckdb",
        "executemany",
        lambda *args, connection=None, **named: _execute_many(connection, *args, **named),
    ),
    Hook("duckdb", "DuckDBPyConnection.execute", _execute),
    Hook("duckdb", "DuckDBPyConnection.executemany", _execute_many),
    Hook(
        "duckdb",
        "DuckDBPyConnection._prepare_script DuckDBPyConnection._bind DuckDBPyConnection._submit",
        _run,
    ),
    Hook(
        "sqlite3",
        "Connection.execute Connection.executescript Cursor.execute Cursor.executescript",
        _sqlite_execute,
    ),
    Hook("sqlite3", "Connection.executemany Cursor.executemany", argument(_note_activity, 1)),
]
