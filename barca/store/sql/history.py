"""`barca.runs` and `barca.materializations`, from the SQLite export. DuckDB's own reader is an extension."""

import sqlite3
from contextlib import closing
from itertools import starmap
from urllib.parse import quote

import duckdb
import msgspec

from barca.store.export import export, tables
from barca.store.ledger import Ledger
from barca.store.sql.session import Session

_TYPES = {"TEXT": "VARCHAR", "INTEGER": "BIGINT", "REAL": "DOUBLE"}


def history_table(session: Session, ledger: Ledger, table: str) -> duckdb.DuckDBPyRelation:
    source = f"file:{quote(export(ledger))}" if ledger.exists else ":memory:"
    with closing(sqlite3.connect(source, uri=True)) as connection:
        if not ledger.exists:
            connection.executescript(tables.SCHEMA)
        described = connection.execute(f"SELECT name, type FROM pragma_table_info('{table}') WHERE NOT pk")
        columns = {name: _TYPES[kind] for name, kind in described if kind in _TYPES}
        row = msgspec.defstruct("Row", list(columns), gc=False)
        rows = connection.execute(f"SELECT {', '.join(columns)} FROM {table} ORDER BY rowid")
        data = msgspec.json.Encoder().encode_lines(starmap(row, rows))
    relation = session.read_json(columns, list(columns), data, "newline_delimited")
    if table != "runs":
        return relation
    return relation.project(
        """* REPLACE (from_json(files, '["VARCHAR"]') AS files),
        CASE WHEN failed_node IS NOT NULL THEN {node: failed_node, error: error} END AS failure"""
    )
