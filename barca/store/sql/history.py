"""Read `barca.runs` and `barca.materializations` from the SQLite export, with no DuckDB extension."""

import sqlite3
from contextlib import closing
from itertools import starmap
from typing import Literal
from urllib.parse import quote

import msgspec

from barca.store.ledger.export import export, tables
from barca.store.ledger.ledger import Ledger

HistoryTable = Literal["runs", "materializations"]
_TYPES = {"TEXT": "VARCHAR", "INTEGER": "BIGINT", "REAL": "DOUBLE"}


class Rows(msgspec.Struct):
    columns: dict[str, str]  # each with its type in DuckDB
    lines: str  # of JSON, oldest first
    total: int


def history_rows(ledger: Ledger, table: HistoryTable, newest: int | None = None) -> Rows:
    """Return a history table's rows, or only the `newest` of them."""
    source = f"file:{quote(export(ledger))}" if ledger.exists else ":memory:"
    with closing(sqlite3.connect(source, uri=True)) as connection:
        if not ledger.exists:
            connection.executescript(tables.SCHEMA)
        described = connection.execute(f"SELECT name, type FROM pragma_table_info('{table}') WHERE NOT pk")
        columns = {name: _TYPES[kind] for name, kind in described if kind in _TYPES}
        row = msgspec.defstruct("Row", list(columns), gc=False)
        (total,) = connection.execute(f"SELECT count(*) FROM {table}").fetchone()
        skipped = max(0, total - newest) if newest else 0
        query = f"SELECT {', '.join(columns)} FROM {table} ORDER BY rowid LIMIT -1 OFFSET {skipped}"
        data = msgspec.json.Encoder().encode_lines(starmap(row, connection.execute(query)))
    return Rows(columns, data.decode(), total)
