"""What a server must not forget: the runs it accepted, how the latest ended, and what is paused.

It is a SQLite file of the server's own, synced before each change is acknowledged.
"""

import json
import os
import sqlite3
from pathlib import Path
from typing import Any

import msgspec

from barca.errors import InfraError
from barca.runtime.questions.updating import Update
from barca.runtime.reports.wording import Document
from barca.runtime.tickets import Ticket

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


class Order(msgspec.Struct, kw_only=True):
    """An accepted run that has not ended. Stored by name: a new field needs a default."""

    update: Update
    ticket: Ticket
    nodes: list[str]  # its targets, or none for every asset and sensor
    queued_at: float
    agent: bool = False
    timeout: float = 0
    timeout_source: str = ""
    started: bool = False  # and not put back
    crashes: int = 0
    cancelled: bool = False

    @property
    def run_id(self) -> str:
        return self.ticket.run_id


class Book:
    def __init__(self, path: str, read_only: bool) -> None:
        try:
            if not read_only:
                self._database = sqlite3.connect(path)
            elif os.path.exists(path):
                self._database = sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)
            else:
                self._database = sqlite3.connect(":memory:")
            (found,) = self._database.execute("PRAGMA user_version").fetchone()
            if found > FORMAT:
                raise InfraError(f"{path} is format {found}, from a newer Barca", "Upgrade Barca.")
            if not found:
                self._database.executescript(_SCHEMA)
            self._database.execute("PRAGMA synchronous = FULL")
        except sqlite3.Error as error:
            raise InfraError(
                f"cannot open the run queue {path}: {error}",
                "Make it writable. If it is damaged, move it aside: that loses only queued runs and pauses.",
            ) from None
        self._path = path

    def orders(self) -> list[Order]:
        """In the order of their acceptance."""
        rows = self._database.execute("SELECT body FROM orders ORDER BY place")
        return [msgspec.json.decode(body, type=Order) for (body,) in rows]

    def save(self, order: Order) -> None:
        self._write(
            (
                "INSERT INTO orders (run_id, body) VALUES (?, ?) "
                "ON CONFLICT (run_id) DO UPDATE SET body = excluded.body",
                (order.run_id, msgspec.json.encode(order)),
            )
        )

    def close_order(self, run_id: str, outcome: Document) -> None:
        """`upto` is a running total of bytes, by which the oldest outcomes are dropped."""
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
        row = self._database.execute("SELECT body FROM outcomes WHERE run_id = ?", (run_id,)).fetchone()
        return dict(json.loads(row[0])) if row else None

    def fact(self, name: str) -> Any:
        row = self._database.execute("SELECT body FROM facts WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def remember(self, name: str, value: object) -> None:
        self._write(("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value))))

    def close(self) -> None:
        self._database.close()

    def _write(self, *statements: tuple[str, tuple[object, ...]]) -> None:
        try:
            with self._database:
                for statement in statements:
                    self._database.execute(*statement)
        except sqlite3.Error as error:
            raise InfraError(
                f"cannot write to the run queue {self._path}: {error}",
                "Free some disk space, or make the folder writable.",
            ) from None
