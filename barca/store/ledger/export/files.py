"""A SQLite database as files on disk: recognising an export, and moving it with its write-ahead log."""

import os
import sqlite3
import time
from contextlib import suppress

from barca.text.formats import iso

APPLICATION_ID = int.from_bytes(b"BrcA")
_TAKEN_OVER = 1
"""`user_version` holds the format, and is 0 for the first. The original Barca, run in the same project,
takes such a file for an old one of its own, adds its tables and rows, and sets 1."""
_MAGIC = b"SQLite format 3\0"
_COMPANIONS = ("-wal", "-shm", "-journal")


def format_of(path: str) -> int | None:
    """Return an export's format, or None for any other file.

    It avoids SQLite, which could change the file.
    """
    if not os.path.isfile(path):
        return None
    with open(path, "rb", buffering=0) as file:
        header = file.read(72)
    ours = header.startswith(_MAGIC) and int.from_bytes(header[68:]) == APPLICATION_ID
    version = int.from_bytes(header[60:64])
    return (version or 1) if ours and version != _TAKEN_OVER else None


def connect(path: str, wait: float = 2) -> sqlite3.Connection:
    """Connect without syncs, since an export that a power cut damaged is rebuilt."""
    connection = sqlite3.connect(path, timeout=wait, isolation_level=None)
    try:
        connection.execute("PRAGMA synchronous = OFF")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def create(path: str) -> sqlite3.Connection:
    remove(path)
    connection = connect(path)
    connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA application_id = {APPLICATION_ID}")
    return connection


def is_damage(error: sqlite3.Error) -> bool:
    """Return whether an error means a damaged file or a dropped table, and not a busy file or a full disk."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def remove(path: str) -> None:
    for suffix in (*_COMPANIONS, ""):
        with suppress(FileNotFoundError):
            os.unlink(path + suffix)


def move(path: str, to: str) -> list[str]:
    """Move a database with its write-ahead log, which may hold rows, and return the new paths."""
    remove(to)
    moved = [suffix for suffix in ("", *_COMPANIONS) if os.path.lexists(path + suffix)]
    for suffix in moved:
        os.rename(path + suffix, to + suffix)
    return [to + suffix for suffix in moved]


def stamp() -> str:
    """Return the current time in a form that sorts and suits a file name."""
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{iso(seconds)}.{milliseconds:03}Z".replace(":", "-")
