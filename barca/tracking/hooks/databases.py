"""DuckDB and SQLite: the database files that they open, and whether the SQL that they are given may write.

Any other file that SQL names is left to the kernel watch. That sees a folder being listed and not the
pattern that the listing was for, so the patterns in DuckDB's SQL are passed on.
"""

import os
import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from barca.planner.paths import has_wildcard
from barca.tracking.hooks import report
from barca.tracking.hooks.patching import Hook

_may_write = re.compile(
    r"(?i)\b(?:insert|update|delete|merge|truncate|drop|alter|copy|import|vacuum|analyze|checkpoint|replace\s+into"
    r"|comment\s+on|execute|call|nextval|reindex|pragma\s+\w+\s*=|create(?!\s+(?:or\s+replace\s+)?temp))"
    r"(?![a-z_])"
).search
_may_open_files = re.compile(r"(?i)\b(?:attach|vacuum|load_extension|virtual)\b").search
_QUOTED = re.compile(r"""'([^'\n]{1,500})'|"([^"\n]{1,500})\"""")


def _note_activity(text: str) -> None:
    report.activity.add(report.MODIFIED if _may_write(text) else report.QUERIED)


def _modifies(*_: object, **__: object) -> None:
    report.activity.add(report.MODIFIED)


def _patterns(*arguments: object, **keywords: object) -> None:
    for each in (*arguments, *keywords.values()):
        if isinstance(each, (list, tuple)):
            _patterns(*each[:100])
        elif isinstance(each, (str, os.PathLike)) and has_wildcard(text := os.fsdecode(each)):
            quoted = [single or double for single, double in _QUOTED.findall(text)]
            for pattern in filter(has_wildcard, quoted if quoted or " " in text else [text]):
                report.paths("may_match", pattern)


def _duckdb_sql(*arguments: Any, **keywords: Any) -> None:
    given = (getattr(each, "query", each) for each in (*arguments, *keywords.values()))
    _note_activity(next((each for each in given if isinstance(each, str)), "call"))
    _patterns(*arguments, **keywords)


def _duckdb_file(database: Any = "", read_only: bool = False, config: Any = None, **_: object) -> None:
    """`:memory:`, `md:x` and `postgres:x` are no files."""
    name = os.fsdecode(database).removeprefix("duckdb:").removeprefix("sqlite:")
    if name.startswith("file:") or not re.match(r"\w*:", name):
        read_only = read_only or str((config or {}).get("access_mode")).lower() == "read_only"
        report.paths("queried" if read_only else "connected", name)


def sqlite_file(database: Any) -> None:
    name = os.fsdecode(database)
    options: dict[str, list[str]] = {}
    if name.startswith("file:"):
        uri = urlsplit(name)
        name, options = unquote(uri.path), parse_qs(uri.query)
    if name not in ("", ":memory:") and options.get("mode") != ["memory"]:
        read_only = options.get("mode") == ["ro"] or options.get("immutable") == ["1"]
        report.tell("queried" if read_only else "connected", name)


def _sqlite_sql(connection: object, text: str, *_: object) -> None:
    _note_activity(text)
    if _may_open_files(text):
        report.unhooked()


def _of_connection(names: str) -> str:
    return " ".join(f"{name} DuckDBPyConnection.{name}" for name in names.split())


HOOKS = [
    Hook("duckdb", "connect", _duckdb_file),
    Hook(
        "duckdb",
        _of_connection("execute executemany sql query from_query"),
        _duckdb_sql,
        reads_variables=True,
    ),
    Hook("duckdb", _of_connection("read_csv read_json read_parquet from_parquet"), _patterns),
    Hook("duckdb", _of_connection("append checkpoint"), _modifies),
    Hook(
        "duckdb",
        """DuckDBPyRelation.create DuckDBPyRelation.create_view DuckDBPyRelation.insert
        DuckDBPyRelation.insert_into DuckDBPyRelation.to_table DuckDBPyRelation.to_view
        DuckDBPyRelation.update""",
        _modifies,
    ),
    Hook(
        "sqlite3",
        """Connection.execute Connection.executemany Connection.executescript
        Cursor.execute Cursor.executemany Cursor.executescript""",
        _sqlite_sql,
    ),
    Hook("sqlite3", "Connection.backup Connection.blobopen", _modifies),
]
