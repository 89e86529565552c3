"""The export's tables, and how a ledger entry becomes a row. docs/reference/files.md describes the columns.

Every row carries its entry's own bytes, so going back to a ledger loses nothing, whatever fields a
structure gains. The other columns are for people. The defaults, the constraint and the empty
`output_json` are what the original Barca needs to still run in the same project.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import json

from barca.planner.records import RUN_SHIFT
from barca.store.ledger.ledger import decode_record, decode_run
from barca.text.formats import utc

SCHEMA = """
CREATE TABLE runs (
  id INTEGER PRIMARY KEY, run_id TEXT UNIQUE, command TEXT, target TEXT, job TEXT, files TEXT,
  status TEXT DEFAULT 'running', started_at TEXT DEFAULT CURRENT_TIMESTAMP,
  finished_at TEXT, elapsed_seconds REAL, steps_total INTEGER, steps_executed INTEGER,
  steps_cached INTEGER, attempts INTEGER, triggered_by TEXT, scheduled_at TEXT, schedule_id TEXT,
  client_run_id TEXT, failed_node TEXT, error TEXT, packed BLOB);
CREATE TABLE materializations (
  id INTEGER PRIMARY KEY, run_id TEXT, node_id TEXT, partition TEXT, run_hash TEXT, status TEXT,
  created_at TEXT, elapsed_seconds REAL, cpu_seconds REAL, max_rss_bytes INTEGER, attempts INTEGER,
  format TEXT, size_bytes INTEGER, artifact TEXT, content_hash TEXT, error_type TEXT, error_message TEXT,
  packed BLOB, output_json);
CREATE TABLE log_chunks (run INTEGER, chunk INTEGER, bursts TEXT, PRIMARY KEY (run, chunk));
CREATE TABLE entries (database TEXT, key BLOB, value BLOB, PRIMARY KEY (database, key)) WITHOUT ROWID;
CREATE TABLE export (ledger BLOB, position BLOB);
CREATE VIEW log_lines AS SELECT
  run_id, json_extract(burst.value, '$[0]') AS node_id, json_extract(burst.value, '$[1]') AS stream,
  strftime('%Y-%m-%dT%H:%M:%fZ', json_extract(burst.value, '$[2]') / 1e3, 'unixepoch') AS ts,
  line.value AS line
  FROM log_chunks CROSS JOIN runs ON runs.id = run,
  json_each(bursts) burst, json_each(burst.value, '$[3]') line;
"""
Entry = tuple[Any, Any]
Row = tuple[Any, ...]
RunIds = Callable[[int], str | None]
_TABLES = {"runs": "runs", "records": "materializations"}
_ROWS_AT_ONCE = 32


def insert(connection: sqlite3.Connection, database: str, entries: Iterable[Entry], run_id: RunIds) -> None:
    if database == "records":
        _insert_records(connection, entries, run_id)
    elif database == "runs":
        _replace(connection, "runs", f"({'?,' * 20} ?)", (_run(data) for _, data in entries))
    elif database == "logs":
        chunks = ((*_chunk(key), data.decode()) for key, data in entries)
        connection.executemany("REPLACE INTO log_chunks VALUES (?, ?, ?)", chunks)
    else:
        rows = ((database, bytearray(key), bytearray(data)) for key, data in entries)
        _replace(connection, "entries", "(?, ?, ?)", rows)


def delete(connection: sqlite3.Connection, database: str, keys: list[bytes]) -> None:
    if database == "logs":
        connection.executemany("DELETE FROM log_chunks WHERE run = ? AND chunk = ?", map(_chunk, keys))
    elif database in _TABLES:
        numbers = [(int.from_bytes(key),) for key in keys]
        connection.executemany(f"DELETE FROM {_TABLES[database]} WHERE rowid = ?", numbers)
    else:
        named = [(database, key) for key in keys]
        connection.executemany("DELETE FROM entries WHERE database = ? AND key = ?", named)


def select(connection: sqlite3.Connection, database: str) -> Iterator[Entry]:
    """Iterate over the entries of one of the ledger's databases, as the export has them."""
    if database == "logs":
        rows = connection.execute("SELECT run, chunk, bursts FROM log_chunks")
        return ((run.to_bytes(8) + chunk.to_bytes(4), bursts.encode()) for run, chunk, bursts in rows)
    if database in _TABLES:
        rows = connection.execute(f"SELECT rowid, packed FROM {_TABLES[database]}")
        return ((number.to_bytes(8), packed) for number, packed in rows)
    return connection.execute("SELECT key, value FROM entries WHERE database = ?", (database,))


def _chunk(key: bytes) -> tuple[int, int]:
    return int.from_bytes(key[:8]), int.from_bytes(key[8:])


def _run(data: bytes) -> Row:
    run = decode_run(data)
    end = (None, None) if run.finished is None else (utc(run.finished), run.elapsed)
    return (
        *(run.number, run.run_id, run.command, run.target, run.job, json.encode(run.files).decode()),
        *(run.status, utc(run.started), *end),
        *(run.steps_total, run.steps_executed, run.steps_cached, run.attempts),
        *(
            run.triggered_by,
            run.scheduled_at,
            run.schedule_id,
            run.client_run_id,
            run.failed_node,
            run.error,
            data,
        ),
    )


def _insert_records(connection: sqlite3.Connection, entries: Iterable[Entry], run_id_of: RunIds) -> None:
    errors: list[Row] = []

    def rows() -> Iterator[Row]:
        run, run_id = 0, None
        for _, data in entries:
            record = decode_record(data)
            if record.id >> RUN_SHIFT != run:
                run, run_id = record.id >> RUN_SHIFT, run_id_of(record.id)
            outcome = record.outcome
            artifact, failure = outcome.artifact, outcome.failure
            if failure:
                errors.append((*failure.type_and_message, record.id))
            yield (
                record.id,
                run_id,
                f"{record.node}[{record.key}]" if record.key else record.node,
                record.key or None,
                record.run_hash,
                outcome.status,
                utc(record.created),
                outcome.elapsed,
                outcome.cpu,
                outcome.peak_memory,
                record.attempts,
                artifact and artifact.format,
                artifact and artifact.size,
                artifact and artifact.path,
                artifact and artifact.digest,
                bytearray(data),
            )

    _replace(connection, "materializations", f"({'?,' * 15} NULL, NULL, ?, NULL)", rows())
    connection.executemany(
        "UPDATE materializations SET error_type = ?, error_message = ? WHERE id = ?", errors
    )


def _replace(connection: sqlite3.Connection, table: str, row: str, rows: Iterable[Row]) -> None:
    """Write many rows with each statement. `sqlite3` binds None and bytes slowly, but not a bytearray."""
    remaining = iter(rows)
    while batch := list(islice(remaining, _ROWS_AT_ONCE)):
        values = ",".join([row] * len(batch))
        connection.execute(f"REPLACE INTO {table} VALUES {values}", list(chain.from_iterable(batch)))
