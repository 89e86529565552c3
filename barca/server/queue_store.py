"""The queue's durable state: the accepted runs, the outcomes of the latest, and whether it is paused.

It is a SQLite file of the server's own, synced before each change is acknowledged. The table `orders` holds
the runs that have not ended, and `facts` holds single values.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from barca.commands.report import Document
from barca.commands.run import RunCommand
from barca.errors import InfraError
from barca.runtime.attempts import RunAttempt
from barca.server.state_dir import inode
from barca.system.files import StagedFile

FORMAT = 1
KEPT_OUTCOMES = 1000
KEPT_OUTCOME_BYTES = 64 << 20
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS orders (place INTEGER PRIMARY KEY, run_id TEXT UNIQUE, body BLOB);
CREATE TABLE IF NOT EXISTS outcomes (place INTEGER PRIMARY KEY, run_id TEXT UNIQUE, upto INTEGER, body TEXT);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, body TEXT);
PRAGMA user_version = {FORMAT};
"""
_KEYS = """
CREATE TABLE IF NOT EXISTS keys (run_id TEXT PRIMARY KEY, key TEXT UNIQUE);
CREATE TRIGGER IF NOT EXISTS forget_key AFTER DELETE ON outcomes
BEGIN DELETE FROM keys WHERE run_id = old.run_id; END;
"""
"""A run's idempotency key is kept as long as its outcome. An older file may lack this table."""


class QueuedRun(msgspec.Struct, kw_only=True):
    """An accepted run that has not ended. Stored by name: a new field needs a default."""

    command: RunCommand = msgspec.field(name="update")
    attempt: RunAttempt = msgspec.field(name="ticket")  # the latest
    nodes: list[str]  # its targets, or none for every asset and sensor
    queued_at: float
    agent: bool = False
    timeout: float = 0
    timeout_source: str = ""
    started: bool = False  # and not requeued since
    crashes: int = 0
    cancelled: bool = False

    @property
    def run_id(self) -> str:
        return self.attempt.run_id

    @property
    def job(self) -> str:
        return ",".join(sorted(self.nodes)) or "all"


class QueueStore:
    def __init__(self, path: str, read_only: bool) -> None:
        self._path, self.read_only = path, read_only
        self._open()

    def runs(self) -> list[QueuedRun]:
        """Return the runs that have not ended, in the order in which they were accepted."""
        rows = self._read("SELECT body FROM orders ORDER BY place")
        return [msgspec.json.decode(body, type=QueuedRun) for (body,) in rows]

    def save(self, run: QueuedRun, key: str = "") -> None:
        """Insert or update a run. `key` is its idempotency key."""
        keys = [("INSERT INTO keys VALUES (?, ?)", (run.run_id, key))] if key else []
        self._write(
            *keys,
            (
                "INSERT INTO orders (run_id, body) VALUES (?, ?) "
                "ON CONFLICT (run_id) DO UPDATE SET body = excluded.body",
                (run.run_id, msgspec.json.encode(run)),
            ),
        )

    def run_with_key(self, key: str) -> str | None:
        row = self._read("SELECT run_id FROM keys WHERE key = ?", key).fetchone()
        return str(row[0]) if row else None

    def finish(self, run_id: str, outcome: Document) -> None:
        """Replace a run by its outcome.

        `upto` is a running total of bytes, by which old outcomes are dropped.
        """
        body = json.dumps(outcome)
        last = "SELECT place, upto FROM outcomes ORDER BY place DESC LIMIT 1"
        place, upto = self._database.execute(last).fetchone() or (0, 0)
        self._write(
            ("DELETE FROM orders WHERE run_id = ?", (run_id,)),
            (
                "DELETE FROM outcomes WHERE place < (SELECT place FROM outcomes WHERE place > ? AND upto > ? "
                "ORDER BY place LIMIT 1)",
                (place + 1 - KEPT_OUTCOMES, upto - KEPT_OUTCOME_BYTES),
            ),
            ("INSERT INTO outcomes VALUES (?, ?, ?, ?)", (place + 1, run_id, upto + len(body), body)),
        )

    def outcome(self, run_id: str) -> Document | None:
        row = self._read("SELECT body FROM outcomes WHERE run_id = ?", run_id).fetchone()
        return dict(json.loads(row[0])) if row else None

    def get_value(self, name: str) -> Any:
        row = self._read("SELECT body FROM facts WHERE name = ?", name).fetchone()
        return row and json.loads(row[0])

    def set_value(self, name: str, value: object) -> None:
        self._write(("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value))))

    def close(self) -> None:
        self._database.close()

    def restore(self) -> None:
        """Write the file again if it has been deleted. The open connection still has all of its data."""
        if inode(self._path) == self._inode:
            return
        with self._translate_errors():
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            if os.path.exists(self._path):
                raise InfraError(f"the run queue {self._path} has been replaced", "Restart the server.")
            with StagedFile(self._path, only_writer=True) as staged:
                with closing(sqlite3.connect(staged.path)) as copy:
                    self._database.backup(copy)
                staged.commit()
        self.close()
        self._open()

    def _open(self) -> None:
        path, existed = self._path, inode(self._path)
        try:
            if not self.read_only:
                database = sqlite3.connect(path)
            elif existed:
                database = sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)
            else:
                database = sqlite3.connect(":memory:")
            (found,) = database.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise InfraError(f"{path} is format {found}, from a newer Barca", "Upgrade Barca.")
            if not found:
                database.executescript(_SCHEMA)
            if not self.read_only:
                database.executescript(_KEYS)
            database.execute("PRAGMA synchronous = FULL")
        except sqlite3.Error as error:
            raise InfraError(
                f"cannot open the run queue {path}: {error}",
                "Make it writable. If it is damaged, move it aside: that loses only queued runs and pauses.",
            ) from None
        self._database, self._inode = database, existed if self.read_only else inode(path)

    def _read(self, query: str, *values: object) -> sqlite3.Cursor:
        if self.read_only and inode(self._path) != self._inode:  # its server has made it since
            stale = self._database
            self._open()
            stale.close()
        return self._database.execute(query, values)

    def _write(self, *statements: tuple[str, tuple[object, ...]]) -> None:
        self.restore()
        with self._translate_errors(), self._database:
            for statement in statements:
                self._database.execute(*statement)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise InfraError(
                f"cannot write to the run queue {self._path}: {error}",
                "Free some disk space, or make the folder writable.",
            ) from None
