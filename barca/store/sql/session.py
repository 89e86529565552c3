"""Run one query in an in-memory DuckDB that downloads no extensions."""

import json
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import duckdb

from barca.store.values.libraries import literal, quoted

_LARGEST_ROW = 1 << 24


class Session:
    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: str) -> None:
        self.connection, self._folder = connection, folder
        self._files = 0

    def scratch(self) -> str:
        """Return a new temporary path, which is removed with the session."""
        self._files += 1
        return os.path.join(self._folder, f"{self._files}")

    def rows(self, columns: dict[str, str], cells: list[list[object]]) -> duckdb.DuckDBPyRelation:
        """Return a relation over columns of plain values. Going through JSON avoids importing Arrow."""
        fields = [str(position) for position in range(len(columns))]
        rows = [dict(zip(fields, row, strict=True)) for row in zip(*cells, strict=True)]
        return self.read_json(columns, fields, json.dumps(rows, default=_text).encode(), "array")

    def read_json(
        self, columns: dict[str, str], fields: list[str], data: bytes, format: str
    ) -> duckdb.DuckDBPyRelation:
        """Return a relation over JSON objects, whose keys `fields` match the names and types in `columns`."""
        with open(path := self.scratch(), "wb") as file:
            file.write(data)
        types = ", ".join(f"{quoted(f)}: {literal(t)}" for f, t in zip(fields, columns.values(), strict=True))
        names = ", ".join(f"{quoted(f)} AS {quoted(name)}" for f, name in zip(fields, columns, strict=True))
        size = min(max(len(data), _LARGEST_ROW), 1 << 30) if format == "array" else _LARGEST_ROW
        return self.connection.sql(
            f"SELECT {names} FROM read_json({literal(path)}, format = '{format}', columns = {{{types}}}, "
            f"maximum_object_size = {size}, hive_partitioning = false)"
        )


@contextmanager
def open_session() -> Iterator[Session]:
    """Open a session and make it DuckDB's default connection, which `barca.store.values` reads on."""
    with tempfile.TemporaryDirectory(prefix="barca-sql-") as folder:
        settings = {"autoinstall_known_extensions": "false", "temp_directory": os.path.join(folder, "spill")}
        with closing(duckdb.connect(config={**settings})) as connection:
            connection.execute("SET python_enable_replacements = false; SET enable_progress_bar = false")
            connection.execute("CREATE SCHEMA barca; CREATE SCHEMA history")
            duckdb.set_default_connection(connection)
            with _interruptible(connection):
                yield Session(connection, folder)


@contextmanager
def _interruptible(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Interrupt every query on a signal, from a thread, since DuckDB can swallow a `KeyboardInterrupt`."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    interrupted, over = threading.Event(), threading.Event()

    def listen() -> None:
        if os.read(heard, 1):
            interrupted.set()
            connection.interrupt()
            while not over.wait(0.02):
                connection.interrupt()

    before = signal.set_wakeup_fd(told)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        over.set()
        os.close(told)
        listener.join()
        os.close(heard)
        if interrupted.is_set():
            raise KeyboardInterrupt


def distinct(names: list[str]) -> list[str]:
    """Return the names changed so that none is empty and no two differ only in case, as DuckDB needs."""
    taken, found = {name.lower() for name in names}, dict[str, str]()
    for name in names:
        new, number = name, 0
        while not new or new.lower() in found or (number and new.lower() in taken):
            number += 1
            new = f"{name}_{number}"
        found[new.lower()] = new
    return list(found.values())


def _text(value: object) -> object:
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else str(value)
