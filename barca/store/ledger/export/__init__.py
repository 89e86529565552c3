"""`metadata.db`: the ledger as SQLite, for people, for `barca sql` and for backups.

It is derived, so it is never synced, and is built again whenever it cannot be brought up to date
from the journal. A file that may hold something which the ledger does not is moved aside first:
one that we did not write, or the export of another ledger.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

import lmdb

from barca.errors import InfraError
from barca.store.ledger import journal
from barca.store.ledger.database import FORMAT, too_new
from barca.store.ledger.export import files, tables
from barca.store.ledger.ledger import EXPORTED, Ledger
from barca.system.file_locks import locked_file
from barca.system.files import StagedFile

Note = Callable[[str], None]


def export_path(ledger: Ledger) -> str:
    return os.path.join(os.path.dirname(ledger.folder), "metadata.db")


def export(ledger: Ledger, note: Note = lambda _: None, wait: float = 2, damaged: bool = False) -> str:
    """Bring the export up to date, and return its path. A ledger that does not exist has no export.

    `wait` is how long to wait for another program that is writing to it. `damaged` forces a rebuild.
    """
    path = export_path(ledger)
    if not ledger.exists:
        return path
    ledger.close_killed_runs()
    ledger.changed = False
    try:
        with locked(path, wait > 0), ledger.reading() as transaction:
            if why := "damaged" if damaged else _update(ledger, transaction, path, wait):
                _rebuild(ledger, transaction, path, why, note)
    except (sqlite3.Error, OSError) as error:
        ledger.changed = True
        raise InfraError(
            f"cannot update {path}: {getattr(error, 'strerror', None) or error}",
            "Close any program that is writing to it, or free some disk space. The ledger has lost nothing.",
        ) from None
    return path


def refuse_newer(path: str) -> int | None:
    """Raise if a newer Barca wrote this export. Return its format, or None if it is not an export."""
    found = files.format_of(path)
    if found and found > FORMAT:
        raise too_new(path, found)
    return found


def locked(path: str, wait: bool = True) -> AbstractContextManager[int]:
    """Keep other commands from changing or replacing the export."""
    return locked_file(f"{path}.lock", wait)


def _update(ledger: Ledger, transaction: lmdb.Transaction, path: str, wait: float) -> str | None:
    """Apply the journal to the export, or return the reason why it must be rebuilt."""
    if refuse_newer(path) is None:
        return "foreign" if os.path.exists(path) and os.path.getsize(path) else "missing"
    entries = ledger.database("journal")
    try:
        with closing(files.connect(path, wait)) as connection:
            owner, since = connection.execute("SELECT ledger, position FROM export").fetchone() or (b"", b"")
            if owner != ledger.identity:
                return "other ledger"
            if since == (position := journal.position(transaction, entries)):
                return None
            written = journal.written_since(transaction, ledger.database, since, dict(ledger.last_written))
            if written is None:
                return "behind"
            connection.execute("BEGIN IMMEDIATE")
            for name, values in written.items():
                if gone := [key for key, value in values.items() if value is None]:
                    tables.delete(connection, name, gone)
                    values = {key: value for key, value in values.items() if value is not None}
                tables.insert(connection, name, values.items(), ledger.run_id_of)
            connection.execute("UPDATE export SET position = ?", (position,))
            connection.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        if files.is_damage(error):
            return "damaged"
        raise
    return None


def _rebuild(ledger: Ledger, transaction: lmdb.Transaction, path: str, why: str, note: Note) -> None:
    shown = os.path.relpath(path, ledger.root)
    with StagedFile(path, only_writer=True) as staged:
        with closing(files.create(staged.path)) as connection:
            connection.executescript("BEGIN;" + tables.SCHEMA)
            for name in EXPORTED:
                entries = transaction.cursor(ledger.database(name))
                tables.insert(connection, name, entries, ledger.run_id_of)
            position = journal.position(transaction, ledger.database("journal"))
            connection.execute("INSERT INTO export VALUES (?, ?)", (ledger.identity, position))
            connection.execute("COMMIT")
            connection.execute("PRAGMA journal_mode = WAL")  # so that no reader can hold up a run
        if why in ("foreign", "other ledger"):
            files.move(path, path + (aside := f".moved-{files.stamp()}"))
            note(
                f"{shown} was not written by this Barca, so it is now {shown}{aside}, unchanged"
                if why == "foreign"
                else f"{shown} held the history of another ledger, so it is now {shown}{aside}. "
                f"To bring that back: barca state restore --from {shown}{aside}"
            )
        elif why == "damaged":
            note(f"{shown} was damaged, and has been rebuilt from the ledger")
        elif why == "missing" and not ledger.is_new:
            note(f"{shown} was missing, and has been rebuilt. To discard history, run `barca state reset`")
        files.remove(path)  # with its write-ahead log, which SQLite would apply to the new file
        staged.commit()
